import json
import os
import re
import shutil

import numpy as np
import pytest

from hf_tse import InputError
from hf_tse.data.loading import load_data
from hf_tse.data.samples import as_samples
from hf_tse.data.settings import DataSettings
from tests.data.corpus_fixtures import run_prepare, write_audio
from tests.data.fixtures import (
    are_samples_equal,
    make_dataset,
    make_indexed_lips,
    make_tone,
    make_tone_rows,
    make_white_noise,
    measure_pitch,
)

CLEAN = 'file_name,speaker_id,text\nclips/0.wav,007,"Hello, Zoë"\nclips/1.wav,7,\nclips/2.wav,NA,1e3\n'


@pytest.fixture
def directory(tmp_path):
    for index in range(4):
        write_audio(tmp_path / "source" / "clips" / f"{index}.wav", make_white_noise(0.5, index))
    return tmp_path / "source"


def load_manifest_text(directory, text, name="metadata.csv", encoding="utf-8"):
    (directory / name).write_bytes(text.encode(encoding))
    return load_data(directory / name)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("; ", ", "),
        CLEAN.replace(",", "\t").replace("\t ", ", "),
        "My audio,,\n,,\n" + CLEAN.replace("\nclips/1", "\n,,\n\nclips/1"),
        CLEAN.replace("file_name,speaker_id,text", "File Name, Speaker ,Transcript").replace("/", "\\"),
        CLEAN.replace("\n", ",,\n").replace(",007", " , 007 "),
    ],
)
def test_spreadsheet_variants_give_the_same_rows(directory, text):
    rows = [(row["audio"]["path"], row["speaker_id"], row["text"]) for row in load_manifest_text(directory, text)]
    files = [str(directory / "clips" / f"{index}.wav") for index in range(3)]
    assert rows == list(zip(files, ["007", "7", "NA"], ["Hello, Zoë", None, "1e3"], strict=True))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1.wav", "9.wav"), "line 3: The audio 'clips/9.wav' does not exist"),
        (CLEAN.replace(",7,", ",,"), "line 3: It has no `speaker_id`"),
        (CLEAN.replace('"', ""), "line 2: It has more fields"),
        (CLEAN.replace('Zoë"', "Zoë"), "quote"),
        (CLEAN.replace("text", "speaker id"), "two columns named 'speaker_id'"),
        ("mixture,target,direction\nclips/0.wav,clips/1.wav,(45)", "negative"),
        (CLEAN.partition("\n")[2], "no header"),
        ('mixture_id,mixture,target,direction\nm1,clips/0.wav,clips/1.wav,"30,5"', r"\(m1\).*one number or two"),
    ],
)
def test_invalid_manifest_error_names_the_line(directory, text, message):
    with pytest.raises(InputError, match=message):
        load_manifest_text(directory, text)


def test_non_utf8_manifest_is_rejected(directory):
    with pytest.raises(InputError, match="CSV UTF-8"):
        load_manifest_text(directory, CLEAN, encoding="cp1252")


def test_decomposed_unicode_path_is_resolved(directory):
    file = write_audio(directory / "Zo\u00eb.wav", make_white_noise(0.5, 0))
    assert file.samefile(load_manifest_text(directory, "file_name,speaker_id\nZoe\u0308.wav,1")[0]["audio"]["path"])


def test_ambiguous_split_directory_is_rejected(directory):
    write_audio(directory / "val" / "0.wav", make_white_noise(0.5, 0))
    with pytest.raises(InputError, match="'val' looks like a split and 'clips' like a speaker"):
        load_data(directory)


def test_decimal_commas(directory):
    assert load_manifest_text(directory, "mixture;target;direction\nclips/0.wav;clips/1.wav;30,5")[0]["direction"] == [
        [0, 30.5, 0]
    ]
    row = load_manifest_text(directory, "source_1;gain_1;source_2;gain_2\nclips/0.wav;0,5;clips/1.wav;1,250")[0]
    assert (row["gain_1"], row["gain_2"]) == (0.5, 1.25)


