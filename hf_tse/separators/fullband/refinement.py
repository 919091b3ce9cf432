"""Second estimates of the mask: self-enrolled passes offline, and overlap refinement in a causal model."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...conditioning import Mixture
from ...kernels import Pointwise
from ...layers import ZeroLinear, delay_frames
from .configuration import FullBandConfig
from .low_band import PatchConvolution, group_into_patches, split_into_maps

_GATE_SIZE = 96
_EPSILON = 1e-12
_MIN_POWER_RATIO = 2e-4
_PENALTY_THRESHOLD_BELS = -0.7
_GATE_PENALTY_PER_BEL = 3


class Estimate(NamedTuple):
    """A complex (batch, frames, bins) mask, with the frame and patch features that produced it."""

    mask: Tensor
    hidden: Tensor
    patches: Tensor


def compute_log_power_ratio(source: Tensor, mixture: Tensor) -> Tensor:
    """Return (batch, 1, 1) bels relative to half the mixture's power, which is that of one of two equal speakers."""
    ratio = (source.square().mean(-1) + _EPSILON) / (mixture.square().mean(-1) + _EPSILON)
    return (2 * ratio + _MIN_POWER_RATIO).log10()[:, None, None]


class RefinementPass(nn.Module):
    """The weights of one pass, apart from the shared network. At initialization it averages two masks.

    Enrolled with the target, the network lets similar voices through. Enrolled with the residual, it makes different
    errors, so a blend of both masks is better than either.
    """

    def __init__(self, config: FullBandConfig) -> None:
        super().__init__()
        hidden_size, patch_size = config.hidden_size, config.patch_size
        self.num_patches, self.num_bins = config.num_patches, config.num_low_bins
        self.from_hidden = ZeroLinear(hidden_size, hidden_size)
        self.from_level = ZeroLinear(1, hidden_size)
        self.from_detail = ZeroLinear(patch_size, patch_size)
        self.judge = nn.Sequential(
            Pointwise(2 * hidden_size, _GATE_SIZE), nn.SiLU(), ZeroLinear(_GATE_SIZE, config.grid.bins)
        )
        self.embed = Pointwise(2 * patch_size + 4 * config.bins_per_patch, patch_size)
        self.convolution = PatchConvolution(patch_size, 1)
        self.output = ZeroLinear(patch_size, 2 * config.bins_per_patch)

    def compute_biases(self, previous: Estimate, log_power: Tensor) -> tuple[Tensor, Tensor]:
        """Return the terms to add to the shared network's frames and patches. `log_power` is the enrollment's."""
        frame_bias = self.from_hidden(previous.hidden) + self.from_level(log_power.to(self.from_level.weight.dtype))
        return frame_bias, self.from_detail(previous.patches)

    def forward(self, previous: Estimate, update: Estimate, log_power: Tensor) -> Estimate:
        """Blend two masks of the target in each bin."""
        inputs = [previous.patches, update.patches]
        for mask in (previous.mask[..., : self.num_bins], update.mask[..., : self.num_bins]):
            mask = torch.stack([mask.real, mask.imag], -1).to(update.patches.dtype)
            inputs.append(group_into_patches(mask, self.num_patches))
        corrections = split_into_maps(self.output(self.convolution(self.embed(torch.cat(inputs, -1)))), 2)
        shift, gain = (F.pad(low, (0, previous.mask.shape[-1] - self.num_bins)) for low in corrections)
        # A very quiet enrollment is leakage from the other source, not a speaker.
        penalty = _GATE_PENALTY_PER_BEL * F.relu(_PENALTY_THRESHOLD_BELS - log_power)
        weight = (self.judge(torch.cat([previous.hidden, update.hidden], -1)).float() + shift - penalty).sigmoid()
        return update._replace(mask=(previous.mask + weight * (update.mask - previous.mask)) * (2 * gain.sigmoid()))


class OverlapRefiner(nn.Module):
    """Masks the overlap with the previous frame again. Those samples are not yet emitted, so this adds no latency.

    At initialization the overlap gets the mean of the previous and the current mask.
    """

    def __init__(self, config: FullBandConfig) -> None:
        super().__init__()
        self.output = ZeroLinear(config.patch_size, 3 * config.bins_per_patch)

    def forward(self, mask: Tensor, patches: Tensor, mixture: Mixture) -> Tensor:
        """Return the waveform for a complex (batch, frames, bins) `mask`."""
        spectrum, stft = mixture.spectrum, mixture.grid
        previous_mask = delay_frames(self, mask, mixture.carry)
        previous_spectrum = delay_frames(self.output, spectrum, mixture.carry)
        outputs = split_into_maps(self.output(patches), 3)
        weight, real, imaginary = (F.pad(low, (0, stft.bins - low.shape[-1])) for low in outputs)
        # Both terms scale with the masks, so that zero masks give silence.
        delta = (mask - previous_mask) * weight.sigmoid() + (mask + previous_mask) * torch.complex(real, imaginary) / 4

        hop, window = stft.hop_length, stft.get_window(mask.device)
        # The correction is added to the current frame, so that frame's synthesis window is divided out.
        correction = torch.fft.irfft(previous_spectrum * delta, stft.n_fft)[..., hop:] * (window[hop:] / window[:-hop])
        frames = torch.fft.irfft(spectrum * mask, stft.n_fft) + F.pad(correction, (0, hop))
        return mixture.overlap_add(frames, hop, window)
