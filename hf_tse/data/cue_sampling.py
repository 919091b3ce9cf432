"""How each cue is found, cropped and simulated for a training sample. The datasets only call these hooks."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ..cues import CuePreparer
from ..cues.spatial import read_direction
from ..cues.visual import read_lips
from ..cues.visual.configuration import FRAME_RATE
from ..cues.visual.processing import load_lips
from ..errors import InputError
from ..media.audio import Audio
from ..media.reader import FULL_RANGE, AudioReader, CropRange, is_same_file, is_same_utterance
from ..media.sources import restore_stored_files
from ..media.spans import Span, parse_spans
from ..utils.rows import MAX_LISTED_ITEMS, Row, add_row_context, format_row_label, to_id
from .repositories import CueRepository
from .schema import check_enrollment, get_utterance, list_enrollment_clips
from .transcripts import Keywords, Transcript

if TYPE_CHECKING:
    from .base import SeededDataset
    from .speaker_pool import SpeakerPoolDataset

MIN_SECONDS_TO_HALVE = 4.0
_ENTIRE_UTTERANCE = (0.0, np.inf)


@dataclass
class Source:
    """One speaker's part of a simulated mixture.

    Attributes:
        clip: Its index in the speaker pool.
        cues: What `CueSampler.load_before_crop` returned.
        direction: (azimuth, elevation), if the mixture has a room.
    """

    clip: int
    row: Row
    crop_range: CropRange
    cues: dict[CueSampler, Row]
    direction: np.ndarray | None = None


class CueSampler:
    """Passes a cue's value on unchanged, which suits any cue that does not depend on time.

    Attributes:
        columns: The columns that can hold the cue.
        requirement: What a single-speaker row needs for this cue, for messages.
        frame_seconds: Crops and onsets are multiples of this, or unconstrained if it is zero.
    """

    hint: ClassVar[str] = ""
    needs_array: ClassVar[bool] = False
    needs_other_utterance: ClassVar[bool] = False
    frame_seconds = 0.0

    def __init__(self, name: str, columns: Iterable[str] = (), requirement: str = "") -> None:
        self.name, self.columns, self.requirement = name, (name, *columns), requirement or f"`{name}`"

    def get_repository_columns(self, repository: CueRepository) -> tuple[str, ...]:
        return self.columns

    def look_up(self, repositories: Iterable[CueRepository], row: Row, rng: np.random.Generator) -> Iterator[Row]:
        for repository in repositories:
            yield from repository.iter_candidates(row, self.columns, rng)

    def get_required_span(self, cue_row: Row) -> Span | None:
        """Return the seconds that a crop must contain."""
        return None

    def sample_preferred_span(self, cue_row: Row, seconds: float, rng: np.random.Generator) -> Span | None:
        """Return the seconds that a crop of audio of `seconds` should contain, if no cue requires any."""
        return None

    def annotate(self, sample: Row, row: Row, crop_range: CropRange) -> None:
        """Update the columns of `sample` that accompany the cue, even if the cue itself was dropped."""

    # Premixed rows

    def create_fallback_repository(self, dataset: SeededDataset) -> CueRepository | None:
        """Return a repository over the dataset's own rows, which is searched last."""
        return None

    def find(self, dataset: SeededDataset, row: Row, rng: np.random.Generator) -> Row | None:
        """Return the row that holds the cue for `row`: that one, or one from a repository."""
        own_row = row if any(name in row for name in self.columns) else None
        if own_row is not None and self.name not in dataset.cues.resampled_names:
            return own_row
        return next(self.look_up(dataset.get_repositories(self), row, rng), own_row)

    def crop(
        self,
        dataset: SeededDataset,
        cue_row: Row,
        mixture: AudioReader,
        crop_range: CropRange,
        rng: np.random.Generator,
    ) -> Row:
        """Return the sample's columns for this cue, from what `find` returned."""
        return {self.name: cue_row[self.name]}

    # Dynamic mixing

    def get_available_mask(self, dataset: SpeakerPoolDataset) -> np.ndarray:
        """Return which clips of the speaker pool have this cue."""
        speakers = dataset.pool.speakers
        mask = dataset.table.get_present_mask(self.name)[dataset.pool.row_indices]
        for repository in dataset.repositories:
            columns = self.get_repository_columns(repository)
            counts = [len(repository.find_candidates({"speaker_id": name}, columns)) for name in speakers.names]
            mask |= np.array(counts, bool)[speakers.codes]
        return mask

    def load_before_crop(
        self, dataset: SeededDataset, row: Row, seconds: float, rng: np.random.Generator
    ) -> Row | None:
        """Return the cue if it constrains a crop of `seconds`."""
        return None

    def is_usable(self, source: Source, seconds: float) -> bool:
        """Return whether an available cue still identifies `source` in a mixture of `seconds`."""
        return True

    def simulate(self, dataset: SpeakerPoolDataset, source: Source, seconds: float, rng: np.random.Generator) -> Row:
        """Return the sample's columns for this cue, for a mixture of `seconds` whose target is `source`."""
        with add_row_context(source.row, dataset.pool.get_row_index(source.clip)):
            cue_row = (
                source.row if self.name in source.row else next(self.look_up(dataset.repositories, source.row, rng), {})
            )
            if self.name not in cue_row:
                raise InputError(f"It has no `{self.name}`.")
        return {self.name: cue_row[self.name]}


