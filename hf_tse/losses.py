"""Waveform losses. Each returns one value per sample of the batch."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .layers import compute_power

_EPSILON = 1e-10
_STFT_SIZES = (512, 1024, 2048)
# The spectral loss ignores components more than 50 dB below the mixture's RMS.
_POWER_FLOOR = 1e-5


class Signals(NamedTuple):
    """Waveforms of shape (batch, samples), zero beyond `lengths`."""

    estimate: Tensor
    target: Tensor
    mixture: Tensor
    lengths: Tensor

    @classmethod
    def from_waveforms(cls, estimate: Tensor, target: Tensor, mixture: Tensor, lengths: Tensor) -> Self:
        """Convert to float32, subtract the means and zero the padding."""
        mask = (torch.arange(estimate.shape[-1], device=estimate.device) < lengths[:, None]).float()

        def subtract_mean(signal: Tensor) -> Tensor:
            signal = signal.float() * mask
            return torch.addcmul(signal, mask, signal.sum(-1, keepdim=True) / -lengths[:, None])

        return cls(subtract_mean(estimate), subtract_mean(target), subtract_mean(mixture), lengths)


def compute_energy(signal: Tensor) -> Tensor:
    return signal.square().sum(-1)


def si_snr(estimate: Tensor, target: Tensor) -> Tensor:
    """Return the scale-invariant signal-to-noise ratio (SI-SDR) in dB. The caller subtracts the means."""
    projection = target * ((estimate * target).sum(-1) / (compute_energy(target) + _EPSILON))[..., None]
    return 10 * torch.log10(
        (compute_energy(projection) + _EPSILON) / (compute_energy(estimate - projection) + _EPSILON)
    )


def si_snr_loss(signals: Signals) -> Tensor:
    """The paper's loss. It leaves gain and sign unconstrained, and is zero for a silent target."""
    return torch.where(compute_energy(signals.target) > 0, -si_snr(signals.estimate, signals.target), 0)


def snr_loss(signals: Signals, ceiling_db: float) -> Tensor:
    """Negative SNR, softly limited to `ceiling_db`. For a silent target, the output's dB relative to the mixture."""
    estimate, target, mixture, _ = signals
    target_energy = compute_energy(target)
    reference = torch.where(target_energy > 0, target_energy, compute_energy(mixture)) + _EPSILON
    return 10 * torch.log10(compute_energy(estimate - target) / reference + 10 ** (-ceiling_db / 10))


def multi_resolution_stft_loss(signals: Signals) -> Tensor:
    """Spectral convergence plus the L1 distance of log magnitudes, averaged over three STFTs. It ignores sign."""
    rms = (compute_energy(signals.mixture) / signals.lengths + _EPSILON).sqrt()
    pair = torch.stack([signals.estimate, signals.target]) / rms[:, None]
    has_target = compute_energy(signals.target) > 0
    losses = []
    for n_fft in _STFT_SIZES:
        hop = n_fft // 4
        estimate, target = _compute_magnitudes(pair, n_fft, hop)
        bin_count = signals.lengths / hop * (n_fft // 2 + 1)
        # The reference for a silent target is the mixture, whose bins have unit power on average.
        reference = torch.where(has_target, compute_energy(target) - _POWER_FLOOR * target.shape[-1], bin_count)
        error = (compute_energy(estimate - target) + _EPSILON) / reference.clamp(min=_POWER_FLOOR * bin_count)
        losses.append(error.sqrt() + (estimate.log() - target.log()).abs().sum(-1) / bin_count)
    return torch.stack(losses).mean(0)


def _compute_magnitudes(waveforms: Tensor, n_fft: int, hop: int) -> Tensor:
    """(..., samples) to (..., bins * frames)."""
    window = torch.hann_window(n_fft, device=waveforms.device, dtype=torch.float32)
    # With a full window of zeros at each end, batch padding only adds silent frames.
    padded = F.pad(waveforms.flatten(0, -2), (n_fft, n_fft))
    spectra = torch.stft(padded, n_fft, hop, window=window / window.norm(), center=False, return_complex=True)
    return (compute_power(spectra) + _POWER_FLOOR).sqrt().flatten(1).unflatten(0, waveforms.shape[:-1])


WAVEFORM_LOSSES: dict[str, Callable[[Signals], Tensor]] = {
    "si_snr": si_snr_loss,
    "snr": partial(snr_loss, ceiling_db=30),
    "snr_20": partial(snr_loss, ceiling_db=20),
    "multi_resolution_stft": multi_resolution_stft_loss,
}
SPEAKER_LOSS = "speaker_cross_entropy"
"""Computed by `TSETrainer`, since its classifier depends on the training data and is not part of the model."""

LOSSES = (*WAVEFORM_LOSSES, SPEAKER_LOSS)


def constrains_gain(weights: Mapping[str, float]) -> bool:
    """Return whether these losses determine both the gain and the sign of the output."""
    return any(weights.get(name, 0) > 0 for name in ("snr", "snr_20"))


def compute_extraction_loss(
    weights: Mapping[str, float], estimate: Tensor, target: Tensor, mixture: Tensor, lengths: Tensor
) -> Tensor:
    """Return the weighted sum of the named waveform losses, in float32, averaged over the batch."""
    with torch.autocast(estimate.device.type, enabled=False):
        signals = Signals.from_waveforms(estimate, target, mixture, lengths)
        terms = (weights[name] * loss(signals).mean() for name, loss in WAVEFORM_LOSSES.items() if weights.get(name))
        return sum(terms, signals.estimate.new_zeros(()))
