"""TF-GridNet (Wang et al., 2023): LSTMs over bins and over time, then attention between whole frames."""

import math

import torch.nn.functional as F
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..conditioning import Conditioner, Site
from ..kernels import LSTMState, SlicedLSTM
from ..layers import FrameAttention
from .base import register_separator
from .layers import GlobalNorm, GridConv, compute_band_state, make_band_state_site
from .spectral_mapping import SpectralMapping, SpectralMappingConfig, condition_frames_first


@strict
class TFGridNetConfig(SpectralMappingConfig):
    """The defaults are those of WeSep's class. Its recipe has `hidden_size=128` and `kernel_size=1`.

    Args:
        hidden_size: Features in each bin (D).
        kernel_size, stride: The window and the stride of the unfolding before each LSTM (I, J).
        lstm_size: The hidden size of each LSTM direction (H).
        num_blocks, num_heads: Blocks (B), and heads of their attention (L).
        key_size: The approximate size of one head's query, summed over all bins.
    """

    model_type = "tse_tf_gridnet"

    n_fft: int = 128
    hop_length: int = 64
    hidden_size: int = 48
    kernel_size: int = 4
    stride: int = 1
    lstm_size: int = 192
    num_blocks: int = 6
    num_heads: int = 4
    key_size: int = 512

    @property
    def sites(self) -> dict[str, Site]:
        blocks = {f"block.{index}": self.make_bin_site(self.hidden_size) for index in range(self.num_blocks)}
        return (
            self.make_input_sites(self.hidden_size)
            | {"state": make_band_state_site(self.lstm_size, self.hop_length)}
            | blocks
        )

    def validate_sizes(self) -> None:
        self.require_positive("hidden_size", "kernel_size", "stride", "lstm_size")
        self.require_positive("num_blocks", "num_heads", "key_size")
        self.require_multiple("hidden_size", of="num_heads")
        if self.stride > self.kernel_size:
            raise ValueError(f"`stride` ({self.stride}) must not exceed `kernel_size` ({self.kernel_size}).")


class UnfoldedLSTM(nn.Module):
    """A residual bidirectional LSTM over unfolded windows, along axis 2 of (batch, rows, steps, hidden_size)."""

    def __init__(self, config: TFGridNetConfig) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.size, self.stride = config.kernel_size, config.stride
        self.norm = nn.LayerNorm(hidden_size)
        self.lstm = SlicedLSTM(hidden_size * self.size, config.lstm_size, bidirectional=True)
        self.fold = nn.ConvTranspose2d(2 * config.lstm_size, hidden_size, (self.size, 1), (self.stride, 1))

    def forward(self, hidden: Tensor, state: LSTMState | None = None) -> Tensor:
        return self.lstm.map_groups(self._forward_group, hidden.flatten(0, 1), state)[0].unflatten(0, hidden.shape[:2])

    def _forward_group(self, hidden: Tensor, state: LSTMState | None) -> tuple[Tensor, LSTMState]:
        assert self.fold.bias is not None
        sequences, steps, _ = hidden.shape
        # The LSTM kernel expects the steps on axis 0.
        normed = self.norm(hidden.transpose(0, 1))
        padding = max(self.size - steps, (self.size - steps) % self.stride)
        windows = F.pad(normed, (0, 0, 0, 0, 0, padding)).unfold(0, self.size, self.stride)
        # The transposed convolution, as a projection for each tap followed by overlap-add.
        fold_weight = self.fold.weight[..., 0].permute(2, 1, 0).flatten(0, 1)
        projected, state = self.lstm.forward_projected(windows.mT.flatten(2), fold_weight, state)
        folded = self.fold.bias.repeat(steps + padding, sequences, 1)
        for offset, tap_output in enumerate(projected.chunk(self.size, -1)):
            folded[offset : offset + (tap_output.shape[0] - 1) * self.stride + 1 : self.stride] += tap_output
        return hidden + folded[:steps].transpose(0, 1), state


class GridBlock(GradientCheckpointingLayer):
    def __init__(self, config: TFGridNetConfig) -> None:
        super().__init__()
        bins = config.grid.bins
        self.over_bins = UnfoldedLSTM(config)
        self.over_time = UnfoldedLSTM(config)
        self.attention = FrameAttention(config.hidden_size, bins, config.num_heads, math.ceil(config.key_size / bins))

    def forward(self, hidden: Tensor, state: LSTMState | None) -> Tensor:
        hidden = self.over_time(self.over_bins(hidden, state).transpose(1, 2)).transpose(1, 2)
        return hidden + self.attention(hidden, self.attention.project_keys_and_values(hidden))


@register_separator
class TFGridNet(SpectralMapping):
    config: TFGridNetConfig

    def __init__(self, config: TFGridNetConfig) -> None:
        super().__init__(config)
        self.encoder = GridConv(config.spectrum_width, config.hidden_size)
        self.encoder_norm = GlobalNorm(config.hidden_size)
        self.blocks = nn.ModuleList(GridBlock(config) for _ in range(config.num_blocks))
        self.decoder = GridConv(config.hidden_size, 2)
        self.post_init()

    def estimate_spectrum(self, maps: Tensor, condition: Conditioner) -> Tensor:
        hidden = condition_frames_first(condition, self.encoder_norm(self.encoder(maps)), "input", "bottleneck")
        state = compute_band_state(condition, hidden.transpose(1, 2), self.config.lstm_size)
        for index, block in enumerate(self.blocks):
            hidden = block(condition_frames_first(condition, hidden, f"block.{index}"), state if index == 0 else None)
        return self.decoder(hidden)
