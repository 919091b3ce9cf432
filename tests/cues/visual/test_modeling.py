import numpy as np
import pytest
import torch

import hf_tse
from tests import tiny
from tests.tiny.cues.visual import SETTINGS, SIDE
from tests.tiny.voices import compute_snr_db


def build_encoder(**fields):
    torch.manual_seed(0)
    return hf_tse.VisualEncoder(hf_tse.VisualConfig(**SETTINGS | fields)).eval()


def make_random_lips(frames):
    return torch.from_numpy(np.random.default_rng(0).integers(1, 256, (1, frames, SIDE, SIDE), np.uint8))


def encode_lips(encoder, lips):
    return encoder(lips)["viseme"].values.detach()


def test_the_default_has_the_size_of_muse():
    with torch.device("meta"):
        encoder = hf_tse.VisualEncoder(hf_tse.VisualConfig())
    # MuSE's front end, less the 64 × 64 shortcut that it never runs.
    assert sum(tensor.numel() for tensor in encoder.front_end.parameters()) == 11_185_088 - 64 * 64


@pytest.mark.parametrize("causal", [False, True])
def test_only_causal_encoder_ignores_future_frames(causal):
    encoder, lips = build_encoder(causal=causal), make_random_lips(12)
    assert torch.allclose(encode_lips(encoder, lips)[:, :8], encode_lips(encoder, lips[:, :8]), atol=1e-6) == causal


@pytest.mark.parametrize("training", [False, True])
def test_frames_without_a_face_affect_no_others(training):
    encoder, lips = build_encoder().train(training), make_random_lips(6)
    feature = encoder(torch.cat([0 * lips, lips, 0 * lips], 1))["viseme"]
    assert feature.mask[0].tolist() == [False] * 6 + [True] * 6 + [False] * 6
    torch.testing.assert_close(feature.values[:, 6:12], encode_lips(encoder, lips))


def test_single_frame_trains():
    assert encode_lips(build_encoder().train(), make_random_lips(1)).isfinite().all()


@pytest.mark.parametrize("rate", [8000, 16000])
def test_frames_are_time_aligned_with_the_mixture(rate):
    settings = {"separator_config": {"sampling_rate": rate, "n_fft": 64, "hop_length": 16}}
    model = tiny.build_model("fullband", ["viseme"], causal=True, **settings)
    mixture, lips = torch.randn(1, rate, generator=torch.manual_seed(0)), make_random_lips(25)
    with torch.no_grad():
        complete, truncated = (model(mixture, lips_values=frames).audio_values[0] for frames in (lips, lips[:, :10]))
    first_change = ((complete - truncated).abs() > 1e-4).nonzero()[0].item()
    assert abs(first_change - 0.4 * rate) <= 32


def test_a_frozen_front_end_keeps_its_weights_and_statistics():
    encoder = build_encoder(freeze_front_end=True).train()
    before = {name: tensor.clone() for name, tensor in encoder.state_dict().items()}
    encoder(make_random_lips(6))["viseme"].values.square().sum().backward()
    torch.optim.SGD(encoder.parameters(), 0.1).step()
    changed = {
        name.split(".")[0] for name, tensor in encoder.state_dict().items() if not torch.equal(tensor, before[name])
    }
    assert changed == {"blocks"}


def test_lips_that_arrive_with_a_stream_give_the_offline_result():
    extract = tiny.Case("fullband", ["viseme"], causal=True).pipeline()
    sample = tiny.make_sample(["visual"], 1.2)
    mixture, lips = sample["mixture"], sample["lips"]
    lips[10:20] = 0
    stream = extract.stream(lips=lips[:5])
    chunks = [stream.push(mixture[:3200])]
    for start in range(5, 30, 5):
        stream.update(lips=lips[start : start + 5])
        chunks.append(stream.push(mixture[start * 640 :][:3200]))
    offline = extract(mixture, lips=lips, sampling_rate=16000)["audio"]
    assert compute_snr_db(np.concatenate([*chunks, stream.flush()]), offline) > 60
