import numpy as np
import pytest

from hf_tse import InputError
from hf_tse.media.spans import parse_spans


@pytest.mark.parametrize(
    "text",
    [
        *("0:12-1:20.5", "12 - 80.5", "12,80.5", "00:00:12 – 0:01:20.5", "12s to 80.5 s", "[[12, 80.5]]", "12 80.5"),
        *("12s-1m20.5s", "12 s - 1 min 20,5 s", "0h0m12s-0H1M20.5S", "00:00:12,000 --> 00:01:20,500", "12-80,5"),
        *("12,0-80,5", "12;80.5", "(12-80.5)", "0:12,1:20.5"),
    ],
)
def test_typed_span(text):
    assert parse_spans(text, "It") == parse_spans([text], "It") == [(12, 80.5)]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.array([12, 80.5]), [(12, 80.5)]),
        (["12", "1:20"], [(12, 80)]),
        ("12,20", [(12, 20)]),
        ("1m12s-1m20s", [(72, 80)]),
        ("1m-1h", [(60, 3600)]),
        ("0,1-0,9", [(0.1, 0.9)]),
        ("1-2,5-7", [(1, 2), (5, 7)]),
        ("1,5-3,5; 4-6,25, 7-8", [(1.5, 3.5), (4, 6.25), (7, 8)]),
        (["1,5-3,5", "0:04-0:06"], [(1.5, 3.5), (4, 6)]),
        ("[[1,5],[3,5]]", [(1, 5), (3, 5)]),
        ("(1,5); (3,5)", [(1, 5), (3, 5)]),
        ("1, 5; 3, 5", [(1, 5), (3, 5)]),
        ("", []),
        ((), []),
    ],
)
def test_span_values(value, expected):
    assert parse_spans(value, "It") == expected


@pytest.mark.parametrize("value", ["1,5;3,5", "1,5 3,5", "(1,5; 3,5)", ["1,5", "3,5"], "1-2,5,3-4", "1,000-2,000"])
def test_ambiguous_comma_is_rejected(value):
    with pytest.raises(InputError, match="ambiguous: a comma may be a decimal mark"):
        parse_spans(value, "It")


@pytest.mark.parametrize(
    "value", ["12", "1:75-2:00", "a-b", "-1-3", "1-", "s-3", "1ms-3ms", (5, 3), (-1, 2), (90, 101), {}]
)
def test_invalid_span_is_rejected(value):
    with pytest.raises(InputError, match=r"^It"):
        parse_spans(value, "It", 100)
