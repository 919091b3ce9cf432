import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

import hf_tse
from hf_tse.cli import main
from hf_tse.evaluation.conversations import evaluate_conversations
from hf_tse.media.rttm import format_rttm, write_rttm
from tests import tiny
from tests.evaluation.test_evaluate import read_rows

RATE = 8000
TURNS = {"alice": [(0, 2), (6, 7.5)], "bob": [(3, 5), (7, 9)], "carol": [(9.5, 10.3)]}


@pytest.fixture(scope="module")
def extract():
    return tiny.Case("fullband", ["tf_map"]).pipeline()


@pytest.fixture(autouse=True)
def write_recording(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("call.wav", np.random.default_rng(0).normal(0, 0.1, (10 * RATE, 2)), RATE)
    write_rttm("call.rttm", TURNS, "call")


@pytest.fixture
def calls(monkeypatch):
    """Replace extraction by a gain of 0.9 in the target's turns, 0.01 elsewhere, and 5 where nothing is scored."""
    arguments = []

    def apply_gains(self, mixture, enrollment_span, **options):
        arguments.append((enrollment_span, options))
        time, gains = np.arange(mixture.length) / RATE, np.full(mixture.length, 0.01, np.float32)
        for start, end in TURNS["alice" if enrollment_span[0] == 0 else "bob"]:
            gains[(time >= start - 0.25) & (time < end + 0.25)] = 5
            gains[(time >= start) & (time < end)] = 0.9
        for start, end in (enrollment_span, (6.75, 7.75)):
            gains[(time >= start) & (time < end)] = 5
        return {"audio": gains * mixture.to_mono().samples[0]}

    monkeypatch.setattr(hf_tse.TSEPipeline, "__call__", apply_gains)
    return arguments


def test_scores_exclude_overlap_collar_and_enrollment(extract, calls):
    summary = evaluate_conversations(extract, "call.wav", "call.rttm", results="scores.csv", window_seconds=4)
    assert calls == [((0, 2), {"window_seconds": 4}), ((3, 5), {"window_seconds": 4})]
    expected = {"others_level": -40, "alone_level": 20 * np.log10(0.9), "alone_snr": 20}
    for scores in (summary, *summary["targets"]):
        assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-3)
    assert [(row["alone_seconds"], row["others_seconds"]) for row in summary["targets"]] == [(0.75, 3.75), (1.25, 3.25)]
    assert summary["samples"] == 2 and summary["skipped"] == [{"recording": "call.wav", "speaker": "carol"}]
    assert [row["enrollment_span"] for row in read_rows(Path("scores.csv"))] == ["0.000-2.000", "3.000-5.000"]


def test_directory_is_matched_with_rttm_by_name(extract, calls):
    Path("other.wav").write_bytes(Path("call.wav").read_bytes())
    with pytest.raises(hf_tse.InputError, match=r"0 files named other\.rttm"):
        evaluate_conversations(extract, ".", ".")
    with pytest.raises(hf_tse.InputError, match=r"none is 'other\.wav'"):
        evaluate_conversations(extract, ".", "call.rttm")
    write_rttm("other.rttm", other_turns := {"dave": [(0, 2)]}, "waveform")
    Path("all.txt").write_text(format_rttm(TURNS, "call") + format_rttm(other_turns, "other"))
    summary = evaluate_conversations(extract, ".", ".")
    assert [row["speaker"] for row in summary["targets"]] == ["alice", "bob", "dave"]
    assert evaluate_conversations(extract, ".", "all.txt") == summary


@pytest.mark.parametrize(
    ("turns", "message"), [({"alice": [(0, 2), (60, 62)]}, "starts at 60 s"), ({"alice": [(0, 0.5)]}, "No speaker")]
)
def test_unusable_turns_are_rejected(extract, turns, message):
    write_rttm("call.rttm", turns, "call", overwrite=True)
    with pytest.raises(hf_tse.InputError, match=message):
        evaluate_conversations(extract, "call.wav", "call.rttm")


def test_command_scores_the_model_and_protects_its_inputs(tiny_model_directory, capsys):
    command = ["evaluate", "call.wav", "--rttm", "call.rttm", "--model", str(tiny_model_directory)]
    assert main([*command, "--collar", "0"]) == 0
    assert [row["alone_seconds"] for row in json.loads(capsys.readouterr().out)["targets"]] == [1, 1.5]
    Path("link.csv").symlink_to("call.rttm")
    for options, message in [("-o link.csv --overwrite", "one of the inputs"), ("--metrics pesq", "--metrics applies")]:
        assert main([*command, *options.split()]) == 1
        assert message in capsys.readouterr().err
