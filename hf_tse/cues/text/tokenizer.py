"""Tokenization of keywords into phoneme ids."""

import reprlib
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from ...errors import InputError, check_names
from .normalization import normalize_text
from .pronunciation import ARPABET, get_pronunciation

BLANK, START, END = "<blank>", "<start>", "<end>"
PHONEMES = (BLANK, *sorted([*ARPABET, "SPN"]), START, END, "<unknown>")
"""In DAE-TSE's order."""

MAX_KEYWORD_CHARACTERS = 1000
MAX_KEYWORD_PHONEMES = 256


class PhonemeTokenizer:
    """Converts English text to phoneme ids, offline.

    Args:
        phonemes: The inventory, in order. Its vowels may lack stress marks.
        pronunciations: ARPAbet pronunciations by word, which override the dictionary.

    Example:
        >>> tokenizer = PhonemeTokenizer()
        >>> [tokenizer.phonemes[token_id] for token_id in tokenizer.encode_keywords("Hi, 2!")]
        ['<start>', 'HH', 'AY1', 'T', 'UW1', '<end>']
    """

    def __init__(self, phonemes: Sequence[str] = PHONEMES, pronunciations: Mapping[str, str] | None = None) -> None:
        self.phonemes = list(phonemes)
        vocabulary = {phoneme: token_id for token_id, phoneme in enumerate(phonemes)}
        unstressed = {name: vocabulary[name[:-1]] for name in ARPABET if name[2:] and name[:-1] in vocabulary}
        self._ids = unstressed | vocabulary
        if missing := [phoneme for phoneme in (BLANK, START, END, *ARPABET) if phoneme not in self._ids]:
            raise InputError(f"The inventory `phonemes` lacks {', '.join(missing)}.")
        if vocabulary[BLANK] != 0:
            raise InputError(f"The inventory `phonemes` must begin with {BLANK!r}.")
        self._pronunciations = {}
        for word, pronunciation in (pronunciations or {}).items():
            if len(words := normalize_text(word)) != 1 or not pronunciation.split():
                raise InputError(f"`pronunciations` maps single words to phonemes, got {word!r}: {pronunciation!r}.")
            check_names(pronunciation.upper().split(), ARPABET, "phoneme")
            self._pronunciations[words[0]] = tuple(pronunciation.upper().split())

    def encode(self, text: str) -> list[int]:
        """Return the ids of text of any length, without markers."""
        words = (self._pronunciations.get(word) or get_pronunciation(word) for word in normalize_text(text))
        return [self._ids[phoneme] for word in words for phoneme in word]

    def encode_keywords(self, keywords: Any) -> list[int]:
        """Validate a phrase or a list of its words, and return its ids between the start and end markers."""
        items = keywords if isinstance(keywords, list | tuple) else [keywords]
        if not all(isinstance(item, str | Integral) and not isinstance(item, bool) for item in items):
            raise InputError(f"The keywords must be text or a list of words, got {reprlib.repr(keywords)}.")
        text = " ".join(map(str, items))
        advice = "A few words that the target says in a row are enough."
        if len(text) > MAX_KEYWORD_CHARACTERS:
            raise InputError(
                f"The keywords are too long: {len(text)} characters; the limit is {MAX_KEYWORD_CHARACTERS}. {advice}"
            )
        ids = self.encode(text)
        if not ids:
            raise InputError(f"The keywords {reprlib.repr(text)} have nothing pronounceable. {advice}")
        if len(ids) > MAX_KEYWORD_PHONEMES:
            raise InputError(
                f"The keywords are too long: {len(ids)} phonemes; the limit is {MAX_KEYWORD_PHONEMES}. {advice}"
            )
        return [self._ids[START], *ids, self._ids[END]]
