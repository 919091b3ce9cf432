"""The audio type, and its loading from every form in which users give audio."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import InputError
from .decoding import BLOCK_SAMPLES, AudioDecoder
from .downmix import ChannelStatistics
from .resampling import Resampler
from .samples import check_format, to_waveform
from .sources import format_source_name, get_content, is_file

_MAX_BUFFERED_SAMPLES = 2**22


def to_samples(seconds: float, sampling_rate: int) -> int:
    return round(seconds * sampling_rate)


@dataclass(eq=False)
class Audio:
    """Float32 `samples` shaped (channels, length), with a full scale of 1."""

    samples: np.ndarray
    sampling_rate: int

    @property
    def channels(self) -> int:
        return self.samples.shape[0]

    @property
    def length(self) -> int:
        return self.samples.shape[1]

    @property
    def seconds(self) -> float:
        return self.length / self.sampling_rate

    @property
    def peak(self) -> float:
        """The largest magnitude of any sample, after subtracting its channel's DC offset."""
        return self._statistics.peak

    @property
    def downmix_weights(self) -> np.ndarray:
        """The (1, channels) weights that `to_mono` applies."""
        return self._statistics.compute_downmix_weights()

    def compute_regression(self, weights: np.ndarray) -> np.ndarray:
        """Return the (channels, 1) factors with which the downmix by `weights` best approximates each channel."""
        return self._statistics.compute_regression(weights)

    @cached_property
    def _statistics(self) -> ChannelStatistics:
        statistics = ChannelStatistics(self.channels)
        for block in self.iter_blocks():
            statistics.add_block(block)
        return statistics

    def iter_blocks(self) -> Iterator[np.ndarray]:
        return (self.samples[:, start : start + BLOCK_SAMPLES] for start in range(0, self.length, BLOCK_SAMPLES))

    def select_channel(self, index: int | None) -> Audio:
        """Return channel `index`, or all channels if it is None."""
        if index is None:
            return self
        if not isinstance(index, int | np.integer) or not 0 <= index < self.channels:
            raise InputError(f"There is no channel {index!r}: the recording has {self.channels}, counted from 0.")
        return self._get_channel(index)

    def crop(self, start_seconds: float, end_seconds: float) -> Audio:
        start, end = (to_samples(seconds, self.sampling_rate) for seconds in (start_seconds, end_seconds))
        return Audio(self._read_samples(start, end), self.sampling_rate)

    def to_mono(self, reference: Audio | None = None) -> Audio:
        """Return the mean of the channels, corrected for silent and inverted ones.

        Args:
            reference: The mixture that contains this signal. With its weights, the result is the signal's
                contribution to the mixture's downmix.
        """
        if reference is None or reference.channels != self.channels:
            reference = self
        return self if self.channels == 1 else Audio(reference.downmix_weights @ self.samples, self.sampling_rate)

    def resample(self, sampling_rate: int, length: int | None = None) -> Audio:
        """Resample without delay. `length` overrides the rounded output length, as when restoring an original rate."""
        samples = self.samples.astype(np.float32, copy=False)
        return Audio(Resampler(self.sampling_rate, sampling_rate, self.channels)(samples, True, length), sampling_rate)

    def _get_channel(self, index: int) -> Audio:
        return Audio(self.samples[index : index + 1], self.sampling_rate)

    def _read_samples(self, start: int, end: int) -> np.ndarray:
        return self.samples[:, start:end]


