"""Causal removal of a DC offset, which costs a model several dB once it exceeds the signal."""

import numpy as np

LOOKAHEAD_SECONDS = 0.032
_TIME_CONSTANT_SECONDS = 0.5
# An offset below this fraction of the standard deviation is harmless, and is left in place.
_MIN_OFFSET_RATIO = 0.1
# Over less than this duration, a low-frequency tone has a significant mean too.
_MIN_AVERAGING_SECONDS = 0.03
# Bounds the growth of the exponential weights, and keeps the temporary arrays in the CPU cache.
_MAX_BLOCK_LENGTH = 8192


class DCOffsetFilter:
    """Subtracts each channel's moving average where it is significant. Other audio passes bit for bit.

    The output does not depend on how the input is split into blocks.

    Args:
        lookahead_seconds: The initial duration that is buffered, since an offset left in it would be a loud transient.
    """

    def __init__(self, sampling_rate: int, lookahead_seconds: float = LOOKAHEAD_SECONDS) -> None:
        self._sampling_rate = sampling_rate
        self._lookahead = max(int(lookahead_seconds * sampling_rate), 1)
        self._weights = np.exp(np.arange(1, _MAX_BLOCK_LENGTH + 1) / (_TIME_CONSTANT_SECONDS * sampling_rate))
        self._weight_sums = self._weights.cumsum()
        self._sum = self._energy = np.zeros((1, 1))
        self._count = 0.0
        self._buffer: np.ndarray | None = None

    def __call__(self, block: np.ndarray, is_last: bool = False) -> np.ndarray:
        """Filter `block`, shaped (channels, samples), and return the samples that are ready."""
        if self._buffer is not None:
            block, self._buffer = np.concatenate([self._buffer, block], 1), None
        length, is_first = block.shape[1], not self._count
        if is_first and length < self._lookahead and not is_last:
            self._buffer = block.copy()
            return block[:, :0]
        if not length:
            return block
        starts = range(0, length, _MAX_BLOCK_LENGTH)
        offsets = np.concatenate([self._estimate(block[:, start : start + _MAX_BLOCK_LENGTH]) for start in starts], 1)
        if is_first:
            offsets[:, : self._lookahead] = offsets[:, min(self._lookahead, length) - 1, None]
        return block - offsets

    def _estimate(self, block: np.ndarray) -> np.ndarray:
        """Return the offset to subtract at each sample of `block`."""
        weights = self._weights[: block.shape[1]]
        weighted, energy, count, decay = block * weights, self._energy, self._count, 1 / weights[-1]
        sums = self._sum + weighted.cumsum(1)
        self._sum, self._count = sums[:, -1:] * decay, (count + self._weight_sums[len(weights) - 1]) * decay
        self._energy = (energy + np.vecdot(weighted, block)[:, None]) * decay
        # The energy and the count only grow within a block, so this bound excludes a significant offset.
        if (sums * sums <= energy * (count * _MIN_OFFSET_RATIO**2 / (1 + _MIN_OFFSET_RATIO**2))).all():
            return np.zeros(block.shape, np.float32)
        counts = count + self._weight_sums[: len(weights)]
        mean = sums / counts
        variance = (energy + (weighted * block).cumsum(1)) / counts - mean**2
        ratio = _MIN_OFFSET_RATIO + (_MIN_AVERAGING_SECONDS * self._sampling_rate * weights / counts) ** 2
        threshold = ratio * np.sqrt(variance.clip(min=np.finfo(float).tiny))
        # The correction fades in between the threshold and twice the threshold: a step would click.
        return (mean * (abs(mean) / threshold - 1).clip(0, 1)).astype(np.float32)


def remove_dc_offset(samples: np.ndarray, sampling_rate: int) -> np.ndarray:
    """Apply `DCOffsetFilter` to a complete signal, shaped (channels, samples)."""
    return DCOffsetFilter(sampling_rate)(samples, is_last=True)
