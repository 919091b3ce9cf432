"""The settings of training samples."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from huggingface_hub.dataclasses import strict

from ..cues import CuePreparer, SpatialConfig
from ..errors import InputError, check_names
from ..utils.settings import Number, Numbers, build_settings
from .rooms import RoomSettings

_MAX_CORPUS_WEIGHT = 100
REPOSITORY_KEYS = {"speaker": ("speaker_id",), "mixture": ("mixture_id",), "both": ("mixture_id", "speaker_id")}


@dataclass
class RepositorySettings:
    """An entry of `cue_repositories`.

    Args:
        data: A dataset with cue columns, or what `load_data` takes. Its `audio` counts as `enrollment`.
        key: `speaker`, `mixture` or `both`. By default, whichever of `speaker_id` and `mixture_id` it has.
        choice: Among several candidates: `random`, for each sample, or `fixed`, the first.
    """

    data: Any = None
    key: str | None = None
    choice: str = "random"
    split: str = "train"

    def __post_init__(self) -> None:
        if self.data is None:
            raise InputError("A cue repository needs `data`: a directory, a manifest or a Hub id.")
        check_names([self.key or "both"], REPOSITORY_KEYS, "cue repository key")
        check_names([self.choice], ("random", "fixed"), "cue repository choice")


@strict
@dataclass
class DataSettings:
    """The `data` section of a recipe. A pair of numbers is a range to sample from.

    Args:
        segment_seconds: The length of a training mixture.
        enrollment_seconds: The length of a training enrollment. A shorter one is repeated.
        samples_per_epoch: For dynamic mixing. By default, twice the number of rows.
        both_targets: Use each mixture twice, with each of its first two speakers as the target.
        validation_samples, validation_seconds: The fixed mixtures that single-speaker validation data gives.
        level_db: The first speaker's RMS in dBFS.
        interferer_db: An interferer's RMS relative to the first speaker's.
        speeds: Speed perturbation factors. A source and its enrollment share one, which simulates a new speaker.
        same_corpus_probability: Of an interferer from the target's `corpus`, if the data has that column.
        partial_overlap_probability: Of an interferer that is active for only a part of the segment.
        third_talker_probability: Of one more interferer.
        solo_probability: Of a single-speaker mixture, which gives a target-only and a target-absent sample.
        noise_data, noise_probability, snr_db: Noise clips, their probability, and the first speaker's SNR.
        colour_probability, colour_db: Of random equalization of a source or an enrollment, and its maximum gain.
        telephone_probability: Of telephone bandwidth for a mixture or an enrollment.
        corpus_weights: By `corpus`, the relative probability that one of its clips is a mixture's first source.
        talkers: The number of speakers in a mixture, including the target.
        overlap_ratio: The fraction of the shorter of the first two sources that the other overlaps.
        absent_probability: Of cues that describe a speaker who is not in the mixture, so that the target is silence.
        alone_probability: Of omitting the interferers.
        room: See `RoomSettings`. A model that takes no `direction` gets only the first microphone.
        reverb_probability: Of a reverberant mixture. By default 1 with a `room` or a `direction`, else 0.
        enrollment_noise_probability: By default `noise_probability`.
        enrollment_reverb_probability: Of a separate room for the enrollment.
        keyword_words, validation_keyword_words: The number of words of the target's `text` in its `keywords`.
        cue_dropout: The probability of dropping each cue, or one for each cue by name. One cue always remains.
        cue_repositories: See `RepositorySettings`. The first that has a candidate fills an empty value.
        redraw_cues: Cues to sample again for each training sample, even where a mix-target row has one.
        stream_rows: The number of rows of a stream that are buffered for shuffling, mixing and enrollment.
        fixed: For scoring: mix-target rows are uncropped and in order, and every epoch is the same.
    """

    segment_seconds: Number = 3.0
    enrollment_seconds: Number = 4.0
    samples_per_epoch: int | None = None
    validation_samples: int = 200
    validation_seconds: Number = 4.0
    level_db: Numbers = (-35, -20)
    interferer_db: Numbers = (-5, 5)
    speeds: Numbers = (1.0,)
    same_corpus_probability: Number = 0.8
    partial_overlap_probability: Number = 0
    third_talker_probability: Number = 0
    solo_probability: Number = 0
    noise_data: str | None = None
    noise_probability: Number = 0
    snr_db: Numbers = (5, 30)
    colour_probability: Number = 0
    colour_db: Number = 6
    telephone_probability: Number = 0
    corpus_weights: dict[str, int] = field(default_factory=dict)
    talkers: int = 2
    overlap_ratio: Numbers = (1, 1)
    absent_probability: Number = 0
    alone_probability: Number = 0
    room: dict | None = None
    reverb_probability: Number | None = None
    enrollment_noise_probability: Number | None = None
    enrollment_reverb_probability: Number = 0
    keyword_words: Numbers = (2, 6)
    validation_keyword_words: Numbers = (4, 4)
    cue_dropout: Number | dict[str, Number] = 0
    cue_repositories: list[dict] = field(default_factory=list)
    redraw_cues: list[str] = field(default_factory=list)
    stream_rows: int = 500
    fixed: bool = False
    both_targets: bool = True

    @property
    def room_settings(self) -> RoomSettings:
        return build_settings(RoomSettings, self.room or {}, "room setting")

    @property
    def repository_settings(self) -> list[RepositorySettings]:
        return [build_settings(RepositorySettings, entry, "cue repository setting") for entry in self.cue_repositories]

    def validate_ranges(self) -> None:
        for name in (setting.name for setting in fields(self)):
            if (value := getattr(self, name)) is None:
                continue
            if name.endswith(("_probability", "_ratio", "_dropout")) and not all(
                0 <= item <= 1 for item in _list_numbers(value)
            ):
                raise InputError(f"`{name}` must be between 0 and 1, got {value}.")
            must_be_positive = name.endswith(("_seconds", "_words", "_rows", "_samples", "_epoch", "speeds"))
            if must_be_positive and not min(_list_numbers(value), default=0) > 0:
                raise InputError(f"`{name}` must be positive, got {value}.")
            is_range = name.endswith(("_db", "_ratio", "_words")) and isinstance(value, list | tuple)
            if is_range and (len(value) != 2 or value[0] > value[1]):
                raise InputError(f"`{name}` must be a minimum and a maximum, got {value}.")

    def validate_mixtures(self) -> None:
        if self.talkers < 2:
            raise InputError(f"`talkers` must be at least 2, got {self.talkers}. For one, use `alone_probability`.")
        if not all(1 <= weight <= _MAX_CORPUS_WEIGHT for weight in self.corpus_weights.values()):
            raise InputError(f"`corpus_weights` must be from 1 to {_MAX_CORPUS_WEIGHT}, got {self.corpus_weights}.")
        if self.absent_probability + self.alone_probability > 1:
            raise InputError("`absent_probability` and `alone_probability` add up to more than 1.")

    def validate_sections(self) -> None:
        _ = self.room_settings, self.repository_settings

    def for_model(self, preparers: Iterable[CuePreparer]) -> DataSettings:
        """Return a copy whose rooms have the array of a processor's spatial cue, unless `room` names its own."""
        for preparer in preparers:
            if isinstance(preparer.config, SpatialConfig):
                return replace(self, room={"mic_positions": preparer.config.mic_positions} | (self.room or {}))
        return replace(self)

    def for_validation(self) -> DataSettings:
        """Return fixed settings with two speakers and no augmentation, so that scores are comparable."""
        return DataSettings(
            segment_seconds=self.validation_seconds,
            enrollment_seconds=2 * self.validation_seconds,
            samples_per_epoch=self.validation_samples,
            room=self.room,
            reverb_probability=None if self.reverb_probability in (None, 1) else 0,
            keyword_words=self.validation_keyword_words,
            validation_keyword_words=self.validation_keyword_words,
            cue_repositories=self.cue_repositories,
            stream_rows=self.stream_rows,
            fixed=True,
        )


def _list_numbers(value: Any) -> list[Number]:
    return list(value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value])
