"""Normalization of written English to spoken words."""

import re
import unicodedata
from functools import cache
from typing import Any

from anyascii import anyascii

from ...errors import InputError

_FRACTIONS = {"½": "half", "¼": "quarter", "¾": "three quarters"}
_CURRENCIES = {"$": "dollar", "£": "pound", "€": "euro"}
_UNITS = {"%": "percent", "°": "degrees"}
_JOINERS = {"&": "and", "+": "plus", "=": "equals", "@": "at"}
_ABBREVIATIONS = {"dr": "doctor", "vs": "versus"}
_APOSTROPHES = dict.fromkeys("’‘ʼ´`′", "'")
# Longer runs of digits are codes and telephone numbers.
_MAX_DIGITS = 6
_MAX_GROUPED_DIGITS = 15
_NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)"


def normalize_text(text: str) -> list[str]:
    """Return lowercase words of letters and inner apostrophes. A spelled-out letter ends in a period.

    Example:
        >>> normalize_text("Dr. Zoë's 2nd café, $5!")
        ['doctor', "zoe's", 'second', 'cafe', 'five', 'dollars']
    """
    text = _to_latin(text)
    for pattern, replacement in _NUMBER_RULES:
        text = re.sub(pattern, replacement, text)
    text = re.sub(r"(?<=[a-z]) *([&+=@]) *(?=[a-z])", lambda match: f" {_JOINERS[match[1]]} ", text)
    words: list[str] = []
    for initials, word in re.findall(r"([a-z](?:\.[a-z])+\b)|([a-z]+(?:'[a-z]+)*)", text):
        words += [_ABBREVIATIONS.get(word, word)] if word else [f"{letter}." for letter in initials[::2]]
    return words


def _to_latin(text: str) -> str:
    """Lowercase `text` and strip accents. Other scripts are rejected: an English reading would match nothing."""
    text = re.sub(r"(?<=\d) ?(?=[½¼¾])", " and a ", text).replace(" and a ¾", " and ¾")
    text = text.translate(str.maketrans(_APOSTROPHES | {sign: f" {name} " for sign, name in _FRACTIONS.items()}))
    # Signs go first, since some decompose into letters.
    text = "".join(" " if unicodedata.category(sign) == "So" and sign not in _UNITS else sign for sign in text)
    characters = []
    for character in unicodedata.normalize("NFKD", text):
        category = unicodedata.category(character)
        if category in ("Ll", "Lu", "Lo") and not unicodedata.name(character, "").startswith("LATIN"):
            raise InputError(f"The keywords must be English, in Latin letters: {character!r} cannot be pronounced.")
        if category in ("Ll", "Lu", "Nd"):
            characters.append(anyascii(character))
        elif category[0] != "M" and category != "Cf":
            characters.append(character)
    return re.sub(r"\s+", " ", "".join(characters).lower())


@cache
def _get_inflector() -> Any:
    # It takes a second to import, and most keywords have no digits.
    import inflect

    return inflect.engine()


def _spell_digits(digits: str) -> str:
    return " ".join(_get_inflector().number_to_words(digit) for digit in digits)


def _spell_number(integer: str, decimals: str | None = None) -> str:
    digits = integer.replace(",", "")
    is_code = digits.startswith("0") or len(digits) > (_MAX_GROUPED_DIGITS if "," in integer else _MAX_DIGITS)
    words = _spell_digits(digits) if is_code else _get_inflector().number_to_words(digits, andword="")
    return f" {words} point {_spell_digits(decimals)} " if decimals else f" {words} "


def _spell_pairs(first: str, second: str, round_suffix: str) -> str:
    """Spell out two pairs of digits, as in a year or a time."""
    suffix = round_suffix if second == "00" else f"{'oh' if second[0] == '0' else ''}{_spell_number(str(int(second)))}"
    return f"{_spell_number(str(int(first)))}{suffix} "


def _spell_number_or_year(integer: str, decimals: str | None = None) -> str:
    if not decimals and re.fullmatch(r"1[1-9]\d\d|20[1-9]\d", integer):
        return _spell_pairs(integer[:2], integer[2:], "hundred")
    return _spell_number(integer, decimals)


def _spell_currency(match: re.Match[str]) -> str:
    sign, integer, decimals, scale = match.groups()
    unit = _CURRENCIES[sign] + ("" if (integer, scale) == ("1", None) and len(decimals or "00") == 2 else "s")
    if len(decimals or "") == 2 and not scale:
        return f"{_spell_number(integer)}{unit}{_spell_number(str(int(decimals))) if int(decimals) else ' '}"
    return f"{_spell_number(integer, decimals)}{scale or ''} {unit} "


def _inflect_last_word(number: str, form: str) -> str:
    *leading, last = re.findall("[a-z]+", number)
    return f" {' '.join(leading)} {getattr(_get_inflector(), form)(last)} "


_NUMBER_RULES = [
    (r"(?<![^ (])\.(\d+)", lambda match: f" point {_spell_digits(match[1])} "),
    (r"(?<![^ (])[-−](?=\d)", lambda match: " minus "),
    (r"(?<=\d) ?([ap])\.?m\b", lambda match: f" {match[1]}.m "),
    (rf"({_NUMBER}(?:\.\d+)?) ?([$£€])(?!\d)", lambda match: f" {match[2]}{match[1]} "),
    (rf"([$£€]) ?({_NUMBER})(?:\.(\d+))?(?: (thousand|[mb]illion|trillion)\b)?", _spell_currency),
    (r"(?<=\d) ?([%°])", lambda match: f" {_UNITS[match[1]]} "),
    (
        r"\b(\d\d?):(\d\d)\b(?=( [ap]\.m)?)",
        lambda match: _spell_pairs(match[1], match[2], "" if match[3] else "o'clock"),
    ),
    (rf"({_NUMBER})(?:st|nd|rd|th)\b", lambda match: _inflect_last_word(_spell_number(match[1]), "ordinal")),
    (r"(\d+0)'?s\b", lambda match: _inflect_last_word(_spell_number_or_year(match[1]), "plural_noun")),
    (rf"({_NUMBER})(?:\.(\d+))?", lambda match: _spell_number_or_year(match[1], match[2])),
]
