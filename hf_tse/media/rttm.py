"""Reads and writes RTTM, the diarization format of NIST, pyannote and Kaldi."""

import math
import os
from collections.abc import Iterable, Mapping

from ..errors import InputError
from ..utils.files import as_path, write_file_atomically
from ..utils.tables import read_numbered_lines
from .spans import Span

_OTHER_RECORD_TYPES = {
    *("SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-LEX", "NON-SPEECH", "FILLER", "EDIT", "IP", "SU", "CB"),
    *("A/P", "SPKR-INFO"),
}
_EMPTY_FIELD = "<NA>"
_EXAMPLE_LINE = "SPEAKER call 1 6.690 0.430 <NA> <NA> alice <NA> <NA>"
# Start and duration are rounded separately, so adjacent turns may be a millisecond apart.
_MAX_MERGED_GAP_SECONDS = 0.0015


def read_rttm(
    path: str | os.PathLike, recording_name: str | None = None, strict: bool = False
) -> dict[str, list[Span]]:
    """Return each speaker's sorted, disjoint (start, end) spans in seconds, in order of first appearance.

    Args:
        recording_name: Selects the recording if the file describes several, with or without a file extension.
            A file of one recording may name it anything: pyannote writes `waveform` or `<NA>` for audio in memory.
        strict: Require `recording_name` to match even then.
    """
    path = as_path(path)
    turns_by_recording: dict[str, list[tuple[Span, str]]] = {}
    for location, line in read_numbered_lines(path):
        # Concatenated files can have a byte order mark on any line.
        fields = line.lstrip("\ufeff").split()
        if fields and not fields[0].startswith((";", "#")) and fields[0].upper() not in _OTHER_RECORD_TYPES:
            recording, span, speaker = _parse_turn(fields, location)
            turns_by_recording.setdefault(recording, []).append((span, speaker))
    spans_by_name: dict[str, list[Span]] = {}
    for (start, end), speaker in sorted(_select_turns(turns_by_recording, recording_name, strict, path.name)):
        if end > start:
            spans = spans_by_name.setdefault(speaker, [])
            if spans and start <= spans[-1][1] + _MAX_MERGED_GAP_SECONDS:
                spans[-1] = spans[-1][0], max(spans[-1][1], end)
            else:
                spans.append((start, end))
    return spans_by_name


def _parse_turn(fields: list[str], location: str) -> tuple[str, Span, str]:
    """Return the recording, the span and the speaker of a SPEAKER line. Both names may contain spaces."""
    error = InputError(f"{location}: expected an RTTM line such as {_EXAMPLE_LINE!r}, got {' '.join(fields)[:120]!r}.")
    # The orthography field follows the two times, unless it is the recording's name that is empty.
    times_end = fields.index(_EMPTY_FIELD, 5) if _EMPTY_FIELD in fields[5:] else 5
    times_end = times_end if fields[times_end : times_end + 2] == [_EMPTY_FIELD] * 2 else 5
    if fields[0].upper() != "SPEAKER" or len(fields) < times_end + 3:
        raise error
    try:
        start, duration = (float(field.replace(",", ".")) for field in fields[times_end - 2 : times_end])
    except ValueError:
        raise error from None
    if not (math.isfinite(start + duration) and duration >= 0):
        raise InputError(
            f"{location}: the start ({start:g}) must be finite and the duration ({duration:g}) at least 0."
        )
    # The confidence and the lookahead time are optional.
    name_fields = fields[times_end + 2 :]
    name_fields = name_fields[: name_fields.index(_EMPTY_FIELD)] if _EMPTY_FIELD in name_fields else name_fields
    name_fields = name_fields[: max(len(fields) - times_end - 4, 1)]
    if not name_fields:
        raise InputError(f"{location}: the speaker name, in the eighth field, is missing.")
    # pyannote's first turn can start slightly before 0.
    return " ".join(fields[1 : times_end - 3]), (max(start, 0), round(start + duration, 6)), " ".join(name_fields)


def _select_turns[Turn](
    turns: Mapping[str, list[Turn]], recording_name: str | None, strict: bool, file_name: str
) -> list[Turn]:
    if len(turns) < (1 if strict else 2):
        return next(iter(turns.values()), [])
    if recording_name is not None:
        turns_by_name = {_format_name(name): value for name, value in turns.items()}
        turns_by_stem = {name.rpartition(".")[0]: value for name, value in turns_by_name.items() if "." in name}
        name = _format_name(recording_name)
        if found := turns_by_name.get(name) or turns_by_name.get(name.rpartition(".")[0]) or turns_by_stem.get(name):
            return found
    problem = "" if recording_name is None else f", and none is {recording_name!r}"
    raise InputError(
        f"{file_name} describes {len(turns)} recording(s), such as {next(iter(turns))!r}{problem}. "
        "Keep only the lines of one recording, or name the audio file after it."
    )


def format_rttm(spans_by_name: Mapping[str, Iterable[Span]], recording_name: str) -> str:
    """Return SPEAKER lines sorted by start time. Whitespace in a name, which separates fields, becomes `_`."""
    names = [_format_name(name) for name in spans_by_name]
    if len(set(names)) < len(names):
        raise InputError(f"Speaker names must differ in more than whitespace, got {list(spans_by_name)}.")
    turns = sorted(
        (round(start, 3), round(end, 3), name)
        for name, spans in zip(names, spans_by_name.values(), strict=True)
        for start, end in spans
    )
    recording = _format_name(recording_name)
    return "".join(
        f"SPEAKER {recording} 1 {start:.3f} {end - start:.3f} <NA> <NA> {name} <NA> <NA>\n"
        for start, end, name in turns
    )


def write_rttm(
    path: str | os.PathLike, spans_by_name: Mapping[str, Iterable[Span]], recording_name: str, overwrite: bool = False
) -> None:
    with write_file_atomically(as_path(path), overwrite) as temporary_path:
        temporary_path.write_bytes(format_rttm(spans_by_name, recording_name).encode(errors="replace"))


def _format_name(name: str) -> str:
    return "_".join(name.split()) or "_"
