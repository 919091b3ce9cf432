"""Dataset rows: empty values, ids, and errors that name the invalid rows."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..errors import InputError

type Row = dict[str, Any]

ID_COLUMNS = ("mixture_id", "speaker_id", "utterance_id")
MAX_LISTED_ITEMS = 20


def is_empty(value: Any) -> bool:
    """Return whether `value` is None, NaN, blank text, or a container of only those."""
    if isinstance(value, str | bytes):
        return not value or value.isspace()
    if isinstance(value, dict | list | tuple):
        return all(map(is_empty, value.values() if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray):
        is_float = value.dtype.kind == "f"
        return value.size == 0 or (is_float and bool(np.isnan(value.flat[0]) and np.isnan(value).all()))
    return value is None or (isinstance(value, float | np.floating) and bool(np.isnan(value)))


def to_id(value: Any) -> str | None:
    """Return `value` as stripped NFC text, or None if it is empty."""
    if is_empty(value):
        return None
    # An integer column with a missing value is often stored as floats.
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    return unicodedata.normalize("NFC", text.strip())


def format_row_label(row: Mapping[str, Any], index: int | None = None) -> str:
    """Return a label for error messages, from the row's ids and its zero-based `index`."""
    ids = ", ".join(f"{name} {to_id(row[name])!r}" for name in ID_COLUMNS if not is_empty(row.get(name)))
    label = "The row" if index is None else f"Row {index}"
    return f"{label} ({ids})" if ids else label


@contextmanager
def add_row_context(row: Mapping[str, Any], index: int | None = None) -> Iterator[None]:
    """Prefix the message of any `InputError` with the row's label."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{format_row_label(row, index)}: {error}") from None


def join_truncated(items: Sequence[str], separator: str = "\n  ") -> str:
    """Join the first `MAX_LISTED_ITEMS` items, and state how many are omitted."""
    omitted_count = len(items) - MAX_LISTED_ITEMS
    return separator.join([*items[:MAX_LISTED_ITEMS], *([f"and {omitted_count} more"] if omitted_count > 0 else [])])


class InvalidRows(list[str]):
    """One message for each row that failed validation, as `label: cause`."""

    @contextmanager
    def capture_errors(self, label: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.append(f"{label}: {error}")

    def raise_if_any(self, advice: str = "") -> None:
        if self:
            raise InputError(f"These rows cannot be used:\n  {join_truncated(self)}\n{advice}".strip())
