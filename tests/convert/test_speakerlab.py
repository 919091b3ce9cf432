import pytest
import torch

import hf_tse
from hf_tse.cli import main
from hf_tse.convert import speakerlab, wespeaker
from tests.convert import fixtures
from tests.tiny.voices import compute_snr_db

WESPEAKER_CONFIG = "model: CAMPPlus\nmodel_args: {feat_dim: 80, embed_dim: 24, pooling_func: TSTP}"


@pytest.fixture(scope="module")
def state():
    return fixtures.make_state_dict("campplus")


def assert_matches_toolkit(model_directory, toolkit):
    encoder = hf_tse.SpeakerEncoder.from_pretrained(model_directory)
    with torch.no_grad():
        embedding = encoder(torch.from_numpy(fixtures.make_long_signal())[None])["speaker_embedding"].values
    # Pooling has WeSpeaker's variance floor of 1e-7, which 3D-Speaker lacks, and some channels are constant.
    min_snr_db = 80 if toolkit == "wespeaker" else 55
    assert compute_snr_db(embedding, fixtures.load_expected("campplus", toolkit)) > min_snr_db


def test_training_run_converts(state, tmp_path):
    (directory := tmp_path / "run/models/CKPT-EPOCH-60-00").mkdir(parents=True)
    torch.save(state, directory / "embedding_model.ckpt")
    (directory / "classifier.ckpt").touch()
    config = "sample_rate: 16000\nfeature_extractor: {obj: speakerlab.process.processor.FBank, args: {mean_nor: %s}}"
    (tmp_path / "run/config.yaml").write_text(config % False)
    with pytest.raises(hf_tse.InputError, match="mean_nor: False"):
        speakerlab.convert(tmp_path / "run", tmp_path / "out")
    (tmp_path / "run/config.yaml").write_text(config % True)
    assert main(["convert", "3D-Speaker", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    assert_matches_toolkit(tmp_path / "out", "speakerlab")
    assert "3D-Speaker" in (tmp_path / "out/README.md").read_text()


def test_wespeaker_campplus_gets_its_own_filter_bank(state, tmp_path):
    torch.save(state, tmp_path / "avg_model.pt")
    (tmp_path / "config.yaml").write_text(WESPEAKER_CONFIG)
    with pytest.raises(hf_tse.InputError, match="Convert it as `wespeaker`"):
        speakerlab.import_encoder(tmp_path)
    assert_matches_toolkit(wespeaker.convert(tmp_path / "avg_model.pt", tmp_path / "out"), "wespeaker")


def test_other_networks_and_ambiguous_directories_are_rejected(tmp_path):
    with pytest.raises(hf_tse.InputError, match="has no checkpoint"):
        speakerlab.import_encoder(tmp_path)
    torch.save({"conv1.weight": torch.ones(1)}, tmp_path / "eres2net.ckpt")
    with pytest.raises(hf_tse.InputError, match=r"not a CAM\+\+ checkpoint"):
        speakerlab.import_encoder(tmp_path)
    (tmp_path / "other.bin").touch()
    with pytest.raises(hf_tse.InputError, match="has 2 checkpoints"):
        speakerlab.import_encoder(tmp_path)
