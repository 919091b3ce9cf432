"""Builds a `datasets.Dataset` from a manifest, or from a directory of audio files."""

import json
import os
import re
import warnings
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from ..cues.spatial import read_direction, read_mic_positions
from ..errors import InputError
from ..media.sources import MEDIA_SUFFIXES, VIDEO_SUFFIXES
from ..media.spans import parse_spans
from ..utils.files import find_files
from ..utils.manifests import AUDIO_COLUMNS, JSON_SUFFIXES, get_column_role, read_manifest
from ..utils.rows import InvalidRows, Row, join_truncated, to_id
from ..utils.tables import read_json_records, read_words
from .splits import MISSING_SPLIT_MESSAGE, is_split_alias, mixes_train_and_held_out

_BATCH_SIZE = 2000


def load_manifest(path: Path, invalid_rows: InvalidRows) -> datasets.Dataset:
    """Return the valid rows of a manifest, and add the others to `invalid_rows`."""
    records = read_json_records(path) if path.suffix.lower() in JSON_SUFFIXES else ()
    has_enrollment_lists = any(isinstance(record.fields.get("enrollment"), list) for record in records)

    def generate_rows() -> Iterator[Row]:
        for location, fields, error in read_manifest(path):
            with invalid_rows.capture_errors(location):
                if error or fields.get("split", "") is None:
                    raise InputError(error or MISSING_SPLIT_MESSAGE)
                if has_enrollment_lists and isinstance(fields.get("enrollment"), str):
                    fields["enrollment"] = [fields["enrollment"]]
                yield {name: _parse_numbers(value, get_column_role(name)) for name, value in fields.items()}

    if (data := _build_dataset(generate_rows(), path)) is None:
        invalid_rows.raise_if_any()
    return data


def load_directory(directory: Path) -> datasets.Dataset:
    """Return a row for each audio file. Subdirectories are speakers, and a .txt file with its stem is a transcript."""
    transcript_errors, nested_splits = list[str](), set[str]()

    def generate_rows() -> Iterator[Row]:
        for file in find_files(directory, MEDIA_SUFFIXES):
            parents = file.relative_to(directory.absolute()).parts[:-1]
            nested_splits.update(filter(is_split_alias, parents[1:]))
            row = {"audio": str(file)} | ({"speaker_id": to_id(parents[0])} if parents else {})
            if file.suffix.lower() in VIDEO_SUFFIXES:
                row["video"] = str(file)
            if (transcript := file.with_suffix(".txt")).is_file():
                try:
                    row["text"] = read_words(transcript)
                except InputError as error:
                    transcript_errors.append(str(error))
            yield row

    if (data := _build_dataset(generate_rows(), directory)) is None:
        raise InputError(f"{str(directory)!r} has no recordings and no metadata.csv.")
    if mixes_train_and_held_out(nested_splits):
        raise InputError(
            f"{str(directory)!r} has the splits {', '.join(sorted(nested_splits))} inside its speaker directories. "
            "Arrange the files as SPLIT/SPEAKER/FILE, or list them in a metadata.csv with a `split` column."
        )
    if transcript_errors:
        message = (
            f"These transcripts are left out, so their rows have no `text`:\n  {join_truncated(transcript_errors)}"
        )
        warnings.warn(message, stacklevel=2)
    return data


def _parse_numbers(value: Any, role: str) -> Any:
    """Convert typed geometry and times to nested lists, so that each column has one Arrow type."""
    if value is None:
        return None
    if role in ("direction", "mic_positions"):
        array = (read_direction if role == "direction" else read_mic_positions)(value)
        return None if array is None else array.tolist()
    if role == "enrollment_span":
        return [list(span) for span in parse_spans(value, "`enrollment_span`")]
    if role != "word_times":
        return value
    text = value if isinstance(value, str) else json.dumps(value)
    try:
        times = [float(token) for token in re.split(r"[\s,;()\[\]]+|(?<=\d)-", text) if token]
        return [list(pair) for pair in batched(times, 2, strict=True)]
    except ValueError:
        raise InputError(f"`{role}` must be pairs of seconds, such as [[0.5, 1.2], [1.3, 2]]: got {text!r}.") from None


def _build_dataset(rows: Iterator[Row], source: Path) -> datasets.Dataset | None:
    """Return None if there are no rows. Converts in batches, because dicts take several times Arrow's memory."""
    tables, column_name = [], "A column"
    try:
        for batch in batched(rows, _BATCH_SIZE, strict=False):
            columns = {}
            for name in dict.fromkeys(name for row in batch for name in row):
                column_name = f"The column {name!r}"
                columns[name] = pa.array([row.get(name) for row in batch])
            tables.append(pa.table(columns))
        if not tables:
            return None
        column_name = "A column"
        # Without a fingerprint, `datasets` would hash the entire table.
        data = datasets.Dataset(pa.concat_tables(tables, promote_options="permissive"), fingerprint=os.urandom(8).hex())
    except (pa.ArrowException, OverflowError) as error:
        raise InputError(f"{column_name} of {str(source)!r} holds values of different types: {error}") from None
    # With these features, `push_to_hub` and `save_to_disk` store the files and not only their paths.
    for name, feature in data.features.items():
        if (role := get_column_role(name)) in (*AUDIO_COLUMNS, "video") and feature == datasets.Value("string"):
            data = data.cast_column(name, (datasets.Video if role == "video" else datasets.Audio)(decode=False))
    return data
