"""Conv-TasNet (Luo and Mesgarani, 2019): a mask on a learned filterbank, from dilated convolutions."""

import torch
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..conditioning import Conditioner, Mixture, Site
from ..kernels import Pointwise
from ..layers import StreamingCache
from .base import Separator, SeparatorConfig, register_separator
from .layers import DepthwiseConv, GlobalNorm

_INPUT_NORM_EPS = 1e-8


@strict
class ConvTasNetConfig(SeparatorConfig):
    """The defaults are the paper's best. The causal form normalizes each frame separately, as WeSep's does.

    Args:
        num_filters, filter_length: The learned filterbank (N, L). Its frames overlap by half.
        hidden_size: Channels between blocks (B).
        conv_size, kernel_size: Channels and taps of each block's depthwise convolution (H, P).
        blocks_per_repeat, num_repeats: The dilation doubles with each block of a repeat (X, R).
        skip_connections: Compute the mask from a sum over all blocks, not from the last one's output.
    """

    model_type = "tse_conv_tasnet"
    time_domain = True

    num_filters: int = 512
    filter_length: int = 16
    hidden_size: int = 128
    conv_size: int = 512
    kernel_size: int = 3
    blocks_per_repeat: int = 8
    num_repeats: int = 3
    skip_connections: bool = True

    @property
    def stride(self) -> int:
        return self.filter_length // 2

    @property
    def dilations(self) -> list[int]:
        return [2**index for index in range(self.blocks_per_repeat)] * self.num_repeats

    @property
    def lookahead(self) -> int:
        return self.filter_length

    @property
    def sites(self) -> dict[str, Site]:
        site = Site(self.hidden_size, self.stride, band_bins=(self.grid.bins,))
        return dict.fromkeys(["input", "bottleneck", *(f"block.{index}" for index in range(len(self.dilations)))], site)

    def validate_sizes(self) -> None:
        self.require_positive("num_filters", "filter_length", "hidden_size", "conv_size", "kernel_size")
        self.require_positive("blocks_per_repeat", "num_repeats")
        if self.filter_length % 2:
            raise ValueError(f"`filter_length` must be even, got {self.filter_length}.")


class ConvBlock(GradientCheckpointingLayer):
    """Returns the residual and the skip connection, concatenated on the last axis."""

    def __init__(self, config: ConvTasNetConfig, dilation: int) -> None:
        super().__init__()
        channels, norm = config.conv_size, nn.LayerNorm if config.causal else GlobalNorm
        self.expand = nn.Sequential(Pointwise(config.hidden_size, channels), nn.PReLU(), norm(channels))
        self.conv = DepthwiseConv(channels, config.kernel_size, dilation, config.causal)
        output_size = config.hidden_size * (2 if config.skip_connections else 1)
        self.project = nn.Sequential(nn.PReLU(), norm(channels), Pointwise(channels, output_size))

    def forward(self, hidden: Tensor, cache: StreamingCache | None) -> Tensor:
        return self.project(self.conv(self.expand(hidden), cache))


@register_separator
class ConvTasNet(Separator):
    config: ConvTasNetConfig

    def __init__(self, config: ConvTasNetConfig) -> None:
        super().__init__(config)
        filters, norm = config.num_filters, nn.LayerNorm if config.causal else GlobalNorm
        self.encoder = nn.Linear(config.filter_length, filters, bias=False)
        self.embed = nn.Sequential(norm(filters, _INPUT_NORM_EPS), Pointwise(filters, config.hidden_size))
        self.blocks = nn.ModuleList(ConvBlock(config, dilation) for dilation in config.dilations)
        self.mask = Pointwise(config.hidden_size, filters)
        self.decoder = nn.Linear(filters, config.filter_length, bias=False)
        self.post_init()

    def forward(self, mixture: Mixture, condition: Conditioner) -> Tensor:
        stride = self.config.stride
        encoded = self.encoder(mixture.frames(stride)[:, None].to(self.dtype)).relu()
        masked = encoded * self._estimate_mask(encoded, condition, mixture.carry)
        return mixture.overlap_add(self.decoder(masked)[:, 0].float(), stride)

    def _estimate_mask(self, encoded: Tensor, condition: Conditioner, cache: StreamingCache | None) -> Tensor:
        channels = self.config.hidden_size
        hidden = condition("bottleneck", condition("input", self.embed(encoded)))
        skip_sum = torch.zeros_like(hidden)
        for index, block in enumerate(self.blocks):
            hidden = condition(f"block.{index}", hidden)
            output = block(hidden, cache)
            hidden = hidden + output[..., :channels]
            skip_sum = skip_sum + output[..., channels:] if self.config.skip_connections else hidden
        return self.mask(skip_sum).relu()
