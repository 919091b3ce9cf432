"""The base class of the map-style sample datasets."""

import copy
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import datasets
import numpy as np
import torch

from ..errors import InputError
from ..media.audio import to_samples
from ..media.reader import FULL_RANGE, AudioReader, check_audio, resample_to_mono
from ..media.spans import Span
from ..utils.arrow import Table, check_speaker_ids
from ..utils.manifests import AUDIO_COLUMNS, get_column_role
from ..utils.progress import create_progress_bar
from ..utils.rows import InvalidRows, Row, add_row_context, format_row_label
from .augmentation import apply_random_eq, apply_telephone_band, scale_to_rms
from .cue_sampling import CueSampler
from .cue_selection import CueSelector
from .loading import load_data
from .repositories import CueRepository
from .rooms import spatialise
from .schema import list_enrollment_clips, open_utterance
from .settings import DataSettings
from .splits import check_no_held_out_rows, read_split_labels


class SeededDataset(torch.utils.data.Dataset):
    """Every sample is a function of seed, epoch and index, so that a resumed run sees the same samples.

    Args:
        cues: A processor's `cue_arguments`. Only these cues are sampled.
    """

    def __init__(
        self,
        data: datasets.Dataset | Sequence[Mapping[str, Any]] | Table,
        settings: DataSettings | None = None,
        sampling_rate: int = 16000,
        seed: int = 0,
        cues: Collection[str] = ("enrollment",),
    ) -> None:
        self.settings = settings = settings or DataSettings()
        self.sampling_rate, self.seed = sampling_rate, seed
        self.cues = CueSelector(cues, settings)
        self.repositories = [
            CueRepository.from_settings(entry, settings.fixed) for entry in settings.repository_settings
        ]
        if settings.noise_data is None and (settings.noise_probability or settings.enrollment_noise_probability):
            warnings.warn("No noise is added, since there is no `noise_data`.", stacklevel=2)
        self.noise = None if settings.noise_data is None else load_noise(settings.noise_data)
        self.room = settings.room_settings
        self.mono_room = replace(self.room, mic_positions=self.room.mic_positions[:1])
        # In shared memory, so that persistent loader workers see it change.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        self.worker_id = self.first_index = 0
        # The windows of a stream share these two.
        self._warnings: list[str] = []
        self._split_labels: dict[str, set[str]] = {}
        self.set_table(data if isinstance(data, Table) else Table(data))

    def __getitem__(self, index: int) -> Row:
        if not 0 <= index < len(self):
            raise IndexError(index)
        return self.create_sample(int(index))

    def __len__(self) -> int:
        raise NotImplementedError

    def create_sample(self, index: int) -> Row:
        raise NotImplementedError

    def set_table(self, table: Table) -> None:
        self.table = table
        if not self.settings.fixed:
            for column, labels in read_split_labels(table).items():
                self._split_labels.setdefault(column, set()).update(labels)
            check_no_held_out_rows(self._split_labels)
        for repository in self.repositories:
            if "speaker_id" in repository.keys:
                check_speaker_ids([*table.get_labels("speaker_id").names, *repository.labels["speaker_id"].names])

    def with_window(self, table: Table, worker_id: int, first_index: int) -> Self:
        """Return a copy over one window of a loader worker's stream, whose first sample has `first_index`."""
        window = copy.copy(self)
        window.worker_id, window.first_index = worker_id, first_index
        window.set_table(table)
        return window

    def check_files(self) -> None:
        """Open the header of each audio file of the rows, the noise and the repositories, and list all that fail."""
        unused_roles = () if any(sampler.needs_other_utterance for sampler in self.cues.samplers) else ("enrollment",)
        tables = [self.table, *(repository.table for repository in self.repositories), self.noise]
        invalid_rows, checked_paths = InvalidRows(), set()
        with create_progress_bar(desc="Checking audio files", unit=" files") as progress_bar:
            for table in filter(None, tables):
                for column in table.column_names:
                    if (role := get_column_role(column)) not in AUDIO_COLUMNS or role in unused_roles:
                        continue
                    for index, path in table.iter_paths(column):
                        try:
                            if path not in checked_paths:
                                check_audio(path, "noise" if table is self.noise else role)
                        except InputError as error:
                            invalid_rows.append(f"{format_row_label(table[index], index)}: {error}")
                        checked_paths.add(path)
                        progress_bar.update()
        invalid_rows.raise_if_any()

    @property
    def speaker_ids(self) -> list[str]:
        return self.table.get_labels("speaker_id").names

    @property
    def epoch(self) -> int:
        return 0 if self.settings.fixed else int(self._epoch)

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(epoch)

    def create_rng(self, index: int, stream_id: int = 0) -> np.random.Generator:
        """Return the generator of sample `index`. Each `stream_id` gives independent random numbers."""
        return np.random.default_rng([self.seed, self.epoch, self.first_index + index, stream_id, self.worker_id])

    def get_repositories(self, sampler: CueSampler) -> list[CueRepository]:
        return self.repositories

    def warn_once(self, message: str) -> None:
        """Each window of a stream would give a similar warning."""
        if not self._warnings:
            self._warnings.append(message)
            warnings.warn(message, stacklevel=2)

    def augment_spectrum(self, waveform: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if rng.random() >= self.settings.colour_probability:
            return waveform
        return apply_random_eq(waveform, self.sampling_rate, self.settings.colour_db, rng)

    def sample_noise(self, length: int, speech_db: float, probability: float, rng: np.random.Generator) -> np.ndarray:
        """Return `length` samples of noise for speech at `speech_db` with `probability`, and otherwise zeros."""
        if self.noise is None or rng.random() >= probability:
            return np.zeros(length, np.float32)
        index = int(rng.integers(len(self.noise)))
        with add_row_context(row := self.noise[index], index):
            audio, _ = open_utterance(row, "noise").sample_crop(length / self.sampling_rate, rng)
        noise = np.resize(resample_to_mono(audio, self.sampling_rate), length)
        return scale_to_rms(noise, speech_db - rng.uniform(*self.settings.snr_db))

    def sample_enrollment(
        self, row: Row, rng: np.random.Generator, speed: float = 1.0, fraction_range: Span = FULL_RANGE
    ) -> np.ndarray:
        """Return `enrollment_seconds` from `fraction_range` of the row's `enrollment`, augmented independently."""
        settings, rate = self.settings, self.sampling_rate
        clips = list_enrollment_clips(row.get("enrollment"))
        reader = AudioReader(clips[rng.integers(len(clips))], "enrollment", row.get("sampling_rate"))
        audio, _ = reader.sample_crop(settings.enrollment_seconds * speed, rng, fraction_range)
        if fraction_range == FULL_RANGE and not audio.samples.any():
            raise InputError(f"{reader.name} is silent.")
        length, rms_db = to_samples(settings.enrollment_seconds, rate), rng.uniform(*settings.level_db)
        waveform = scale_to_rms(
            np.resize(self.augment_spectrum(resample_to_mono(audio, rate, speed), rng), length), rms_db
        )
        if rng.random() < settings.enrollment_reverb_probability:
            waveform = spatialise(waveform[None], self.mono_room, rate, rng).images[0, 0]
        probability = settings.enrollment_noise_probability
        waveform += self.sample_noise(
            length, rms_db, settings.noise_probability if probability is None else probability, rng
        )
        return apply_telephone_band(waveform, rate) if rng.random() < settings.telephone_probability else waveform


def load_noise(source: str) -> Table:
    table = Table(load_data(source))
    if "audio" not in table.column_names:
        raise InputError(f"The noise {source!r} has no `audio` or `file_name` column, only {table.column_names}.")
    return table
