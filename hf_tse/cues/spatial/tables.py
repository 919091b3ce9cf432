"""Numeric tables with named columns and units, from arrays, dicts, data frames, text or files."""

import csv
import json
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...errors import InputError
from ...media.spans import parse_time
from ...utils.files import as_path
from ...utils.tables import create_csv_reader, find_header, read_lines, read_records

_MAX_FILE_MB = 64
_EMPTY_VALUES = ("", "na", "n/a", "#n/a", "none", "null")
# A spreadsheet error such as `#DIV/0!` is a value, not a comment.
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)")
_DECIMAL = re.compile(r"-?\d+([.,])\d+")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class Column:
    """
    Attributes:
        names: The accepted column names, canonical name first.
        units: The scale factor of each unit that may follow the name.
        optional: Whether the column defaults to zero.
    """

    names: tuple[str, ...]
    units: Mapping[str, float]
    optional: bool = False

    def get_scale(self, label: Any) -> float | None:
        """Return the scale factor of a header label such as `Time (ms)`, or None if it names another column."""
        name, *unit = re.findall(r"[^\W_]+", str(label).lower()) or [""]
        return {"": 1.0, **self.units}.get(" ".join(unit)) if name in self.names else None


def read_numeric_table(value: Any, columns: Sequence[Column], name: str) -> np.ndarray:
    """Return float64 values in the shape of the input, with NaN for empty ones. Named values follow `columns`.

    Args:
        value: Numbers, a dict or a list of dicts, any of these as text, or the path of a CSV, JSON or .npy file.
        name: The argument's name, for errors.
    """
    try:
        if isinstance(value, os.PathLike) or (isinstance(value, str) and not _is_literal(value)):
            name = f"{name} file {os.fspath(value)!r}"
            value = _read_file(as_path(value), columns)
        elif isinstance(value, str):
            value = _parse_literal(value)
        return _to_array(value, columns)
    except FileNotFoundError:
        raise InputError(f"The {name} does not exist. Give a CSV or JSON file, or numbers.") from None
    except (OSError, EOFError, ValueError, TypeError, csv.Error) as error:
        raise InputError(f"The {name} cannot be read: {error}") from None


def _is_literal(text: str) -> bool:
    is_json = text.lstrip().startswith(("[", "{")) and text.rstrip().endswith(("]", "}"))
    return is_json or all(map(_is_number, re.split(r"[\s,;()]+", text)))


def _parse_literal(text: str) -> Any:
    """Parse JSON, Python tuples, or rows delimited by semicolons or line breaks."""
    text = text.strip().replace("(", "[").replace(")", "]")
    if re.match(r"\{|\[\s*[\[{]", text):
        return json.loads(text)
    rows = [re.split(r"\s*,\s*|\s+", row.strip("[] \t\r")) for row in re.split(r"[;\n]|\]\s*,", text) if row.strip()]
    return rows[0] if len(rows) == 1 else rows


def _read_file(path: Path, columns: Sequence[Column]) -> Any:
    if path.stat().st_size > _MAX_FILE_MB * 2**20:
        raise ValueError(f"it is larger than {_MAX_FILE_MB} MB.")
    if path.suffix.lower() == ".npy":
        with path.open("rb") as file:
            return np.lib.format.read_array(file)
    lines = [line.strip(" \r\n") for line in read_lines(path)]
    if (text := "\n".join(lines).lstrip()).startswith(("[", "{")):
        return json.loads(text)
    return _parse_delimited(lines, columns, path.name)


def _parse_delimited(lines: list[str], columns: Sequence[Column], file_name: str) -> Any:
    body = ["" if _COMMENT.match(line) else line for line in lines]
    first_row = find_header(body, _count_numbers, allow_spaces=True)
    # NumPy writes its header as a comment. Each unit is attached to its name, in case the delimiter is a space.
    preamble = lines if first_row is None else lines[: first_row.line_index]
    candidates = [re.sub(r"(?<=\w) +(?=[(\[])", "", line.lstrip("# ")) for line in preamble]
    header = find_header(candidates, partial(_count_known_columns, columns), allow_spaces=True)
    if header is None:
        return _parse_headerless(body, "," if first_row is None else first_row.delimiter, columns)
    if first_row is not None and not body[header.line_index]:
        header = header._replace(delimiter=first_row.delimiter)
    body[header.line_index] = header.delimiter.join(f'"{field}"' for field in header.fields)
    rows = {record.location: record.require_fields() for record in read_records(header, body, file_name)}
    if not rows:
        raise ValueError("it has a header, but no rows.")
    _check_decimal_marks([field for row in rows.values() for field in row.values()], header.delimiter)
    # Unknown columns may contain any text, and are not parsed.
    known = {label: any(column.get_scale(label) for column in columns) for label in next(iter(rows.values()))}
    return {
        label: np.array([_parse_number(row[label], f"{location}: ") for location, row in rows.items() if is_known])
        for label, is_known in known.items()
    }


