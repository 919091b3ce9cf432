import hashlib
import io
import socket
import threading

import huggingface_hub
import numpy as np
import pytest
import torch
from huggingface_hub import constants

import hf_tse
from hf_tse.inference import speaker_model
from hf_tse.inference.speaker_model import DEFAULT_CHECKPOINT, SpeakerModel, load_speaker_model
from hf_tse.pretrained import DEFAULT_MODEL
from tests import tiny
from tests.convert import fixtures
from tests.hub.mock_hub import Handler, Hub, Repository
from tests.tiny.voices import synthesize_voice

WAVEFORMS = np.stack([synthesize_voice(index % 3, 0.5, np.random.default_rng(index)) for index in range(5)])


def assert_same_direction(embedding, expected, tolerance=1e-4):
    np.testing.assert_allclose(embedding, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=tolerance)


def build_encoder(backbone="tdnn", **fields):
    torch.manual_seed(0)
    encoder = hf_tse.SpeakerEncoder(hf_tse.SpeakerConfig(backbone=backbone, **tiny.CUES["speaker"].SETTINGS | fields))
    # Gives the batch norms statistics that are worth folding.
    encoder(torch.from_numpy(WAVEFORMS))
    return encoder.eval()


@pytest.fixture(scope="module")
def checkpoint():
    torch.save(fixtures.make_state_dict("campplus"), file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def use_endpoint(tmp_path, monkeypatch):
    def configure_client(url):
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        huggingface_hub.close_session()

    yield configure_client
    huggingface_hub.close_session()


@pytest.fixture
def hub(checkpoint, use_endpoint, monkeypatch):
    """A mock Hub with the default repository, whose main branch has moved on from the pinned revision."""
    pinned = DEFAULT_CHECKPOINT._replace(sha256=hashlib.sha256(checkpoint).hexdigest())
    monkeypatch.setattr(speaker_model, "DEFAULT_CHECKPOINT", pinned)
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.repositories["model", pinned.repo_id] = repository = Repository()
        repository.commits[pinned.revision] = {pinned.filename: checkpoint}
        repository.get_files()[pinned.filename] = b"other weights"
        use_endpoint(server.url)
        yield server
        server.shutdown()


def test_default_is_downloaded_once_at_the_pinned_revision(hub):
    model = load_speaker_model()
    assert (model.name, model.is_fallback, model.notice) == ("funasr/campplus", False, None)
    signal = fixtures.make_long_signal()
    assert_same_direction(model.embed(signal[None]), fixtures.load_expected("campplus", "speakerlab"), 1e-3)
    hub.requests.clear()
    assert load_speaker_model("funasr/campplus").fingerprint == model.fingerprint
    assert not hub.requests


def test_default_with_another_checksum_is_rejected(hub):
    hub[DEFAULT_CHECKPOINT.repo_id].commits[DEFAULT_CHECKPOINT.revision][DEFAULT_CHECKPOINT.filename] += b"\0"
    with pytest.raises(hf_tse.InputError, match="has the SHA-256"):
        load_speaker_model()


@pytest.mark.parametrize("status", [403, 404, 429, 503])
def test_hub_error_selects_bundled_encoder_without_retries(status, hub, monkeypatch):
    monkeypatch.setattr(Handler, "download_file", lambda self, **_: self.reply({}, status))
    model = load_speaker_model()
    assert (model.name, model.is_fallback, len(hub.requests)) == (DEFAULT_MODEL, True, 1)
    assert "funasr/campplus" in model.notice and "\n" not in model.notice


@pytest.mark.parametrize("failure", ["offline mode", "refused", "timeout"])
def test_only_the_default_falls_back_without_a_network(failure, use_endpoint, monkeypatch):
    monkeypatch.setattr(speaker_model, "_DEFAULT_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(speaker_model, "_NAMED_TIMEOUT_SECONDS", 0.05)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if failure == "timeout":
            server.listen()
        use_endpoint(f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", failure == "offline mode")
        assert load_speaker_model().fingerprint == load_speaker_model(DEFAULT_MODEL).fingerprint
        for name in ("funasr/campplus", "me/encoder"):
            with pytest.raises(hf_tse.InputError, match="cannot be downloaded"):
                load_speaker_model(name)


@pytest.mark.parametrize("toolkit", ["hf_tse", "speakerlab", "wespeaker"])
def test_hub_id_and_directory_of_each_toolkit_load(toolkit, checkpoint, hub, tmp_path, monkeypatch):
    directory = tmp_path / "encoder"
    if toolkit == "hf_tse":
        build_encoder().save_pretrained(directory)
    elif toolkit == "wespeaker":
        fixtures.write_checkpoint("wespeaker_ecapa_tdnn_c512_bn", directory)
        (directory / "avg_model.pt").rename(directory / "avg_model")
        (directory / "config.json").write_text("{}")
    else:
        directory.mkdir()
        (directory / "campplus_voxceleb.bin").write_bytes(checkpoint)
        (directory / "config.yaml").write_text("model: CAMPPlus\nfrontend_conf: {fs: 16000}")
    hub.repositories["model", "me/encoder"] = repository = Repository()
    repository.get_files().update({path.name: path.read_bytes() for path in directory.iterdir()} | {"model.onnx": b"0"})
    model = load_speaker_model("me/encoder")
    assert model.name == "me/encoder" and model.fingerprint == load_speaker_model(directory).fingerprint
    assert not any("onnx" in request for request in hub.requests)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_speaker_model("me/encoder").fingerprint == model.fingerprint


@pytest.mark.parametrize(
    ("source", "message"), [("./missing", "not a directory"), ("", "not a directory"), (3, "got int")]
)
def test_invalid_source_is_rejected(source, message):
    with pytest.raises(hf_tse.InputError, match=message):
        load_speaker_model(source)


@pytest.mark.parametrize("backbone", ["campplus", "ecapa_tdnn", "resnet", "tdnn"])
@torch.no_grad()
def test_embed_equals_the_encoder_and_leaves_it_unchanged(backbone, monkeypatch):
    monkeypatch.setattr(speaker_model, "_CPU_BATCH_SECONDS", 1)
    encoder = build_encoder(backbone, features=["speaker_embedding", "tf_map"])
    embeddings = SpeakerModel(encoder, backbone).embed(WAVEFORMS)
    features = encoder(torch.from_numpy(WAVEFORMS))
    assert "tf_map" in features
    assert_same_direction(embeddings, features["speaker_embedding"].values.numpy())


def test_embed_ignores_level_and_accepts_edge_cases():
    model = load_speaker_model(build_encoder(front_end="povey"))
    np.testing.assert_allclose(model.embed(1e-4 * WAVEFORMS), model.embed(torch.from_numpy(WAVEFORMS)), atol=1e-4)
    assert model.embed(np.zeros((0, 8000))).shape == (0, model.embedding_size)
    for waveforms in (np.zeros((1, 8000)), WAVEFORMS[:1, :10]):
        assert np.linalg.norm(model.embed(waveforms)) == pytest.approx(1, abs=1e-5)
    with pytest.raises(hf_tse.InputError, match=r"\(count, samples\), got \(8000,\)"):
        model.embed(WAVEFORMS[0])


def test_fingerprint_covers_weights_and_front_end():
    encoder = build_encoder()
    fingerprints = [load_speaker_model(encoder).fingerprint]
    encoder.config.front_end = "povey"
    fingerprints.append(load_speaker_model(encoder).fingerprint)
    next(encoder.parameters()).data += 1
    assert len({*fingerprints, load_speaker_model(encoder).fingerprint}) == 3
