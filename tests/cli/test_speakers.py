import shlex

import numpy as np
import pytest
import soundfile

from hf_tse import TSEPipeline
from hf_tse.cli import main
from hf_tse.media.rttm import read_rttm
from hf_tse.media.spans import parse_spans
from tests.tiny.conversation import RTTM, TURNS, SpectralSpeakerModel, make_enrollment, make_sources
from tests.tiny.voices import RATE, compute_snr_db

SOURCES = make_sources()
STEREO_GAINS = np.array([1, 0.5])


@pytest.fixture
def run(tiny_model_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(TSEPipeline.speaker_model, "func", lambda _: SpectralSpeakerModel())
    soundfile.write("call.wav", np.outer(SOURCES.sum(0), STEREO_GAINS), RATE, "FLOAT")
    soundfile.write("bob.wav", make_enrollment(1)["array"], RATE)
    (tmp_path / "given.rttm").write_text(RTTM)
    return lambda line: main([*shlex.split(line), "--model", str(tiny_model_directory)])


def assert_is_speaker(path, index):
    assert compute_snr_db(soundfile.read(path)[0], np.outer(SOURCES[index], STEREO_GAINS)) > 25


def test_speakers_prints_spans_and_writes_rttm(run, capfd):
    assert run("speakers call.wav --rttm found.rttm") == 0
    rows = [line.split("\t") for line in capfd.readouterr().out.splitlines()]
    for spans_by_name in ({name: parse_spans(text, "") for name, _, text in rows}, read_rttm("found.rttm")):
        assert list(spans_by_name) == list(TURNS)
        assert np.array([*spans_by_name.values()]) == pytest.approx(np.array([*TURNS.values()]), abs=0.3)


def test_separate_writes_a_file_for_each_speaker(run, capfd):
    assert run("separate call.wav -o out --num-speakers 2 --format flac") == 0
    for index, path in enumerate(paths := capfd.readouterr().out.splitlines()):
        assert_is_speaker(path, index)
    assert paths == ["out/call-speaker_1.flac", "out/call-speaker_2.flac"]
    assert run("separate call.wav -o named --rttm given.rttm --remove") == 0
    assert_is_speaker("named/call-ann.wav", 1)


def test_extract_takes_speakers_spans_and_output_options(run):
    assert run("extract call.wav --speaker 2 -o second.wav") == 0
    assert_is_speaker("second.wav", 1)
    assert run("extract call.wav --target ann=0:01-0:03.5 --target ann=10-12 --target bob=bob.wav -o out") == 0
    assert_is_speaker("out/call-ann.wav", 0)
    assert_is_speaker("out/call-bob.wav", 1)
    assert run("extract call.wav --enrollment bob.wav --remove --mono --output-sampling-rate 32000 -o rest.wav") == 0
    samples, rate = soundfile.read("rest.wav")
    assert rate == 32000 and compute_snr_db(samples[::2], SOURCES[0] * STEREO_GAINS.mean()) > 25
    assert run("extract call.wav --enrollment bob.wav --no-assign -o raw.wav") == 0
    assert soundfile.read("raw.wav")[0][RATE : 3 * RATE].any()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("speakers gone.wav", "does not exist"),
        ("speakers call.wav --rttm given.rttm", "exists"),
        ("speakers call.wav --rttm call.wav --overwrite", "never replaced"),
        ("speakers call.wav --rttm bob.wav --overwrite", "must end in .rttm"),
        ("speakers call.wav --speaker-model ./gone", "speaker model './gone'"),
        ("separate call.wav -o out.wav", "Name a directory"),
        ("separate call.wav -o out --rttm gone.rttm", "RTTM file 'gone.rttm' does not exist"),
        ("separate call.wav -o out --num-speakers 0", "positive integer"),
        ("extract call.wav -o out.wav --speaker 3", "no speaker '3'"),
        ("extract call.wav -o out --target ann=take1-2.wav", "enrollment 'take1-2.wav' does not exist"),
    ],
)
def test_error_is_one_line_and_changes_no_file(run, tmp_path, capfd, line, cause):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert run(line) == 1
    [message] = capfd.readouterr().err.splitlines()
    assert cause in message
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
