"""The manifest reader: CSV, TSV and JSON Lines files that list audio files and their cues."""

import math
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from .rows import ID_COLUMNS, Row, is_empty, to_id
from .tables import (
    Record,
    create_csv_reader,
    find_header,
    normalize_column_name,
    read_json_records,
    read_lines,
    read_numbered_lines,
    read_records,
    read_words,
)

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt", *JSON_SUFFIXES)

AUDIO_COLUMNS = ("audio", "mixture", "target", "enrollment", "source")
FILE_COLUMNS = (*AUDIO_COLUMNS, "video", "lips")
GEOMETRY_COLUMNS = ("direction", "mic_positions")
NUMERIC_COLUMNS = ("gain", *GEOMETRY_COLUMNS, "word_times", "enrollment_span")
TEXT_COLUMNS = (*ID_COLUMNS, "corpus", "text", "keywords", "face", "split")

_COLUMN_ALIASES = {
    "audio": ("file_name", "filename", "file", "path", "file_path", "audio_path", "audio_filepath", "wav"),
    "speaker_id": ("speaker", "spk", "client_id"),
    "text": ("transcript", "transcription", "sentence"),
}
_KEY_COLUMNS = (*FILE_COLUMNS, "direction", "keywords")
_REQUIRED_COLUMNS = ("audio", "mixture", "target", "source")
_TIMED_COLUMNS = ("video", "lips", "enrollment_span", "keywords_span")
_MISSING_MARKERS = ("NA", "N/A", "#N/A", "NaN", "NULL", "None")
# Manifests round their durations.
_DURATION_TOLERANCE_SECONDS = 0.05


class ManifestRow(NamedTuple):
    """
    Attributes:
        location: The file name, line number and id, for messages.
        fields: The values by the package's column names, with absolute paths and None for an empty value. Directions
            and spans stay as they were typed. NeMo's `offset` and `duration` become `audio_span`.
        error: Why the row is invalid, in which case `fields` is empty.
    """

    location: str
    fields: Row
    error: str | None = None


def split_speaker_suffix(column: str) -> tuple[str, int | None]:
    """Return ("gain", 2) for `gain_2`, and (`column`, None) for a name without a speaker number."""
    match = re.fullmatch(r"(.+)_([1-9])", column)
    return (match[1], int(match[2])) if match else (column, None)


def get_column_role(column: str) -> str:
    """Return the name of `column` without its speaker number. `source` is audio only as `source_N`."""
    return "" if column == "source" else split_speaker_suffix(column)[0]