class FrameSampler(CueSampler):
    """A cue that runs along the audio at a fixed frame rate, as `CuePreparer.frame_rates` declares."""

    def __init__(self, name: str, frame_rate: float, preparer_class: type[CuePreparer] = CuePreparer) -> None:
        super().__init__(name)
        self.frame_rate, self.frame_seconds, self.preparer_class = frame_rate, 1 / frame_rate, preparer_class
        self.output_name = name

    def load_frames(self, row: Row) -> Row | None:
        with restore_stored_files({self.name: row[self.name]}) as values:
            return {self.output_name: np.array(self.preparer_class.load_frames(values[self.name]))}

    def crop_frames(self, cue_row: Row, crop_range: CropRange, seconds: float) -> np.ndarray:
        """Return the frames of a sample of `seconds`, which are zero outside `crop_range`."""
        frames, rate = cue_row[self.output_name], self.frame_rate
        centers = (np.arange(int(np.ceil(seconds * rate - 1e-6))) + 0.5) * self.frame_seconds
        indices = ((crop_range.start + (centers - crop_range.delay) * crop_range.speed) * rate).astype(int)
        is_inside = (centers > crop_range.delay) & (indices < min(crop_range.end * rate - 1e-6, len(frames)))
        cropped = np.zeros((len(centers), *frames.shape[1:]), frames.dtype)
        cropped[is_inside] = frames[indices[is_inside]]
        return cropped

    def find(self, dataset: SeededDataset, row: Row, rng: np.random.Generator) -> Row | None:
        return (cue_row := super().find(dataset, row, rng)) and self.load_frames(cue_row)

    def crop(self, dataset: SeededDataset, cue_row: Row, mixture: AudioReader, crop_range: CropRange, rng: Any) -> Row:
        return {self.output_name: self.crop_frames(cue_row, crop_range, crop_range.end - crop_range.start)}

    def get_available_mask(self, dataset: SpeakerPoolDataset) -> np.ndarray:
        return np.any(list(map(dataset.table.get_present_mask, self.columns)), axis=0)[dataset.pool.row_indices]

    def load_before_crop(self, dataset: SeededDataset, row: Row, seconds: float, rng: Any) -> Row | None:
        return self.load_frames(row) if any(name in row for name in self.columns) else None

    def is_usable(self, source: Source, seconds: float) -> bool:
        return self in source.cues

    def simulate(self, dataset: SpeakerPoolDataset, source: Source, seconds: float, rng: Any) -> Row:
        return {self.output_name: self.crop_frames(source.cues[self], source.crop_range, seconds)}


class LipsSampler(FrameSampler):
    """Mouth crops, in which a frame of zeros shows no face."""

    def __init__(self) -> None:
        super().__init__("video", FRAME_RATE)
        self.columns, self.requirement, self.output_name = ("video", "lips"), "`video` or `lips`", "lips"

    def load_frames(self, row: Row) -> Row | None:
        frames = load_lips(row["lips"]) if "lips" in row else None
        if frames is None and "video" in row:
            frames = read_lips(row["video"], row.get("face"))
        return {"lips": frames} if frames is not None and frames.any() else None

    def sample_preferred_span(self, cue_row: Row, seconds: float, rng: np.random.Generator) -> Span | None:
        frame_count = int(seconds * FRAME_RATE)
        face_indices = np.flatnonzero(cue_row["lips"][:frame_count].any((1, 2)))
        if len(face_indices) in (0, frame_count):
            return None
        start = rng.choice(face_indices) * self.frame_seconds
        return start, start + self.frame_seconds

    def annotate(self, sample: Row, row: Row, crop_range: CropRange) -> None:
        sample.pop("face", None)

    def is_usable(self, source: Source, seconds: float) -> bool:
        return self in source.cues and bool(self.crop_frames(source.cues[self], source.crop_range, seconds).any())


