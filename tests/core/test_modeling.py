import json
import shutil
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoProcessor, pipeline

import hf_tse
from tests import tiny


@pytest.fixture
def directory(tiny_model_directory, tmp_path):
    return shutil.copytree(tiny_model_directory, tmp_path / "model")


def edit_json(path, change):
    settings = json.loads(path.read_text())
    change(settings)
    path.write_text(json.dumps(settings))


def edit_weights(directory, change):
    weights = {name: tensor.clone() for name, tensor in load_file(directory / "model.safetensors").items()}
    change(weights)
    save_file(weights, directory / "model.safetensors")


@pytest.mark.parametrize(
    ("file", "loader", "change"),
    [
        ("config.json", AutoConfig, lambda saved: saved.update(format_version=2, losses="of a new kind")),
        ("config.json", AutoModel, lambda saved: saved["speaker_config"].update(format_version=2, backbone="new")),
        ("processor_config.json", AutoProcessor, lambda saved: saved.update(format_version=2)),
    ],
)
def test_newer_format_version_is_rejected(file, loader, change, directory):
    assert json.loads((directory / file).read_text())["format_version"] == 1
    edit_json(directory / file, change)
    with pytest.raises(hf_tse.InputError, match="newer hf_tse"):
        loader.from_pretrained(directory)


def test_weights_have_same_permissions_as_config(tiny_model_directory):
    assert len({file.stat().st_mode for file in tiny_model_directory.iterdir() if file.is_file()}) == 1


def test_missing_format_version_means_version_1(directory):
    for file in ("config.json", "processor_config.json"):
        edit_json(directory / file, lambda saved: saved.pop("format_version"))
    assert pipeline("target-speaker-extraction", model=directory).model.config.format_version == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop(max(weights)), "1 missing"),
        (lambda weights: weights.pop("cues.speaker.backbone.norm.running_var"), "1 missing"),
        (lambda weights: weights.update({max(weights): torch.ones(7)}), r"1 of another shape .* is \(7,\)"),
        (lambda weights: weights.update(extra=torch.ones(1)), "1 unexpected"),
    ],
)
def test_incompatible_weights_are_rejected(change, message, directory):
    edit_weights(directory, change)
    with pytest.raises(hf_tse.InputError, match=message):
        AutoModel.from_pretrained(directory)
    with pytest.raises(ValueError, match=message):
        pipeline("target-speaker-extraction", model=directory)


def test_missing_weights_are_allowed_without_strict(directory):
    config = tiny.build_config("fullband", ["speaker_embedding", "tf_map", "contextual"])
    _, report = AutoModel.from_pretrained(directory, config=config, strict=False, output_loading_info=True)
    assert {key.split(".")[1] for key in report["missing_keys"]} == {"contextual_at_bottleneck"}


@pytest.mark.parametrize("size", [0, 100, -100])
def test_truncated_weights_are_rejected(size, directory):
    file = directory / "model.safetensors"
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(hf_tse.InputError, match="truncated"):
        AutoModel.from_pretrained(directory)


def test_pickled_weights_are_not_loaded(directory):
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    with pytest.raises(OSError, match=r"model\.safetensors"):
        AutoModel.from_pretrained(directory, use_safetensors=False, weights_only=False)


def test_half_precision_weights_load_in_config_dtype(directory):
    edit_weights(
        directory,
        lambda state: state.update({key: value.half() for key, value in state.items() if value.is_floating_point()}),
    )
    model = pipeline("target-speaker-extraction", model=directory).model
    assert {tensor.dtype for tensor in model.state_dict().values() if tensor.is_floating_point()} == {torch.float32}


def test_encoder_loads_classifier_directory(tmp_path):
    trained = hf_tse.SpeakerForClassification(hf_tse.SpeakerConfig(num_speakers=3, **tiny.CUES["speaker"].SETTINGS))
    trained.save_pretrained(tmp_path)
    torch.testing.assert_close(
        hf_tse.SpeakerEncoder.from_pretrained(tmp_path).state_dict(), trained.encoder.state_dict()
    )


def test_checkpoint_loads_without_training_head(directory):
    edit_weights(directory, lambda weights: weights.update({"training_head.classifier.bias": torch.ones(3)}))
    assert not hasattr(AutoModel.from_pretrained(directory), "training_head")


@contextmanager
def limit_file_size(size):
    """Make writes beyond `size` bytes fail, as they do on a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(
    ("saved", "max_size"),
    # The larger limit lets the config through and stops the weights.
    [("config", 100), ("processor", 100), ("model", 100), ("model", 50_000), ("pipeline", 50_000)],
)
def test_failed_save_leaves_old_model(saved, max_size, directory, capsys):
    (directory / "notes.txt").write_text("user file")
    expected, case = read_files(directory), tiny.Case("bsrnn", ["contextual"])
    objects = {"config": case.model.config, "processor": case.processor, "model": case.model}
    target = objects[saved] if saved in objects else case.pipeline()
    with pytest.raises(OSError, match="File too large"), limit_file_size(max_size):
        target.save_pretrained(directory)
    assert read_files(directory) == expected


def test_save_replaces_model_and_keeps_user_files(directory):
    user_files = {"notes.txt": b"user file", "README.md": b"# My model", "model.old.safetensors": b"backup"}
    for name, content in user_files.items():
        (directory / name).write_bytes(content)
    for seed, options in enumerate([{"max_shard_size": "100KB"}, {}]):
        model = tiny.build_model("bsrnn", ["contextual"], seed)
        model.save_pretrained(directory, **options)
        assert any(directory.glob("model-*")) == bool(options)
        torch.testing.assert_close(AutoModel.from_pretrained(directory).state_dict(), model.state_dict())
    assert AutoProcessor.from_pretrained(directory).cues[0]["features"] == ["contextual"]
    assert user_files.items() <= read_files(directory).items()
