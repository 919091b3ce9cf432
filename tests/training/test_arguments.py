import os
import sys
from importlib.machinery import ModuleSpec

import pytest

import hf_tse
from tests import tiny
from tests.training import runs


@pytest.mark.parametrize(
    "spec", [None, ModuleSpec("tensorboard", None, is_package=True)], ids=["missing", "log_directory"]
)
def test_missing_tensorboard_is_disabled_or_reported(spec, monkeypatch, tmp_path):
    monkeypatch.setattr("hf_tse.training.arguments.find_spec", lambda name: spec)
    monkeypatch.setitem(sys.modules, "tensorboard.version", None)
    assert hf_tse.TSETrainingArguments(str(tmp_path)).report_to == []
    with pytest.raises(ModuleNotFoundError, match=r"hf_tse\[tensorboard\]"):
        hf_tse.TSETrainingArguments(str(tmp_path), report_to="tensorboard")


@pytest.mark.skipif(sys.platform != "linux", reason="fork is only safe on Linux")
def test_loader_workers_inherit_imported_modules(tmp_path, monkeypatch):
    # A worker that imported the package again would not have this attribute.
    monkeypatch.setattr(hf_tse, "parent_pid", os.getpid(), raising=False)
    samples = runs.make_samples(2)
    trainer = runs.build_trainer(
        tiny.build_model("fullband", ["tf_map"]), tmp_path, samples, samples, dataloader_num_workers=1
    )
    trainer.data_collator = lambda _: {"pids": [hf_tse.parent_pid, os.getppid()]}
    for loader in (trainer.get_train_dataloader(), trainer.get_eval_dataloader()):
        assert list(loader) == [{"pids": [os.getpid()] * 2}]
    args = hf_tse.TSETrainingArguments(tmp_path, dataloader_num_workers=1, dataloader_multiprocessing_context="spawn")
    assert args.dataloader_multiprocessing_context == "spawn"