def test_prepare_embeds_every_cue(directory, tmp_path):
    np.save(directory / "lips.npy", make_indexed_lips(0.48))
    (directory / "track.csv").write_text("seconds,azimuth\n0,10\n0.2,20\n")
    cues = [
        {"enrollment": ["clips/2.wav", "clips/3.wav"], "direction": 30, "note": 1},
        {"enrollment": "clips/2.wav", "direction": "track.csv", "keywords": ["two", "words"]},
        {"lips": "lips.npy", "direction": float("nan"), "enrollment_span": "0:00.1-0:00.4"},
        {"text": "one two", "word_times": [[0, 0.2], [0.2, 0.4]], "keywords": "one"},
    ]
    lines = [{"mixture": "clips/0.wav", "target": "clips/1.wav", "speaker_id": 7} | item for item in cues]
    settings, names = DataSettings().for_validation(), ["enrollment", "direction", "lips", "keywords"]
    direct = list(
        as_samples(load_manifest_text(directory, "\n".join(map(json.dumps, lines)), "list.jsonl"), settings, cues=names)
    )
    assert [len(set(sample) & set(names)) for sample in direct] == [2, 3, 2, 1]
    assert len(direct[0]["enrollment"]) == 16000 and direct[1]["direction"].tolist() == [[0, 10, 0], [0.2, 20, 0]]

    assert run_prepare("manifest", directory / "list.jsonl", tmp_path / "out") == 0
    shutil.rmtree(directory)
    for streaming in (False, True):
        prepared = as_samples(load_data(tmp_path / "out", streaming=streaming), settings, cues=names)
        assert all(are_samples_equal(item, other) for item, other in zip(prepared, direct, strict=True))


def test_directory_without_speakers_is_rejected(tmp_path):
    write_audio(tmp_path / "take.wav", make_white_noise(1, 0))
    with pytest.raises(InputError, match="subdirectory"):
        as_samples(load_data(tmp_path), DataSettings(), sampling_rate=16000, seed=0, cues=["enrollment"])


def test_subdirectories_are_speakers(tmp_path, capsys):
    for index, name in enumerate(["train/01/a.wav", "train/01/day 2/b.FLAC", "train/Bo/a.wav", "test/Cy/a.wav"]):
        write_audio(tmp_path / "source" / name, make_white_noise(0.5, index))
    (tmp_path / "source/train/01/a.txt").write_text("Good\nmorning\n")
    (tmp_path / "source/train/01/._a.wav").write_text("Finder's")
    assert run_prepare("manifest", tmp_path / "source", tmp_path / "out") == 0
    assert "nothing to enroll from: 'Bo'" in capsys.readouterr().err
    data = load_data(tmp_path / "out")
    assert (list(data["speaker_id"]), list(data["text"])) == (["01", "01", "Bo"], ["Good morning", None, None])


def test_reference_data_loads(reference_data):
    test = as_samples(load_data(reference_data / "data/libri2mix_test"), DataSettings().for_validation())
    assert len(test) == 200
    np.testing.assert_allclose(test[0]["target"] + test[1]["target"], test[0]["mixture"], atol=1e-6)
    settings = DataSettings(noise_data=str(reference_data / "data/noise"), noise_probability=1, samples_per_epoch=10)
    assert all(item["target"].any() for item in as_samples(load_data(reference_data / "data/speech/valid"), settings))


def test_directory_includes_every_media_suffix(tmp_path):
    for name in ("a/1.wav", "a/2.caf", "b/1.au"):
        write_audio(tmp_path / name, make_white_noise(0.1, 0))
    assert len(load_data(tmp_path)) == 3


