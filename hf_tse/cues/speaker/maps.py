"""The speaker features that are time-frequency maps. Each mixture frame attends to the enrollment's frames."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...conditioning import Feature, Mixture
from ...layers import FrameAttention, StreamingCache, compute_power, pad_time
from .configuration import SpeakerConfig

_NORM_EPS = torch.finfo(torch.float32).eps


class TFMap(nn.Module):
    """TF-Map (Zhang et al., 2025): reconstructs each mixture frame from the enrollment frames that resemble it."""

    def __init__(self, config: SpeakerConfig) -> None:
        super().__init__()
        self.exponent = config.tf_map_exponent
        self.initial_sharpness = config.tf_map_sharpness
        self.log_sharpness = None if config.tf_map_sharpness is None else nn.Parameter(torch.empty(1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.log_sharpness is not None and self.initial_sharpness is not None:
            nn.init.constant_(self.log_sharpness, math.log(self.initial_sharpness))

    def _compress(self, spectrum: Tensor) -> Tensor:
        return compute_power(spectrum).pow(self.exponent / 2)

    def encode_enrollment(self, spectrum: Tensor) -> Feature:
        return Feature(F.normalize(self._compress(spectrum), dim=-1))

    def forward(self, enrollment: Feature, mixture: Mixture) -> Feature:
        magnitude = self._compress(mixture.spectrum)
        queries = F.normalize(magnitude, dim=-1)
        if self.log_sharpness is not None:
            queries = queries * self.log_sharpness.float().exp()
        similarity = queries @ enrollment.values.mT
        if enrollment.mask is not None:
            similarity = similarity.masked_fill(~enrollment.mask[:, None], -math.inf)
        template = F.normalize((similarity.softmax(-1) @ enrollment.values).float(), dim=-1)
        return Feature((template * (magnitude * template).sum(-1, keepdim=True))[..., None])


class USEF(nn.Module):
    """USEF (Zeng and Li, 2025): cross-attention after one convolution that the mixture and the enrollment share."""

    def __init__(self, config: SpeakerConfig) -> None:
        super().__init__()
        num_bins = config.grid.bins
        self.future = config.usef_future_frames
        self.past = config.usef_kernel_frames - 1 - self.future
        self.norm = nn.LayerNorm([2, num_bins], _NORM_EPS) if config.causal else nn.GroupNorm(1, 2, _NORM_EPS)
        self.conv = nn.Conv2d(2, config.usef_width, (config.usef_kernel_frames, 3), padding=(0, 1))
        key_dim = math.ceil(config.usef_key_size / num_bins)
        self.attention = FrameAttention(config.usef_width, num_bins, config.usef_heads, key_dim)

    def _embed(self, spectrum: Tensor, cache: StreamingCache | None = None, frame_mask: Tensor | None = None) -> Tensor:
        """Complex (batch, frames, bins) to (batch, frames, bins, usef_width)."""
        image = torch.stack([spectrum.real, spectrum.imag], 1).to(self.conv.weight.dtype)
        per_frame = isinstance(self.norm, nn.LayerNorm)
        image = self.norm(image.transpose(1, 2)).transpose(1, 2) if per_frame else self.norm(image)
        if frame_mask is not None:
            image = image * frame_mask[:, None]
        padded = pad_time(self, image, self.past, self.future, cache, dim=2)
        return self.conv(padded.contiguous(memory_format=torch.channels_last)).permute(0, 2, 3, 1)

    def encode_enrollment(self, spectrum: Tensor) -> Feature:
        return Feature(self.attention.project_keys_and_values(self._embed(spectrum)))

    def forward(self, enrollment: Feature, mixture: Mixture) -> Feature:
        embedded = self._embed(mixture.spectrum, mixture.carry, mixture.frame_mask)
        return Feature(torch.cat([embedded, self.attention(embedded, enrollment.values, enrollment.mask)], -1))
