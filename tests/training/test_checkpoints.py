import itertools
import multiprocessing
import os
import re
import shutil
import signal
import sys

import pytest
import torch
import transformers

import hf_tse
from hf_tse.data.loading import load_data
from hf_tse.data.settings import DataSettings
from hf_tse.training.checkpoints import list_checkpoints
from tests import tiny
from tests.training import runs

# 1 kills the run before every file system change.
KILL_STRIDE = int(os.environ.get("HF_TSE_KILL_STRIDE", 13))


def train_until_killed(recipe, directory, kill_index):
    changes = itertools.count()

    def kill_at_index(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ("os.rename", "os.remove", "os.rmdir")) and next(changes) == kill_index:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill_at_index)
    sys.exit(runs.run_train(recipe, directory))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_killed_run_resumes_to_identical_weights(recipe, tmp_path):
    uninterrupted = tmp_path / "uninterrupted"
    assert runs.run_train(recipe, uninterrupted) == 0
    files = sorted(path.name for path in (uninterrupted / "checkpoint-5").iterdir())
    partial_write_count = 0
    for kill_index in itertools.count(0, KILL_STRIDE):
        directory = tmp_path / f"killed-{kill_index}"
        process = multiprocessing.get_context("fork").Process(
            target=train_until_killed, args=(recipe, directory, kill_index)
        )
        process.start()
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        partial_write_count += any(directory.glob(".hf-tse-*/contents/*"))
        assert all(
            sorted(path.name for path in checkpoint.iterdir()) == files for checkpoint in directory.glob("checkpoint-*")
        )

        assert runs.run_train(recipe, directory) == 0
        for name in ("model.safetensors", "config.json"):
            assert (directory / name).read_bytes() == (uninterrupted / name).read_bytes(), kill_index
        # A kill before its lock is taken, or during its removal, leaves a temporary directory without contents.
        assert not any(directory.glob(".hf-tse-*/contents"))
    assert partial_write_count >= 4


class InterruptCallback(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_save(self, args, state, control, **_):
        if state.global_step == self.step:
            raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("kind", "stop", "settings"),
    [
        ("mixed", 4, {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "muon": True}),
        ("mixed", 4, {"gradient_accumulation_steps": 2, "save_strategy": "epoch", "final_learning_rate": 1e-5}),
        ("rows", 3, {"eval_strategy": "epoch"}),
        ("rows", 5, {}),
        ("stream", 5, {}),
        ("stream", 4, {"gradient_accumulation_steps": 2, "save_strategy": "epoch"}),
    ],
)
def test_resuming_is_exact_with_dropout(tmp_path, speech_directory, kind, stop, settings):
    rows = runs.build_dataset(runs.make_samples(6, seconds=0.4), tmp_path / "audio")
    data = {"mixed": load_data(speech_directory), "rows": rows, "stream": rows.to_iterable_dataset()}[kind]

    def run_training(directory, resume=None, callbacks=()):
        model = tiny.build_model("fullband", ["tf_map"], losses={"snr": 1})
        model.separator.register_forward_hook(lambda module, _, output: torch.dropout(output, 0.2, module.training))
        arguments = runs.QUIET | {"max_steps": 7, "per_device_train_batch_size": 2, "save_steps": 1} | settings
        args = hf_tse.TSETrainingArguments(str(tmp_path / directory), **arguments)
        data_settings = DataSettings(0.3, 0.3, samples_per_epoch=6)
        hf_tse.TSETrainer(
            model, args, data, runs.make_samples(1), None, data_settings, callbacks=list(callbacks)
        ).train(resume)
        return runs.get_weights(model)

    with pytest.raises(KeyboardInterrupt):
        run_training("interrupted", callbacks=[InterruptCallback(stop)])
    assert not runs.find_changed_weights(run_training("uninterrupted"), run_training("interrupted", resume=True))


def test_dataset_receives_each_epoch_after_resuming(tmp_path):
    epochs = []

    class Samples(list):
        def set_epoch(self, epoch):
            epochs.append(epoch)

    def build_trainer():
        model = tiny.build_model("fullband", ["tf_map"], losses={"snr": 1})
        return runs.build_trainer(
            model, tmp_path, Samples(runs.make_samples(4)), max_steps=7, save_strategy="steps", save_steps=3
        )

    first = build_trainer()
    first.add_callback(InterruptCallback(3))
    with pytest.raises(KeyboardInterrupt):
        first.train()
    with pytest.raises(hf_tse.InputError, match="checkpoint-3' is from an earlier run"):
        build_trainer().train()
    epochs.clear()
    build_trainer().train(resume_from_checkpoint=True)
    assert [epoch for epoch, _ in itertools.groupby(epochs)] == [1, 2, 3]


def test_concurrent_run_in_the_same_directory_is_rejected(recipe, tmp_path, capsys, monkeypatch):
    directory, save, exit_codes = tmp_path / "run", hf_tse.TSETrainer.save_model, []

    def start_second_run(trainer):
        monkeypatch.undo()
        before = runs.read_files(directory)
        exit_codes.append(runs.run_train(recipe, directory))
        with pytest.raises(hf_tse.InputError, match="Another run"):
            runs.build_trainer(tiny.build_model("fullband", ["tf_map"]), directory, runs.make_samples(2)).train()
        assert runs.read_files(directory) == before
        save(trainer)

    monkeypatch.setattr(hf_tse.TSETrainer, "save_model", start_second_run)
    assert runs.run_train(recipe, directory) == 0
    assert exit_codes == [1] and "Another run is training" in capsys.readouterr().err
    assert runs.run_train(recipe, directory) == 0


