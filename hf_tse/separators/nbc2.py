"""NBC2 (Quan and Li, 2022): one Conformer that every frequency shares, on (batch, frames, bins, hidden_size)."""

import torch.nn.functional as F
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..conditioning import Conditioner, Site
from ..kernels import Pointwise
from ..layers import SequenceNorm
from .base import register_separator
from .layers import GridConv
from .spectral_mapping import SpectralMapping, SpectralMappingConfig, condition_frames_first


@strict
class NBC2Config(SpectralMappingConfig):
    """The defaults are NBC2-small's, which WeSep uses. NBC2-large has 12 blocks of 192 and 384.

    Args:
        hidden_size: Features in each bin.
        intermediate_size: Features in each bin within the convolutional feed-forward network.
        num_blocks, num_heads: Conformer blocks, and heads of their attention over time.
        encoder_kernel_size, kernel_size: Frames that the first convolution and the blocks' convolutions span.
        conv_groups: Groups of the blocks' convolutions.
        dropout: The dropout probability in training.
    """

    model_type = "tse_nbc2"

    hop_length: int = 256
    hidden_size: int = 96
    intermediate_size: int = 192
    num_blocks: int = 8
    num_heads: int = 2
    encoder_kernel_size: int = 5
    kernel_size: int = 3
    conv_groups: int = 8
    dropout: float | int = 0.1

    @property
    def sites(self) -> dict[str, Site]:
        blocks = {f"block.{index}": self.make_bin_site(self.hidden_size) for index in range(self.num_blocks)}
        return self.make_input_sites(self.hidden_size) | blocks

    def validate_sizes(self) -> None:
        self.require_positive("hidden_size", "intermediate_size", "num_blocks", "num_heads", "conv_groups")
        self.require_positive("encoder_kernel_size", "kernel_size")
        self.require_multiple("hidden_size", of="num_heads")
        self.require_multiple("intermediate_size", of="conv_groups")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"`dropout` must be at least 0 and below 1, got {self.dropout}.")


class NarrowBandAttention(nn.Module):
    """Self-attention over the frames of each bin."""

    def __init__(self, hidden_size: int, num_heads: int) -> None:
        super().__init__()
        self.head_dim = hidden_size // num_heads
        self.query = Pointwise(hidden_size, hidden_size)
        self.key = Pointwise(hidden_size, hidden_size)
        self.value = Pointwise(hidden_size, hidden_size)
        self.output = Pointwise(hidden_size, hidden_size)

    def forward(self, hidden: Tensor) -> Tensor:
        # Bins are treated as additional heads, so nothing is copied.
        by_head = (
            project(hidden).view(*hidden.shape[:2], -1, self.head_dim).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        return self.output(F.scaled_dot_product_attention(*by_head).transpose(1, 2).reshape(hidden.shape))


class NBC2Block(GradientCheckpointingLayer):
    """The paper's group batch norm pools the bins and features of one frame of one sample: here, `SequenceNorm`."""

    def __init__(self, config: NBC2Config) -> None:
        super().__init__()
        hidden_size, intermediate = config.hidden_size, config.intermediate_size
        self.attention_norm = nn.LayerNorm(hidden_size)
        self.attention = NarrowBandAttention(hidden_size, config.num_heads)
        self.feed_forward_norm = SequenceNorm(hidden_size)
        self.expand = Pointwise(hidden_size, intermediate)
        self.convs = nn.ModuleList(
            GridConv(intermediate, intermediate, (config.kernel_size, 1), config.conv_groups) for _ in range(3)
        )
        self.conv_norm = SequenceNorm(intermediate)
        self.project = Pointwise(intermediate, hidden_size)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self.dropout(self.attention(self.attention_norm(hidden)))
        intermediate = self.expand(self.feed_forward_norm(hidden))
        for layer in (self.convs[0], self.convs[1]):
            intermediate = layer(F.silu(intermediate, inplace=True))
        intermediate = self.convs[2](F.silu(self.conv_norm(intermediate), inplace=True))
        return hidden + self.dropout(self.project(self.dropout(F.silu(intermediate, inplace=True))))


@register_separator
class NBC2(SpectralMapping):
    config: NBC2Config

    def __init__(self, config: NBC2Config) -> None:
        super().__init__(config)
        self.encoder = GridConv(config.spectrum_width, config.hidden_size, (config.encoder_kernel_size, 1))
        self.blocks = nn.ModuleList(NBC2Block(config) for _ in range(config.num_blocks))
        self.decoder = nn.Linear(config.hidden_size, 2)
        self.post_init()

    def estimate_spectrum(self, maps: Tensor, condition: Conditioner) -> Tensor:
        hidden = condition_frames_first(condition, self.encoder(maps), "input", "bottleneck")
        for index, block in enumerate(self.blocks):
            hidden = block(condition_frames_first(condition, hidden, f"block.{index}"))
        return self.decoder(hidden)
