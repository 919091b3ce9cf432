import pytest

from hf_tse import InputError
from hf_tse.media.rttm import read_rttm, write_rttm

CLEAN = """SPEAKER call 1 0.500 1.250 <NA> <NA> bob <NA> <NA>
SPEAKER call 1 1.500 2.000 <NA> <NA> alice <NA> <NA>
SPEAKER call 1 4.100 0.200 <NA> <NA> bob <NA> <NA>
"""
SPANS = {"bob": [(0.5, 1.75), (4.1, 4.3)], "alice": [(1.5, 3.5)]}
VARIANTS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs and blank lines": CLEAN.replace(" ", "\t").replace("\n", "  \n\n"),
    "unsorted": "\n".join(CLEAN.splitlines()[::-1]),
    "nine fields": CLEAN.replace(" <NA>\n", "\n"),
    "eight fields": CLEAN.replace(" <NA> <NA>\n", "\n"),
    "confidence": CLEAN.replace(" <NA> <NA>\n", " 0.93 <NA>\n"),
    "other placeholder": CLEAN.replace("<NA>", "NA"),
    "no recording name": CLEAN.replace("call", "<NA>"),
    "recording name with spaces": CLEAN.replace("call", "call of 2 May"),
    "decimal commas": CLEAN.replace(".", ","),
    "other records": ";; a comment\nSPKR-INFO call 1 <NA> <NA> <NA> unknown bob <NA> <NA>\n" + CLEAN,
    "duplicate and empty turns": CLEAN + CLEAN + "SPEAKER call 1 9 0 <NA> <NA> carol <NA> <NA>",
    "split turn": CLEAN.replace("2.000", "0.999") + "SPEAKER call 1 2.5 1 <NA> <NA> alice <NA> <NA>",
}


@pytest.fixture
def parse_text(tmp_path):
    def parse(text, *arguments):
        (tmp_path / "call.rttm").write_bytes(text.encode())
        return read_rttm(tmp_path / "call.rttm", *arguments)

    return parse


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_read_like_a_clean_file(variant, parse_text):
    assert list(parse_text(VARIANTS[variant], "renamed.wav").items()) == list(SPANS.items())


def test_speaker_names_keep_spaces_and_negative_start_is_clipped(parse_text):
    text = "SPEAKER call 1 -0.008 1.008 <NA> <NA> Zoë 2 <NA> <NA>\nSPEAKER call 1 2 1 <NA> <NA> Zoë 3 <NA> <NA>"
    assert parse_text(text) == {"Zoë 2": [(0, 1)], "Zoë 3": [(2, 3)]}
    assert parse_text("") == {}


def test_recording_is_selected_by_name(parse_text):
    text = CLEAN.replace("call", "my_call") + "SPEAKER other.wav 1 0 1 <NA> <NA> carol <NA> <NA>"
    assert parse_text(text, "my call.flac") == parse_text(text, "my_call") == SPANS
    assert parse_text(text, "other") == parse_text(text, "other.wav") == {"carol": [(0, 1)]}
    for name in (None, "third.wav"):
        with pytest.raises(InputError, match="describes 2 recording"):
            parse_text(text, name)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0.5,1.75,bob", "expected an RTTM line"),
        ("SPEAKER call 1 0.5 1", "expected an RTTM line"),
        ("SPEAKER call 1 <NA> 1 <NA> <NA> bob <NA> <NA>", "expected an RTTM line"),
        ("SPEAKER call 1 nan 1 <NA> <NA> bob <NA> <NA>", "must be finite"),
        ("SPEAKER call 1 2 -1 <NA> <NA> bob <NA> <NA>", "at least 0"),
        ("SPEAKER call 1 2 1 <NA> <NA> <NA> <NA> <NA>", "speaker name"),
    ],
)
def test_invalid_line_is_located(line, message, parse_text):
    with pytest.raises(InputError, match=f"call.rttm, line 4: .*{message}"):
        parse_text(CLEAN + line)


def test_written_file_is_standard_and_not_replaced(tmp_path):
    write_rttm(path := tmp_path / "call.rttm", SPANS, "call")
    with pytest.raises(FileExistsError):
        write_rttm(path, {}, "call")
    assert path.read_text() == CLEAN
    write_rttm(path, {"Ann\nLee": [(0, 1)]}, "my call", overwrite=True)
    assert path.read_text() == "SPEAKER my_call 1 0.000 1.000 <NA> <NA> Ann_Lee <NA> <NA>\n"
