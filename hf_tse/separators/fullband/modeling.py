"""The full-band separator: gated convolutions over time estimate a real mask from each frame's magnitudes.

A narrow 2-D branch over the lower half of the spectrum, where harmonics are resolved, adds phase features and refines
that mask into a complex one.
"""

from typing import Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ...conditioning import Conditioner, Mixture
from ...kernels import Pointwise
from ...layers import StreamingCache, compute_power, pad_time
from ..base import Separator, register_separator
from .beamforming import BeamformerPostFilter, WienerFilter
from .configuration import FullBandConfig
from .low_band import LowBandEncoder, MaskRefiner, PatchConvolution
from .refinement import Estimate, OverlapRefiner, RefinementPass, compute_log_power_ratio

_COMPRESSION_EXPONENT = 0.3
_MEAN_FRAMES = 65
_DILATION_CYCLE = 5


class MovingMeanNorm(nn.Module):
    """Divides (batch, frames, bins) by its mean over about one second, for invariance to the input gain."""

    def __init__(self, causal: bool) -> None:
        super().__init__()
        self.future = 0 if causal else _MEAN_FRAMES // 2

    def forward(self, magnitude: Tensor, cache: StreamingCache | None) -> Tensor:
        frame_means = magnitude.mean(-1)
        # The second channel counts the frames that are not padding.
        stacked = torch.stack([frame_means, torch.ones_like(frame_means)], 1)
        padded = pad_time(self, stacked, _MEAN_FRAMES - 1 - self.future, self.future, cache, dim=-1)
        total, count = F.avg_pool1d(padded, _MEAN_FRAMES, stride=1).unbind(1)
        return magnitude * (count / total)[..., None]


class GatedBlock(GradientCheckpointingLayer):
    def __init__(self, hidden_size: int, dilation: int, causal: bool) -> None:
        super().__init__()
        self.dilation = dilation
        self.future = 0 if causal else dilation
        self.expand = Pointwise(hidden_size, 2 * hidden_size)
        self.taps = nn.Parameter(torch.empty(3, hidden_size))
        self.output = Pointwise(hidden_size, hidden_size)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.taps, std=1 / 3)

    def forward(self, hidden: Tensor, cache: StreamingCache | None) -> Tensor:
        gate, value = self.expand(hidden).chunk(2, -1)
        # A depthwise convolution as shifted slices, which trains much faster than Conv1d on a CPU.
        padded = pad_time(self, gate, 2 * self.dilation - self.future, self.future, cache, dim=-2)
        first, second, third = (padded.narrow(-2, index * self.dilation, hidden.shape[-2]) for index in range(3))
        taps = self.taps.to(gate.dtype).unbind()
        return self.output(F.silu((first * taps[0]).addcmul(second, taps[1]).addcmul(third, taps[2])) * value)


@register_separator
class FullBand(Separator):
    config: FullBandConfig

    def __init__(self, config: FullBandConfig) -> None:
        super().__init__(config)
        num_bins, hidden_size = config.grid.bins, config.hidden_size
        self.level = MovingMeanNorm(config.causal)
        self.embed = nn.Sequential(nn.LayerNorm(num_bins), Pointwise(num_bins, hidden_size))
        self.detail = LowBandEncoder(config)
        self.norms = nn.ModuleList(nn.LayerNorm(hidden_size) for _ in range(config.num_blocks))
        self.blocks = nn.ModuleList(
            GatedBlock(hidden_size, 2 ** (index % _DILATION_CYCLE), config.causal) for index in range(config.num_blocks)
        )
        self.final_norm = nn.LayerNorm(hidden_size)
        self.mask = Pointwise(hidden_size, num_bins)
        self.refine = MaskRefiner(config)
        self.passes = nn.ModuleList(RefinementPass(config) for _ in range(config.num_further_passes))
        self.blenders = nn.ModuleList(BeamformerPostFilter(config) for _ in range(config.num_beamforming_passes))
        self.revise = OverlapRefiner(config) if config.revises_frames else None
        self.post_init()

    def forward(self, mixture: Mixture, condition: Conditioner) -> Tensor:
        self.config.check_channels(mixture.waveform.shape[1])
        spectrum, cache = mixture.spectrum, mixture.carry
        magnitude = (compute_power(spectrum) + 1e-16).sqrt()
        compressed = self.level((magnitude.log() * _COMPRESSION_EXPONENT).exp(), cache)
        frames = self.embed(compressed.to(self.dtype))
        patches = self.detail.embed_patches(spectrum, magnitude, compressed, cache)
        estimate = self._estimate_mask(frames, patches, compressed, condition, cache)
        for index, refinement in enumerate(self.passes):
            enrolls_residual, mask = index % 2 == 0, estimate.mask.detach()
            enrollment = mixture.synthesise(spectrum * (1 - mask if enrolls_residual else mask))
            log_power = compute_log_power_ratio(enrollment, mixture.reference)
            frame_bias, patch_bias = cast(RefinementPass, refinement).compute_biases(estimate, log_power)
            enrolled = condition.enrolled(enrollment)
            update = self._estimate_mask(frames + frame_bias, patches, compressed, enrolled, None, patch_bias)
            update = update._replace(mask=1 - update.mask) if enrolls_residual else update
            estimate = refinement(estimate, update, log_power)
        if self.blenders:
            return mixture.synthesise(self._beamform(spectrum * estimate.mask, estimate.patches, mixture))
        if self.revise is not None:
            return self.revise(estimate.mask, estimate.patches, mixture)
        return mixture.synthesise(spectrum * estimate.mask)

    def _estimate_mask(
        self,
        frames: Tensor,
        patches: Tensor,
        compressed: Tensor,
        condition: Conditioner,
        cache: StreamingCache | None,
        patch_bias: Tensor | None = None,
    ) -> Estimate:
        """Run the layers that depend on the cues. `patch_bias` is added to the patches after the blocks."""
        patches, summary = self.detail(patches, condition, cache)
        hidden = condition("bottleneck", condition("input", (frames + summary)[:, None]))
        for index, (norm, block) in enumerate(zip(self.norms, self.blocks, strict=True)):
            hidden = hidden + block(condition(f"block.{index}", norm(hidden)), cache)
        hidden = self.final_norm(hidden[:, 0])
        patches = patches if patch_bias is None else patches + patch_bias
        mask, patches = self.refine(self.mask(hidden), hidden, patches, compressed, cache)
        return Estimate(mask, hidden, patches)

    def _beamform(self, estimate: Tensor, patches: Tensor, mixture: Mixture) -> Tensor:
        low, high = estimate.tensor_split([self.config.num_low_bins], -1)
        spectra = mixture.spectra[..., : self.config.num_low_bins]
        wiener_filter = WienerFilter(spectra)
        for post_filter in self.blenders:
            low, patches = post_filter(low, wiener_filter.beamform(low), spectra[:, 0], patches)
        return torch.cat([low, high], -1)

    def adapt_from(self, trained: Self) -> None:
        if self.config.causal and not trained.config.causal:
            for module in self.modules():
                if isinstance(module, GatedBlock):
                    _make_taps_causal(module.taps, 0)
                elif isinstance(module, PatchConvolution):
                    _make_taps_causal(module.weight.unflatten(1, (3, -1)), 1)


def _make_taps_causal(taps: Tensor, dim: int) -> None:
    """Shift a centered 3-tap kernel in place, adding the future tap to the present one."""
    past, present, future = taps.unbind(dim)
    taps.copy_(torch.stack([torch.zeros_like(past), past, present + future], dim))
