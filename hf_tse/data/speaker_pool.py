"""Single-speaker rows grouped by speaker, and the datasets that sample from them."""

from collections.abc import Iterable
from itertools import chain

import numpy as np

from ..errors import InputError, check_names
from ..media.reader import FULL_RANGE, is_same_file
from ..media.spans import Span
from ..utils.arrow import Labels, Table
from ..utils.rows import Row, add_row_context, format_row_label
from .base import SeededDataset
from .cue_sampling import MIN_SECONDS_TO_HALVE
from .schema import SPEAKER_DIRECTORY_HINT, get_utterance, open_utterance

_MIN_CLIP_SECONDS = 0.5


class SpeakerPool:
    """Indexed clips from rows of `audio`, `speaker_id` and optionally `corpus`.

    Args:
        halve: Count a speaker's only recording as two clips, so that one half can be the other's enrollment.

    Attributes:
        row_indices: Each clip's row. Second halves follow the table's own rows.
    """

    def __init__(self, table: Table, halve: bool) -> None:
        self.table = table
        # Measured on demand, because that opens the file.
        self._durations = np.full(len(table), np.nan, np.float32)
        speakers, corpora = table.get_labels("speaker_id"), table.get_labels("corpus")
        for column, is_present in (("speaker_id", speakers.codes >= 0), ("audio", table.get_present_mask("audio"))):
            if not is_present.all():
                index = int(is_present.argmin())
                hint = f" {SPEAKER_DIRECTORY_HINT}" if column == "speaker_id" else ""
                raise InputError(
                    f"{format_row_label(table[index], table.first_index + index)} has no `{column}`.{hint}"
                )
        if len(speakers.names) < 2:
            raise InputError(f"Training needs at least two speakers; the data has {len(speakers.names)}.")

        only_rows = np.flatnonzero(np.bincount(speakers.codes)[speakers.codes] == 1).tolist() if halve else []
        halved_rows = np.array(
            [index for index in only_rows if self._get_seconds(index) >= MIN_SECONDS_TO_HALVE], np.int32
        )
        self.row_indices = np.concatenate([np.arange(len(table), dtype=np.int32), halved_rows])
        self.is_half = np.isin(self.row_indices, halved_rows)
        self.speakers = Labels(speakers.codes[self.row_indices], speakers.names)
        self._corpora = Labels(corpora.codes[self.row_indices] + 1, ["", *corpora.names])
        self._corpus_speaker_counts = [
            len(np.unique(self.speakers.codes[self._corpora.get_indices(code)]))
            for code in range(len(corpora.names) + 1)
        ]

    def __len__(self) -> int:
        return len(self.row_indices)

    def get_row(self, clip: int) -> Row:
        return self.table[int(self.row_indices[clip])]

    def get_row_index(self, clip: int) -> int:
        """Return the row's index in the entire dataset or stream, for messages."""
        return self.table.first_index + int(self.row_indices[clip])

    def get_fraction_range(self, clip: int) -> Span:
        """Return the fractions of its recording between which the clip lies."""
        return FULL_RANGE if not self.is_half[clip] else (0.0, 0.5) if clip < len(self.table) else (0.5, 1.0)

    def get_weights(self, corpus_weights: dict[str, int]) -> np.ndarray:
        # A window of a stream need not contain every corpus.
        check_names(corpus_weights if self.table.is_dataset else (), self._corpora.names[1:], "corpus")
        return np.array([corpus_weights.get(name, 1) for name in self._corpora.names])[self._corpora.codes]

    def sample_other_utterance(self, clip: int, row: Row, rng: np.random.Generator) -> int | None:
        """Return another clip of the same speaker that is not a duplicate of `row`, if there is one."""
        candidates = (
            other
            for other in self._shuffle_speaker_clips(clip, rng)
            if other != clip and (self.is_half[other] or not _is_duplicate(self.get_row(other), row))
        )
        first = next(candidates, None)
        return None if first is None else self._prefer_long_clip(first, candidates)

    def replace_short_clip(self, clip: int, can_be_target: np.ndarray, rng: np.random.Generator) -> int:
        """Replace a very short clip, such as a false start, by another of its speaker that can have the same role."""
        if not self._is_short(clip):
            return clip
        others = self._shuffle_speaker_clips(clip, rng)
        return self._prefer_long_clip(clip, (other for other in others if can_be_target[other] >= can_be_target[clip]))

    def sample_interferer(self, clips: list[int], rng: np.random.Generator, same_corpus: bool) -> int:
        """Return a clip of a speaker not in `clips`. With `same_corpus`, its microphone does not identify it."""
        corpus = self._corpora.codes[clips[0]]
        same_corpus = same_corpus and self._corpus_speaker_counts[corpus] > len(clips)
        candidates = self._corpora.get_indices(corpus) if same_corpus else range(len(self))
        while True:
            clip = int(candidates[rng.integers(len(candidates))])
            if self.speakers.codes[clip] not in self.speakers.codes[clips]:
                return clip

    def _shuffle_speaker_clips(self, clip: int, rng: np.random.Generator) -> Iterable[int]:
        return map(int, rng.permutation(self.speakers.get_indices(self.speakers.codes[clip])))

    def _prefer_long_clip(self, first: int, others: Iterable[int]) -> int:
        return next((clip for clip in chain([first], others) if not self._is_short(clip)), first)

    def _is_short(self, clip: int) -> bool:
        return self._get_seconds(int(self.row_indices[clip])) < _MIN_CLIP_SECONDS

    def _get_seconds(self, row_index: int) -> float:
        if np.isnan(self._durations[row_index]):
            with add_row_context(row := self.table[row_index], self.table.first_index + row_index):
                self._durations[row_index] = open_utterance(row).seconds
        return float(self._durations[row_index])