def _count_known_columns(columns: Sequence[Column], fields: list[str]) -> int:
    found = [column for column in columns if any(map(column.get_scale, fields))]
    # A line with one known word among others is a title.
    is_title = len(found) == 1 < sum(map(bool, fields))
    return len(found) if not is_title and all(column.optional or column in found for column in columns) else 0


def _count_numbers(fields: list[str]) -> int:
    return sum(map(bool, fields)) if all(map(_is_number, fields)) else 0


def _parse_headerless(lines: list[str], delimiter: str, columns: Sequence[Column]) -> list[list[str]]:
    rows = [row for row in create_csv_reader(lines, delimiter) if any(map(str.strip, row))]
    if not rows:
        raise ValueError("it is empty.")
    _check_decimal_marks([field.strip() for row in rows for field in row], delimiter)
    if invalid_rows := [row for row in rows if not all(map(_is_number, row))]:
        header = ",".join(column.names[0] for column in columns)
        raise ValueError(f"the row {invalid_rows[0]} is neither numbers nor a header such as {header}.")
    return rows if any(row[-1] for row in rows) else [row[:-1] for row in rows]


def _check_decimal_marks(fields: list[str], delimiter: str) -> None:
    marks = {match[1] for match in map(_DECIMAL.fullmatch, fields) if match}
    if len(marks) > 1 or delimiter == ",":
        for text in filter(_THOUSANDS.fullmatch, fields):
            if "," in text or delimiter != ",":
                raise ValueError(f"{text!r} may have a decimal mark or a thousands separator. Use decimal points only.")


def _to_array(value: Any, columns: Sequence[Column]) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiu":
        return value.astype(float)
    if hasattr(value, "columns"):
        has_labels = any(isinstance(label, str) for label in value.columns)
        value = {label: list(value[label]) for label in value.columns} if has_labels else np.asarray(value)
    if isinstance(value, list | tuple) and value and all(isinstance(row, Mapping) for row in value):
        labels = dict.fromkeys(label for row in value for label in row)
        value = {label: [row.get(label) for row in value] for label in labels}
    if isinstance(value, Mapping):
        return _stack_columns(value, columns)
    items = np.array(value.tolist() if isinstance(value, np.ndarray) else value, object)
    if any(isinstance(item, list | tuple | np.ndarray) for item in items.flat):
        raise ValueError("its rows differ in length.")
    return np.array([_parse_number(item) for item in items.flat], float).reshape(items.shape)


def _stack_columns(table: Mapping[Any, Any], columns: Sequence[Column]) -> np.ndarray:
    has_unknown = any(not any(column.get_scale(label) for column in columns) for label in table)
    arrays = []
    for column in columns:
        found = [_to_array(table[label], ()) * scale for label in table if (scale := column.get_scale(label))]
        if len(found) > 1:
            raise ValueError(f"it has {len(found)} columns for `{column.names[0]}`.")
        # An unknown label may be a misspelling of the missing one.
        if not found and (has_unknown or not column.optional):
            expected = ", ".join(other.names[0] for other in columns)
            raise ValueError(f"it has the columns {list(table)}. Name them {expected}.")
        arrays.append(found[0] if found else np.zeros(()))
    return np.atleast_2d(np.stack(np.broadcast_arrays(*arrays), -1))


def _parse_number(value: Any, error_prefix: str = "") -> float:
    text = unicodedata.normalize("NFKC", str(value)).strip().lower()
    text = text.replace("−", "-").replace(",", ".").removesuffix("°")
    if text in _EMPTY_VALUES:
        return np.nan
    try:
        return parse_time(text) if ":" in text else float(value if isinstance(value, torch.Tensor) else text)
    except ValueError:
        raise ValueError(f"{error_prefix}{value!r} is not a number.") from None


def _is_number(text: str) -> bool:
    try:
        _parse_number(text)
    except ValueError:
        return False
    return True
