"""The band-split transformer. Hidden states are (batch, bands, frames, hidden_size)."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ...conditioning import Conditioner, Mixture
from ...kernels import Pointwise, can_use_onednn, parallel_map
from ...kernels.parallel import concatenate, split_evenly
from ...layers import BandLinear, StreamingCache, delay_frames, pad_time
from ..base import Separator, register_separator
from .configuration import BandTransformerConfig

NUM_BIN_FEATURES = 8
NUM_SOURCES = 2
_KERNEL_SIZE = 3
_LEVEL_FLOOR = 2.56e-10
_SLICE_ROWS = 1024


def compute_level(power: Tensor, context_frames: int | None, carry: StreamingCache | None) -> Tensor:
    """Average (batch, frames) `power` over all frames, or over each frame and its `context_frames` predecessors."""
    if context_frames is None:
        return power.mean(1, keepdim=True)
    padded = pad_time("level", torch.stack([power, torch.ones_like(power)], 1), context_frames, 0, carry, dim=2)
    total, count = padded.unfold(2, context_frames + 1, 1).sum(-1).unbind(1)
    return total / count


def compute_bin_features(real: Tensor, imag: Tensor, carry: StreamingCache | None) -> Tensor:
    """The parts of a (batch, frames, bins) spectrum of unit mean power to (batch, frames, bins, NUM_BIN_FEATURES)."""
    power = real.square() + imag.square() + 1e-6
    magnitude = (0.15 * (log_power := power.log())).exp()
    gain = magnitude * power.rsqrt()
    real, imag = real * gain, imag * gain
    features = [real, imag, log_power / 5 + 0.8, magnitude - 0.5]
    previous_frame = delay_frames("previous frame", torch.stack([real, imag], -1), carry).unbind(-1)
    next_bin = [F.pad(part[..., 1:], (0, 1)) for part in (real, imag)]
    # Phase differences along time and frequency reveal harmonics and onsets more finely than the STFT's grid.
    for other_real, other_imag in (previous_frame, next_bin):
        features.append((real * other_real + imag * other_imag) / magnitude)
        features.append((imag * other_real - real * other_imag) / magnitude)
    return torch.stack(features, -1)


def compute_rotation(num_frames: int, head_dim: int, device: torch.device, carry: StreamingCache | None) -> Tensor:
    """Return rotary cosines and signed sines, (2, frames, 1, 1, head_dim). Half of each head is not rotated."""
    exponents = torch.arange(head_dim // 4, device=device) * (25.6 / head_dim)
    frequencies = F.pad(0.5**exponents, (0, head_dim // 4))
    angles = torch.arange(num_frames, device=device)[:, None, None, None] * frequencies
    if carry is not None:
        # Wrapped phases keep their precision in a stream of any length, which a frame index would not.
        phases = carry.get("rotary phases", 0)
        angles, carry["rotary phases"] = angles + phases, (phases + num_frames * frequencies) % (2 * math.pi)
    cosines, sines = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cosines, cosines], -1), torch.cat([-sines, sines], -1)])


def apply_rms_norm(hidden: Tensor) -> Tensor:
    return F.rms_norm(hidden.float(), hidden.shape[-1:], eps=1e-6).to(hidden.dtype)


def apply_swiglu(hidden: Tensor) -> Tensor:
    gate, value = hidden.chunk(2, -1)
    return F.silu(gate) * value


class BandTransformerBlock(GradientCheckpointingLayer):
    """A convolutional SwiGLU, then self-attention, both along the bands or both along time."""

    def __init__(self, config: BandTransformerConfig, over_time: bool) -> None:
        super().__init__()
        self.over_time, self.head_dim = over_time, config.head_dim
        self.context_frames = config.context_frames if config.causal and over_time else None
        self.up_proj = Pointwise(_KERNEL_SIZE * config.hidden_size, 2 * config.intermediate_size)
        self.down_proj = Pointwise(config.intermediate_size, config.hidden_size)
        self.qkv_proj = Pointwise(config.hidden_size, 3 * config.hidden_size)
        self.out_proj = Pointwise(config.hidden_size, config.hidden_size)

    def forward(self, hidden: Tensor, conditioned: Tensor, rotation: Tensor, carry: StreamingCache | None) -> Tensor:
        """`conditioned` is the normalized `hidden` after its injections, and is the input of the convolution."""
        if not self.over_time:
            hidden, conditioned, carry = hidden.transpose(1, 2), conditioned.transpose(1, 2), None
        # Sequences are independent, so slices of them stay in the CPU's cache and run in parallel.
        count = 1
        if carry is None and not torch.is_grad_enabled() and can_use_onednn(hidden):
            count = min(math.ceil(hidden.shape[:3].numel() / _SLICE_ROWS), hidden.shape[1])
        forward_sequences = partial(self._forward_sequences, rotation=rotation, carry=carry)
        if count == 1:
            hidden = forward_sequences(hidden, conditioned)
        else:
            slices = (split_evenly(tensor, count, 1) for tensor in (hidden, conditioned))
            hidden = concatenate(parallel_map(forward_sequences, *slices), 1)
        return hidden if self.over_time else hidden.transpose(1, 2)

    def _forward_sequences(
        self, hidden: Tensor, conditioned: Tensor, rotation: Tensor, carry: StreamingCache | None
    ) -> Tensor:
        """On (batch, sequences, steps, hidden_size)."""
        future = _KERNEL_SIZE // 2 if self.context_frames is None else 0
        padded = pad_time(self.up_proj, conditioned, _KERNEL_SIZE - 1 - future, future, carry, dim=2)
        taps = torch.cat([padded.narrow(2, tap, hidden.shape[2]) for tap in range(_KERNEL_SIZE)], -1)
        hidden = self.down_proj(apply_swiglu(self.up_proj(taps))) + hidden
        qkv = self.qkv_proj(apply_rms_norm(hidden)).flatten(0, 1).unflatten(-1, (-1, 3, self.head_dim))
        return self.out_proj(self._attend(qkv, rotation, carry).reshape(hidden.shape)) + hidden

    def _attend(self, qkv: Tensor, rotation: Tensor, carry: StreamingCache | None) -> Tensor:
        """(sequences, steps, heads, 3, head_dim) to (sequences, steps, heads, head_dim)."""
        query_key, value, mask = qkv[:, :, :, :2], qkv[:, :, :, 2], None
        if self.over_time:
            swapped = torch.cat(query_key.chunk(2, -1)[::-1], -1)
            query_key = torch.addcmul(query_key * rotation[0], swapped, rotation[1]).to(qkv.dtype)
        query, key, value = (tensor.transpose(1, 2) for tensor in (*query_key.unbind(3), value))
        if self.context_frames is not None:
            # Keys before the start are zeros, and are attended to like any others: a stream needs no frame counter.
            key, value = pad_time(self.qkv_proj, torch.stack([key, value]), self.context_frames, 0, carry, dim=3)
            steps = torch.arange(key.shape[2], device=key.device)
            offsets = steps - steps[: query.shape[2], None]
            mask = (offsets >= 0) & (offsets <= self.context_frames)
        return F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)


@register_separator
class BandTransformer(Separator):
    config: BandTransformerConfig

    def __init__(self, config: BandTransformerConfig) -> None:
        super().__init__(config)
        hidden_size, mask_size = config.hidden_size, config.hidden_size * 3 // 2
        self.band_split = nn.ModuleList(
            BandLinear(num_bands, num_bins * NUM_BIN_FEATURES, hidden_size)
            for num_bands, num_bins in config.band_groups
        )
        self.blocks = nn.ModuleList(BandTransformerBlock(config, index % 2 == 1) for index in range(config.num_blocks))
        self.mask_up_proj = Pointwise(hidden_size, 2 * mask_size)
        self.mask_projs = nn.ModuleList(
            BandLinear(num_bands, mask_size, num_bins * NUM_SOURCES * 2) for num_bands, num_bins in config.band_groups
        )
        self.post_init()

    def forward(self, mixture: Mixture, condition: Conditioner) -> Tensor:
        return mixture.synthesise(mixture.spectrum * self.estimate_masks(mixture, condition)[:, 0])

    def estimate_masks(self, mixture: Mixture, condition: Conditioner) -> Tensor:
        """Return complex (batch, 2, frames, bins) masks: of the target, and of all other speech. Neither has noise."""
        carry = mixture.carry
        hidden = condition("bottleneck", condition("input", self._embed_bands(mixture.spectrum, carry)))
        rotation = compute_rotation(hidden.shape[2], self.config.head_dim, hidden.device, carry)
        for index, block in enumerate(self.blocks):
            hidden = block(hidden, condition(f"block.{index}", apply_rms_norm(hidden)), rotation, carry)

        hidden = apply_swiglu(self.mask_up_proj(apply_rms_norm(hidden)))
        groups = zip(self.mask_projs, hidden.split([count for count, _ in self.config.band_groups], 1), strict=True)
        masks = torch.cat([project(group).transpose(1, 2).flatten(2) for project, group in groups], 2).float()
        masks = masks.unflatten(2, (-1, NUM_SOURCES, 2))
        bins = torch.arange(self.config.grid.bins, device=masks.device).clamp(max=masks.shape[2] - 1)
        real, imag = masks.index_select(2, bins).permute(0, 3, 1, 2, 4).unbind(-1)
        return torch.complex(real + 1 / NUM_SOURCES, imag)

    def _embed_bands(self, spectrum: Tensor, carry: StreamingCache | None) -> Tensor:
        config = self.config
        sizes = [num_bands * num_bins for num_bands, num_bins in config.band_groups]
        real, imag = spectrum.real[..., : sum(sizes)], spectrum.imag[..., : sum(sizes)]
        power = (real.square() + imag.square()).mean(-1)
        level = compute_level(power, 2 * config.context_frames if config.causal else None, carry)
        gain = (level + _LEVEL_FLOOR).rsqrt()[..., None]
        groups = compute_bin_features(real * gain, imag * gain, carry).to(self.dtype).split(sizes, 2)
        bands = [
            project(group.flatten(2).unflatten(2, (num_bands, -1)).transpose(1, 2))
            for project, group, (num_bands, _) in zip(self.band_split, groups, config.band_groups, strict=True)
        ]
        return torch.cat(bands, 1)
