import json
import math

import pytest

from hf_tse.errors import InputError
from hf_tse.utils import tables
from hf_tse.utils.manifests import list_manifest_inputs, read_manifest, resolve_audio_span


@pytest.fixture
def write_manifest(tmp_path):
    for name in ("a.wav", "b.wav", "c.wav", "clips/d.mp3"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def write(text, name="list.csv"):
        (tmp_path / name).write_text(text, "utf-8")
        return tmp_path / name

    return write


def test_common_voice_quotes_are_text(write_manifest, tmp_path):
    sentences = ['"Unclosed', "Plain", '"Also open', 'closed here"', '"Yes," she said', '"Last']
    lines = ["client_id\tpath\tsentence\tup_votes", *(f"7\td.mp3\t{sentence}\t2" for sentence in sentences)]
    rows = [row.fields for row in read_manifest(write_manifest("\n".join(lines), "train.tsv"))]
    assert [row["text"] for row in rows] == sentences
    assert {(row["audio"], row["up_votes"]) for row in rows} == {(str(tmp_path / "clips/d.mp3"), "2")}


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_quoted_field_may_span_lines(write_manifest, delimiter):
    text = 'file,text,speaker\na.wav,"one\n""two""",1\nb.wav,three,2\n'.replace(",", delimiter)
    assert [row.fields["text"] for row in read_manifest(write_manifest(text))] == ['one\n"two"', "three"]


@pytest.mark.parametrize(
    ("name", "lines", "cause"),
    [
        ("list.csv", ["mixture,text", "a.wav,x", "b.wav,x,y", "c.wav,x"], "more fields"),
        ("list.csv", ["mixture,text", "a.wav,x", 'b.wav,"x', 'c.wav,"y"'], "quote"),
        ("list.jsonl", ["", '{"mixture": "a.wav"}', '{"mixture": "b.wav"', '{"mixture": "c.wav"}'], "not valid JSON"),
    ],
)
def test_malformed_line_fails_alone_and_its_files_are_inputs(write_manifest, name, lines, cause):
    path = write_manifest("\n".join(lines), name)
    first, second, third = read_manifest(path)
    assert first.fields["mixture"].endswith("a.wav") and third.fields["mixture"].endswith("c.wav")
    assert second.location == f"{name}, line 3" and cause in second.error
    assert {file.name for file in list_manifest_inputs(path)} == {"a.wav", "b.wav", "c.wav"}


def test_inputs_include_invalid_rows_but_not_outputs(write_manifest):
    path = write_manifest("mixture,enrollment,Output\na.wav,typo.wav,b.wav\ntypo.wav,c.wav,\n")
    assert [file.name for file in list_manifest_inputs(path)] == ["a.wav", "c.wav"]


def test_line_past_the_limit_is_rejected_without_reading_the_rest(write_manifest):
    path = write_manifest("")
    with path.open("r+b") as file:
        file.seek(2 * tables.MAX_LINE_LENGTH)
        file.write(b"\xff")  # Reading this far would raise the encoding error instead.
    with pytest.raises(InputError, match="longer than the limit, 67,108,864"):
        list(read_manifest(path))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"audio_filepath": "a.wav", "offset": 1.5, "duration": 2}, [1.5, 3.5]),
        ({"audio_filepath": "a.wav", "duration": 2}, [0, 2]),
        ({"file_name": "a.wav", "offset": 1, "duration": None}, [1, math.inf]),
        ({"file_name": "a.wav", "duration": 2}, None),
    ],
)
def test_offset_and_duration_become_a_span(write_manifest, fields, expected):
    (row,) = read_manifest(write_manifest(json.dumps(fields), "manifest.json"))
    assert row.error is None and row.fields.get("audio_span") == expected


@pytest.mark.parametrize(
    "fields", [{"mixture": "a.wav"}, {"audio": "a.wav", "enrollment_span": "2-3"}, {"audio": "a.wav", "offset": -1}]
)
def test_ambiguous_offset_is_an_error(write_manifest, fields):
    (row,) = read_manifest(write_manifest(json.dumps({"offset": 1, "duration": 2} | fields), "list.jsonl"))
    assert "`offset`" in row.error


def test_span_allows_for_rounded_durations():
    assert [resolve_audio_span([1, end], 3.456) for end in (2, 3.45, 3.5, math.inf)] == [(1, 2)] + [(1, 3.456)] * 3
    with pytest.raises(InputError, match=r"1 to 4 s, but the audio lasts 3\.456 s"):
        resolve_audio_span([1, 4], 3.456)


def test_indented_json_list_is_rejected_as_a_file(write_manifest):
    with pytest.raises(InputError, match="must be JSON Lines"):
        list(read_manifest(write_manifest(json.dumps([{"mixture": "a.wav"}], indent=1), "list.json")))
