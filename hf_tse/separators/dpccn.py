"""DPCCN (Han et al., 2022): a densely connected U-Net around dilated convolutions, with pyramid pooling.

Images are (batch, channels, frames, bins), stored channels-last for faster convolutions.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..conditioning import Conditioner, Site
from ..kernels import Pointwise, can_use_cpu_kernels
from .base import register_separator
from .layers import DepthwiseConv, GridConv
from .spectral_mapping import SpectralMapping, SpectralMappingConfig, condition_frames_first

_NORM_EPS = 1e-5


@strict
class DPCCNConfig(SpectralMappingConfig):
    """The defaults are the paper's and WeSep's.

    Args:
        level_sizes: Channels at each level of the U-Net. Each level has half the bins of the one before.
        dense_levels, dense_depth: How many of the first levels have a dense block, and the convolutions in one.
        blocks_per_repeat, num_repeats: The blocks at the last level. The dilation doubles with each of a repeat.
        pool_sizes: The pyramid's windows, in frames and bins.
    """

    model_type = "tse_dpccn"

    level_sizes: list[int] | tuple[int, ...] = (16, 32, 32, 32, 32, 64, 128, 384)
    dense_levels: int = 5
    dense_depth: int = 5
    blocks_per_repeat: int = 10
    num_repeats: int = 2
    pool_sizes: list[int] | tuple[int, ...] = (4, 8, 16, 32)

    @property
    def level_bins(self) -> list[int]:
        return [-(-self.grid.bins // 2**level) for level in range(len(self.level_sizes))]

    @property
    def dilations(self) -> list[int]:
        return [2**index for index in range(self.blocks_per_repeat)] * self.num_repeats

    @property
    def sites(self) -> dict[str, Site]:
        deepest = Site(self.level_sizes[-1], self.hop_length, bands=self.level_bins[-1])
        blocks = {f"block.{index}": deepest for index in range(len(self.dilations))}
        return self.make_input_sites(self.level_sizes[0]) | blocks

    def validate_sizes(self) -> None:
        self.require_positive("dense_levels", "dense_depth", "blocks_per_repeat", "num_repeats")
        for name in ("level_sizes", "pool_sizes"):
            if min(getattr(self, name), default=0) < 1:
                raise ValueError(f"`{name}` must be one or more positive numbers, got {getattr(self, name)}.")
        if self.dense_levels > len(self.level_sizes):
            raise ValueError(f"`dense_levels` ({self.dense_levels}) exceeds the {len(self.level_sizes)} `level_sizes`.")


def _is_cpu_inference(image: Tensor) -> bool:
    return not image.requires_grad and can_use_cpu_kernels(image)


def _instance_norm(image: Tensor) -> Tensor:
    """torch's instance norm drops the channels-last layout, and its CPU group norm loses precision on long clips."""
    if not _is_cpu_inference(image):
        return F.group_norm(image, image.shape[1], eps=_NORM_EPS)
    centered = image - image.mean((2, 3), keepdim=True)
    return centered.mul_((centered.square().mean((2, 3), keepdim=True) + _NORM_EPS).rsqrt())


def _elu(image: Tensor) -> Tensor:
    """In place. On a CPU, torch's ELU takes longer than the preceding convolution."""
    if not _is_cpu_inference(image):
        return F.elu(image, inplace=True)
    return image.clamp_min_(image.clamp(max=0).exp_().sub_(1))


class NormedConv(GradientCheckpointingLayer):
    def __init__(self, conv: nn.Conv2d | nn.ConvTranspose2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, *images: Tensor) -> Tensor:
        image = torch.cat(images, 1) if len(images) > 1 else images[0]
        return _instance_norm(_elu(self.conv(image)))


class DenseBlock(nn.Module):
    """Each convolution reads the input and all earlier outputs. The last has `channels` output channels."""

    def __init__(self, channels: int, growth: int, depth: int) -> None:
        super().__init__()
        output_sizes = [growth] * (depth - 1) + [channels]
        self.layers = nn.ModuleList(
            NormedConv(nn.Conv2d(channels + index * growth, output_size, 3, padding=1))
            for index, output_size in enumerate(output_sizes)
        )

    def forward(self, image: Tensor) -> Tensor:
        images = [image]
        for layer in self.layers:
            images.append(layer(*images))
        return images[-1]


