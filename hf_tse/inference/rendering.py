"""Applies the estimate, which is mono and at the model's rate, to all channels and frequencies of the recording.

With the model's input `m` and the estimate `s` at the output rate, channel `x` becomes `p * s + G * (x - p * m)`. `p`
is the regression coefficient of `x` on `m`, and `G` is the Wiener gain of `s` in `m`. The gain thus applies only to
what the model did not receive. The estimate keeps its phase, and `s == m` gives `x` exactly.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..media.audio import Audio
from ..media.dc_offset import DCOffsetFilter
from ..media.resampling import Resampler, get_resampled_length

_HOP_SECONDS = 0.016
# In fractions of the Nyquist frequency: 5 to 7.5 kHz at 16 kHz. Its gain applies to all higher frequencies.
_TOP_BAND = (0.625, 0.9375)


class Renderer:
    """Produces the output of one recording, in constant memory.

    Args:
        reference_weights: The (1, channels) weights that give the signal which the estimate is a part of.
        model_rate, output_rate: The sampling rates of the estimate and of the output.
        keep_channels: Whether the output has the channels of `mixture`, or only the reference signal.
        remove: Whether to output the mixture minus the target.
        is_streaming: Whether a mono output must equal that of a stream, which has nothing above the model's band.

    Attributes:
        channels, length, output_rate: Of the output.
    """

    def __init__(
        self,
        mixture: Audio,
        reference_weights: np.ndarray,
        model_rate: int,
        output_rate: int,
        keep_channels: bool = False,
        remove: bool = False,
        is_streaming: bool = False,
    ) -> None:
        self.channels = mixture.channels if keep_channels else 1
        self.length = get_resampled_length(mixture.length, mixture.sampling_rate, output_rate)
        self._mixture, self._weights, self._remove, self._is_streaming = (
            mixture,
            reference_weights,
            remove,
            is_streaming,
        )
        self._model_rate, self.output_rate = model_rate, output_rate

    def render(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Map (2, samples) `blocks` of the model's input and the estimate to (channels, samples) output blocks."""
        signals = _resample_blocks(
            blocks, Resampler(self._model_rate, self.output_rate, 2, self._is_streaming), self.length
        )
        needs_gain = self.channels > 1 or not (self._is_streaming or self.output_rate == self._model_rate)
        if not needs_gain and not self._remove:
            yield from (block[1:] for block in signals)
            return
        original, pending = SampleQueue(self.channels, self._iter_original()), SampleQueue(2 * self.channels)
        coefficients = self._mixture.compute_regression(self._weights) if self.channels > 1 else np.float32(1)
        bandwidth = min(self._mixture.sampling_rate, self._model_rate, self.output_rate) / 2
        gain, dc_filter = _SpectralGain(self.output_rate, self.channels, bandwidth), DCOffsetFilter(self.output_rate)
        # The filters delay their outputs, so their other operands wait in queues.
        unfiltered, remaining = SampleQueue(2), self.length
        for block in signals:
            remaining -= block.shape[1]
            samples, target = original.read(block.shape[1]), coefficients * block[1:]
            if needs_gain:
                pending.write(np.concatenate([samples, target]))
                unfiltered.write(block)
                centered = dc_filter(samples, not remaining)
                block = unfiltered.read(centered.shape[1])
                residual = gain(block, centered - coefficients * block[:1], not remaining)
                samples, target = np.split(pending.read(residual.shape[1]), 2)
                target = target + residual
            yield samples - target if self._remove else target

    def _iter_original(self) -> Iterator[np.ndarray]:
        blocks = self._mixture.iter_blocks()
        if self.channels < self._mixture.channels:
            blocks = (self._weights @ block for block in blocks)
        resampler = Resampler(self._mixture.sampling_rate, self.output_rate, self.channels)
        return _resample_blocks(blocks, resampler, self.length)


def _resample_blocks(blocks: Iterable[np.ndarray], resampler: Resampler, length: int) -> Iterator[np.ndarray]:
    """Yield non-empty blocks with `length` samples in total."""
    remaining = length
    for block in blocks:
        # Downsampling rounds the length, so upsampling can exceed the original one.
        if (resampled := resampler(block)[:, :remaining]).size:
            remaining -= resampled.shape[1]
            yield resampled
    if remaining:
        yield resampler(block[:, :0], True, length)


class SampleQueue:
    """A first-in, first-out queue of (channels, samples) blocks. It refills itself from `source`, if any."""

    def __init__(self, channels: int, source: Iterable[np.ndarray] = ()) -> None:
        self._samples, self._source = np.zeros((channels, 0), np.float32), iter(source)

    def write(self, block: np.ndarray) -> None:
        self._samples = np.concatenate([self._samples, block], 1)

    def read(self, count: int) -> np.ndarray:
        while self._samples.shape[1] < count:
            self.write(next(self._source))
        block, self._samples = np.split(self._samples, [count], 1)
        return block


class _SpectralGain:
    """A block-wise STFT filter with 50% overlap. Its output has latency but no time shift.

    Args:
        bandwidth: The frequency in Hz above which the model's signals are empty.
    """

    def __init__(self, sampling_rate: int, channels: int, bandwidth: float) -> None:
        # A multiple of 16 keeps the FFT fast.
        self._hop = hop = round(_HOP_SECONDS * sampling_rate / 16) * 16
        self._window = np.sin(np.pi * (np.arange(2 * hop, dtype=np.float32) + 0.5) / (2 * hop))
        self._top_band = slice(*(round(fraction * bandwidth * 2 * hop / sampling_rate) for fraction in _TOP_BAND))
        self._buffer, self._tail = np.zeros((2 + channels, hop), np.float32), np.zeros((channels, 1, hop), np.float32)
        self._padding = hop

    def __call__(self, signals: np.ndarray, residual: np.ndarray, is_last: bool) -> np.ndarray:
        """Filter `residual`, shaped (channels, samples), by the gain of `signals`: the model's input and estimate."""
        hop, samples = self._hop, np.concatenate([self._buffer, np.concatenate([signals, residual])], 1)
        length = samples.shape[1] if is_last else (samples.shape[1] // hop - 1) * hop
        self._buffer = samples[:, length:]
        if not length:
            return residual[:, :0]
        if is_last:
            samples = np.pad(samples, ((0, 0), (0, hop + -length % hop)))
        spectra = np.fft.rfft(sliding_window_view(samples, 2 * hop, 1)[:, ::hop] * self._window)
        frames = np.fft.irfft(spectra[2:] * self._compute_gain(*spectra[:2])) * self._window
        tails = np.concatenate([self._tail, frames[..., hop:]], 1)
        output = (frames[..., :hop] + tails[:, :-1]).reshape(len(frames), -1)[:, self._padding : length]
        self._tail, self._padding = tails[:, -1:], 0
        return output

    def _compute_gain(self, mixture: np.ndarray, estimate: np.ndarray) -> np.ndarray:
        """Return gains from 0 to 1 for spectra shaped (frames, bins)."""
        powers = np.square(np.abs([estimate, mixture - estimate]), dtype=np.float64)
        powers[..., self._top_band.stop :] = powers[..., self._top_band].sum(-1, keepdims=True)
        return (powers[0] / powers.sum(0).clip(min=np.finfo(float).tiny)).astype(np.float32)
