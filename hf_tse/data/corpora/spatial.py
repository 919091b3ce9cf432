"""The paper's four-microphone reverberant dataset, simulated from LibriSpeech."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import datasets
import numpy as np

from ...errors import InputError, check_names
from ...media.audio import Audio
from ...media.reader import AudioReader, resample_to_mono
from ...utils.arrow import Table
from ...utils.rows import Row
from ..augmentation import scale_to_rms
from ..base import load_noise
from ..dynamic_mixing import compute_source_length, sample_onsets
from ..rooms import RoomSettings, spatialise
from ..schema import get_utterance
from ..splits import normalize_split_name
from .corpus import MIX_TARGET_COLUMNS, SAMPLING_RATE, Corpus, EnrollmentPool, Entry, PathLike, create_rng
from .librispeech import CREDIT, SPLITS_BY_SUBSET, find_subsets, get_speaker_id, index_utterances

_MIXTURE_COUNTS = {"train": 20000, "validation": 5000, "test": 3000}
_LENGTH = 4 * SAMPLING_RATE
_SINR_DB = (-10, 10)
_INTERFERER_FRACTION = (0.7, 0.98)
_RMS_DB = -28
_MAX_PEAK = 0.95


def spatial(
    source: PathLike,
    noise: PathLike | None = None,
    mixtures: Mapping[str, int] | None = None,
    room: RoomSettings | None = None,
    seed: int = 0,
) -> Corpus:
    """Return 4 s mixtures of two speakers and noise, with a row for each speaker's `direction` and `enrollment`.

    Args:
        source: LibriSpeech.
        noise: Anything that `load_data` takes.
        mixtures: The number of mixtures by split, instead of 20,000, 5,000 and 3,000.
    """
    counts = _MIXTURE_COUNTS | {normalize_split_name(name): count for name, count in (mixtures or {}).items()}
    subsets = find_subsets(source)
    check_names(map(normalize_split_name, mixtures or ()), subsets, "split")
    if not set(subsets) & set(counts):
        raise InputError(f"{str(source)!r} has none of {', '.join(SPLITS_BY_SUBSET)}.")
    if noise is None:
        warnings.warn("These mixtures have no noise, unlike the paper's. Give --noise for that.", stacklevel=2)
    simulator = _Simulator(room or RoomSettings(), None if noise is None else load_noise(str(noise)), seed)
    return Corpus(
        [*MIX_TARGET_COLUMNS, "enrollment", "direction", "mic_positions"],
        {name: simulator.list_entries(name, subsets[name], count) for name, count in counts.items() if name in subsets},
        f"{CREDIT} The rooms are simulated.",
        features={"direction": datasets.List(datasets.Value("float64"))},
    )


@dataclass
class _Simulator:
    room: RoomSettings
    noise: Table | None
    seed: int

    def list_entries(self, split: str, subset: Path, count: int) -> Iterator[Entry]:
        pool = index_utterances(subset, self.seed)
        speakers = [list(clips.values()) for clips in pool.clips.values()]
        if len(speakers) < 2:
            raise InputError(f"Mixtures need at least two speakers; {str(subset)!r} has {len(speakers)}.")
        for index in range(count):
            rng = create_rng(self.seed, split, index)
            pair = [speakers[speaker_index] for speaker_index in rng.choice(len(speakers), 2, replace=False)]
            paths = [clips[rng.integers(len(clips))] for clips in pair]
            mixture_id = f"{index:05d}_{paths[0].stem}_{paths[1].stem}"
            yield Entry(mixture_id, partial(self._simulate_rows, mixture_id, paths, pool, rng))

    def _simulate_rows(
        self, mixture_id: str, paths: list[Path], pool: EnrollmentPool[Path], rng: np.random.Generator
    ) -> list[Row]:
        result = spatialise(self._sample_sources(paths, rng), self.room, SAMPLING_RATE, rng)
        images = _limit_peak(result.images)
        mixture = Audio(images.sum(0), SAMPLING_RATE)
        return [
            {
                "mixture_id": mixture_id,
                "speaker_id": get_speaker_id(path.stem),
                "utterance_id": path.stem,
                "mixture": mixture,
                "target": Audio(image[:1], SAMPLING_RATE),
                "enrollment": self._simulate_enrollment(
                    pool.sample(mixture_id, get_speaker_id(path.stem), path.stem), rng
                ),
                "direction": direction,
                "mic_positions": np.array(self.room.mic_positions, float),
            }
            for path, image, direction in zip(paths, images, result.directions, strict=False)
        ]

    def _sample_sources(self, paths: list[Path], rng: np.random.Generator) -> np.ndarray:
        """The SINR is the first speaker's, over the entire mixture, against the interferer plus the noise."""
        overlap_ratio = rng.uniform(0, 1)
        crops = [_sample_crop(path, "utterance", compute_source_length(_LENGTH, overlap_ratio), rng) for path in paths]
        onsets, _ = sample_onsets(list(map(len, crops)), overlap_ratio, _LENGTH, rng)
        sources = [
            np.pad(crop, (onset, _LENGTH - onset - len(crop))) for crop, onset in zip(crops, onsets, strict=True)
        ]
        residual_power, fraction = 10 ** (-rng.uniform(*_SINR_DB) / 10), rng.uniform(*_INTERFERER_FRACTION)
        powers = [1, residual_power]
        if self.noise is not None:
            noise = get_utterance(self.noise[int(rng.integers(len(self.noise)))])
            sources.append(np.resize(_sample_crop(noise, "noise", _LENGTH, rng), _LENGTH))
            powers = [1, residual_power * fraction, residual_power * (1 - fraction)]
        return np.array(list(map(scale_to_rms, sources, _RMS_DB + 10 * np.log10(powers), strict=True)), np.float32)

    def _simulate_enrollment(self, path: Path, rng: np.random.Generator) -> Audio:
        """In a separate room, like the other rows' targets from which training resamples enrollments."""
        waveform = scale_to_rms(_sample_crop(path, "enrollment", _LENGTH, rng), _RMS_DB)
        result = spatialise(waveform[None], replace(self.room, mic_positions=[[0, 0, 0]]), SAMPLING_RATE, rng)
        return Audio(_limit_peak(result.images)[0], SAMPLING_RATE)


def _sample_crop(source: object, role: str, length: int, rng: np.random.Generator) -> np.ndarray:
    audio, _ = AudioReader(source, role).sample_crop(length / SAMPLING_RATE, rng)
    return resample_to_mono(audio, SAMPLING_RATE)[:length]


def _limit_peak(images: np.ndarray) -> np.ndarray:
    """Attenuate `images` so that neither they nor their sum exceed `_MAX_PEAK`."""
    return images * (_MAX_PEAK / max(_MAX_PEAK, float(np.abs(images.sum(0)).max()), float(np.abs(images).max())))
