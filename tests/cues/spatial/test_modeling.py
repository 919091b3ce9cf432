import numpy as np
import pytest
import soundfile
import torch
from huggingface_hub.errors import StrictDataclassError
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import find_peaks
from transformers import pipeline

import hf_tse
from hf_tse import InputError, Mixture, SpatialConfig, SpatialEncoder
from hf_tse.cues.spatial.geometry import PAPER_ARRAY
from tests import tiny
from tests.tiny.cues.spatial import simulate_plane_wave
from tests.tiny.voices import RATE, compute_snr_db

NOISE = np.random.default_rng(0).normal(0, 0.1, 4096)
SQUARE = 0.02285 * np.array([[1, 1, 0], [-1, 1, 0], [-1, -1, 0], [1, -1, 0]])
DIRECTION_FEATURES = ["cdf", "sdf", "multiply_emb", "init_state_emb"]


@torch.no_grad()
def compute_feature(name, waveform, start=0, array=PAPER_ARRAY, **cues):
    torch.manual_seed(0)
    encoder = SpatialEncoder(SpatialConfig(features=[name], mic_positions=array))
    inputs = encoder.preparer_class(encoder.config)(cues, None)
    encoded = encoder(**{key: torch.from_numpy(values)[None] for key, values in inputs.items()})[name]
    return encoder.relate(name, encoded, Mixture(torch.as_tensor(waveform)[None], encoder.config.grid, start))


def build_pipeline(features):
    model = tiny.build_model("bsrnn", features)
    processor = hf_tse.TSEProcessor.from_config(model.config)
    return pipeline("target-speaker-extraction", model=model, processor=processor)


@given(st.integers(2, 7), st.integers(-360, 360), st.integers(-90, 90))
def test_plane_wave_matches_its_direction_on_any_array(microphones, azimuth, elevation):
    array = np.random.default_rng(microphones).uniform(-0.06, 0.06, (microphones, 3))
    waveform = simulate_plane_wave(NOISE, azimuth, elevation, array)
    cdf, sdf = (
        compute_feature(name, waveform, array=array, direction=(azimuth, elevation)).values for name in ("cdf", "sdf")
    )
    assert cdf.shape == (1, 33, 257, microphones if microphones > 2 else 1)
    assert cdf[:, 2:-2].mean() > 0.98 and sdf[:, 2:-2].abs().mean() < 0.1


def test_maps_match_formulas():
    waveform = np.random.default_rng(0).normal(0, 0.1, (4, 1024)).astype(np.float32)
    spectra = SpatialConfig().grid.transform(torch.from_numpy(waveform)).permute(1, 2, 0)
    first, second = spectra[..., [0, 1, 2, 0]], spectra[..., [1, 2, 3, 3]]
    ipd = first.angle() - second.angle()
    tpd = 2 * np.pi * torch.linspace(0, 8000, 257)[:, None] * torch.tensor([-1, -1, -1, -3]) / 30 * 0.5 / 343
    expected = {
        "ipd": torch.stack([ipd.cos(), ipd.sin()], -1).flatten(-2),
        "delta_stft": torch.view_as_real(first - second).flatten(-2),
        "cdf": (ipd - tpd).cos(),
        "sdf": (ipd - tpd).sin(),
    }
    for name, values in expected.items():
        torch.testing.assert_close(compute_feature(name, waveform, direction=60).values[0], values, atol=1e-4, rtol=0)


def test_sample_mic_positions_override_config():
    waveform = simulate_plane_wave(NOISE, 250, 0, SQUARE)
    assert compute_feature("cdf", waveform, direction=250, mic_positions=SQUARE).values.mean() > 0.95
    assert compute_feature("cdf", waveform, direction=250).values.mean() < 0.5


def scan_directions(path, directions):
    """(directions, frames): the mean of `cdf` over bins and pairs."""
    waveform = soundfile.read(path, dtype="float32")[0].T
    return torch.cat(
        [compute_feature("cdf", waveform, array=SQUARE, direction=angle).values.mean((2, 3)) for angle in directions]
    )


def test_real_speaker_is_found_at_labeled_direction(reference_data):
    path = reference_data / "data/array/az180_el20.wav"
    assert 5 * scan_directions(path, [(azimuth, 20) for azimuth in range(0, 360, 5)]).mean(1).argmax() == 180
    assert 10 * scan_directions(path, [(180, elevation) for elevation in range(0, 91, 10)]).mean(1).argmax() == 20


def test_two_real_speakers_dominate_frame_votes(reference_data):
    """Over the whole recording their two peaks merge, as the array is only 4.6 cm wide."""
    match = scan_directions(
        reference_data / "data/array/az180_el20+az225_el35.wav", [(angle, 20) for angle in range(0, 360, 5)]
    )
    votes = match.argmax(0).bincount(minlength=72).numpy()
    peaks = find_peaks(votes, distance=4)[0]
    assert sorted(5 * peaks[votes[peaks].argsort()[-2:]]) == pytest.approx([180, 225], abs=5)


