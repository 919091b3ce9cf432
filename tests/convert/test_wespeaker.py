import json
import shutil

import pytest
import torch

import hf_tse
from hf_tse.cli import main
from hf_tse.convert.wespeaker import convert
from tests import tiny
from tests.convert import fixtures
from tests.tiny.voices import compute_snr_db

CASES = sorted(path.name for path in fixtures.CASES.glob("wespeaker*"))


def assert_matches_wespeaker(model_directory, case):
    encoder = hf_tse.SpeakerEncoder.from_pretrained(model_directory)
    with torch.no_grad():
        embedding = encoder(torch.from_numpy(fixtures.make_signals()[1])[None])["speaker_embedding"].values
    assert compute_snr_db(embedding, fixtures.load_expected(case)) > 60


@pytest.mark.parametrize("case", CASES)
def test_embedding_matches_wespeaker(case, tmp_path):
    assert_matches_wespeaker(convert(fixtures.write_checkpoint(case, tmp_path / "source"), tmp_path / "out"), case)


@pytest.fixture
def published_directory(tmp_path):
    """The files of WeSpeaker's voxceleb_resnet34_LM.zip."""
    directory = fixtures.write_checkpoint(CASES[0], tmp_path / "unpacked")
    (directory / "config.yaml").rename(directory / "voxceleb_resnet34_LM.yaml")
    (directory / "avg_model.pt").rename(directory / "voxceleb_resnet34_LM.pt")
    return directory


@pytest.mark.parametrize("is_nested", [False, True])
def test_published_zip_converts(is_nested, published_directory, tmp_path):
    (published_directory / "._voxceleb_resnet34_LM.yaml").write_bytes(b"from macOS")
    root = (tmp_path, "unpacked") if is_nested else (published_directory,)
    archive = shutil.make_archive(tmp_path / "voxceleb_resnet34_LM", "zip", *root)
    assert main(["convert", "wespeaker", archive, str(tmp_path / "out")]) == 0
    assert_matches_wespeaker(tmp_path / "out", CASES[0])


@pytest.mark.parametrize("name", ["voxceleb_resnet34_LM.yaml", "voxceleb_resnet34_LM.pt"])
def test_file_selects_one_of_several_models(name, published_directory, tmp_path):
    (published_directory / "other.yaml").write_text("model: CAMPPlus")
    (published_directory / "other.pt").touch()
    with pytest.raises(hf_tse.InputError, match=r"several configs: other\.yaml, voxceleb_resnet34_LM\.yaml"):
        convert(published_directory, tmp_path / "out")
    assert_matches_wespeaker(convert(published_directory / name, tmp_path / "out"), CASES[0])


def test_recipe_loads_converted_encoder(speech_directory, tmp_path):
    directory = convert(
        fixtures.write_checkpoint("wespeaker_ecapa_tdnn_c512_bn", tmp_path / "source"), tmp_path / "speaker"
    )
    speaker = {"embedding_size": 24, "pooling": "statistics", "freeze_backbone": True}
    recipe = {
        "model": {
            "separator": "bsrnn",
            "features": ["speaker_embedding"],
            "separator_config": tiny.SEPARATORS["bsrnn"].SETTINGS,
            "cue_configs": {"speaker": speaker},
        },
        "pretrained": {"speaker": str(directory)},
        "data": {"segment_seconds": 0.2, "enrollment_seconds": 0.3},
        "training": {"max_steps": 1, "per_device_train_batch_size": 2, "output_dir": str(tmp_path / "run")},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    assert main(["train", str(tmp_path / "recipe.yaml"), "--train_data", str(speech_directory)]) == 0
    trained = hf_tse.TSEForExtraction.from_pretrained(tmp_path / "run").cues["speaker"]
    torch.testing.assert_close(trained.state_dict(), hf_tse.SpeakerEncoder.from_pretrained(directory).state_dict())
    assert "trained with WeSpeaker" in (tmp_path / "run" / "README.md").read_text()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("model: RepVGG_TINY_A0", "model: RepVGG_TINY_A0"),
        ("model: CAMPPlus\nmodel_args: {pooling_func: ASTP}", "pooling_func: ASTP"),
        ("model: ResNet34\nmodel_args: {pooling_func: MQMHASTP}", "pooling_func: MQMHASTP"),
        ("dataset_args: {frontend: s3prl}", "frontend: s3prl"),
    ],
)
def test_unsupported_config_entry_is_named(config, message, tmp_path):
    (tmp_path / "config.yaml").write_text(config)
    torch.save({"weight": torch.ones(1)}, tmp_path / "avg_model.pt")
    with pytest.raises(hf_tse.InputError, match=message):
        convert(tmp_path, tmp_path / "out")
