import pytest
import torch

import hf_tse
from hf_tse.separators.fullband.beamforming import WienerFilter
from tests import tiny
from tests.tiny.voices import compute_snr_db


def compute_spectral_snr(estimate, target):
    return compute_snr_db(*(torch.view_as_real(spectrum.resolve_conj()).flatten() for spectrum in (estimate, target)))


def build_case():
    injections = [{"feature": "cdf", "site": "detail"}]
    settings = {"num_beamforming_passes": 2}
    return tiny.Case("fullband", ["cdf", "tf_map"], separator_config=settings, injections=injections)


@pytest.mark.parametrize("gain", [1e-5, 1, 1e3])
def test_wiener_filter_removes_estimation_error(gain):
    torch.manual_seed(0)
    target, other, error = torch.randn(3, 2, 1000, 5, dtype=torch.complex64) * gain
    gains = torch.randn(2, 2, 4, 1, 5, dtype=torch.complex64)
    wiener_filter = WienerFilter(gains[0] * target[:, None] + gains[1] * other[:, None])
    assert compute_spectral_snr(wiener_filter.beamform(target + error), target) > 18


def test_every_weight_has_gradient_and_output_is_independent_of_batch():
    case = build_case()
    samples = [case.sample(seed=seed) for seed in range(2)]
    output = case.model(**case.processor(samples))
    output.loss.backward()
    assert all(weight.grad.any() for weight in case.model.separator.blenders.parameters())
    assert compute_snr_db(output.audio_values[1].detach(), case.run(samples[1])[0]) > 70


@pytest.mark.parametrize("seconds", [0.01, 0.3])
def test_output_is_finite_for_silent_identical_or_dead_channels(seconds):
    case = build_case()
    sample = case.sample()
    mixture = sample.pop("mixture")[:, : int(seconds * 16000)]
    del sample["target"]
    mixtures = [0 * mixture, 1e-7 * mixture, mixture[[0, 0, 0, 0]], mixture * [[1], [0], [1], [1]]]
    estimates = case.run(*(sample | {"mixture": audio} for audio in mixtures))
    assert not estimates[0].any()
    assert estimates.abs().max() < 10 * abs(mixture).max()


def test_mono_mixture_is_rejected():
    with pytest.raises(hf_tse.InputError, match=r"array's channels"):
        build_case().run(tiny.make_sample(["speaker"]))


def test_causal_beamforming_is_rejected():
    with pytest.raises(hf_tse.InputError, match="cannot be `causal`"):
        hf_tse.TSEConfig.compose("fullband", ["cdf"], {"causal": True, "num_beamforming_passes": 1})


def test_wiener_filter_matches_float64_for_singular_covariance():
    torch.manual_seed(0)
    sources, gains = torch.randn(2, 1, 1, 200, 5, dtype=torch.cfloat), torch.randn(2, 1, 4, 1, 5, dtype=torch.cfloat)
    spectra, estimate = (gains * sources).sum(0), sources[0, :, 0]
    expected = WienerFilter(spectra.cdouble()).beamform(estimate.cdouble())
    assert compute_spectral_snr(WienerFilter(spectra).beamform(estimate), expected) > 80
