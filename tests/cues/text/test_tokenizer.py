import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_tse import InputError, PhonemeTokenizer
from hf_tse.cues.text.normalization import normalize_text
from hf_tse.cues.text.pronunciation import ARPABET, get_pronunciation
from hf_tse.cues.text.tokenizer import BLANK, END, MAX_KEYWORD_PHONEMES, START

TOKENIZER = PhonemeTokenizer()


def test_ids_match_dae_tse():
    assert TOKENIZER.encode_keywords("he hoped there") == [71, 34, 39, 34, 48, 53, 58, 22, 24, 54, 72]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("  HELLO,\tWorld!!\r\n", "hello world"),
        ("\ufeff“Don’t” — so\u00adft-spoken\u00a0‘ﬁne’… 😀", "don't soft spoken fine"),
        ("Zoë’s cafe\u0301 Straße ＡＢ", "zoe's cafe strasse ab"),
        ("Dr. Who vs. R&D", "doctor who versus r and d"),
        ("U.S.A. at 7pm", "u. s. a. at seven p. m."),
        ("42 1,200 3.14 .5 -3", "forty two one thousand two hundred three point one four point five minus three"),
        ("pages 5-6, 21st, mp3", "pages five six twenty first mp three"),
        ("1984 1905 2005 the 1980s", "nineteen eighty four nineteen oh five two thousand five the nineteen eighties"),
        ("10:05 10:00 9:00 a.m.", "ten oh five ten o'clock nine a. m."),
        ("$1 $2.50 5€ £2.5 million", "one dollar two dollars fifty five euros two point five million pounds"),
        ("50% 20° 1½ 007", "fifty percent twenty degrees one and a half zero zero seven"),
        ("5550123", "five five five zero one two three"),
    ],
)
def test_text_is_read_as_it_is_said(typed, expected):
    assert normalize_text(typed) == expected.split()


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("activationist", "AE2 K T IH0 V EY1 SH AH0 N IH0 S T"),
        ("huggingface's", "HH AH1 G IH0 NG F EY2 S IH0 Z"),
        ("gpt", "JH IY1 P IY1 T IY1"),
    ],
)
def test_words_outside_the_dictionary(word, expected):
    assert get_pronunciation(word) == tuple(expected.split())


@given(st.text("abcdefghijklmnopqrstuvwxyz", min_size=1, max_size=45))
def test_any_letters_can_be_pronounced_in_any_case(word):
    assert set(get_pronunciation(word)) <= set(ARPABET)
    assert TOKENIZER.encode(word) == TOKENIZER.encode(f"({word.upper()}.)") != []


@given(st.lists(st.text(max_size=20) | st.text("0123456789.,:$%-' sth", max_size=20), max_size=3))
def test_any_text_is_encoded_or_rejected(words):
    try:
        ids = TOKENIZER.encode_keywords(words)
    except InputError as error:
        assert "keywords" in str(error)
    else:
        assert 3 <= len(ids) <= MAX_KEYWORD_PHONEMES + 2
        assert {TOKENIZER.phonemes[token_id] for token_id in ids[1:-1]} <= set(ARPABET)


def test_a_list_of_words_is_a_phrase():
    assert TOKENIZER.encode_keywords(["room", 12]) == TOKENIZER.encode_keywords("Room twelve")


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        *((empty, "nothing pronounceable") for empty in ("", " ?! … ", "@#$%&", "😀", "''", [])),
        ("hello 你好", "must be English.*你"),
        ("привет", "must be English"),
        pytest.param("word " * 10**5, "too long: 500000 characters; the limit is 1000", id="characters"),
        pytest.param("7" * 100, "too long: 500 phonemes; the limit is 256", id="phonemes"),
        (b"hello", "must be text"),
        (["hello", None], "must be text"),
    ],
)
def test_unusable_keywords_are_rejected(keywords, cause):
    with pytest.raises(InputError, match=cause):
        TOKENIZER.encode_keywords(keywords)


def test_custom_inventory_and_pronunciations():
    inventory = [BLANK, START, END, *sorted({phoneme.rstrip("012") for phoneme in ARPABET})]
    tokenizer = PhonemeTokenizer(inventory, {"Siobhán": "sh ih0 v ao1 n"})
    assert [inventory[token_id] for token_id in tokenizer.encode("hi SIOBHAN")] == [
        "HH",
        "AY",
        "SH",
        "IH",
        "V",
        "AO",
        "N",
    ]
    with pytest.raises(InputError, match="lacks ZH"):
        PhonemeTokenizer(inventory[:-1])
    with pytest.raises(InputError, match="Unknown phoneme 'AX'"):
        PhonemeTokenizer(pronunciations={"a": "AX"})


def test_the_package_that_would_download_is_never_imported():
    assert get_pronunciation("frobnicator")
    assert not {"ttstokenizer", "nltk"} & set(sys.modules)
