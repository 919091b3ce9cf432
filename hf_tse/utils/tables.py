"""Readers for UTF-8 text files: lines, JSON Lines, and delimited tables as spreadsheets save them."""

import csv
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError

MAX_LINE_LENGTH = 2**26
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 100


class Header(NamedTuple):
    line_index: int
    delimiter: str
    fields: list[str]


class Record(NamedTuple):
    """A row of a table, or a line of a JSON Lines file.

    Attributes:
        location: The file name and line number, for messages.
        fields: The values by column name. Empty if the line is malformed.
        error: Why the line is malformed, or None.
        text: The line as it is in the file.
    """

    location: str
    fields: dict[str, Any]
    error: str | None = None
    text: str = ""

    def require_fields(self) -> dict[str, Any]:
        """Return `fields`, or raise an `InputError` with the location if the line is malformed."""
        if self.error:
            raise InputError(f"{self.location}: {self.error}")
        return self.fields


def read_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a UTF-8 file with their line ends."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            while line := file.readline(MAX_LINE_LENGTH + 1):
                if len(line) > MAX_LINE_LENGTH:
                    raise InputError(f"{str(path)!r} has a line longer than the limit, {MAX_LINE_LENGTH:,} characters.")
                yield line
    except UnicodeDecodeError:
        raise InputError(f'{str(path)!r} is not UTF-8 text. Save it as "CSV UTF-8", or as UTF-8.') from None
    except OSError as error:
        raise InputError(f"{str(path)!r} cannot be read: {error.strerror}.") from None


def read_words(path: Path) -> str:
    """Return the text of a file with each run of whitespace replaced by one space."""
    return " ".join("".join(read_lines(path)).split())


def read_numbered_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the location and the stripped text of each line that is not blank."""
    for line_number, line in enumerate(read_lines(path), 1):
        if line.strip():
            yield f"{path.name}, line {line_number}", line.strip()


def parse_json_record(text: str, location: str) -> Record:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        return Record(location, {}, f"It is not valid JSON: {getattr(error, 'msg', error)}.", text)
    if not isinstance(value, dict):
        return Record(location, {}, "It must be a JSON object, in braces.", text)
    return Record(location, value, None, text)


def read_json_object(path: Path) -> dict[str, Any]:
    return parse_json_record("".join(read_lines(path)), repr(str(path))).require_fields()


def read_json_records(path: Path) -> Iterator[Record]:
    """Yield a record for each line of a JSON Lines file."""
    return (parse_json_record(line, location) for location, line in read_numbered_lines(path))


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def create_csv_reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def find_header(
    lines: Iterable[str], count_known_columns: Callable[[list[str]], int], allow_spaces: bool = False
) -> Header | None:
    """Return the line and delimiter that give the most known columns, and then the most columns.

    Args:
        count_known_columns: Counts the fields of a line that are known column names. Zero rejects the line.
        allow_spaces: Try a space as the delimiter if no other gives a header. For tables without text values.
    """
    first_lines = list(islice(lines, _HEADER_SEARCH_LINES))
    for delimiters in (_DELIMITERS, " " * allow_spaces):
        candidates = (
            Header(index, delimiter, [field.strip() for field in next(create_csv_reader([line], delimiter))])
            for index, line in enumerate(first_lines)
            for delimiter in delimiters
        )
        if headers := [header for header in candidates if count_known_columns(header.fields)]:
            return max(headers, key=lambda header: (count_known_columns(header.fields), sum(map(bool, header.fields))))
    return None


def read_records(header: Header, lines: Iterable[str], file_name: str) -> Iterator[Record]:
    """Yield the rows below `header`, keyed by normalized column name. A malformed line affects only its own record."""
    delimiter = header.delimiter
    remaining = islice(enumerate(lines, 1), header.line_index, None)
    # Parsed again, because a quoted column name may continue on the next line.
    header_fields = next(create_csv_reader((line for _, line in remaining), delimiter))
    names = [normalize_column_name(field) for field in header_fields]
    if duplicates := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{file_name} has two columns named {duplicates[0]!r}.")

    for line_number, text, values in _split_records(remaining, delimiter, len(names)):
        location, error = f"{file_name}, line {line_number}", None
        if values is None:
            error = "It opens a quote that is not closed."
        elif not any(values) or list(map(normalize_column_name, values)) == names:
            continue
        elif any(values[len(names) :]):
            error = f"It has more fields than the header. Put text that contains {delimiter!r} in quotes."
        elif delimiter == " " and len(values) < len(names):
            error = "It has fewer fields than the header, and spaces do not show which one is empty."
        padded = [] if values is None or error else values + [""] * len(names)
        yield Record(location, {name: value for name, value in zip(names, padded, strict=False) if name}, error, text)


def _split_records(
    lines: Iterator[tuple[int, str]], delimiter: str, column_count: int
) -> Iterator[tuple[int, str, list[str] | None]]:
    """Yield each record's line number, first line and stripped values. The values are None after an unclosed quote."""
    unread: deque[tuple[int, str]] = deque()

    def read_next() -> tuple[int, str] | None:
        return unread.popleft() if unread else next(lines, None)

    def is_full_row(line: str) -> bool:
        return line.count(delimiter) >= max(column_count - 1, 1)

    def feed_reader(first_line: str, continuation: list[tuple[int, str]]) -> Iterator[str]:
        """The reader asks for another line only inside quotes, which must not absorb the rows below."""
        yield first_line
        while entry := read_next():
            continuation.append(entry)
            if is_full_row(entry[1]) and ('"' not in entry[1] or is_full_row(first_line)):
                break
            yield entry[1]
        raise csv.Error

    while entry := read_next():
        line_number, line = entry
        continuation: list[tuple[int, str]] = []
        try:
            values = next(create_csv_reader(feed_reader(line, continuation), delimiter, strict=delimiter == "\t"))
        except csv.Error:
            unread.extendleft(reversed(continuation))
            if delimiter != "\t":
                yield line_number, line, None
                continue
            # Many TSV files, such as Common Voice's, do not use quoting: their quotes are text.
            values = line.split(delimiter)
        yield line_number, line, [value.strip() for value in values]
