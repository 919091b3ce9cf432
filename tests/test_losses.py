import numpy as np
import pytest
import torch
import torch.nn.functional as F

from hf_tse.losses import WAVEFORM_LOSSES, compute_extraction_loss

LENGTH = 3000


def make_signals(batch=2, seed=0):
    target, other = 0.1 * torch.randn(2, batch, LENGTH, generator=torch.Generator().manual_seed(seed))
    return target + 0.1 * other, target, target + other


def compute_loss(weights, estimate, target, mixture, lengths=None):
    weights = {weights: 1} if isinstance(weights, str) else weights
    lengths = torch.tensor(lengths or [estimate.shape[-1]] * len(estimate))
    return compute_extraction_loss(weights, estimate, target, mixture, lengths)


def test_loss_values_in_decibels():
    estimate, target, mixture = make_signals()
    assert compute_loss("si_snr", -7 * estimate, target, mixture) == pytest.approx(-20, abs=0.2)
    assert compute_loss("snr", estimate, target, mixture) == pytest.approx(10 * np.log10(0.01 + 0.001), abs=0.2)
    assert compute_loss("snr", target, target, mixture) == pytest.approx(-30, abs=1e-3)
    assert compute_loss("snr_20", target, target, mixture) == pytest.approx(-20, abs=1e-3)
    assert compute_loss("snr", 0.1 * mixture, 0 * target, mixture) == pytest.approx(10 * np.log10(0.011), abs=1e-3)


def test_spectral_loss_of_doubled_target_is_one_plus_log_two():
    target = torch.randn(1, 160_000, generator=torch.Generator().manual_seed(0))
    assert compute_loss("multi_resolution_stft", 2 * target, target, target) == pytest.approx(1 + np.log(2), abs=0.02)
    assert compute_loss("multi_resolution_stft", -target, target, target) == pytest.approx(0, abs=1e-4)


def test_weighted_losses_are_summed():
    weights, batch = {"si_snr": 0.5, "snr": 2, "multi_resolution_stft": 3}, make_signals()
    assert compute_loss(weights, *batch) == pytest.approx(
        sum(weights[name] * compute_loss(name, *batch) for name in weights)
    )


@pytest.mark.parametrize("name", WAVEFORM_LOSSES)
def test_loss_is_independent_of_padding_gain_and_autocast(name):
    batch = make_signals()
    expected = compute_loss(name, *batch).item()
    assert compute_loss(name, *(F.pad(signal, (0, 777), value=5) for signal in batch), [LENGTH] * 2) == pytest.approx(
        expected, 1e-4
    )
    assert compute_loss(name, *(0.01 * signal for signal in batch)) == pytest.approx(expected, 1e-3)
    with torch.autocast("cpu", torch.bfloat16):
        assert compute_loss(name, *batch).item() == expected


@pytest.mark.parametrize("name", WAVEFORM_LOSSES)
@pytest.mark.parametrize("gains", [(0, 0, 0), (1, 0, 1), (0, 1, 1), (1, 0, 0), (1e-7, 1e-7, 1e-7), (1e4, 1, 1)])
def test_loss_is_finite_for_silence_and_extreme_gains(name, gains):
    estimate, target, mixture = (gain * signal for gain, signal in zip(gains, make_signals(), strict=True))
    value = compute_loss(name, estimate.requires_grad_(), target, mixture)
    value.backward()
    assert value.isfinite() and estimate.grad.isfinite().all()


@pytest.mark.parametrize("name", ["snr", "snr_20", "multi_resolution_stft"])
def test_silent_target_rewards_quieter_output(name):
    _, target, mixture = make_signals()
    loud, quiet = (compute_loss(name, gain * mixture, 0 * target, mixture) for gain in (1, 0.1))
    assert quiet < loud
