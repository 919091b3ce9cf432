"""Beamforming passes for a microphone array.

The least-squares filter from all channels to an estimate is constant over the window, so it averages out the
estimate's errors in single frames.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels import Pointwise
from ...layers import ZeroLinear, compute_power
from .configuration import FullBandConfig
from .low_band import PatchConvolution, group_into_patches, split_into_maps

# The filter also reads the previous and the next frame, since a room's impulse response is longer than one.
_FILTER_FRAMES = 3
_DIAGONAL_LOADING = 1e-5
_EPSILON = 1e-16


class WienerFilter:
    """One multichannel least-squares filter per bin of complex `spectra`, (batch, channels, frames, bins)."""

    def __init__(self, spectra: Tensor) -> None:
        num_frames = spectra.shape[2]
        padded = F.pad(spectra.permute(0, 3, 1, 2), (_FILTER_FRAMES // 2,) * 2)
        taps = torch.cat([padded[..., delay : delay + num_frames] for delay in range(_FILTER_FRAMES)], 2)
        self.taps = taps * (compute_power(padded).sum(-1).mean(-1) + _EPSILON).rsqrt()[..., None, None]
        covariance = self.taps @ self.taps.mH
        real = covariance.real + _DIAGONAL_LOADING * torch.eye(taps.shape[2], device=taps.device)
        # The equivalent real system, since MPS has no complex solver.
        self.covariance = torch.cat(
            [torch.cat([real, -covariance.imag], -1), torch.cat([covariance.imag, real], -1)], -2
        )

    def beamform(self, estimate: Tensor) -> Tensor:
        """Return the output of the filter that best matches `estimate`, complex (batch, frames, bins)."""
        correlation = self.taps @ estimate.mT.conj()[..., None]
        # The condition number reaches 1e6. Multiplying by an explicit inverse would amplify float32 rounding by that
        # much, while a solver's error lies in the directions that have no signal.
        solution = torch.linalg.solve(self.covariance, torch.cat([correlation.real, correlation.imag], -2))
        return (torch.complex(*solution.chunk(2, -2)).mH @ self.taps)[:, :, 0].mT


class BeamformerPostFilter(nn.Module):
    """Blends an estimate with the beamformer's output in each bin. At initialization it averages them."""

    def __init__(self, config: FullBandConfig) -> None:
        super().__init__()
        self.num_patches = config.num_patches
        self.embed = Pointwise(4 * config.bins_per_patch, config.patch_size)
        self.convolutions = nn.Sequential(*(PatchConvolution(config.patch_size, dilation) for dilation in (1, 2)))
        self.output = ZeroLinear(config.patch_size, 4 * config.bins_per_patch)

    def forward(self, estimate: Tensor, beamformed: Tensor, mixture: Tensor, patches: Tensor) -> tuple[Tensor, Tensor]:
        """Return the new estimate and the patches for the next pass. Spectra are complex (batch, frames, bins)."""
        inverse = mixture.conj() * (compute_power(mixture) + compute_power(beamformed.detach()) + _EPSILON).reciprocal()
        ratios = torch.cat([torch.view_as_real(2 * spectrum * inverse) for spectrum in (estimate, beamformed)], -1)
        patches = patches + self.embed(group_into_patches(ratios.to(self.embed.weight.dtype), self.num_patches))
        patches = self.convolutions(patches)
        weight, gain, real, imaginary = split_into_maps(self.output(patches), 4)
        blend = estimate + weight.sigmoid() * (beamformed - estimate) + torch.complex(real, imaginary) * mixture
        return 2 * gain.sigmoid() * blend, patches
