"""The short-time Fourier transform that a separator and its cues share, and overlap-add."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# Where the window envelope is below this, the last samples fade out instead of being amplified.
_MIN_ENVELOPE = 0.2

WINDOW_SHAPES: dict[str, Callable[[int], np.ndarray]] = {
    "hann": lambda size: np.hanning(size + 1)[:size],
    "sine": lambda size: np.sin(np.pi * (np.arange(size) + 0.5) / size),
}


@dataclass(frozen=True)
class STFT:
    """A float32 STFT whose frame `i` is centered on sample `i * hop_length`.

    Attributes:
        pads_end: Add a frame if only the tail of one window would cover the last samples. WeSep does not.
        window_shape: A key of `WINDOW_SHAPES`.
    """

    n_fft: int
    hop_length: int
    pads_end: bool = True
    window_shape: str = "hann"

    @property
    def bins(self) -> int:
        return self.n_fft // 2 + 1

    def get_end_padding(self, length: int) -> int:
        """Return the number of zeros to append for `pads_end`, and so that reflection padding is possible."""
        padding = max(self.hop_length - self.n_fft // 4, 0) if self.pads_end else 0
        # `max` would be evaluated once in an export, for the traced length.
        return cast(int, torch.sym_max(padding, self.bins - length))

    def get_window(self, device: torch.device) -> Tensor:
        return torch.from_numpy(_make_window(self.window_shape, self.n_fft)).to(device)

    def transform(self, waveform: Tensor) -> Tensor:
        """(..., samples) to complex (..., frames, bins)."""
        flat = F.pad(waveform.float().flatten(0, -2), (0, self.get_end_padding(waveform.shape[-1])))
        window = self.get_window(flat.device)
        spectrum = torch.stft(flat, self.n_fft, self.hop_length, window=window, return_complex=True)
        return spectrum.mT.unflatten(0, waveform.shape[:-1])


def overlap_add(frames: Tensor, hop: int, window: Tensor | None = None) -> Tensor:
    """(batch, frames, size) to (batch, samples), from the center of the first frame. Inverts an analysis `window`."""
    if window is None:
        waveform = _sum_overlaps(frames, hop)
    else:
        envelope = _sum_overlaps(window.square().expand(frames.shape[-2], -1), hop)
        waveform = _sum_overlaps(frames * window, hop) / envelope.clamp(min=_MIN_ENVELOPE)
    return waveform[..., frames.shape[-1] // 2 :]


def _sum_overlaps(frames: Tensor, hop: int) -> Tensor:
    segments = F.pad(frames, (0, -frames.shape[-1] % hop)).unflatten(-1, (-1, hop)).unbind(-2)
    total = frames.new_zeros(*frames.shape[:-2], frames.shape[-2] + len(segments) - 1, hop)
    for index, segment in enumerate(segments):
        total[..., index : index + frames.shape[-2], :] += segment
    return total.flatten(-2)


@cache
def _make_window(shape: str, size: int) -> np.ndarray:
    """Return an array, since a cached tensor would be tied to the inference or export mode that created it."""
    return WINDOW_SHAPES[shape](size).astype(np.float32)
