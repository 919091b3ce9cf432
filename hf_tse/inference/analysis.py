"""The measurements behind diarization: frame levels, energy-based speech detection and window embeddings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, pairwise
from typing import NamedTuple, Self

import numpy as np
from scipy.ndimage import convolve1d

from ..media.audio import Audio
from ..media.resampling import Resampler
from ..pretrained import list_bundled_models
from .speaker_model import SAMPLING_RATE, SpeakerModel

FRAME_RATE = 50
FRAME_LENGTH = SAMPLING_RATE // FRAME_RATE
MIN_POWER = 1e-20

_WINDOW_FRAMES = 75
_MIN_WINDOW_FRAMES = 20
# Windows are embedded at multiples of this length, so that they can be batched without padding.
_LENGTH_STEP_FRAMES = 10
_WINDOWS_PER_BATCH = 96
_MIN_PAUSE_FRAMES = 12
_MIN_SPEECH_FRAMES = 8
# 150 Hz to 4 kHz.
_SPEECH_BINS = slice(3, 80)
# 4.5 to 7.5 kHz.
_WIDEBAND_BINS = slice(90, 150)
_NARROWBAND_LOSS_DB = 45
_SPEECH_RANGE_DB = 30
_NOISE_MARGIN_DB = 8
# The prior of `Centroid.consistency`, with the weight of one pair of windows.
_PRIOR_CONSISTENCY = 0.5
_MIN_CONSISTENCY = 0.2

type ProgressCallback = Callable[[float], object]


class Centroid(NamedTuple):
    """The mean of a set of embeddings.

    Attributes:
        consistency: The mean cosine between different embeddings of the set. It estimates the squared norm that
            `mean` would have without the noise of short windows.
    """

    mean: np.ndarray
    consistency: float

    def compute_similarity(self, other: Centroid) -> float:
        """Return the cosine corrected for attenuation: near 1 for one voice, however noisy the embeddings are."""
        return float(self.mean @ other.mean / np.sqrt(self.consistency * other.consistency))


@dataclass(frozen=True)
class Windows:
    """Embedded ranges of a recording.

    Attributes:
        bounds: (count, 2) start and end frames.
        embeddings: (count, size), of unit norm.
    """

    bounds: np.ndarray
    embeddings: np.ndarray

    def __len__(self) -> int:
        return len(self.bounds)

    def __getitem__(self, index: np.ndarray | slice) -> Windows:
        return Windows(self.bounds[index], self.embeddings[index])

    @property
    def lengths(self) -> np.ndarray:
        return self.bounds[:, 1] - self.bounds[:, 0]

    @property
    def weights(self) -> np.ndarray:
        return (self.lengths / _WINDOW_FRAMES).astype(np.float32)

    def compute_centroid(self) -> Centroid:
        weights = self.weights
        total, squares = weights @ self.embeddings, weights @ weights
        consistency = (total @ total - squares + _PRIOR_CONSISTENCY) / (weights.sum() ** 2 - squares + 1)
        return Centroid(total / weights.sum(), max(float(consistency), _MIN_CONSISTENCY))

    def compute_coverage(self, mask: np.ndarray) -> np.ndarray:
        """Return the fraction of each window's frames that are True in `mask`."""
        counts = np.concatenate([[0], mask.cumsum()])
        return (counts[self.bounds[:, 1]] - counts[self.bounds[:, 0]]) / self.lengths


