"""Parsing of times and time spans."""

import math
import re
from typing import Any

import numpy as np

from ..errors import InputError

Span = tuple[float, float]

_NUMBER = r"(\d+\.?\d*|\.\d+)"
_CLOCK_TIME = re.compile(rf"(?:(\d+):)?(\d+):(?=[0-5]?\d(?!\d)){_NUMBER}\s*s?")
_UNIT_TIME = re.compile(rf"(?=.)(?:{_NUMBER}\s*h\s*)?(?:{_NUMBER}\s*m(?:in)?\s*)?(?:{_NUMBER}\s*(?:s|sec)?)?")
_RANGE_SEPARATOR = re.compile(r"\s*(?:--?>|[-–—]|to)\s*")
# A comma between digits is either a decimal mark or a separator.
_DIGIT_COMMA = re.compile(r"(?<=\d),(?=\d+(?![\d:.]))")
_THOUSANDS_COMMA = re.compile(r"(?<![\d:hm])[1-9]\d{0,2},\d{3}(?!\d)")
# An end time copied from a player's display is rounded.
_END_TOLERANCE_SECONDS = 0.05


class _AmbiguousCommaError(ValueError):
    pass


def parse_spans(value: Any, role: str, max_seconds: float = math.inf) -> list[Span]:
    """Return (start, end) pairs in seconds from text or numbers. An empty value gives an empty list.

    Args:
        role: The subject of error messages.
        max_seconds: The duration of the audio in which the spans must lie.

    Example:
        >>> parse_spans("0:12-0:20, 75-1m30,5s", "`enrollment_span`")
        [(12.0, 20.0), (75.0, 90.5)]
    """
    try:
        times = _collect_times(value)
        spans = [span for span in zip(times[::2], times[1::2], strict=True) if not all(map(math.isnan, span))]
    except _AmbiguousCommaError:
        raise InputError(
            f"{role} {value!r} is ambiguous: a comma may be a decimal mark or a separator. "
            "Write each span as start-end with decimal points, such as 1.5-3.5."
        ) from None
    except TypeError, ValueError:
        raise InputError(
            f"{role} must be a start and an end in seconds, such as (12, 20) or 0:12-0:20, or several. Got {value!r}."
        ) from None
    for start, end in spans:
        if not start < end:
            raise InputError(f"{role} must end after it starts: got {start:g} to {end:g} s.")
        if not 0 <= start < max_seconds or end > max_seconds + _END_TOLERANCE_SECONDS:
            raise InputError(f"{role} {start:g} to {end:g} s is outside the recording, which lasts {max_seconds:g} s.")
    return [(start, min(end, max_seconds)) for start, end in spans]


def parse_time(text: str) -> float:
    """Return the seconds in `75.5`, `1:15.5`, `0:01:15,5` or `1m15.5s`. Other text raises `ValueError`."""
    text = text.strip().lower().replace(",", ".")
    if not (match := _CLOCK_TIME.fullmatch(text) or _UNIT_TIME.fullmatch(text)):
        raise ValueError(text)
    hours, minutes, seconds = (float(group or 0) for group in match.groups())
    return 3600 * hours + 60 * minutes + seconds


def _collect_times(value: Any) -> list[float]:
    if isinstance(value, str):
        # A space before a unit, or after one that is followed by a smaller one, does not separate two times.
        text = re.sub(r"(?<=\d)\s+(?=[hms])", "", value.lower())
        text = re.sub(r"(?<=h)\s+(?=[\d.,]+m)|(?<=[mn])\s+(?=[\d.,]+s)", "", text)
        return _parse_ranges(text) if _RANGE_SEPARATOR.search(text) else _parse_time_list(text)
    if isinstance(value, list | tuple) or np.ndim(value):
        if all(isinstance(item, str) for item in value):
            return _collect_times(";".join(value))
        return [time for item in value for time in _collect_times(item)]
    return [float(value)]


def _parse_ranges(text: str) -> list[float]:
    """Parse `start-end` ranges. Commas are decimal marks if, as separators, they would leave an incomplete range."""
    times = []
    for group in re.findall(r"[^;()\[\]\s]+", _RANGE_SEPARATOR.sub("-", text)):
        ranges = [item for item in group.split(",") if item]
        if any(item.count("-") != 1 for item in ranges):
            if _THOUSANDS_COMMA.search(group) or re.search(r"\d,\d+,\d", group):
                raise _AmbiguousCommaError
            ranges = [item for item in _DIGIT_COMMA.sub(".", group).split(",") if item]
        for start, end in (item.split("-") for item in ranges):
            times += [parse_time(start), parse_time(end)]
    return times


def _parse_time_list(text: str) -> list[float]:
    """Parse times that commas, semicolons, spaces or brackets separate."""
    for group in re.split(r"[()\[\]]", text):
        if "." not in group and _DIGIT_COMMA.search(group) and re.search(r"[;\s]", group.strip(",; \t\r\n")):
            raise _AmbiguousCommaError
    return [parse_time(item) for item in re.findall(r"[^,;()\[\]\s]+", text)]
