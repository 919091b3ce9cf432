"""Paths that start with a `~` that no shell has expanded."""

from pathlib import Path

import pytest
import transformers

import hf_tse
from hf_tse.data.corpora import manifest, write_corpus
from hf_tse.evaluation.scoring import evaluate
from hf_tse.training.recipe import load_recipe
from tests.training import runs


@pytest.fixture
def home(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    yield home
    assert list(tmp_path.iterdir()) == [home]


def test_data_and_result_paths_expand_home(home, speech_directory, tiny_model_directory):
    write_corpus(manifest(speech_directory), "~/data")
    extract = transformers.pipeline("target-speaker-extraction", model=str(tiny_model_directory))
    evaluate(extract, hf_tse.load_data("~/data"), max_samples=1, results="~/scores/all.csv", report="~/report.html")
    assert all((home / name).is_file() for name in ("data/dataset_dict.json", "scores/all.csv", "report.html"))


def test_recipe_paths_expand_home(home):
    (home / "base.yaml").write_text("training: {output_dir: ~/run}")
    (home / "own.yaml").write_text("extends: ~/base.yaml")
    arguments = hf_tse.TSETrainingArguments(**load_recipe("~/own.yaml").training, **runs.QUIET)
    assert Path(arguments.output_dir) == home / "run"