def test_cdf_follows_moving_and_absent_speaker():
    waveform = np.hstack([simulate_plane_wave(NOISE, azimuth) for azimuth in (20, 140, 90)])
    cdf = compute_feature("cdf", waveform, direction=[[0.1, 20, 0], [0.256, 140, 0], [0.512, None, None]])
    by_frame = cdf.values[0].mean((1, 2))
    assert by_frame[2:30].min() > 0.9 and by_frame[34:62].min() > 0.9
    assert cdf.mask[0].tolist() == [True] * 64 + [False] * 33


@pytest.mark.parametrize("name", ["multiply_emb", "init_state_emb"])
def test_embeddings_are_periodic(name):
    below, above, apart = (
        compute_feature(name, np.zeros((4, 600)), direction=angle).values for angle in (359.99, 0.01, 10)
    )
    assert (below - above).abs().max() < 0.02 < (below - apart).abs().max()


@pytest.mark.parametrize("name", DIRECTION_FEATURES)
@torch.no_grad()
def test_window_is_aligned_with_track_and_causal(name):
    model, sample = tiny.build_model("bsrnn", [name], causal=True), tiny.make_sample(["spatial"])
    processor = hf_tse.TSEProcessor.from_config(model.config)

    def run_window(track, start=0):
        inputs = processor(sample | {"direction": track})
        cues = model.encode_cues(**{key: value for key, value in inputs.items() if key.startswith(("dir", "mic"))})
        return model.separate(Mixture(inputs["input_values"], model.config.separator.grid, start), cues)[0]

    moving, still = run_window([[0, 30, 0], [0.2, 130, 0]]), run_window(30)
    assert compute_snr_db(run_window([[0, 77, 0], [3599, 30, 0], [3600.2, 130, 0]], 3600 * RATE), moving) > 100
    assert compute_snr_db(moving[: 3200 - 512], still[: 3200 - 512]) > 100
    assert compute_snr_db(moving[3200:], still[3200:]) < 80


def test_mixed_cues_and_channel_counts_share_a_batch():
    extract = build_pipeline(["tf_map", "ipd", "delta_stft", *DIRECTION_FEATURES])
    both = tiny.make_sample(["speaker", "spatial"])
    mono = both | {"mixture": both["mixture"][0], "direction": None}
    samples = [both, both | {"direction": 30}, both | {"enrollment": None}, both | {"direction": np.nan}, mono]
    singles = [extract(sample)["audio"] for sample in samples]
    for batched, single in zip(extract(samples, batch_size=5), singles, strict=True):
        assert compute_snr_db(batched["audio"], single) > 70
    # Without a direction the channels still count.
    assert compute_snr_db(singles[3], singles[4]) < 40
    stereo = mono | {"mixture": np.stack([mono["mixture"]] * 2)}
    assert compute_snr_db(extract(stereo)["audio"], singles[4]) > 70


@torch.no_grad()
def test_cues_encoded_without_mixture_apply_to_mono():
    extract, sample = build_pipeline(["tf_map", "ipd", "cdf"]), tiny.make_sample(["speaker"])
    processor, model = extract.processor, extract.model
    cues = processor.collate(
        [processor.prepare_cues({"enrollment": sample["enrollment"], "sampling_rate": RATE}, None)]
    )
    estimate = model(torch.from_numpy(sample["mixture"])[None], encoded_cues=model.encode_cues(**cues)).audio_values
    assert compute_snr_db(estimate[0], extract(sample)["audio"]) > 100


@pytest.mark.parametrize(
    ("channels", "cues", "cause"),
    [
        (1, {}, "1 channel, but the model's `mic_positions` has 4"),
        (6, {}, "6 channels, but the model's `mic_positions` has 4"),
        (4, {"mic_positions": SQUARE[:3]}, "4 channels, but `mic_positions` has 3"),
        (2, {"mic_positions": SQUARE[:2]}, "2 channels, but the model's `mic_positions` has 4"),
        (4, {"direction": np.nan}, "No cue says whom"),
    ],
)
def test_channel_mismatch_error_names_cause(channels, cues, cause):
    with pytest.raises(InputError, match=cause):
        build_pipeline(["ipd", "cdf"])(np.tile(NOISE, (channels, 1)), sampling_rate=RATE, **{"direction": 30} | cues)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"mic_pairs": [[0, 4]]}, "0 to 3"),
        ({"mic_positions": [[0, 0, 0]]}, "two or more"),
        ({"encoding_size": 5}, "even"),
    ],
)
def test_invalid_config_error_names_cause(settings, cause):
    with pytest.raises((InputError, StrictDataclassError), match=cause):
        SpatialConfig(**settings)
