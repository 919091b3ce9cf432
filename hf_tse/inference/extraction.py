"""The signal processing before and after the model, block by block, for recordings and streams alike."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Self

import numpy as np

from ..configuration_tse import TSEConfig
from ..errors import InputError
from ..media.audio import Audio
from ..media.dc_offset import LOOKAHEAD_SECONDS, DCOffsetFilter
from ..media.downmix import StreamingDownmixer
from ..media.resampling import Resampler, get_resampled_length
from ..pretrained import suggest_bundled_model
from .assignment import Assignment
from .chunking import Chunk, StreamChunker, WindowChunker, get_streaming_error
from .rendering import SampleQueue

# Far from the training levels, the epsilons in a model's normalization layers affect its output.
_NORMAL_PEAK_RANGE = (0.01, 4)
_NORMALIZED_PEAK = 0.5
_MIN_PEAK = 1e-20
_LOUDNESS_SECONDS = 0.1


class BlockProcessor:
    """Converts blocks of a mixture to chunks with `split`, and joins the chunks' estimates with `merge`.

    Args:
        sampling_rate, channels: Of the mixture.
        downmix: Maps a block to mono. None passes all channels to the model.
        scale: Multiplies the model's input. `output_gains` reverts it.
        is_streaming: Whether `merge` applies the running estimate of a fitted gain, instead of `output_gains`.
        assignment: Decides where each chunk's estimate is replaced by the mixture or by silence.
    """

    def __init__(
        self,
        config: TSEConfig,
        chunker: WindowChunker | StreamChunker,
        sampling_rate: int,
        channels: int,
        downmix: Callable[[np.ndarray], np.ndarray] | None,
        scale: float = 1.0,
        is_streaming: bool = False,
        assignment: Assignment | None = None,
    ) -> None:
        self.channels, self.input_length, self._config, self._assignment = channels, 0, config, assignment
        self._chunker, self._downmix, self._scale, self._is_streaming = chunker, downmix, scale, is_streaming
        model_channels = 1 if downmix else channels
        _check_channels(config, model_channels)
        # A causal model gets the filters of its stream, so that offline and streamed results are equal.
        is_causal = config.separator.causal
        latency = StreamChunker(config).latency / config.sampling_rate if is_causal else np.inf
        self._dc_filter = DCOffsetFilter(sampling_rate, min(LOOKAHEAD_SECONDS, latency))
        self._input_resampler = Resampler(sampling_rate, config.sampling_rate, model_channels, is_causal)
        self._reference = SampleQueue(1)
        fits_gain = config.output_gain is None and assignment is None
        self._gain_estimator = GainEstimator(config.sampling_rate) if fits_gain else None

    @classmethod
    def from_recording(
        cls, config: TSEConfig, mixture: Audio, keeps_channels: bool, window_length: int, assignment: Assignment | None
    ) -> Self:
        """Use overlapping windows, or a streaming cache if the model can stream and `mixture` exceeds one window."""
        length = get_resampled_length(mixture.length, mixture.sampling_rate, config.sampling_rate)
        uses_cache = length > window_length and not get_streaming_error(config) and assignment is None
        chunker = StreamChunker(config) if uses_cache else WindowChunker(config, length, window_length)
        downmix = None if keeps_channels or mixture.channels == 1 else mixture.downmix_weights.__matmul__
        # A stream cannot know its peak, so a causal model's input is never normalized.
        peak, (low, high) = mixture.peak, _NORMAL_PEAK_RANGE
        scale = 1.0 if config.separator.causal or peak < _MIN_PEAK or low <= peak <= high else _NORMALIZED_PEAK / peak
        return cls(config, chunker, mixture.sampling_rate, mixture.channels, downmix, scale, assignment=assignment)

    @classmethod
    def from_stream(cls, config: TSEConfig, first_block: Audio, keeps_channels: bool, chunker: StreamChunker) -> Self:
        channels = first_block.channels
        downmix = None if keeps_channels or channels == 1 else StreamingDownmixer(channels)
        return cls(config, chunker, first_block.sampling_rate, channels, downmix, is_streaming=True)

    @property
    def output_gains(self) -> np.ndarray:
        """The (2, 1) factors that bring the joined outputs of `merge` to the level of the recording."""
        gain = 1.0 if self._gain_estimator is None else self._gain_estimator.gain
        return np.array([[1 / self._scale], [gain / self._scale]], np.float32)

    def split(self, audio: Audio | None, is_last: bool) -> Iterator[Chunk]:
        """Decode the next part of the mixture, if any, and yield the chunks that it completes."""
        for block in () if audio is None else audio.iter_blocks():
            self.input_length += block.shape[1]
            yield from self._split_block(self._downmix(block) if self._downmix else block, False)
        if is_last:
            yield from self._split_block(np.zeros((1 if self._downmix else self.channels, 0), np.float32), True)

    def _split_block(self, block: np.ndarray, is_last: bool) -> Iterator[Chunk]:
        block = (self._dc_filter(block, is_last) * self._scale).astype(np.float32, copy=False)
        block = self._input_resampler(block, is_last)
        self._reference.write(block[:1])
        if self._gain_estimator is not None:
            self._gain_estimator.add_mixture(block[0])
        return self._chunker.split(block, is_last)

    def needs_estimate(self, chunk: Chunk) -> bool:
        """Return whether the model has to run on `chunk`."""
        start, end = np.array([chunk.start, chunk.start + chunk.waveform.shape[1]]) / self._config.sampling_rate
        return self._assignment is None or self._assignment.needs_separator(start, end)

    def merge(self, chunk: Chunk, estimate: np.ndarray | None) -> np.ndarray:
        """Add the `estimate` for the next `chunk`, shaped (samples,), or None if it does not need one.

        Returns:
            The final samples of the model's reference channel and of the estimate, as (2, samples) at the model's rate.
        """
        if estimate is not None and not np.isfinite(estimate).all():
            raise InputError("The model's output is not finite: its weights are invalid, or the input is far too loud.")
        if self._assignment is not None:
            rate, fits_gain = self._config.sampling_rate, self._config.output_gain is None
            estimate = self._assignment.apply(
                chunk.waveform[0], estimate, chunk.start / rate, rate, fits_gain=fits_gain
            )
        # `overlap_add` works in place, and `apply` may return the chunk's own samples.
        estimate = self._chunker.overlap_add(np.array(estimate, np.float32), chunk.is_last)
        if self._gain_estimator is not None:
            gains = self._gain_estimator.update(estimate)
            estimate = estimate * gains if self._is_streaming else estimate
        return np.concatenate([self._reference.read(len(estimate)), estimate[None]])


def _check_channels(config: TSEConfig, channels: int) -> None:
    try:
        config.separator.check_channels(channels)
    except InputError as error:
        suggestion = suggest_bundled_model(lambda saved: not saved["separator_config"].get("num_beamforming_passes"))
        raise InputError(f"{error}{suggestion}") from None


class GainEstimator:
    """Fits the gain of a model with an arbitrary output level to the mixture, by weighted least squares.

    Each sample is weighted by the local power of the estimate. Otherwise the leakage in long pauses, which correlates
    with the interferer, would raise the gain.

    Attributes:
        gain: The fit to all samples so far.
    """

    def __init__(self, sampling_rate: int) -> None:
        self.gain = 1.0
        self._state = create_gain_state(sampling_rate)
        self._mixture = np.zeros(0, np.float32)

    def add_mixture(self, mixture: np.ndarray) -> None:
        self._mixture = np.concatenate([self._mixture, mixture])

    def update(self, estimate: np.ndarray) -> np.ndarray:
        """Return the running gain at each of the next samples of `estimate`, independently of block boundaries."""
        if not len(estimate):
            return estimate
        mixture, self._mixture = np.split(self._mixture, [len(estimate)])
        gains, self._state = compute_running_gains(np, estimate.astype(np.float64), mixture, self._state)
        self.gain = float(gains[-1])
        return gains.astype(np.float32)


def create_gain_state(sampling_rate: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the initial `state` of `compute_running_gains`."""
    return np.zeros(round(_LOUDNESS_SECONDS * sampling_rate)), np.zeros((2, 1))


def compute_running_gains(xp: ModuleType, estimate: Any, mixture: Any, state: tuple) -> tuple[Any, tuple]:
    """Return the gain at each float64 sample, and the next state. `xp` is numpy, or torch for an exported graph."""
    recent_power, sums = state
    window_length = len(recent_power)
    power = xp.concatenate([recent_power, estimate**2])
    energy = power.cumsum(0)
    weighted = (energy[window_length:] - energy[:-window_length]) * estimate
    sums = sums + (weighted * xp.stack([mixture, estimate])).cumsum(1)
    return sums[0] / xp.where(sums[1] > 0, sums[1], 1.0), (power[-window_length:], sums[:, -1:])