class KeywordSampler(CueSampler):
    hint = " Keywords are sampled from `text`, which must be what the target says in the mixture."

    def __init__(self) -> None:
        super().__init__("keywords", requirement="`text`")

    def get_required_span(self, cue_row: Row) -> Span:
        return cue_row["keywords"].span or _ENTIRE_UTTERANCE

    def annotate(self, sample: Row, row: Row, crop_range: CropRange) -> None:
        if "text" in (cropped := Transcript(row).crop(crop_range)):
            sample["text"] = cropped["text"]
        if not crop_range.is_full_length:
            # The span counts from the start of the row, and the crop contains the keywords.
            sample.pop("keywords_span", None)

    def find(self, dataset: SeededDataset, row: Row, rng: np.random.Generator) -> Row | None:
        transcript, cue_row = Transcript(row), super().find(dataset, row, rng)
        if transcript.words and (cue_row is None or (cue_row is row and self.name in dataset.cues.resampled_names)):
            seconds = np.inf if dataset.settings.fixed else dataset.settings.segment_seconds
            return self.load_before_crop(dataset, row, seconds, rng)
        return cue_row and {"keywords": transcript.find_keywords(cue_row["keywords"])}

    def crop(self, dataset: SeededDataset, cue_row: Row, mixture: AudioReader, crop_range: CropRange, rng: Any) -> Row:
        return {"keywords": cue_row["keywords"].text}

    def get_available_mask(self, dataset: SpeakerPoolDataset) -> np.ndarray:
        return dataset.table.get_present_mask("text")[dataset.pool.row_indices] & ~dataset.pool.is_half

    def load_before_crop(self, dataset: SeededDataset, row: Row, seconds: float, rng: Any) -> dict[str, Keywords]:
        return {"keywords": Transcript(row).sample_keywords(dataset.settings.keyword_words, rng, seconds)}

    def simulate(self, dataset: SpeakerPoolDataset, source: Source, seconds: float, rng: Any) -> Row:
        return {"keywords": source.cues[self]["keywords"].text}


class DirectionSampler(CueSampler):
    needs_array = True

    def __init__(self) -> None:
        super().__init__("direction")

    def crop(self, dataset: SeededDataset, cue_row: Row, mixture: AudioReader, crop_range: CropRange, rng: Any) -> Row:
        """Return (azimuth, elevation), or a track whose times count from the start of the sample."""
        if (track := read_direction(cue_row["direction"])) is None:
            return {"direction": None}
        return {"direction": track[0, 1:] if len(track) == 1 else track - [crop_range.start, 0, 0]}

    def get_available_mask(self, dataset: SpeakerPoolDataset) -> np.ndarray:
        return np.ones(len(dataset.pool), bool)

    def simulate(self, dataset: SpeakerPoolDataset, source: Source, seconds: float, rng: Any) -> Row:
        return {"direction": source.direction}


