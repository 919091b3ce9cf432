"""The `steered` feature, and models that take any array."""

import numpy as np
import pytest
import torch

import hf_tse
from hf_tse.cues.spatial.modeling import compute_steered_features
from tests import tiny
from tests.tiny.cues.spatial import simulate_plane_wave
from tests.tiny.voices import RATE, compute_snr_db


@pytest.fixture(scope="module")
def case():
    return tiny.Case("band_transformer", ["speaker_embedding", "steered"], cue_configs={"spatial": {"any_array": True}})


def make_sample(microphone_count, azimuth=40):
    rng = np.random.default_rng(microphone_count)
    positions = rng.normal(0, 0.05, (microphone_count, 3))
    mixture = simulate_plane_wave(rng.normal(0, 0.1, 4000), azimuth, positions=positions)
    return {"mixture": mixture, "direction": azimuth, "mic_positions": positions, "sampling_rate": RATE}


@pytest.mark.parametrize("microphone_count", [2, 3, 8])
def test_channels_agree_only_in_the_source_direction(microphone_count):
    sample, config = make_sample(microphone_count), hf_tse.SpatialConfig()
    spectra = config.grid.transform(torch.from_numpy(sample["mixture"]))[None]
    positions = torch.tensor(sample["mic_positions"], dtype=torch.float32)[None]
    correct, opposite = (
        compute_steered_features(spectra, torch.tensor([[[azimuth, 0.0]]]).deg2rad(), positions, config).mean((0, 1, 2))
        for azimuth in (40, 220)
    )
    assert correct[0] > 0.95
    assert opposite[0] < 0.5
    assert correct[2] < opposite[2] - 1


def test_arrays_of_different_sizes_share_a_batch(case):
    samples = [make_sample(count) for count in (2, 8, 5, 2)]
    for sample, batched in zip(samples, case.run(*samples), strict=True):
        assert compute_snr_db(batched, case.run(sample)[0]) > 70
    for sample, result in zip(samples, case.pipeline()(samples, batch_size=4), strict=True):
        assert compute_snr_db(result["audio"], case.run(sample)[0]) > 70


def test_channels_are_downmixed_without_a_direction(case):
    sample = make_sample(4) | {"direction": None, "enrollment": case.sample()["enrollment"]}
    assert case.processor([sample])["input_values"].shape == (1, 4000)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (make_sample(4) | {"mic_positions": None}, "`direction` needs `mic_positions`"),
        (make_sample(4) | {"mic_positions": make_sample(3)["mic_positions"]}, "4 channels, but `mic_positions` has 3"),
        (make_sample(9), "2 to 8 rows, got 9"),
        (make_sample(1) | {"mic_positions": None}, "the mixture is mono"),
    ],
)
def test_invalid_array_is_rejected(case, sample, message):
    with pytest.raises(hf_tse.InputError, match=message):
        case.processor([sample])


def test_stream_rejects_more_channels_than_microphones():
    case = tiny.Case("band_transformer", ["steered"], causal=True, cue_configs={"spatial": {"any_array": True}})
    stream = case.pipeline().stream(direction=40, mic_positions=make_sample(3)["mic_positions"])
    with pytest.raises(hf_tse.InputError, match="4 channels, but `mic_positions` has 3"):
        stream.push(make_sample(4)["mixture"])


def test_any_array_needs_the_steered_feature():
    with pytest.raises(hf_tse.InputError, match="`any_array` needs `steered`"):
        tiny.build_config("bsrnn", ["cdf"], cue_configs={"spatial": {"any_array": True}})