@dataclass(eq=False)
class Analysis:
    """The measurements of a recording that do not depend on its speakers.

    Attributes:
        levels: The level of each frame, in dB.
        spectrum: The mean power spectrum of the frames.
    """

    audio: Audio
    speaker_model: SpeakerModel
    levels: np.ndarray
    spectrum: np.ndarray

    @classmethod
    def from_audio(cls, audio: Audio, speaker_model: SpeakerModel) -> Self:
        resampler, remainder = Resampler(audio.sampling_rate, SAMPLING_RATE), np.zeros(0, np.float32)
        powers, spectrum = [], np.zeros(FRAME_LENGTH // 2 + 1)
        for block in audio.iter_blocks():
            is_last = resampler.input_length + block.shape[1] == audio.length
            mono = Audio(block, audio.sampling_rate).to_mono(audio).samples.astype(np.float32, copy=False)
            samples = np.concatenate([remainder, resampler(mono, is_last)[0]])
            if is_last:
                samples = np.pad(samples, (0, -len(samples) % FRAME_LENGTH if len(samples) else FRAME_LENGTH))
            samples, remainder = np.split(samples, [len(samples) // FRAME_LENGTH * FRAME_LENGTH])
            spectra = compute_power_spectra(samples)
            powers.append(spectra[:, _SPEECH_BINS].sum(1))
            spectrum += spectra.sum(0)
        levels = 10 * np.log10(convolve1d(np.concatenate(powers), np.ones(3) / 3).clip(MIN_POWER))
        return cls(audio, speaker_model, levels.astype(np.float32), spectrum / len(levels))

    @cached_property
    def level_range(self) -> tuple[float, float]:
        """The levels of the background and of loud speech."""
        floor = np.percentile(self.levels, 5)
        active = self.levels[self.levels > max(floor + _NOISE_MARGIN_DB, self.levels.max() - 2 * _SPEECH_RANGE_DB)]
        return float(floor), float(np.percentile(active if len(active) else self.levels, 90))

    @property
    def is_narrowband(self) -> bool:
        """Whether the recording has telephone bandwidth, at which the embeddings of all voices are more alike."""
        high, low = np.median(self.spectrum[_WIDEBAND_BINS]), self.spectrum[_SPEECH_BINS].mean()
        return bool(high < low * 10 ** (-_NARROWBAND_LOSS_DB / 10))

    @cached_property
    def is_speech(self) -> np.ndarray:
        """Whether each frame is well above the background, or in a short pause between such frames."""
        floor, peak = self.level_range
        threshold = min(max(floor + _NOISE_MARGIN_DB, peak - _SPEECH_RANGE_DB), peak - _NOISE_MARGIN_DB)
        is_speech = fill_gaps(self.levels > max(threshold, 10 * np.log10(MIN_POWER) + 1), _MIN_PAUSE_FRAMES)
        for start, end in find_runs(is_speech):
            is_speech[start:end] = end - start >= _MIN_SPEECH_FRAMES
        return is_speech

    def embed_windows(self, bounds: Sequence, on_progress: ProgressCallback | None = None) -> Windows:
        """Embed the frame ranges `bounds`, sorted by start. `on_progress` receives the position in seconds."""
        embeddings = []
        for batch in batched(bounds, _WINDOWS_PER_BATCH, strict=False):
            embeddings.append(_embed_waveforms(self.speaker_model, [self._read_frames(*item) for item in batch]))
            if on_progress:
                on_progress(batch[-1][1] / FRAME_RATE)
        values = np.concatenate(embeddings) if embeddings else np.zeros((0, 0), np.float32)
        return Windows(np.array(bounds, int).reshape(-1, 2), values)

    def _read_frames(self, start: int, end: int) -> np.ndarray:
        segment = self.audio.crop(start / FRAME_RATE, end / FRAME_RATE)
        return segment.to_mono(self.audio).resample(SAMPLING_RATE).samples[0]


def is_bundled(speaker_model: SpeakerModel) -> bool:
    """A bundled encoder is small and shares the errors of its separator, so it overrides the separator less."""
    return speaker_model.name in list_bundled_models()


def split_into_windows(mask: np.ndarray) -> list[tuple[int, int]]:
    """Return disjoint windows that cover the runs of True in `mask`, of equal length within a run."""
    bounds: list[tuple[int, int]] = []
    for start, end in find_runs(mask):
        bounds += pairwise(np.linspace(start, end, -((start - end) // _WINDOW_FRAMES) + 1).round().astype(int))
    return bounds


def embed_clip(speaker_model: SpeakerModel, waveform: np.ndarray) -> Centroid:
    """Return the centroid of the windows of a 16 kHz `waveform` of speech."""
    bounds = np.array(split_into_windows(np.ones(max(len(waveform) // FRAME_LENGTH, 1), bool)))
    clips = [waveform[start:end] for start, end in bounds * FRAME_LENGTH]
    return Windows(bounds, _embed_waveforms(speaker_model, clips)).compute_centroid()


def _embed_waveforms(speaker_model: SpeakerModel, waveforms: Sequence[np.ndarray]) -> np.ndarray:
    """Each waveform is truncated or repeated to the nearest batchable length."""
    step = _LENGTH_STEP_FRAMES * FRAME_LENGTH
    embeddings: dict[int, np.ndarray] = {}
    lengths = np.array([max(round(len(item) / step) * step, _MIN_WINDOW_FRAMES * FRAME_LENGTH) for item in waveforms])
    for length in map(int, np.unique(lengths)):
        indices: list[int] = np.flatnonzero(lengths == length).tolist()
        batch = np.stack([np.resize(waveforms[index], length) for index in indices])
        embeddings.update(zip(indices, speaker_model.embed(batch), strict=True))
    return np.stack([embeddings[index] for index in range(len(waveforms))])


def compute_power_spectra(samples: np.ndarray) -> np.ndarray:
    """Return the (frames, bins) power spectra of the complete frames of 16 kHz `samples`."""
    frames = samples[: len(samples) // FRAME_LENGTH * FRAME_LENGTH].reshape(-1, FRAME_LENGTH).astype(np.float64)
    return np.abs(np.fft.rfft((frames - frames.mean(1, keepdims=True)) * np.hanning(FRAME_LENGTH))) ** 2


def find_runs(mask: np.ndarray) -> np.ndarray:
    """Return the (count, 2) start and end indices of the runs of True in `mask`."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def fill_gaps(mask: np.ndarray, min_gap: int) -> np.ndarray:
    """Return `mask` with its interior runs of fewer than `min_gap` False values set to True."""
    mask = mask.copy()
    for (_, start), (end, _) in pairwise(find_runs(mask)):
        mask[start:end] = end - start < min_gap
    return mask
