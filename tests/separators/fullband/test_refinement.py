import pytest
import torch

import hf_tse
from hf_tse.conditioning import STFT, Mixture
from hf_tse.separators.fullband.refinement import Estimate, OverlapRefiner, RefinementPass
from tests import tiny
from tests.tiny.voices import RATE, compute_snr_db

OVERLAP_CONFIG = hf_tse.FullBandConfig(n_fft=64, hop_length=32, num_patches=8, patch_size=4)


def build_case(features=("speaker_embedding", "tf_map")):
    return tiny.Case("fullband", list(features), separator_config={"num_further_passes": 2})


def test_every_weight_has_gradient_and_output_is_independent_of_batch():
    case = build_case()
    samples = [case.sample(seed=0), case.sample(seed=1, seconds=0.2), case.sample(seed=2)]
    output = case.model(**case.processor(samples))
    output.loss.backward()
    assert all(weight.grad.any() for weight in case.model.separator.passes.parameters())
    for batched, sample in zip(output.audio_values.detach(), samples, strict=True):
        (single,) = case.run(sample)
        assert compute_snr_db(batched[: len(single)], single) > 60


@pytest.mark.parametrize("seconds", [0.001, 0.3])
@pytest.mark.parametrize("gain", [0, 1e-7, 1e3])
def test_gradients_are_finite_for_silent_or_short_mixture(seconds, gain):
    case = build_case(["speaker_embedding", "contextual", "tf_map", "usef"])
    sample = case.sample()
    sample |= {name: gain * sample[name][1000:][: int(seconds * RATE)] for name in ("mixture", "target")}
    output = case.model(**case.processor([sample]))
    output.loss.backward()
    assert output.audio_values.abs().max() <= 10 * gain
    assert all(weight.grad.isfinite().all() for weight in case.model.parameters() if weight.grad is not None)


def test_passes_run_without_enrollment():
    case = build_case(["tf_map", "cdf"])
    by_direction = tiny.make_sample(["spatial"])
    (single,) = case.run(by_direction)
    assert compute_snr_db(case.run(case.sample(seed=1), by_direction)[1], single) > 60
    del case.model.separator.passes[:]
    assert compute_snr_db(case.run(by_direction)[0], single) < 30


def test_default_window_is_six_seconds():
    case = build_case()
    extract, sample = case.pipeline(), case.sample(seconds=7)
    cues = {name: sample[name] for name in ("enrollment", "sampling_rate")}
    default, short, whole = (extract(sample["mixture"], window_seconds=size, **cues)["audio"] for size in (None, 6, 20))
    assert (default == short).all() and (default != whole).any()


def test_untrained_pass_averages_masks_unless_enrollment_is_quiet():
    torch.manual_seed(0)
    previous, update = (
        Estimate(torch.randn(1, 7, 9, dtype=torch.complex64), torch.randn(1, 7, 6), torch.randn(1, 7, 2, 4))
        for _ in range(2)
    )
    refinement = RefinementPass(
        hf_tse.FullBandConfig(n_fft=16, hop_length=8, hidden_size=6, num_patches=2, patch_size=4)
    )
    torch.testing.assert_close(
        refinement(previous, update, torch.zeros(1, 1, 1)).mask, (previous.mask + update.mask) / 2
    )
    torch.testing.assert_close(
        refinement(previous, update, torch.full((1, 1, 1), -3.7)).mask, previous.mask, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("features", "settings", "message"),
    [
        (["tf_map"], {"num_further_passes": 1, "causal": True}, "cannot be `causal`"),
        (["tf_map"], {"num_further_passes": -1}, "cannot be negative"),
        (["cdf"], {"num_further_passes": 1}, "needs a speaker feature"),
        (["tf_map"], {"revises_frames": True, "causal": True}, "window_shape: sine"),
        (["tf_map"], {"revises_frames": True, "window_shape": "sine"}, "causal: true"),
    ],
)
def test_invalid_refinement_config_is_rejected(features, settings, message):
    with pytest.raises(hf_tse.InputError, match=message):
        hf_tse.TSEConfig.compose("fullband", features, settings)


@pytest.mark.parametrize("hop", [32, 16, 12])
def test_untrained_overlap_refiner_averages_adjacent_masks(hop):
    torch.manual_seed(0)
    stft = STFT(64, hop, window_shape="sine")
    mixture = Mixture(torch.randn(2, 1, 300), stft)
    mask = torch.randn_like(mixture.spectrum)
    mean = (mask + torch.cat([mask[:, 1:], mask[:, -1:]], 1)) / 2
    first, revised = (torch.fft.irfft(mixture.spectrum * factor) for factor in (mask, mean))
    expected = mixture.overlap_add(torch.cat([first[..., :hop], revised[..., hop:]], -1), hop, stft.get_window("cpu"))
    torch.testing.assert_close(
        OverlapRefiner(OVERLAP_CONFIG)(mask, torch.randn(*mask.shape[:2], 8, 4), mixture), expected
    )


def test_overlap_refiner_preserves_silence():
    torch.manual_seed(0)
    mixture, refiner = (
        Mixture(torch.randn(1, 1, 300), STFT(64, 32, window_shape="sine")),
        OverlapRefiner(OVERLAP_CONFIG),
    )
    torch.nn.init.normal_(refiner.output.weight)
    mask = torch.zeros_like(mixture.spectrum)
    assert not refiner(mask, torch.randn(*mask.shape[:2], 8, 4), mixture).any()
