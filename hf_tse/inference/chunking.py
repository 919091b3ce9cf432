"""Splits audio at the model's rate into chunks, and joins the model's outputs."""

import math
from collections.abc import Iterator
from numbers import Real
from typing import NamedTuple

import numpy as np

from ..conditioning import StreamingState
from ..configuration_tse import TSEConfig
from ..errors import InputError
from ..layers import StreamingCache

_MIN_WINDOW_SECONDS = 0.5
_DEFAULT_WINDOW_RANGE_SECONDS = (6, 20)
# A separator's memory is proportional to the activations of one layer. The paper's BSRNN has this many in 20 s.
_MAX_LAYER_ACTIVATIONS = 10_240_000
_MAX_OVERLAP_SECONDS = 2
# Limits the extra work for overlaps to 25%.
_MIN_WINDOW_TO_OVERLAP_RATIO = 5


class Chunk(NamedTuple):
    """The audio for one forward pass.

    Attributes:
        waveform: (channels, samples). With a `streaming_state`, it includes the context on both sides.
        start: The position of the chunk in the mixture, in samples.
    """

    waveform: np.ndarray
    start: int
    is_last: bool
    streaming_state: StreamingState | None = None


def get_window_length(config: TSEConfig, window_seconds: float | None = None) -> int:
    """Return the maximum number of samples in a window: `window_seconds`, or a default that suits the separator."""
    if window_seconds is None:
        minimum, maximum = (seconds * config.sampling_rate for seconds in _DEFAULT_WINDOW_RANGE_SECONDS)
        if config.separator.enrolls_estimates:
            # It treats the residual of a window as one speaker, which holds less often in longer windows.
            return minimum
        activations_per_sample = max(site.bands * site.width / site.hop for site in config.separator.sites.values())
        return round(np.clip(_MAX_LAYER_ACTIVATIONS / activations_per_sample, minimum, maximum))
    if not isinstance(window_seconds, Real) or not _MIN_WINDOW_SECONDS <= float(window_seconds) < math.inf:
        raise InputError(
            f"`window_seconds` must be a finite number, {_MIN_WINDOW_SECONDS} or more. Got {window_seconds!r}."
        )
    return round(min(window_seconds * config.sampling_rate, 2**62))


class WindowChunker:
    """Splits `length` samples into overlapping windows of nearly equal size, aligned to the STFT frames.

    No window exceeds `window_length` by more than one hop.
    """

    def __init__(self, config: TSEConfig, length: int, window_length: int) -> None:
        hop = config.separator.grid.hop_length
        overlap = min(window_length // _MIN_WINDOW_TO_OVERLAP_RATIO, _MAX_OVERLAP_SECONDS * config.sampling_rate)
        self._overlap = overlap = max(overlap // hop, 1) * hop
        count = 1 if length <= window_length else math.ceil((length - overlap) / (window_length - overlap))
        self._starts = [(length - overlap) * index // count // hop * hop for index in range(count)]
        self._index = self._input_length = 0
        self._buffer: list[np.ndarray] = []
        self._tail: np.ndarray | None = None

    def split(self, block: np.ndarray, is_last: bool) -> Iterator[Chunk]:
        """Yield the windows that `block`, shaped (channels, samples), completes."""
        self._buffer.append(block)
        self._input_length += block.shape[1]
        while self._index + 1 < len(self._starts):
            start, next_start = self._starts[self._index : self._index + 2]
            if next_start + self._overlap > self._input_length:
                break
            samples = np.concatenate(self._buffer, 1)
            self._buffer = [samples[:, next_start - start :]]
            self._index += 1
            yield Chunk(samples[:, : next_start + self._overlap - start], start, False)
        if is_last:
            yield Chunk(np.concatenate(self._buffer, 1), self._starts[-1], True)

    def overlap_add(self, estimate: np.ndarray, is_last: bool) -> np.ndarray:
        """Crossfade the next window's `estimate` with the previous one in place, and return the final samples."""
        overlap = self._overlap
        if self._tail is not None:
            # The edges of a window lack context, so only the middle half of the overlap is crossfaded.
            fade = np.sin(np.pi / 2 * np.linspace(-0.5, 1.5, overlap, dtype=np.float32).clip(0, 1)) ** 2
            estimate[:overlap] = self._tail + fade * (estimate[:overlap] - self._tail)
        self._tail = estimate[-overlap:]
        return estimate if is_last else estimate[:-overlap]


def get_framing(config: TSEConfig) -> tuple[int, int]:
    """Return the hop length and the frame length of the separator, in samples."""
    separator = config.separator
    if not separator.time_domain:
        return separator.hop_length, separator.n_fft
    hop = min(site.hop for site in separator.sites.values())
    return hop, 2 * hop


def get_streaming_error(config: TSEConfig) -> str | None:
    """Return the reason why the model cannot stream, or None if it can."""
    name = config.separator.get_component_name()
    if not config.separator.causal:
        return f"its separator {name!r} is not causal, so each sample of its output depends on later audio"
    if config.separator.lookahead > get_framing(config)[1]:
        return f"its separator {name!r} reads {config.separator.lookahead} samples ahead, beyond its current frame"
    return None


class StreamChunker:
    """Splits a causal model's input into chunks of complete frames that share a streaming cache.

    Attributes:
        start: The position of the next chunk, in samples.
        step: Every chunk but the last has a multiple of this length.
        left_context, right_context: The samples before and after a chunk that its frames cover.
        lookahead_frames: The STFT frames after a chunk that the cues read.
        latency: The maximum number of samples by which the output lags the input.
    """

    def __init__(self, config: TSEConfig) -> None:
        stft, specs = config.separator.grid, config.feature_specs.values()
        hop, frame_length = get_framing(config)
        self.lookahead_frames = math.ceil(max(spec.lookahead or 0 for spec in specs) / stft.hop_length)
        self.step, self.right_context = hop, frame_length // 2 - hop
        if self.lookahead_frames or any(spec.granularity == "map" for spec in specs):
            self.step = math.lcm(hop, stft.hop_length)
            self.right_context = stft.n_fft // 2 + (self.lookahead_frames - 1) * stft.hop_length
        self.left_context = math.ceil(max(stft.bins, frame_length // 2) / self.step) * self.step
        self.latency = self.step + self.right_context + frame_length // 2
        self.start = 0
        self._buffer: list[np.ndarray] = []
        self._cache: StreamingCache = {}

    def split(self, block: np.ndarray, is_last: bool) -> Iterator[Chunk]:
        """Yield the chunk that `block`, shaped (channels, samples), completes, if any."""
        samples = np.concatenate([*self._buffer, block], 1)
        start, left_context = self.start, min(self.left_context, self.start)
        length = samples.shape[1] - left_context
        if not is_last:
            length = max(length - self.right_context, 0) // self.step * self.step
        self.start += length
        self._buffer = [samples[:, max(left_context + length - self.left_context, 0) :]]
        if length or is_last:
            state = StreamingState(self._cache, left_context, length, self.lookahead_frames, is_last)
            yield Chunk(samples, start, is_last, state)

    def overlap_add(self, estimate: np.ndarray, is_last: bool) -> np.ndarray:
        """Return `estimate`: the model overlap-adds its frames across chunks through the cache."""
        return estimate