def test_unreadable_directory_raises(directory, monkeypatch):
    def scandir(path, real=os.scandir):
        if str(path).endswith("clips"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    write_audio(directory / "other" / "0.wav", make_white_noise(0.1, 0))
    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(InputError, match="clips' cannot be read"):
        load_data(directory)


@pytest.mark.parametrize("name", ["Metadata.csv", "metadata.CSV", "manifest.csv", "MIXTURES.tsv"])
def test_manifest_is_found_in_its_directory(directory, name):
    (directory / name).write_text(CLEAN, "utf-8")
    (directory / "metadata.json").write_text('{\n"license": "none"\n}')
    assert list(load_data(directory)["speaker_id"]) == ["007", "7", "NA"]


def test_two_manifests_in_a_directory_are_rejected(directory):
    for name in ("manifest.csv", "metadata.csv"):
        (directory / name).write_text(CLEAN, "utf-8")
    with pytest.raises(InputError, match=r"both manifest\.csv and metadata\.csv"):
        load_data(directory)


@pytest.mark.parametrize("prepared", [False, True])
def test_nemo_offset_and_duration_select_segments(tmp_path, prepared):
    pitches = {"a": [500, 550], "b": [1000, 1050]}
    write_audio(tmp_path / "in/all.wav", np.concatenate([make_tone(hz, 1) for hz in (500, 550, 3000, 1000, 1050)]))
    lines = [
        json.dumps({"audio_filepath": "all.wav", "offset": offset, "duration": 1.0, "speaker": speaker})
        for speaker, offset in (("a", 0), ("a", 1), ("b", 3), ("b", 4))
    ]
    (tmp_path / "in/manifest.json").write_text("\n".join(lines))
    assert not prepared or run_prepare("manifest", tmp_path / "in", tmp_path / "out") == 0
    settings = DataSettings(segment_seconds=1, enrollment_seconds=1)
    for sample in as_samples(load_data(tmp_path / ("out" if prepared else "in")), settings):
        assert sorted(measure_pitch(sample[name]) for name in ("target", "enrollment")) == pitches[sample["speaker_id"]]
        assert np.abs(np.fft.rfft(sample["mixture"]))[3000] < 0.1


def test_unicode_forms_of_a_speaker_id_are_one_speaker():
    rows = make_tone_rows(speakers=2, clips=2)
    data = (
        make_dataset(rows).remove_columns("speaker_id").add_column("speaker_id", ["Zo\u00eb", "Zoe\u0308 ", "b", "b"])
    )
    assert as_samples(data).speaker_ids == ["Zo\u00eb", "b"]


def test_speaker_ids_that_differ_in_case_are_rejected(directory, tmp_path, capsys):
    data = load_manifest_text(directory, CLEAN.replace("007", "Alice").replace(",7,", ",alice,"))
    with pytest.raises(InputError, match="'Alice' and 'alice' differ only in letter case"):
        as_samples(data)
    assert run_prepare("manifest", directory, tmp_path / "out") == 1 and "letter case" in capsys.readouterr().err


def test_malformed_line_fails_alone_in_prepare(directory, tmp_path):
    (directory / "metadata.csv").write_text(CLEAN.replace('Zoë"', "Zoë"), "utf-8")
    assert run_prepare("manifest", directory, tmp_path / "out", "--skip_bad_rows") == 0
    assert list(load_data(tmp_path / "out")["speaker_id"]) == ["7", "NA"]
    assert (tmp_path / "out/bad_rows.txt").read_text() == "metadata.csv, line 2: It opens a quote that is not closed.\n"


def test_non_utf8_transcript_fails_alone(directory):
    for name, encoding in (("0.txt", "cp1252"), ("1.txt", "utf-8")):
        (directory / "clips" / name).write_text("café", encoding)
    with pytest.warns(UserWarning, match=r"0\.txt' is not UTF-8"):
        assert list(load_data(directory)["text"]) == [None, "café", None, None]


@pytest.mark.parametrize("role", ["speech", "noise", "repository"])
def test_check_files_finds_an_empty_file(tmp_path, role):
    for index, name in enumerate(["speech", "noise", "repository"] * 4):
        write_audio(tmp_path / name / "ab"[index % 2] / f"{index // 3}.wav", make_white_noise(0.1, index))
    settings = DataSettings(noise_data=str(tmp_path / "noise"), cue_repositories=[{"data": tmp_path / "repository"}])
    samples = as_samples(load_data(tmp_path / "speech"), settings)
    samples.check_files()
    (path := max((tmp_path / role).glob("*/*.wav"))).write_bytes(b"")
    with pytest.raises(InputError, match=f"Row 3 .*{re.escape(str(path))}"):
        samples.check_files()