def list_steps(directory):
    return [int(path.name.removeprefix("checkpoint-")) for path in list_checkpoints(directory)]


def test_empty_file_is_reported_before_the_first_step(recipe, tmp_path, capsys, monkeypatch):
    (speech := tmp_path / "speech").mkdir()
    tiny.write_speech_directory(speech, 8, 9)
    (speech / "5-4.flac").write_bytes(b"")
    monkeypatch.setattr(hf_tse.TSETrainer, "training_step", lambda *_: pytest.fail("Training began."))
    assert runs.run_train(recipe, tmp_path / "run", "--train_data", speech) == 1
    assert "5-4.flac" in capsys.readouterr().err


@pytest.mark.parametrize(("stage", "step"), [("forward", 3), ("validation", 3), ("validation", 4), ("optimizer", 3)])
def test_failure_saves_checkpoint_that_resumes_exactly(recipe, speech_directory, tmp_path, monkeypatch, stage, step):
    options = [
        "--eval_data",
        speech_directory,
        "--validation_samples",
        2,
        "--validation_seconds",
        0.3,
        "--eval_steps",
        1,
    ]
    assert runs.run_train(recipe, tmp_path / "uninterrupted", *options) == 0
    method = {"forward": "training_step", "validation": "evaluate", "optimizer": "training_step"}[stage]
    original = getattr(hf_tse.TSETrainer, method)

    def raise_error(*_, **__):
        raise RuntimeError("out of memory")

    def call_and_fail(trainer, *args, **kwargs):
        # The call has already changed the batch statistics.
        result = original(trainer, *args, **kwargs)
        if trainer.state.global_step == step:
            trainer.optimizer.step = raise_error
            if stage != "optimizer":
                raise_error()
        return result

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="out of memory"):
        patch.setattr(hf_tse.TSETrainer, method, call_and_fail)
        runs.run_train(recipe, tmp_path / "failed", *options)
    # A partly applied update must not be saved.
    assert list_steps(tmp_path / "failed") == ([2] if stage == "optimizer" else [2, step])
    assert runs.run_train(recipe, tmp_path / "failed", *options) == 0
    assert list_steps(tmp_path / "failed") == [4, 5]
    assert not runs.find_changed_weights(*(runs.get_weights(tmp_path / name) for name in ("uninterrupted", "failed")))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_read_error_in_loader_worker_saves_checkpoint_and_has_no_traceback(tmp_path):
    samples = runs.make_samples(12)
    samples[8] = samples[8] | {"mixture": str(tmp_path / "deleted.wav")}
    settings = {"max_steps": 6, "dataloader_num_workers": 1, "train_sampling_strategy": "sequential"}
    model = tiny.build_model("fullband", ["tf_map"], losses={"snr": 1}, output_gain=1.0)
    with pytest.raises(hf_tse.InputError, match=r"deleted\.wav") as error:
        runs.build_trainer(model, tmp_path, samples, **settings).train()
    assert "Traceback" not in str(error.value)
    # The loader prefetches a batch.
    assert list_steps(tmp_path) == [3]
    assert not runs.find_changed_weights(runs.get_weights(model), runs.get_weights(tmp_path / "checkpoint-3"))


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt"])
def test_write_failure_is_reported_and_keeps_checkpoints(recipe, tmp_path, capsys, name):
    resource = pytest.importorskip("resource")
    directory, options = tmp_path / "run", ["--resume_from_checkpoint", "--max_steps", 6]
    assert runs.run_train(recipe, directory) == 0
    before = runs.get_weights(directory)
    # The size limit makes writes fail as a full disk does.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((directory / "checkpoint-5" / name).stat().st_size - 2000, limits[1]))
    try:
        assert runs.run_train(recipe, directory, *options) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert re.search(r"hf-tse: error: .*Cannot write .*run.*File too large", capsys.readouterr().err)
    assert list_steps(directory) == [4, 5]
    assert not runs.find_changed_weights(before, runs.get_weights(directory))
    assert runs.run_train(recipe, directory, *options) == 0


def test_truncated_checkpoint_file_is_reported(recipe, tmp_path, capsys):
    directory = tmp_path / "run"
    assert runs.run_train(recipe, directory) == 0
    for name in ("optimizer.pt", "scheduler.pt", "model.safetensors", "trainer_state.json"):
        path = directory / "checkpoint-5" / name
        content = path.read_bytes()
        path.write_bytes(content[: len(content) // 2])
        assert runs.run_train(recipe, directory) == 1
        assert re.search(f"{name}' is truncated .* delete checkpoint-5", capsys.readouterr().err)
        path.write_bytes(content)
    expected = runs.get_weights(directory)
    shutil.rmtree(directory / "checkpoint-5")
    assert runs.run_train(recipe, directory) == 0
    assert not runs.find_changed_weights(expected, runs.get_weights(directory))


def test_only_two_private_trainer_methods_are_overridden():
    classes = [cls for cls in hf_tse.TSETrainer.__mro__ if cls.__module__.startswith("hf_tse.")]
    private = {name for cls in classes for name in vars(cls) if re.match("_[a-z]", name)}
    assert private & set(vars(transformers.Trainer)) == {"_init_training_state", "_save_checkpoint"}
