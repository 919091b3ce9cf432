"""A user's own directory or manifest."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets

from ...errors import InputError
from ...media.sources import store_file
from ...utils.arrow import Table, check_speaker_ids
from ...utils.manifests import (
    AUDIO_COLUMNS,
    FILE_COLUMNS,
    NUMERIC_COLUMNS,
    TEXT_COLUMNS,
    get_column_role,
    is_manifest,
    read_column_names,
)
from ...utils.rows import ID_COLUMNS, InvalidRows, Row, format_row_label, to_id
from ..loading import open_split
from ..schema import get_row_kind, get_utterance
from ..splits import divide_by_column, find_splits
from .corpus import Corpus, Entry, PathLike, require_path
from .embedding import get_feature

_STORED_FILE = {"file_name": datasets.Value("string"), "content": datasets.Value("binary")}


def manifest(source: PathLike) -> Corpus:
    """Return the rows that `load_data` gives for a local source, with the files of custom cues."""
    invalid_rows, located = InvalidRows(), find_splits(require_path(source, "source"))
    opened = located._replace(parts={name: open_split(paths, invalid_rows) for name, paths in located.parts.items()})
    splits, naming = divide_by_column(opened, invalid_rows, remove_column=True)
    file_columns = {name: _list_custom_file_columns(paths[0]) for name, paths in located.parts.items()}
    if len(file_columns) == 1:
        file_columns = dict.fromkeys(splits, *file_columns.values())
    if len({get_row_kind(data.column_names) for data in splits.values()}) > 1:
        raise InputError("The splits hold different kinds of rows. Prepare each one by itself.")
    tables = {name: Table(data) for name, data in splits.items()}
    check_speaker_ids(name for table in tables.values() for name in table.get_labels("speaker_id").names)
    features: dict[str, Any] = {}
    for split, table in tables.items():
        for name, feature in table.features.items():
            stored = _STORED_FILE if name in file_columns[split] else _get_stored_feature(name, feature)
            if stored is not None and features.get(name) not in (None, stored):
                raise InputError(f"The column {name!r} has a different type in one split than in another.")
            features[name] = stored or features.get(name)
    # Only the segment is stored.
    features.pop("audio_span", None)
    entries = {name: _list_entries(table, file_columns[name]) for name, table in tables.items()}
    return Corpus(list(features), entries, features=features, invalid_rows=invalid_rows, is_divided=naming != "none")


def _list_custom_file_columns(path: Path) -> set[str]:
    columns = read_column_names(path) if is_manifest(path) else set()
    names = {column.removesuffix("_file_name") for column in columns if column.endswith("_file_name")}
    names = {name for name in names if get_column_role(name) not in (*FILE_COLUMNS, *NUMERIC_COLUMNS, *TEXT_COLUMNS)}
    if duplicates := sorted(names & columns):
        raise InputError(f"{str(path)!r} has both `{duplicates[0]}` and `{duplicates[0]}_file_name`. Keep one of them.")
    return names


def _get_stored_feature(name: str, feature: Any) -> Any:
    """Return None for a column without values."""
    role = get_column_role(name)
    if feature == datasets.Value("null"):
        return None
    if role in AUDIO_COLUMNS and isinstance(feature, datasets.List) and not _is_numeric(feature):
        return datasets.List(get_feature(name))
    return get_feature(name) if role in (*FILE_COLUMNS, *ID_COLUMNS) else feature


def _is_numeric(feature: Any) -> bool:
    if isinstance(feature, datasets.List):
        return _is_numeric(feature.feature)
    return isinstance(feature, datasets.Value) and feature.dtype.startswith(("float", "int"))


def _list_entries(table: Table, file_columns: set[str]) -> Iterator[Entry]:
    def read_rows(row: Row) -> list[Row]:
        stored_files = {name: store_file(row[name], name) for name in file_columns & row.keys()}
        ids = {name: to_id(row[name]) for name in row if get_column_role(name) in ID_COLUMNS}
        return [row | stored_files | ids | {"audio": get_utterance(row)}]

    return (Entry(format_row_label(row, index), partial(read_rows, row)) for index, row in enumerate(table))
