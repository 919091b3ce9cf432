"""The kinds of dataset rows, and access to their audio columns."""

from collections.abc import Collection
from enum import StrEnum
from typing import Any

import numpy as np

from ..errors import InputError
from ..media.reader import AudioReader, is_same_file
from ..utils.manifests import resolve_audio_span
from ..utils.rows import Row

SPEAKER_DIRECTORY_HINT = "In a directory, give each speaker's recordings a subdirectory."


class RowKind(StrEnum):
    SINGLE_SPEAKER = "single-speaker"
    MIX_TARGET = "mix-target"
    LISTED = "listed"


def get_row_kind(column_names: Collection[str]) -> RowKind:
    if "mixture" in column_names and "target" in column_names:
        return RowKind.MIX_TARGET
    if "source_1" in column_names:
        return RowKind.LISTED
    if "audio" in column_names and "speaker_id" in column_names:
        return RowKind.SINGLE_SPEAKER
    raise InputError(
        "The data needs the columns `audio` (or `file_name`) and `speaker_id`, or `mixture` and `target`: "
        f"it has {', '.join(map(repr, column_names))}. {SPEAKER_DIRECTORY_HINT}"
    )


def get_utterance(row: Row) -> Any:
    """Return the row's `audio` value, or the decoded segment of it that `audio_span` selects."""
    if "audio_span" not in row:
        return row.get("audio")
    reader = AudioReader(row.get("audio"), "audio", row.get("sampling_rate"))
    start, end = resolve_audio_span(row["audio_span"], reader.seconds)
    return row["audio"] if (start, end) == (0, reader.seconds) else reader.read_span(start, end)


def open_utterance(row: Row, role: str = "audio") -> AudioReader:
    return AudioReader(get_utterance(row), role, row.get("sampling_rate"))


def open_mixture_and_target(row: Row) -> tuple[AudioReader, AudioReader]:
    """Open both, and check that they are equally long."""
    mixture, target = (AudioReader(row.get(role), role, row.get("sampling_rate")) for role in ("mixture", "target"))
    rates = {mixture.sampling_rate, target.sampling_rate}
    # At different sampling rates, the durations cannot agree to better than one sample.
    if abs(mixture.seconds - target.seconds) > (1 / min(rates) if len(rates) > 1 else 0):
        raise InputError(
            f"The lengths are unequal: the mixture has {mixture.length} samples at {mixture.sampling_rate} Hz, "
            f"and the target {target.length} at {target.sampling_rate} Hz."
        )
    return mixture, target


def list_enrollment_clips(enrollment: Any) -> list:
    """Return an `enrollment` value as a list of clips. A list of numbers is one clip."""
    if not isinstance(enrollment, list | tuple):
        return [enrollment]
    return [np.asarray(enrollment)] if isinstance(enrollment[0], int | float) else list(enrollment)


def check_enrollment(row: Row) -> None:
    if any(is_same_file(clip, row["target"]) for clip in list_enrollment_clips(row.get("enrollment"))):
        raise InputError("The enrollment is the target's own audio. Give another recording of that speaker.")