class DilatedBlock(GradientCheckpointingLayer):
    """On (batch, frames, bins, channels), whose few bins are flattened with the frames into one sequence."""

    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.conv = DepthwiseConv(channels, 3, dilation)
        self.project = Pointwise(channels, channels)

    def forward(self, hidden: Tensor) -> Tensor:
        convolved = self.conv(self._activate(hidden).flatten(1, 2)).view_as(hidden)
        return hidden + self.project(self._activate(convolved))

    def _activate(self, hidden: Tensor) -> Tensor:
        return _elu(_instance_norm(hidden.movedim(-1, 1))).movedim(1, -1)


class PyramidPooling(GradientCheckpointingLayer):
    def __init__(self, channels: int, sizes: list[int]) -> None:
        super().__init__()
        self.sizes = sizes
        branch_channels = max(channels // len(sizes), 1)
        self.branches = nn.ModuleList(nn.Conv2d(channels, branch_channels, 1) for _ in sizes)
        self.merge = nn.Conv2d(channels + branch_channels * len(sizes), channels, 1)

    def forward(self, image: Tensor) -> Tensor:
        frames, bins = image.shape[2:]
        scales = [image]
        for size, branch in zip(self.sizes, self.branches, strict=True):
            pooled = F.avg_pool2d(image, (min(size, frames), min(size, bins)))
            scales.append(F.interpolate(branch(pooled), (frames, bins), mode="bilinear"))
        return self.merge(torch.cat([scale.contiguous(memory_format=torch.channels_last) for scale in scales], 1))


@register_separator
class DPCCN(SpectralMapping):
    config: DPCCNConfig

    def __init__(self, config: DPCCNConfig) -> None:
        super().__init__(config)
        sizes, depth = config.level_sizes, config.dense_depth
        self.encoder = GridConv(config.spectrum_width, sizes[0])
        self.dense_down = nn.ModuleList(DenseBlock(size, size, depth) for size in sizes[: config.dense_levels])
        self.dense_up = nn.ModuleList(DenseBlock(2 * size, size, depth) for size in sizes[: config.dense_levels])
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        for (upper, lower), bins in zip(pairwise(sizes), config.level_bins, strict=False):
            self.down.append(NormedConv(nn.Conv2d(upper, lower, 3, (1, 2), 1)))
            self.up.append(NormedConv(nn.ConvTranspose2d(2 * lower, upper, 3, (1, 2), 1, (0, 1 - bins % 2))))
        self.blocks = nn.ModuleList(DilatedBlock(sizes[-1], dilation) for dilation in config.dilations)
        self.pyramid = PyramidPooling(2 * sizes[0], list(config.pool_sizes))
        self.decoder = GridConv(2 * sizes[0], 2)
        self.post_init()

    def estimate_spectrum(self, maps: Tensor, condition: Conditioner) -> Tensor:
        levels = self._encode_levels(maps, condition)
        hidden = levels[-1].movedim(1, -1)
        for index, block in enumerate(self.blocks):
            hidden = block(condition_frames_first(condition, hidden, f"block.{index}"))
        return self.decoder(self.pyramid(self._decode_levels(hidden.movedim(-1, 1), levels)).movedim(1, -1))

    def _encode_levels(self, maps: Tensor, condition: Conditioner) -> list[Tensor]:
        first = self.dense_down[0](condition_frames_first(condition, self.encoder(maps), "input").movedim(-1, 1))
        levels = [condition_frames_first(condition, first.movedim(1, -1), "bottleneck").movedim(-1, 1)]
        for level, down in enumerate(self.down, 1):
            image = down(levels[-1])
            levels.append(self.dense_down[level](image) if level < len(self.dense_down) else image)
        return levels

    def _decode_levels(self, image: Tensor, levels: list[Tensor]) -> Tensor:
        for level in reversed(range(len(levels))):
            image = torch.cat([levels.pop(), image], 1)
            if level < len(self.dense_up):
                image = self.dense_up[level](image)
            if level:
                image = self.up[level - 1](image)
        return image
