"""Transcripts, and the keywords that are sampled from them."""

import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from ..media.reader import CropRange
from ..media.spans import Span
from ..utils.rows import Row

# Word alignments are rarely more precise than this.
_TOLERANCE_SECONDS = 0.005


class Keywords(NamedTuple):
    """`span` is when the words are spoken, if the transcript has word times."""

    text: str
    span: Span | None = None


class Transcript:
    """A row's `text`, and its optional `word_times`: a start and an end in seconds for each word."""

    def __init__(self, row: Row) -> None:
        self.words = str(row.get("text", "")).split()
        self.times = None
        if self.words and "word_times" in row:
            try:
                self.times = np.asarray(row["word_times"], float).reshape(len(self.words), 2)
            except TypeError, ValueError:
                raise InputError(
                    f"`word_times` must be a start and an end for each of the {len(self.words)} words of `text`."
                ) from None

    def sample_keywords(
        self, count_range: Sequence[float], rng: np.random.Generator, max_seconds: float = np.inf
    ) -> Keywords:
        """Sample consecutive words, and drop the last ones while they exceed `max_seconds`."""
        count = min(int(rng.integers(int(count_range[0]), int(count_range[1]) + 1)), len(self.words))
        start = int(rng.integers(len(self.words) - count + 1))
        while count > 1 and (span := self._get_keywords(start, count).span) and span[1] - span[0] > max_seconds:
            count -= 1
        return self._get_keywords(start, count)

    def find_keywords(self, keywords: Any) -> Keywords:
        """Return `keywords`, a text or a list of words, with their span if they occur in the transcript."""
        text = keywords if isinstance(keywords, str) else " ".join(map(str, np.atleast_1d(keywords)))
        query, words = _normalize_words(text.split()), _normalize_words(self.words)
        start = next((index for index in range(len(words)) if words[index : index + len(query)] == query), None)
        return Keywords(text, None if start is None else self._get_keywords(start, len(query)).span)

    def crop(self, crop_range: CropRange) -> Row:
        """Return the `text` and `word_times` of the words that lie inside `crop_range`, or nothing if unknown."""
        if self.times is None:
            return {"text": " ".join(self.words)} if crop_range.is_full_length and self.words else {}
        starts, ends = self.times.T
        is_inside = (starts >= crop_range.start - _TOLERANCE_SECONDS) & (ends <= crop_range.end + _TOLERANCE_SECONDS)
        return {"text": " ".join(np.array(self.words)[is_inside]), "word_times": self.times[is_inside].tolist()}

    def _get_keywords(self, start: int, count: int) -> Keywords:
        span = None if self.times is None else (self.times[start, 0], self.times[start + count - 1, 1])
        return Keywords(" ".join(self.words[start : start + count]), span)


def truncate_transcript(row: Row, seconds: float) -> Row:
    """Return `row` with only the words of the first `seconds`. Without word times, the text is removed."""
    cropped = Transcript(row).crop(CropRange(0, seconds, is_full_length=False))
    others = {name: value for name, value in row.items() if name not in ("text", "word_times")}
    return others | cropped if cropped.get("text") else others


def _normalize_words(words: list[str]) -> list[str]:
    return [word.strip(string.punctuation).casefold() for word in words]
