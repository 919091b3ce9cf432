"""Converts a feature of any granularity to the layout of a site.

Each alignment returns values that broadcast against (batch, bands, frames, `output_size`), and a (batch, frames) mask
of the frames in which the cue is valid, or None.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels import Pointwise, attention
from ..layers import BandLinear, StreamingCache
from .features import Feature, Site
from .mixture import Mixture

Aligned = tuple[Tensor, Tensor | None]


def _get_step_indices(site: Site, hidden: Tensor, offset: float, step_hop: float) -> Tensor:
    """Return the index of the feature step that contains each frame's center, which is shifted by `offset` samples."""
    # Positions in a long recording need float64, which MPS lacks.
    centers = torch.arange(hidden.shape[2], dtype=torch.float64, device="cpu") * site.hop + (site.offset + offset)
    return (centers / step_hop).floor().long().clamp(min=0).to(hidden.device)


class Alignment(nn.Module):
    def __init__(self, output_size: int, site: Site) -> None:
        super().__init__()
        self.output_size = output_size
        self.site = site


class BroadcastAlignment(Alignment):
    """Uses one vector for all bands and frames."""

    def forward(self, feature: Feature, hidden: Tensor, mixture: Mixture) -> Aligned:
        return feature.values[:, None, None].to(hidden.dtype), None


class AttentionAlignment(Alignment):
    """Cross-attention from each band's frames to an unaligned sequence, with separate keys for each band."""

    def __init__(self, feature_size: int, site: Site, hidden_size: int, num_heads: int) -> None:
        super().__init__(hidden_size, site)
        self.num_heads = num_heads
        self.adapt_hidden = nn.Identity() if site.width == hidden_size else Pointwise(site.width, hidden_size)
        self.adapt_sequence = BandLinear(1 if site.shared_bands else site.bands, feature_size, hidden_size)
        self.query, self.key, self.value, self.output = (Pointwise(hidden_size, hidden_size) for _ in range(4))

    def _split_heads(self, hidden: Tensor, num_groups: int) -> Tensor:
        """(batch, bands, steps, hidden_size) to (batch, groups * heads, steps of a group's bands, head_dim)."""
        grouped = hidden.reshape(len(hidden), num_groups, -1, self.num_heads, self.output_size // self.num_heads)
        return grouped.transpose(2, 3).flatten(1, 2)

    def project_keys_and_values(
        self, feature: Feature, dtype: torch.dtype, cache: StreamingCache | None
    ) -> list[Tensor]:
        """Return [keys, values]. With a `cache`, they are computed once per cue."""
        if cache is not None and self in cache and cache[self][0] is feature.values:
            return cache[self][1]
        sequence = self.adapt_sequence(feature.values[:, None].to(dtype))
        projected = [self._split_heads(project(sequence), sequence.shape[1]) for project in (self.key, self.value)]
        if cache is not None:
            cache[self] = feature.values, projected
        return projected

    def forward(self, feature: Feature, hidden: Tensor, mixture: Mixture) -> Aligned:
        keys, values = self.project_keys_and_values(feature, hidden.dtype, mixture.carry)
        num_groups = keys.shape[1] // self.num_heads
        queries = self._split_heads(self.query(self.adapt_hidden(hidden)), num_groups)
        attended = attention(queries, keys, values, feature.mask).unflatten(1, (num_groups, self.num_heads))
        return self.output(attended.transpose(2, 3).reshape(*hidden.shape[:3], self.output_size)), None


class FrameAlignment(Alignment):
    """Selects the feature's frame at the time of each site frame. After its last frame, the cue is absent."""

    def forward(self, feature: Feature, hidden: Tensor, mixture: Mixture) -> Aligned:
        if feature.hop is None:
            raise ValueError("A feature of frames needs its `hop`, in samples.")
        batch_size, num_steps, _ = feature.values.shape
        index = _get_step_indices(self.site, hidden, mixture.start - feature.start, feature.hop)
        valid = (index < num_steps).expand(batch_size, -1)
        index = index.clamp(max=num_steps - 1)
        if feature.mask is not None:
            valid = valid & feature.mask[:, index]
        return feature.values[:, None, index].to(hidden.dtype), valid


class MapAlignment(Alignment):
    """Normalizes each frame of a time-frequency map, and projects the bins of each band to the site's width."""

    def __init__(self, feature_size: int, site: Site, causal: bool) -> None:
        super().__init__(site.width, site)
        assert site.band_bins is not None
        self.causal = causal
        self.band_sizes = [num_bins * feature_size for num_bins in site.band_bins]
        # Over the entire frame, since a band may have a single element.
        self.norm = nn.RMSNorm(sum(self.band_sizes), eps=1e-8)
        sizes = self.band_sizes[:1] if site.shared_bands else self.band_sizes
        self.projections = nn.ModuleList(Pointwise(size, site.width) for size in sizes)

    def forward(self, feature: Feature, hidden: Tensor, mixture: Mixture) -> Aligned:
        frames = feature.values.flatten(2)[..., : len(self.norm.weight)].float()
        frames = F.rms_norm(frames, frames.shape[-1:], self.norm.weight.float(), self.norm.eps).to(hidden.dtype)
        if len(self.projections) == 1:
            projected = self.projections[0](frames.unflatten(2, (self.site.bands, -1))).transpose(1, 2)
        else:
            bands = frames.split(self.band_sizes, -1)
            projected = torch.stack([project(band) for project, band in zip(self.projections, bands, strict=True)], 1)
        hop = mixture.grid.hop_length
        if (self.site.hop, self.site.offset) == (hop, 0) and projected.shape[2] == hidden.shape[2]:
            return projected, feature.mask
        # The nearest STFT frame or, in a causal model, the most recent one.
        index = _get_step_indices(self.site, hidden, 0 if self.causal else hop / 2, hop)
        index = index.clamp(max=projected.shape[2] - 1)
        return projected[:, :, index], None if feature.mask is None else feature.mask[:, index]


class SpectrumAlignment(Alignment):
    """Transposes a time-frequency map to the layout of the `spectrum` site."""

    def forward(self, feature: Feature, hidden: Tensor, mixture: Mixture) -> Aligned:
        return feature.values.transpose(1, 2).to(hidden.dtype), None
