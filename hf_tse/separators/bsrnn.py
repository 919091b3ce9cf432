"""Band-split RNN (Luo and Yu, 2023), with the arithmetic of WeSep's."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..conditioning import STFT, Conditioner, Mixture, Site
from ..kernels import LSTMState, Pointwise, can_use_onednn, parallel_map, tanh
from ..layers import BandLinear, ResidualLSTM, SequenceNorm, StreamingCache
from .base import Separator, SeparatorConfig, register_separator
from .layers import compute_band_state, make_band_state_site

_EDGE_NORM_EPS = torch.finfo(torch.float32).eps
_BAND_WIDTHS_HZ = [100] * 15 + [200] * 10 + [500] * 5 + [2000]


@strict
class BSRNNConfig(SeparatorConfig):
    """The defaults are the paper's.

    Args:
        hidden_size: Features in each band.
        lstm_size: The hidden size of each LSTM direction. WeSep's released checkpoints use 256.
        num_blocks: Pairs of an LSTM over time and one over bands.
        band_bins: STFT bins in each band. By default bands of 100, 200, 500 and 2000 Hz, and one final band.
        block_norm_eps: The epsilon of the norms before the LSTMs.
        pads_end: See `STFT`. False for WeSep's models with a hop of more than a quarter of the window.
    """

    model_type = "tse_bsrnn"

    hidden_size: int = 128
    lstm_size: int = 192
    num_blocks: int = 6
    band_bins: list[int] | None = None
    block_norm_eps: float = 1e-5
    pads_end: bool = True

    @property
    def grid(self) -> STFT:
        return STFT(self.n_fft, self.hop_length, self.pads_end, self.window_shape)

    @property
    def bands(self) -> tuple[int, ...]:
        if self.band_bins is None:
            return self.default_bands(self.sampling_rate, self.grid.bins)
        return tuple(self.band_bins)

    @staticmethod
    def default_bands(sampling_rate: int, bins: int) -> tuple[int, ...]:
        bands = [int(frequency / (sampling_rate / 2) * bins) for frequency in _BAND_WIDTHS_HZ]
        return (*bands, bins - sum(bands))

    @property
    def sites(self) -> dict[str, Site]:
        hidden = Site(self.hidden_size, self.hop_length, bands=len(self.bands), band_bins=self.bands)
        bins = self.grid.bins
        return {
            "spectrum": replace(hidden, width=2, bands=bins, band_bins=(1,) * bins),
            "input": hidden,
            "bottleneck": hidden,
            "state": make_band_state_site(self.lstm_size, self.hop_length),
        } | {f"block.{index}": hidden for index in range(self.num_blocks)}

    def validate_sizes(self) -> None:
        self.require_positive("hidden_size", "lstm_size", "num_blocks", "block_norm_eps")
        if min(self.bands, default=0) < 1 or sum(self.bands) != self.grid.bins:
            raise ValueError(f"`band_bins` must be positive and add up to {self.grid.bins} bins, got {self.bands}.")


class BandSplit(nn.Module):
    """(batch, bins, frames, channels) to (batch, bands, frames, hidden)."""

    def __init__(self, config: BSRNNConfig) -> None:
        super().__init__()
        self.bands = config.bands
        sizes = [bins * config.spectrum_width for bins in config.bands]
        self.norms = nn.ModuleList(SequenceNorm(size, config.causal, _EDGE_NORM_EPS) for size in sizes)
        self.projections = nn.ModuleList(Pointwise(size, config.hidden_size) for size in sizes)

    def forward(self, maps: Tensor) -> Tensor:
        bands = maps.permute(0, 2, 3, 1).split(self.bands, -1)
        map_bands = parallel_map if can_use_onednn(maps[:, 0]) else map
        layers = self.norms, self.projections
        return torch.stack(
            list(map_bands(lambda band, norm, project: project(norm(band.flatten(2))), bands, *layers)), 1
        )


class BSRNNBlock(GradientCheckpointingLayer):
    def __init__(self, config: BSRNNConfig) -> None:
        super().__init__()
        self.over_time = ResidualLSTM(config.hidden_size, config.lstm_size, config.causal)
        self.over_bands = ResidualLSTM(config.hidden_size, config.lstm_size)
        self.over_time.norm.eps = self.over_bands.norm.eps = config.block_norm_eps
        self.over_time.lstm.has_few_sequences = True

    def forward(self, hidden: Tensor, cache: StreamingCache | None, state: LSTMState | None) -> Tensor:
        batch_size, num_bands, num_frames, _ = hidden.shape
        hidden = self.over_time(hidden.flatten(0, 1), cache).unflatten(0, (batch_size, num_bands))
        hidden = self.over_bands(hidden.transpose(1, 2).flatten(0, 1), state=state)
        return hidden.unflatten(0, (batch_size, num_frames)).transpose(1, 2)


class MaskEstimator(GradientCheckpointingLayer):
    """(batch, bands, frames, hidden) to a gated complex mask, (batch, frames, bins)."""

    def __init__(self, config: BSRNNConfig) -> None:
        super().__init__()
        num_bands, hidden_size = len(config.bands), config.hidden_size
        self.norm = SequenceNorm((num_bands, 1, hidden_size), config.causal, _EDGE_NORM_EPS)
        self.first = BandLinear(num_bands, hidden_size, 4 * hidden_size)
        self.second = BandLinear(num_bands, 4 * hidden_size, 4 * hidden_size)
        self.outputs = nn.ModuleList(Pointwise(4 * hidden_size, 4 * bins) for bins in config.bands)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = self.norm(hidden)
        if can_use_onednn(hidden[:, 0]):
            # One band at a time stays in a core's cache.
            layers = self.first.get_band_layers(), self.second.get_band_layers(), self.outputs
            outputs = parallel_map(
                lambda band, first, second, output: output(_apply_mlp(band, first, second)), hidden.unbind(1), *layers
            )
        else:
            bands = _apply_mlp(hidden, self.first, self.second).unbind(1)
            outputs = [output(band) for output, band in zip(self.outputs, bands, strict=True)]
        gated = F.glu(torch.cat([output.unflatten(-1, (4, -1)) for output in outputs], -1).float(), -2)
        return torch.complex(*gated.unbind(-2))


def _apply_mlp(hidden: Tensor, first: Callable, second: Callable) -> Tensor:
    return tanh(second(tanh(first(hidden))))


@register_separator
class BSRNN(Separator):
    config: BSRNNConfig

    def __init__(self, config: BSRNNConfig) -> None:
        super().__init__(config)
        self.band_split = BandSplit(config)
        self.blocks = nn.ModuleList(BSRNNBlock(config) for _ in range(config.num_blocks))
        self.mask = MaskEstimator(config)
        self.post_init()

    def forward(self, mixture: Mixture, condition: Conditioner) -> Tensor:
        maps = condition("spectrum", torch.view_as_real(mixture.spectrum).transpose(1, 2).to(self.dtype))
        hidden = condition("bottleneck", condition("input", self.band_split(maps)))
        state = compute_band_state(condition, hidden, self.config.lstm_size)
        for index, block in enumerate(self.blocks):
            hidden = block(condition(f"block.{index}", hidden), mixture.carry, state if index == 0 else None)
        return mixture.synthesise(mixture.spectrum * self.mask(hidden))