def is_manifest(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in MANIFEST_SUFFIXES


def has_manifest_columns(path: Path) -> bool:
    """Return whether the file begins like a manifest, unlike other tables and JSON files beside a corpus."""
    if path.suffix.lower() in JSON_SUFFIXES:
        return bool(_count_known_columns(list(next(read_json_records(path), Record("", {})).fields)))
    return find_header(read_lines(path), _count_known_columns) is not None


def read_column_names(path: Path) -> set[str]:
    """Return the normalized column names of a manifest, with any `_file_name` suffix."""
    names: set[str] = set()
    for record in _read_manifest_records(path):
        names.update(map(normalize_column_name, record.fields))
        if names and path.suffix.lower() not in JSON_SUFFIXES:
            break
    return names


def read_manifest(path: Path) -> Iterator[ManifestRow]:
    """Yield every row, valid or not. Only a problem with the whole file raises an `InputError`."""
    is_empty_file = True
    for record in _read_manifest_records(path):
        is_empty_file = False
        fields = {normalize_column_name(name): value for name, value in record.fields.items()}
        row_id = to_id(fields.get("mixture_id")) or to_id(fields.get("utterance_id"))
        location = f"{record.location} ({row_id})" if row_id else record.location
        try:
            parsed = {} if record.error else _parse_fields(fields, _get_search_directories(path, fields))
        except InputError as error:
            yield ManifestRow(location, {}, str(error))
        else:
            yield ManifestRow(location, parsed, record.error)
    if is_empty_file:
        raise InputError(f"{str(path)!r} has no rows.")


def list_manifest_inputs(path: Path) -> Iterator[Path]:
    """Yield each existing file that the manifest names outside its `output` column, in invalid rows too."""
    for record in _read_manifest_records(path):
        fields = {normalize_column_name(name): value for name, value in record.fields.items()}
        values = [value for name, value in fields.items() if name != "output"]
        if record.error:
            # The columns of a malformed line are unknown, so any of its tokens may be a path.
            values = [*re.split(r'[,;\t|"\r\n]', record.text), *re.split(r"""[\s,;|"':{}\[\]]""", record.text)]
            values += [value for delimiter in ",;\t|" for value in next(create_csv_reader([record.text], delimiter))]
        for value in values:
            for name in value if isinstance(value, list) else [value]:
                with suppress(InputError):
                    yield Path(_find_file(name, _get_search_directories(path, fields), "file"))


def parse_number(value: Any, role: str) -> float:
    """Parse a finite gain or time. Neither is written with a thousands separator, so a comma is a decimal mark."""
    with suppress(ValueError):
        if math.isfinite(number := float(str(value).replace(",", "."))):
            return number
    raise InputError(f"The {role} {value!r} is not a number.")


def resolve_audio_span(span: Sequence[float], seconds: float) -> tuple[float, float]:
    """Return the start and end of an `audio_span` within audio of `seconds`, or raise if it lies outside."""
    start, end = map(float, span)
    if start >= seconds or seconds + _DURATION_TOLERANCE_SECONDS < end < math.inf:
        raise InputError(f"`offset` and `duration` give {start:g} to {end:g} s, but the audio lasts {seconds:g} s.")
    return start, seconds if end > seconds - _DURATION_TOLERANCE_SECONDS else end


def _read_manifest_records(path: Path) -> Iterator[Record]:
    if path.suffix.lower() in JSON_SUFFIXES:
        if next(read_numbered_lines(path), ("", ""))[1] in ("[", "{"):
            raise InputError(f"{str(path)!r} must be JSON Lines: one object on each line, without an enclosing list.")
        yield from read_json_records(path)
        return
    if (header := find_header(read_lines(path), _count_known_columns)) is None:
        raise InputError(
            f"{str(path)!r} has no header that names `file_name` and `speaker_id`, or `mixture` and `target`."
        )
    for record in read_records(header, read_lines(path), path.name):
        # Spreadsheets use semicolons where the decimal mark is a comma.
        for name in record.fields if header.delimiter == ";" else ():
            if get_column_role(name) in NUMERIC_COLUMNS:
                record.fields[name] = re.sub(r"^([-+]?\d+),(\d+)$", r"\1.\2", record.fields[name])
        yield record


def _count_known_columns(names: list[str]) -> int:
    aliases = {alias: column for column, aliases in _COLUMN_ALIASES.items() for alias in aliases}
    columns = (aliases.get(name, name.removesuffix("_file_name")) for name in map(normalize_column_name, names))
    known = [
        role for role in map(get_column_role, columns) if role in (*_KEY_COLUMNS, *ID_COLUMNS, *NUMERIC_COLUMNS, "text")
    ]
    return len(known) if set(known) & set(_KEY_COLUMNS) else 0


def _get_search_directories(manifest_path: Path, fields: Row) -> list[Path]:
    directory = manifest_path.absolute().parent
    # Common Voice names its files relative to `clips`.
    return [directory, directory / "clips"] if "client_id" in fields else [directory]


def _parse_fields(fields: Row, directories: list[Path]) -> Row:
    is_nemo = "audio_filepath" in fields
    for column, aliases in _COLUMN_ALIASES.items():
        alias = next((alias for alias in aliases if alias in fields), None)
        if alias and column not in fields and not (column == "audio" and "mixture" in fields):
            fields = {column if name == alias else name: value for name, value in fields.items()}
    row = {name.removesuffix("_file_name"): _parse_value(name, value, directories) for name, value in fields.items()}
    if "audio" in row and row.get("speaker_id", "") is None:
        raise InputError("It has no `speaker_id`.")
    # Outside NeMo's format, a `duration` without an `offset` only describes the file.
    if "offset" in row or (is_nemo and "duration" in row):
        row |= _parse_audio_span(row)
    return row


def _parse_value(column: str, value: Any, directories: list[Path]) -> Any:
    name = column.removesuffix("_file_name")
    role = get_column_role(name)
    is_file = column != name or role in FILE_COLUMNS
    has_markers = is_file or role in (*NUMERIC_COLUMNS, "keywords", "face", "sampling_rate", "split", "offset")
    if is_empty(value) or (
        has_markers and (value in _MISSING_MARKERS or (role != "keywords" and value in ("nan", "-")))
    ):
        if role in _REQUIRED_COLUMNS:
            raise InputError(f"It has no `{name}`.")
        return None
    items = value if isinstance(value, list) else [value]
    if role in GEOMETRY_COLUMNS and isinstance(value, str) and re.search(r"\.[A-Za-z]+$", value):
        is_file = True
    if is_file:
        paths = [_find_file(item, directories, role) for item in items]
        if name == "enrollment" and isinstance(value, list):
            return paths
        if len(paths) > 1:
            raise InputError(f"`{name}` must be one file, got {value}.")
        if role in GEOMETRY_COLUMNS or role not in (*NUMERIC_COLUMNS, *TEXT_COLUMNS):
            return paths[0]
        return _parse_value(name, read_words(Path(paths[0])), directories)
    if role in TEXT_COLUMNS:
        return ("," if role == "face" else " ").join(str(to_id(item)) for item in items)
    if role == "gain":
        return parse_number(value, role)
    if role in (*GEOMETRY_COLUMNS, "word_times") and isinstance(value, str):
        if re.fullmatch(r"[-+]?\d+,\d+", value):
            raise InputError(
                f"`{role}` {value!r} may be one number or two. Write {value.replace(',', '.')} or [{value}]."
            )
        if re.fullmatch(r"\([\d.]+\)", value):
            raise InputError(f"`{role}` {value!r} may be a negative number. Write {value[1:-1]} or -{value[1:-1]}.")
    return value


def _parse_audio_span(row: Row) -> Row:
    if "audio" not in row:
        if row["offset"] is not None and row.get("duration") is not None:
            raise InputError("`offset` and `duration` select a segment of `audio` only. Cut the files, or rename them.")
        return {}
    start = 0.0 if row.get("offset") is None else parse_number(row["offset"], "offset")
    duration = None if row.get("duration") is None else parse_number(row["duration"], "duration")
    if start < 0 or (duration or 0) < 0:
        raise InputError(f"`offset` and `duration` must not be negative, got {start:g} and {duration}.")
    if start and (timed := [name for name in _TIMED_COLUMNS if row.get(name) is not None]):
        raise InputError(f"`{timed[0]}` may count from the start of the file or from `offset`. Cut the file instead.")
    # In NeMo, a duration of zero means the rest of the file.
    return {"offset": start, "duration": duration, "audio_span": [start, start + (duration or math.inf)]}


def _find_file(value: Any, directories: list[Path], role: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"The {role} must be the name of a file, got {value!r}.")
    # Windows writes backslashes, and macOS may store names in decomposed Unicode.
    slashed = value.strip().replace("\\", "/")
    names = dict.fromkeys([value, slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))])
    for directory in directories:
        for name in names:
            # `os.path` is several times faster than `Path`, which counts for a million rows.
            if os.path.isfile(path := os.path.join(directory, os.path.expanduser(name))):  # noqa: PTH111, PTH113, PTH118
                return os.path.abspath(path) if ".." not in name else os.path.realpath(path)  # noqa: PTH100
    raise InputError(f"The {role} {value!r} does not exist.")
