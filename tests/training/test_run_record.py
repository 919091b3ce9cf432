import json
import shutil

import pytest
import soundfile

from tests import tiny
from tests.training import runs


def test_output_directory_accepts_only_the_same_run(recipe, tmp_path, capsys):
    directory = tmp_path / "run"
    assert runs.run_train(recipe, directory, "--hub_token", "hf_mock") == 0
    before = runs.read_files(directory)
    assert b"hf_mock" not in before[directory / "_run.json"]
    for options, message in [
        (["--learning_rate", 0.1], "training.learning_rate was unset and is 0.1"),
        (["--model.losses", "{snr: 1}"], "model.losses.snr"),
        (["--per_device_train_batch_size", 3], "samples in a step was 2 and is 3"),
        (["--resume_from_checkpoint", directory / "checkpoint-4"], "checkpoint-5' is from an earlier run"),
        (["--resume_from_checkpoint", "--freeze", "speaker"], "training.freeze was unset"),
        (["--resume_from_checkpoint", "false"], "needs another --output_dir"),
        (["--resume_from_checkpoint", "--model.features", "tf_map", "--model.losses", "null"], "of another model"),
    ]:
        assert runs.run_train(recipe, directory, *options) == 1
        assert message in capsys.readouterr().err
        assert runs.read_files(directory) == before

    assert runs.run_train(recipe, directory, "--logging_steps", 1, "--per_device_eval_batch_size", 1) == 0
    assert (directory / "model.safetensors").read_bytes() == before[directory / "model.safetensors"]
    changes = ["--max_steps", 7, "--learning_rate", 0.07, "--logging_steps", 1]
    assert runs.run_train(recipe, directory, *changes, "--resume_from_checkpoint") == 0
    history = json.loads((directory / "checkpoint-7" / "trainer_state.json").read_text())["log_history"]
    assert {entry["step"]: entry["learning_rate"] for entry in history} == pytest.approx({6: 0.02, 7: 0.01})

    for checkpoint in directory.glob("checkpoint-*"):
        shutil.rmtree(checkpoint)
    assert runs.run_train(recipe, directory, *changes) == 1
    assert "finished model" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["model.safetensors", "README.md"])
def test_foreign_files_are_not_overwritten(recipe, tmp_path, capsys, name):
    (directory := tmp_path / "run").mkdir()
    (directory / name).write_text("mine")
    assert runs.run_train(recipe, directory) == 1
    assert f"contains {name}, which this recipe did not write" in capsys.readouterr().err
    assert runs.read_files(directory) == {directory / name: b"mine"}


def reverse_audio(path):
    samples, sampling_rate = soundfile.read(path)
    soundfile.write(path, samples[::-1], sampling_rate)


@pytest.mark.parametrize("change", ["audio", "streamed_audio", "labels", "noise", "pretrained"])
def test_finished_run_with_changed_inputs_is_rejected(tmp_path, speech_directory, capsys, change):
    speech, noise = (shutil.copytree(speech_directory, tmp_path / name) for name in ("speech", "noise"))
    tiny.build_model("fullband", ["tf_map"]).save_pretrained(tmp_path / "base")
    data = {"noise_data": str(noise), "noise_probability": 1}
    extra = {"pretrained": {"model": str(tmp_path / "base")}, "streaming": change == "streamed_audio"}
    recipe, directory = runs.write_recipe(tmp_path / "recipe.yaml", speech, {}, data, **extra), tmp_path / "run"
    assert runs.run_train(recipe, directory) == 0
    # A copy has other paths and modification times, but the same content.
    speech = shutil.copytree(speech, tmp_path / "copy", copy_function=shutil.copy)
    assert runs.run_train(recipe, directory, "--train_data", speech) == 0
    before = runs.read_files(directory)

    if change == "pretrained":
        tiny.build_model("fullband", ["tf_map"], seed=1).save_pretrained(tmp_path / "base")
    elif change == "labels":
        (speech / "metadata.csv").write_text((speech / "metadata.csv").read_text().replace("0-0.flac,0", "0-0.flac,1"))
    else:
        reverse_audio((noise if change == "noise" else speech) / "1-1.flac")
    name = {"noise": "data.noise_data", "pretrained": "pretrained.model"}.get(change, "train_data")
    for options in ([], ["--resume_from_checkpoint"]):
        assert runs.run_train(recipe, directory, "--train_data", speech, *options) == 1
        assert f"the content of {name} has changed" in capsys.readouterr().err
        assert runs.read_files(directory) == before
    assert runs.run_train(recipe, directory, "--train_data", speech, "--resume_from_checkpoint", "--max_steps", 3) == 0
    assert runs.read_files(directory)[directory / "model.safetensors"] != before[directory / "model.safetensors"]


def test_format_versions(recipe, tmp_path, capsys):
    directory = tmp_path / "run"
    assert runs.run_train(recipe, directory) == 0
    expected, path = runs.get_weights(directory), directory / "_run.json"
    record = json.loads(path.read_text())
    assert record["format_version"] == 2
    version_1 = json.dumps({key: value for key, value in record.items() if key not in ("format_version", "checksums")})
    for text, message in [
        (json.dumps(record | {"format_version": 3}), "saved by a newer hf_tse"),
        (version_1[:50], "_run.json' is corrupt"),
        (version_1, "finished run without checksums"),
    ]:
        path.write_text(text)
        assert runs.run_train(recipe, directory) == 1
        assert message in capsys.readouterr().err
    assert runs.run_train(recipe, directory, "--resume_from_checkpoint") == 0

    # An unfinished run of version 1 resumes without the flag.
    path.write_text(version_1)
    (directory / "config.json").unlink()
    shutil.rmtree(directory / "checkpoint-5")
    assert runs.run_train(recipe, directory) == 0
    assert not runs.find_changed_weights(expected, runs.get_weights(directory))
    assert json.loads(path.read_text()) == record


@pytest.mark.parametrize("source", [".", "checkpoint-4"])
def test_pretrained_input_is_never_replaced(recipe, tmp_path, capsys, source):
    directory = tmp_path / "run"
    assert runs.run_train(recipe, directory) == 0
    before = runs.read_files(directory)
    options = ["--pretrained.model", directory / source, "--resume_from_checkpoint", "--max_steps", 9]
    assert runs.run_train(recipe, directory, *options) == 1
    assert "is one of the inputs" in capsys.readouterr().err
    assert runs.read_files(directory) == before
