"""The audio that a separator works on: a window of a recording, or a chunk of a stream."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers import LOOKAHEAD_KEY, StreamingCache
from .features import Feature
from .stft import STFT, overlap_add

_OVERLAP_KEY = "last frames"


@dataclass
class Mixture:
    """A batch of unpadded mixtures of equal length. The separator and all cues share one STFT of it.

    A causal separator that converts to and from frames through these methods can stream: `StreamingChunk` overrides
    them.

    Attributes:
        waveform: (batch, channels, samples). The target is extracted from the first channel.
        grid: The separator's STFT.
        start: The position of `waveform` in the recording, in samples, which aligns time-varying cues.
        carry: The state of causal layers between the chunks of a stream. None offline.
        frame_mask: (frames,), False for STFT frames outside the recording, which only a fixed-size export has. A cue
            that reads ahead must treat those frames as its zero padding.
    """

    waveform: Tensor
    grid: STFT
    start: int = 0
    carry: StreamingCache | None = None
    _spectra: Tensor | None = field(default=None, repr=False)
    frame_mask: Tensor | None = None

    @property
    def reference(self) -> Tensor:
        """The first channel, (batch, samples)."""
        return self.waveform[:, 0]

    @property
    def spectra(self) -> Tensor:
        """The STFT of all channels, complex (batch, channels, frames, bins)."""
        if self._spectra is None:
            self._spectra = self.grid.transform(self.waveform)
        return self._spectra

    @property
    def spectrum(self) -> Tensor:
        """The STFT of the first channel, complex (batch, frames, bins)."""
        return self.spectra[:, 0]

    def synthesise(self, spectrum: Tensor) -> Tensor:
        """Return the inverse STFT, (batch, samples), of a `spectrum` shaped like `self.spectrum`."""
        frames = torch.fft.irfft(spectrum, self.grid.n_fft)
        return self.overlap_add(frames, self.grid.hop_length, self.grid.get_window(spectrum.device))

    def frames(self, hop: int) -> Tensor:
        """Return the first channel as (batch, frames, 2 * hop), with frames centered on multiples of `hop`."""
        return F.pad(self.reference, (hop, hop + -self.waveform.shape[-1] % hop)).unfold(-1, 2 * hop, hop)

    def overlap_add(self, frames: Tensor, hop: int, window: Tensor | None = None) -> Tensor:
        """Return the waveform, (batch, samples), of `frames` shaped like `self.frames(hop)`."""
        return overlap_add(frames, hop, window)[:, : self.waveform.shape[-1]]

    def compute_feature(self, relate: Callable[[Mixture], Feature]) -> Feature:
        """Run the mixture-dependent phase of a cue encoder."""
        return relate(self)

    def select(self, rows: list[int]) -> Mixture:
        """Index the batch axis with ascending `rows`."""
        if len(rows) == len(self.waveform):
            return self
        spectra = None if self._spectra is None else self._spectra[rows]
        return Mixture(self.waveform[rows], self.grid, self.start, self.carry, spectra, self.frame_mask)


@dataclass
class StreamingState:
    """Locates one chunk of a stream within its context, and holds the state from earlier chunks.

    Attributes:
        carry: The state of the causal layers, updated in place.
        left_context: The number of samples before the chunk. A multiple of every hop in use.
        length: The number of samples in the chunk. The remaining samples are its right context.
        lookahead_frames: The number of later STFT frames that the cues read.
        is_last: Whether the stream ends with this chunk.
    """

    carry: StreamingCache
    left_context: int
    length: int
    lookahead_frames: int
    is_last: bool


class StreamingChunk(Mixture):
    """The frames of `context` that are centered within one chunk. The output lags by half a frame.

    Args:
        context: The chunk with the samples on both sides that its frames cover.
        start: The position of the chunk in the stream. A multiple of every hop in use.
    """

    carry: StreamingCache

    def __init__(self, context: Mixture, state: StreamingState, start: int) -> None:
        super().__init__(context.waveform.narrow(2, state.left_context, state.length), context.grid, start, state.carry)
        self.context, self.state = context, state

    def get_frame_slice(self, hop: int, lookahead_frames: int = 0) -> slice:
        """Return the slice of the context's frames that belongs to this chunk."""
        first = self.state.left_context // hop
        return slice(first, None if self.state.is_last else first + self.state.length // hop + lookahead_frames)

    @cached_property
    def spectra(self) -> Tensor:
        return self.context.spectra[:, :, self.get_frame_slice(self.grid.hop_length)]

    def frames(self, hop: int) -> Tensor:
        return self.context.frames(hop)[:, self.get_frame_slice(hop)]

    def overlap_add(self, frames: Tensor, hop: int, window: Tensor | None = None) -> Tensor:
        size = frames.shape[-1]
        previous = self.carry.get(_OVERLAP_KEY, frames[:, :0])
        frames = torch.cat([previous, frames], 1)
        self.carry[_OVERLAP_KEY] = frames[:, -((size - 1) // hop) :]
        origin = self.start - previous.shape[1] * hop
        first = max(self.start - size // 2, 0)
        end = max(self.start + self.state.length - (0 if self.state.is_last else size // 2), first)
        return overlap_add(frames, hop, window)[:, first - origin : end - origin]

    def compute_feature(self, relate: Callable[[Mixture], Feature]) -> Feature:
        """Pass the lookahead frames to `relate` too, and drop their output, since the next chunk repeats them."""
        lookahead_frames = self.state.lookahead_frames
        if self.state.is_last or not lookahead_frames:
            return relate(self)
        context, frames = self.context, self.get_frame_slice(self.grid.hop_length, lookahead_frames)
        mask = None if context.frame_mask is None else context.frame_mask[frames]
        self.carry[LOOKAHEAD_KEY] = lookahead_frames
        feature = relate(Mixture(self.waveform, self.grid, self.start, self.carry, context.spectra[:, :, frames], mask))
        del self.carry[LOOKAHEAD_KEY]
        if feature.values.ndim < 4:
            return feature
        mask = None if feature.mask is None else feature.mask[:, :-lookahead_frames]
        return replace(feature, values=feature.values[:, :-lookahead_frames], mask=mask)
