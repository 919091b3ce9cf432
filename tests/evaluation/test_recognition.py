import json

import numpy as np
import pytest

import hf_tse
from hf_tse.cli import main
from hf_tse.evaluation.recognition import WordErrorScorer
from hf_tse.evaluation.scoring import evaluate
from hf_tse.media.audio import Audio
from tests import tiny
from tests.evaluation.test_evaluate import read_rows
from tests.tiny.speech_models import save_tiny_whisper
from tests.training import runs

pytest.importorskip("torchmetrics")


@pytest.fixture(scope="module")
def whisper_directory(tmp_path_factory):
    save_tiny_whisper(directory := tmp_path_factory.mktemp("whisper"))
    return directory


def test_wer_is_total_errors_over_total_words(whisper_directory, tmp_path, monkeypatch):
    samples = runs.make_samples(4)
    samples[0]["text"], samples[1]["text"] = "GOOD MORNING", "We have twenty apples, and Mr. Smith agrees."
    samples[3]["target"] = 0 * samples[3]["target"]
    # Each sample's output and mixture, preceded by its target if it has no text.
    transcripts = iter(
        [
            *("Good evening.", ""),
            *("we have 20 apples and mister smith agrees", "we have 20 apples and"),
            *("red green blue", "red blue", "red red green green blue blue"),
        ]
    )
    monkeypatch.setattr(WordErrorScorer, "transcribe_audio", lambda self, audio: next(transcripts))
    extract = tiny.Case("fullband", ["tf_map"]).pipeline()
    outputs = {"results": tmp_path / "scores.csv", "report": tmp_path / "report.html"}
    summary = evaluate(extract, samples, metrics=["wer"], asr_model=whisper_directory, **outputs)
    assert (summary["wer"], summary["mixture_wer"]) == pytest.approx((2 / 13, 8 / 13))
    assert summary["wer_references"] == {"text": 2, "target": 1} and summary["counts"]["wer"] == 3
    rows = [(row["wer"], row["word_count"], row["wer_reference"]) for row in read_rows(outputs["results"])]
    assert rows == [("0.5", "2", "text"), ("0.0", "8", "text"), ("0.3333", "3", "target"), ("", "", "")]
    assert "15.4&nbsp;%" in outputs["report"].read_text("utf-8")


def test_command_uses_the_text_column(whisper_directory, tiny_model_directory, speech_directory, tmp_path, capsys):
    names = {"mixture": "0-0.flac", "target": "0-0.flac", "enrollment": "0-1.flac"}
    row = {role: str(speech_directory / name) for role, name in names.items()} | {"text": "good morning"}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    command = ["evaluate", str(tmp_path / "rows.jsonl"), "--model", str(tiny_model_directory), "--asr-language", "en"]
    assert main([*command, "--metrics", "wer", "--asr-model", str(whisper_directory)]) == 0
    summary = json.loads(capsys.readouterr().out)
    # The random model knows none of the words.
    assert summary["wer"] >= 1 and summary["wer_references"] == {"text": 1}
    assert main(command) == 1
    assert "only apply to the metric `wer`" in capsys.readouterr().err


def test_silence_has_an_empty_transcript(whisper_directory):
    assert WordErrorScorer(whisper_directory).transcribe_audio(Audio(np.zeros((1, 8000), np.float32), 8000)) == ""


def test_mistyped_directory_is_not_sent_to_the_hub():
    with pytest.raises(hf_tse.InputError, match="neither a directory nor a Hub id"):
        WordErrorScorer("./whisper")