class EnrollmentSampler(CueSampler):
    """An enrollment is never the target's own audio."""

    hint = " Its speaker has nothing else to enroll from."
    needs_other_utterance = True

    def __init__(self) -> None:
        requirement = (
            f"a second recording of the speaker, or one of at least {MIN_SECONDS_TO_HALVE:g} s, to enroll from"
        )
        super().__init__("enrollment", ["enrollment_span"], requirement)

    def get_repository_columns(self, repository: CueRepository) -> tuple[str, ...]:
        return (repository.enrollment_column,)

    def look_up(self, repositories: Iterable[CueRepository], row: Row, rng: np.random.Generator) -> Iterator[Row]:
        for repository in repositories:
            column, target = repository.enrollment_column, row["target"] if "target" in row else get_utterance(row)
            for candidate in repository.iter_candidates(row, (column,), rng):
                ids = ("utterance_id", "mixture_id") if column == "target" else ("utterance_id",)
                if any(name in row and to_id(row[name]) == to_id(candidate.get(name)) for name in ids):
                    continue
                enrollment = get_utterance(candidate) if column == "audio" else candidate[column]
                cue_row = {"enrollment": enrollment, "sampling_rate": candidate.get("sampling_rate")}
                # The target of a row whose speaker is absent is silence.
                if not _is_copy(cue_row, target, row) and not (column == "target" and _is_silent(cue_row)):
                    yield cue_row

    def create_fallback_repository(self, dataset: SeededDataset) -> CueRepository | None:
        """An empty value means an absent cue, so other rows serve only without the column, or for resampling."""
        table, column_names = dataset.table, set(dataset.table.column_names)
        has_enrollments = column_names & set(self.columns) and self.name not in dataset.cues.resampled_names
        if has_enrollments or not {"speaker_id", "target"} <= column_names:
            return None
        repository = CueRepository(table, ["speaker_id"], not dataset.settings.fixed, "target")
        codes = repository.labels["speaker_id"].codes + 1
        is_only_row = (np.bincount(codes)[codes] == 1) | (codes == 0)
        indices = np.flatnonzero(
            is_only_row & ~np.any(list(map(table.get_present_mask, self.columns)), axis=0)
        ).tolist()
        if indices and not dataset.repositories:
            labels = [format_row_label(table[index], table.first_index + index) for index in indices[:MAX_LISTED_ITEMS]]
            message = (
                f"{len(indices)} of {len(table)} rows have no `enrollment`, and no other row of their speaker to "
                f"enroll from:\n  {'\n  '.join(labels)}"
            )
            if len(dataset.cues.samplers) == 1:
                raise InputError(message)
            dataset.warn_once(message)
        return repository

    def find(self, dataset: SeededDataset, row: Row, rng: np.random.Generator) -> Row | None:
        if (cue_row := super().find(dataset, row, rng)) is row:
            check_enrollment(row)
        return cue_row

    def crop(self, dataset: SeededDataset, cue_row: Row, mixture: AudioReader, crop_range: CropRange, rng: Any) -> Row:
        clips = list_enrollment_clips(cue_row["enrollment"]) if "enrollment" in cue_row else []
        # A span counts from the start of the uncropped mixture.
        spans = parse_spans(cue_row.get("enrollment_span", ()), "`enrollment_span`", mixture.seconds)
        clips += [mixture.read_span(*span) for span in spans]
        if not dataset.settings.fixed:
            return {"enrollment": dataset.sample_enrollment(cue_row | {"enrollment": clips}, rng)}
        decoded = (AudioReader(clip, "enrollment", cue_row.get("sampling_rate")).read().to_mono() for clip in clips)
        return {"enrollment": np.concatenate([audio.resample(dataset.sampling_rate).samples[0] for audio in decoded])}

    def get_available_mask(self, dataset: SpeakerPoolDataset) -> np.ndarray:
        codes = dataset.pool.speakers.codes
        return super().get_available_mask(dataset) | (np.bincount(codes)[codes] > 1)

    def simulate(self, dataset: SpeakerPoolDataset, source: Source, seconds: float, rng: np.random.Generator) -> Row:
        row, speed = source.row, source.crop_range.speed
        with add_row_context(row, dataset.pool.get_row_index(source.clip)):
            if cue_row := row if self.name in row else next(self.look_up(dataset.repositories, row, rng), None):
                return {"enrollment": dataset.sample_enrollment(cue_row, rng, speed)}
            if (clip := dataset.pool.sample_other_utterance(source.clip, row, rng)) is None:
                raise InputError("It has no `enrollment` that is not the target's own audio.")
        return {"enrollment": dataset.sample_enrollment_from_clip(clip, speed, rng)}


BUILT_IN_SAMPLERS = (EnrollmentSampler(), DirectionSampler(), LipsSampler(), KeywordSampler())


def crop_with_cues(
    reader: AudioReader,
    seconds: float,
    cues: Mapping[CueSampler, Row],
    rng: np.random.Generator,
    fraction_range: Span = FULL_RANGE,
) -> tuple[Audio, CropRange]:
    """Sample a crop of about `seconds`, within `fraction_range` of the audio, that satisfies each of `cues`."""
    required = [span for sampler, cue_row in cues.items() if (span := sampler.get_required_span(cue_row))]
    if _ENTIRE_UTTERANCE in required:
        return reader.sample_crop(None, rng)
    preferred = (sampler.sample_preferred_span(cue_row, reader.seconds, rng) for sampler, cue_row in cues.items())
    span = next(chain(required, filter(None, preferred)), None)
    return reader.sample_crop(
        seconds, rng, fraction_range, span, max((sampler.frame_seconds for sampler in cues), default=0)
    )


def _is_copy(cue_row: Row, target: Any, row: Row) -> bool:
    target_reader = AudioReader(target, "target", row.get("sampling_rate"))
    return any(
        is_same_file(clip, target)
        or is_same_utterance(AudioReader(clip, "enrollment", cue_row["sampling_rate"]), target_reader)
        for clip in list_enrollment_clips(cue_row["enrollment"])
    )


def _is_silent(cue_row: Row) -> bool:
    reader = AudioReader(cue_row["enrollment"], "enrollment", cue_row["sampling_rate"])
    return not (reader.read(0, reader.sampling_rate // 4).samples.any() or reader.read().samples.any())
