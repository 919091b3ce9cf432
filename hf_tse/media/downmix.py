"""Downmixing to mono without losing the signal to a silent or polarity-inverted channel."""

import numpy as np

_SILENT_POWER_RATIO = 1e-3
_INVERTED_CORRELATION = -0.3
_CANCELING_CORRELATION = -0.98
_STREAMING_BLOCK_SAMPLES = 2**12


def _compute_weights(covariance: np.ndarray, is_streaming: bool) -> np.ndarray:
    """Return (..., channels) weights of a mean from a (..., channels, channels) `covariance`.

    Channels that oppose the first active one are inverted. A nearly silent channel does not count in the divisor but
    is still added: in a telephone call, it may hold the party who says little. Early in a stream there is little
    evidence, so with `is_streaming` a channel is inverted only while it nearly cancels the first.
    """
    power = covariance.diagonal(0, -2, -1).clip(min=0)
    is_active = power >= power.max(-1, keepdims=True) * _SILENT_POWER_RATIO
    first = is_active.argmax(-1, keepdims=True)
    first_power = np.take_along_axis(power, first, -1)
    if is_streaming:
        threshold = _CANCELING_CORRELATION * (first_power + power) / 2
    else:
        threshold = _INVERTED_CORRELATION * np.sqrt(first_power * power)
    is_inverted = is_active & (np.take_along_axis(covariance, first[..., None], -1)[..., 0] < threshold)
    return (np.where(is_inverted, -1, 1) / is_active.sum(-1, keepdims=True)).astype(np.float32)


class ChannelStatistics:
    """The peak, length and channel covariance of audio, accumulated over (channels, samples) blocks."""

    def __init__(self, channels: int) -> None:
        self.length = 0
        self._min, self._max = np.full(channels, np.inf), np.full(channels, -np.inf)
        self._sums = np.zeros(channels)
        self._products = np.zeros((channels, channels))

    def add_block(self, block: np.ndarray) -> None:
        self.length += block.shape[1]
        self._min = np.minimum(self._min, block.min(1, initial=np.inf))
        self._max = np.maximum(self._max, block.max(1, initial=-np.inf))
        self._sums += block.sum(1, np.float64)
        if len(block) > 1:
            block = block.astype(np.float64)
            self._products += block @ block.T

    @property
    def peak(self) -> float:
        mean = self._sums / max(self.length, 1)
        return float(np.maximum(self._max - mean, mean - self._min).max(initial=0))

    def compute_downmix_weights(self) -> np.ndarray:
        """Return weights shaped (1, channels)."""
        return _compute_weights(self._compute_covariance(), is_streaming=False)[None]

    def compute_regression(self, weights: np.ndarray) -> np.ndarray:
        """Return the (channels, 1) least-squares coefficient of each channel on the downmix with `weights`."""
        cross_covariance = self._compute_covariance() @ weights.T
        variance = (weights @ cross_covariance).item()
        return (cross_covariance / variance if variance > 0 else np.ones_like(cross_covariance)).astype(np.float32)

    def _compute_covariance(self) -> np.ndarray:
        return self._products - np.outer(self._sums, self._sums) / max(self.length, 1)


class StreamingDownmixer:
    """Weights each sample by the statistics of all samples up to it, so the chunk boundaries do not matter."""

    def __init__(self, channels: int) -> None:
        self._products = np.zeros((channels, channels))

    def __call__(self, chunk: np.ndarray) -> np.ndarray:
        """Downmix (channels, samples) to (1, samples)."""
        mono = np.empty((1, chunk.shape[1]), np.float32)
        for start in range(0, chunk.shape[1], _STREAMING_BLOCK_SAMPLES):
            block = chunk[:, start : start + _STREAMING_BLOCK_SAMPLES].T.astype(np.float64)
            products = self._products + (block[:, :, None] * block[:, None]).cumsum(0)
            self._products = products[-1]
            mono[0, start : start + len(block)] = (block * _compute_weights(products, is_streaming=True)).sum(1)
        return mono
