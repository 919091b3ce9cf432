"""Row and column access to a `datasets.Dataset` that leaves audio and video undecoded."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import InputError
from .rows import Row, is_empty, to_id

_NESTED_TYPES = (pa.ExtensionType, pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_LIST_ARRAYS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)


def disable_decoding(data: Any) -> Any:
    """Return `data` with undecoded media columns: `datasets` needs torchcodec to decode, and downmixes the audio."""
    for name, feature in (data.features or {}).items():
        if isinstance(feature, datasets.Audio | datasets.Video) and feature.decode:
            data = data.cast_column(name, type(feature)(decode=False))
    return data


def check_speaker_ids(speaker_ids: Iterable[str]) -> None:
    """Reject ids that differ only in letter case, which may be one speaker or two."""
    spellings: dict[str, str] = {}
    for speaker_id in speaker_ids:
        if (other_id := spellings.setdefault(speaker_id.casefold(), speaker_id)) != speaker_id:
            raise InputError(
                f"The speakers {other_id!r} and {speaker_id!r} differ only in letter case. "
                "Use one spelling if they are one person, and distinct ids if they are two."
            )


@dataclass(frozen=True)
class Labels:
    """A dictionary-encoded id column. `codes` index `names`, and are -1 for an empty value."""

    codes: np.ndarray
    names: list[str]

    @cached_property
    def _codes_by_name(self) -> dict[str, int]:
        return {name: code for code, name in enumerate(self.names)}

    @cached_property
    def _groups(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.codes, kind="stable").astype(np.int32)
        return order, np.searchsorted(self.codes[order], np.arange(len(self.names) + 1))

    def get_indices(self, code: int) -> np.ndarray:
        order, bounds = self._groups
        return order[bounds[code] : bounds[code + 1]]

    def find_indices(self, name: str | None) -> np.ndarray:
        return self.get_indices(self._codes_by_name[name]) if name in self._codes_by_name else self.codes[:0]


class Table:
    """Rows by index, without their empty values. Numeric lists are read as arrays, never as Python lists.

    Args:
        data: A `datasets.Dataset`, or a list of dicts such as a window of a stream.
        first_index: The index of the window's first row in its stream.
        features: The `datasets.Features` of a list of dicts, if they are known.
    """

    def __init__(self, data: Any, first_index: int = 0, features: Any = None) -> None:
        self.is_dataset = isinstance(data, datasets.Dataset)
        self._is_arrow = self.is_dataset and data.format["type"] != "custom"
        self._rows: Any = data.with_format("arrow") if self._is_arrow else data
        self.first_index = first_index
        self.features = data.features if self.is_dataset else features or {}
        self._cached_row: tuple[int, Row] = (-1, {})
        if self._is_arrow:
            self.column_names = list(self._rows.column_names)
        else:
            self.column_names = list({name: None for row in ([data[0]] if self.is_dataset else data) for name in row})

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Row:
        # A row is often requested twice in succession: to check it, and to use it.
        if self._cached_row[0] != index:
            row = self._rows[int(index)]
            items = zip(row.column_names, map(_to_python, row.columns), strict=True) if self._is_arrow else row.items()
            self._cached_row = index, {name: value for name, value in items if not is_empty(value)}
        return dict(self._cached_row[1])

    def get_labels(self, name: str) -> Labels:
        """Return the ids of column `name`, numbered in order of first appearance."""
        no_labels = Labels(np.full(len(self), -1, np.int32), [])
        if name not in self.column_names:
            return no_labels
        column = self._get_column(name) if self._is_arrow else pa.array([to_id(row.get(name)) for row in self._rows])
        values = column.unique().drop_null()
        ids = list(map(to_id, values.to_pylist()))
        codes_by_id = {label: code for code, label in enumerate(filter(None, dict.fromkeys(ids)))}
        if not codes_by_id:
            return no_labels
        if name.startswith("speaker_id"):
            check_speaker_ids(codes_by_id)
        codes = np.array([codes_by_id.get(label or "", -1) for label in [*ids, None]], np.int32)
        return Labels(codes[np.asarray(pc.index_in(column, values).fill_null(-1))], list(codes_by_id))

    def get_present_mask(self, name: str) -> np.ndarray:
        """Return which rows have a value in column `name`, without reading files or frames."""
        if name not in self.column_names:
            return np.zeros(len(self), bool)
        if not self._is_arrow:
            return np.array([not is_empty(row.get(name)) for row in self._rows])
        column = self._get_column(name)
        if _is_string(column.type):
            return np.asarray(pc.match_substring_regex(column, r"\S").fill_null(False))
        return ~np.asarray(column.is_null(nan_is_null=True))

    def iter_paths(self, name: str) -> Iterator[tuple[int, str]]:
        """Yield the row index and path of each file that column `name` refers to but does not embed."""
        if not self._is_arrow:
            return
        column = self._get_column(name)
        indices = np.arange(len(column))
        if isinstance(column.type, pa.ListType | pa.LargeListType):
            indices, column = np.asarray(pc.list_parent_indices(column)), pc.list_flatten(column)
        if pa.types.is_struct(column.type) and {"bytes", "path"} <= set(column.type.names):
            column = pc.if_else(pc.struct_field(column, "bytes").is_null(), pc.struct_field(column, "path"), None)
        if _is_string(column.type):
            paths = (scalar.as_py() for scalar in column)
            yield from ((int(index), path) for index, path in zip(indices, paths, strict=True) if not is_empty(path))

    def _get_column(self, name: str) -> pa.ChunkedArray:
        return self._rows.select_columns(name)[:][name]


def _is_string(data_type: pa.DataType) -> bool:
    return pa.types.is_string(data_type) or pa.types.is_large_string(data_type)


def _to_python(column: pa.ChunkedArray) -> Any:
    """Return the only value of `column`, as an array if it is a rectangular list of numbers."""
    if not isinstance(column.type, _NESTED_TYPES):
        return column[0].as_py()
    values = next(chunk for chunk in column.chunks if len(chunk))
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    shape = []
    while isinstance(values, _LIST_ARRAYS) and not values.null_count:
        sizes = values.value_lengths().unique()
        if len(sizes) != 1:
            break
        shape.append(sizes[0].as_py())
        values = values.flatten()
    if shape and (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
        return values.to_numpy(zero_copy_only=False, writable=True).reshape(shape)
    return column[0].as_py()
