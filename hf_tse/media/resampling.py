"""Block-wise resampling whose result does not depend on the block boundaries."""

import math
from functools import lru_cache

import numpy as np
import soxr

# In samples at the lower rate.
_FILTER_HALF_LENGTH = 100
_MAX_MATRIX_SIZE = 2**20


def get_resampled_length(length: int, from_rate: int, to_rate: int) -> int:
    return max((2 * length * to_rate + from_rate) // (2 * from_rate), min(length, 1))


@lru_cache(8)
def _compute_filter_matrix(from_rate: int, to_rate: int) -> np.ndarray | None:
    """Return soxr's response to each input sample of a common period of both rates, over three periods.

    The shape is (input_period, 3 * output_period). The result is None if the common period is too long.
    """
    divisor = math.gcd(from_rate, to_rate)
    repeats = math.ceil(_FILTER_HALF_LENGTH * divisor / min(from_rate, to_rate))
    input_period, output_period = from_rate // divisor * repeats, to_rate // divisor * repeats
    if input_period * max(input_period, output_period) > _MAX_MATRIX_SIZE:
        return None
    response = soxr.resample(np.eye(3 * input_period, input_period, -input_period), from_rate, to_rate).T
    lags = np.arange(-output_period, 2 * output_period) / to_rate - np.arange(input_period)[:, None] / from_rate
    return np.where(abs(lags) * min(from_rate, to_rate) < _FILTER_HALF_LENGTH, response, 0)


class _LowLatencyStream:
    """Applies soxr's filter as a matrix product. soxr's own stream emits bursts, with a latency of up to 0.1 s."""

    def __init__(self, matrix: np.ndarray, channels: int) -> None:
        self._matrix = matrix
        self._input_period, self._output_period = len(matrix), matrix.shape[1] // 3
        self._lookahead = math.ceil(_FILTER_HALF_LENGTH * max(self._output_period / self._input_period, 1))
        self._input_length = self._output_length = 0
        # Partial outputs, starting at the previous period. In float32 the rounding error would depend on the chunk
        # boundaries, and that error is all that a model receives above the input's Nyquist frequency.
        self._sums = np.zeros((channels, 3, self._output_period))

    def resample_chunk(self, samples: np.ndarray, is_last: bool) -> np.ndarray:
        """Resample (samples, channels), like `soxr.ResampleStream`."""
        input_period, output_period = self._input_period, self._output_period
        period_index, offset = divmod(self._input_length, input_period)
        period_count, channels = (offset + len(samples)) // input_period, samples.shape[1]
        padded = np.zeros((channels, (period_count + 1) * input_period))
        padded[:, offset : offset + len(samples)] = samples.T
        responses = (padded.reshape(-1, input_period) @ self._matrix).reshape(channels, -1, 3, output_period)
        sums = np.concatenate([self._sums, np.zeros((channels, period_count, output_period))], 1)
        for index in range(3):
            sums[:, index : index + period_count + 1] += responses[:, :, index]
        self._sums, self._input_length = sums[:, period_count:], self._input_length + len(samples)
        origin, start = (period_index - 1) * output_period, self._output_length
        end = self._input_length * output_period // input_period + (self._lookahead if is_last else -self._lookahead)
        self._output_length = max(end, start)
        return sums.reshape(channels, -1)[:, start - origin : self._output_length - origin].T.astype(np.float32)


class Resampler:
    """Resamples float32 (channels, samples) blocks. The output has latency but no time shift.

    Args:
        is_streaming: Minimize the latency, at some cost in speed.

    Attributes:
        input_length: The number of samples received so far.
    """

    def __init__(self, from_rate: int, to_rate: int, channels: int = 1, is_streaming: bool = False) -> None:
        self.input_length = self._output_length = 0
        self._rates = from_rate, to_rate
        self._stream: _LowLatencyStream | soxr.ResampleStream | None = None
        if from_rate != to_rate and is_streaming and (matrix := _compute_filter_matrix(from_rate, to_rate)) is not None:
            self._stream = _LowLatencyStream(matrix, channels)
        elif from_rate != to_rate:
            self._stream = soxr.ResampleStream(from_rate, to_rate, channels)

    def __call__(self, block: np.ndarray, is_last: bool = False, length: int | None = None) -> np.ndarray:
        """Resample `block`. With `is_last`, `length` overrides the rounded total length of the output."""
        self.input_length += block.shape[1]
        if self._stream is not None:
            block = self._stream.resample_chunk(np.ascontiguousarray(block.T), is_last).T
        if is_last:
            length = get_resampled_length(self.input_length, *self._rates) if length is None else length
            padding = length - self._output_length - block.shape[1]
            block = np.pad(block, ((0, 0), (0, padding))) if padding > 0 else block[:, : length - self._output_length]
        self._output_length += block.shape[1]
        return block


def get_resampling_latency(from_rate: int, to_rate: int) -> float:
    """Return the maximum latency of a streaming `Resampler`, in seconds."""
    if from_rate == to_rate:
        return 0.0
    if _compute_filter_matrix(from_rate, to_rate) is not None:
        return (_FILTER_HALF_LENGTH + 2) / min(from_rate, to_rate)
    # soxr does not report the length of its bursts, so it is measured.
    resampler, block = Resampler(from_rate, to_rate), np.zeros((1, from_rate // 1000), np.float32)
    output_length, latency = 0, 0.0
    for _ in range(2000):
        latency = max(latency, (resampler.input_length + block.shape[1]) / from_rate - output_length / to_rate)
        output_length += resampler(block).shape[1]
    return latency
