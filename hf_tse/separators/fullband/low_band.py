"""The 2-D branch over the lower half of the spectrum. `patches` are (batch, frames, num_patches, patch_size)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...conditioning import Conditioner
from ...kernels import Pointwise, patch_convolution
from ...layers import StreamingCache, ZeroLinear, delay_frames, pad_time
from .configuration import FullBandConfig

_SUMMARY_SIZE = 16


def group_into_patches(bins: Tensor, num_patches: int) -> Tensor:
    """(batch, frames, bins, ...) to (batch, frames, num_patches, features)."""
    return bins.unflatten(2, (num_patches, -1)).flatten(3)


def split_into_maps(patches: Tensor, count: int) -> list[Tensor]:
    """(batch, frames, num_patches, count * bins_per_patch) to `count` float32 tensors of (batch, frames, bins)."""
    return [chunk.flatten(2).float() for chunk in patches.chunk(count, -1)]


class PatchConvolution(nn.Linear):
    """A residual 3×3 convolution. Its kernel is stored as a matrix, so that Muon can train it."""

    def __init__(self, patch_size: int, dilation: int, causal: bool = False) -> None:
        super().__init__(9 * patch_size, patch_size)
        self.dilation = dilation
        self.future = 0 if causal else dilation

    def forward(self, patches: Tensor, cache: StreamingCache | None = None) -> Tensor:
        padded = pad_time(self, patches, 2 * self.dilation - self.future, self.future, cache, dim=1)
        return patches + F.silu(patch_convolution(padded, self.weight, self.bias, self.dilation))


class LowBandEncoder(nn.Module):
    """Encodes the magnitudes, and the phase differences to the previous frame and to the next bin."""

    def __init__(self, config: FullBandConfig) -> None:
        super().__init__()
        self.num_patches, self.num_bins = config.num_patches, config.num_low_bins
        self.phase_advance_per_bin = 2 * torch.pi * config.hop_length / config.n_fft
        self.embed = Pointwise(5 * config.bins_per_patch, config.patch_size)
        self.convolution = PatchConvolution(config.patch_size, 1, config.causal)
        self.summarise = nn.Sequential(
            Pointwise(config.patch_size, _SUMMARY_SIZE),
            nn.Flatten(2),
            Pointwise(config.num_patches * _SUMMARY_SIZE, config.hidden_size),
        )

    def embed_patches(
        self, spectrum: Tensor, magnitude: Tensor, compressed: Tensor, cache: StreamingCache | None
    ) -> Tensor:
        """Return the patches before conditioning. The three inputs are (batch, frames, bins)."""
        phase = spectrum[..., : self.num_bins + 1] / magnitude[..., : self.num_bins + 1]
        phase, next_bin = phase[..., :-1], phase[..., 1:]
        previous_frame = delay_frames(self, phase, cache)
        advance = torch.arange(self.num_bins, device=phase.device, dtype=torch.float32) * self.phase_advance_per_bin
        weight = compressed[..., : self.num_bins]
        over_time = phase * (previous_frame * torch.complex(advance.cos(), advance.sin())).conj() * weight
        over_bins = next_bin * phase.conj() * weight
        features = torch.stack([weight, over_time.real, over_time.imag, over_bins.real, over_bins.imag], -1)
        return self.embed(group_into_patches(features.to(self.embed.weight.dtype), self.num_patches))

    def forward(self, patches: Tensor, condition: Conditioner, cache: StreamingCache | None) -> tuple[Tensor, Tensor]:
        """Return the conditioned patches and their summary, (batch, frames, hidden_size)."""
        patches = self.convolution(condition("detail", patches.transpose(1, 2)).transpose(1, 2), cache)
        return patches, self.summarise(patches)


class MaskRefiner(nn.Module):
    """Corrects the logits of a real mask and multiplies it by a complex factor, so that it can still reach zero."""

    def __init__(self, config: FullBandConfig) -> None:
        super().__init__()
        self.num_patches, self.num_bins = config.num_patches, config.num_low_bins
        self.hint = Pointwise(config.hidden_size, 2 * self.num_bins)
        self.embed = Pointwise(4 * config.bins_per_patch, config.patch_size)
        self.convolutions = nn.ModuleList(
            PatchConvolution(config.patch_size, 2 ** (index % 3), config.causal)
            for index in range(config.num_refinement_layers)
        )
        self.output = ZeroLinear(config.patch_size, 3 * config.bins_per_patch)

    def forward(
        self, logits: Tensor, hidden: Tensor, patches: Tensor, compressed: Tensor, cache: StreamingCache | None
    ) -> tuple[Tensor, Tensor]:
        """Return a complex mask shaped like `logits`, (batch, frames, bins), and the updated patches."""
        low, high = logits.tensor_split([self.num_bins], -1)
        mask = low.sigmoid()
        inputs = (2 * mask - 1, mask * compressed[..., : self.num_bins].to(mask.dtype), self.hint(hidden))
        patches = patches + self.embed(torch.cat([group_into_patches(bins, self.num_patches) for bins in inputs], -1))
        for convolution in self.convolutions:
            patches = convolution(patches, cache)
        shift, real, imaginary = split_into_maps(self.output(patches), 3)
        gain = (low + shift).sigmoid()
        real = torch.cat([gain * (1 + real), high.float().sigmoid()], -1)
        return torch.complex(real, F.pad(gain * imaginary, (0, high.shape[-1]))), patches