class SpeakerPoolDataset(SeededDataset):
    """Samples from single-speaker rows. They are random already, so a loader should read them in order."""

    def __len__(self) -> int:
        return self.settings.samples_per_epoch or 2 * len(self.table)

    def set_table(self, table: Table) -> None:
        super().set_table(table)
        self.pool = SpeakerPool(table, halve=any(sampler.needs_other_utterance for sampler in self.cues.samplers))

    def sample_enrollment_from_clip(self, clip: int, speed: float, rng: np.random.Generator) -> np.ndarray:
        with add_row_context(row := self.pool.get_row(clip), self.pool.get_row_index(clip)):
            return self.sample_enrollment(
                row | {"enrollment": get_utterance(row)}, rng, speed, self.pool.get_fraction_range(clip)
            )


class SpeakerClassDataset(SpeakerPoolDataset):
    """Labeled clips of `enrollment_seconds` to pretrain a speaker encoder. Each speaker at each speed is a class."""

    @property
    def num_classes(self) -> int:
        return len(self.pool.speakers.names) * len(self.settings.speeds)

    def create_sample(self, index: int) -> Row:
        rng, speeds = self.create_rng(index), self.settings.speeds
        clip, speed_index = int(rng.integers(len(self.pool))), int(rng.integers(len(speeds)))
        return {
            "enrollment_values": self.sample_enrollment_from_clip(clip, speeds[speed_index], rng),
            "labels": int(self.pool.speakers.codes[clip]) * len(speeds) + speed_index,
        }


def _is_duplicate(first: Row, second: Row) -> bool:
    if "utterance_id" in first and first["utterance_id"] == second.get("utterance_id"):
        return True
    starts, ends = zip(*(row.get("audio_span", (0, np.inf)) for row in (first, second)), strict=True)
    # The end of one segment and the start of the next may differ by a rounding error.
    return max(starts) < min(ends) - 1e-6 and is_same_file(first.get("audio"), second.get("audio"))