class LongAudio(Audio):
    """Audio that is decoded on demand. Only `samples`, `to_mono` and `resample` load all of it into memory."""

    def __init__(self, decoder: AudioDecoder, sampling_rate: int, length: int, channel_range: range) -> None:
        self.sampling_rate = sampling_rate
        self._decoder, self._length, self._channel_range = decoder, length, channel_range
        self._rewind()

    def __repr__(self) -> str:
        return f"LongAudio({self._decoder.name})"

    @cached_property
    def samples(self) -> np.ndarray:  # type: ignore[override]
        return np.concatenate(list(self.iter_blocks()), 1)

    @property
    def channels(self) -> int:
        return len(self._channel_range)

    @property
    def length(self) -> int:
        return self._length

    def iter_blocks(self) -> Iterator[np.ndarray]:
        return _iter_verified_blocks(self._decoder, self._channel_range, self._length)

    def _get_channel(self, index: int) -> Audio:
        return LongAudio(self._decoder, self.sampling_rate, self._length, self._channel_range[index : index + 1])

    def _rewind(self) -> None:
        self._blocks, self._buffer, self._buffer_start = self.iter_blocks(), np.zeros((self.channels, 0), np.float32), 0

    def _read_samples(self, start: int, end: int) -> np.ndarray:
        """Seeking is inexact in compressed files, so decoding continues from the previous crop, or restarts."""
        if start < self._buffer_start:
            self._rewind()
        blocks, position = [self._buffer], self._buffer_start + self._buffer.shape[1]
        while position < min(end, self._length):
            if position <= start:
                blocks, self._buffer_start = [], position
            blocks.append(next(self._blocks))
            position += blocks[-1].shape[1]
        self._buffer = np.concatenate(blocks, 1)[:, start - self._buffer_start :]
        self._buffer_start = min(start, position)
        return self._buffer[:, : max(end - start, 0)]


def _iter_verified_blocks(decoder: AudioDecoder, channel_range: range, length: int) -> Iterator[np.ndarray]:
    for block, _ in decoder.iter_blocks():
        if (length := length - block.shape[1]) < 0:
            break
        yield block[channel_range.start : channel_range.stop]
    if length:
        raise InputError(f"{decoder.name} changed while it was being read.")


def load_audio(source: Any, role: str = "audio", sampling_rate: int | None = None) -> Audio:
    """Load audio from a path, bytes, a file object, an array, a `datasets` value or an earlier result.

    Args:
        role: The name of `source` in error messages.
        sampling_rate: The rate of a bare array.
    """
    return open_audio(source, role, sampling_rate, max_buffered_samples=np.inf)


def open_audio(source: Any, role: str, sampling_rate: Any = None, max_buffered_samples: float | None = None) -> Audio:
    """Like `load_audio`, but a file of more than `max_buffered_samples` is only validated, and decoded on demand."""
    source = resolve_audio(source, role, sampling_rate)
    return source if isinstance(source, Audio) else scan_audio(source, max_buffered_samples)


def resolve_audio(source: Any, role: str, sampling_rate: Any = None) -> Audio | AudioDecoder:
    """Return the validated samples of `source`, or a decoder if it is a file. Nothing is decoded yet."""
    if isinstance(source, Audio):
        return source
    name = format_source_name(source, role)
    if isinstance(source, Mapping):
        source, sampling_rate = get_content(source), source.get("sampling_rate") or sampling_rate
        if source is None:
            raise InputError(f"{name} is a dict without `array`, `audio`, `bytes` or `path`.")
        if isinstance(source, Mapping):
            return resolve_audio(source, role, sampling_rate)
    if hasattr(source, "get_all_samples"):
        decoded = source.get_all_samples()
        source, sampling_rate = decoded.data, decoded.sample_rate
    if is_file(source):
        return AudioDecoder(source, name)
    samples = to_waveform(source, name)
    if samples.size == 0:
        raise InputError(f"{name} is empty: it has no samples.")
    check_format(len(samples), sampling_rate, name)
    return Audio(samples, int(sampling_rate))


def scan_audio(decoder: AudioDecoder, max_buffered_samples: float | None = None) -> Audio:
    """Decode the file once, and keep its samples unless there are more than `max_buffered_samples`."""
    statistics, blocks = None, []
    limit = max_buffered_samples or _MAX_BUFFERED_SAMPLES
    for block, sampling_rate in decoder.iter_blocks():  # noqa: B007
        statistics = statistics or ChannelStatistics(len(block))
        statistics.add_block(block)
        blocks.append(block)
        if statistics.length * len(block) > limit:
            blocks.clear()
    if statistics is None:
        raise InputError(f"{decoder.name} is empty: it has no samples.")
    if blocks:
        audio = Audio(np.concatenate(blocks, 1), sampling_rate)
    else:
        audio = LongAudio(decoder, sampling_rate, statistics.length, range(len(block)))
    audio._statistics = statistics
    return audio
