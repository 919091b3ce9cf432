"""The two sides of conditioning: the features that cue encoders output, and the sites that separators declare."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

SPECTRUM = "spectrum"
"""The site before a separator's first layer. Each bin is a band with two features: its real and imaginary parts."""

Granularity = Literal["vector", "sequence", "frames", "map"]

_DEFAULT_SITE_AND_FUSION = {
    "vector": ("bottleneck", "multiply"),
    "sequence": ("bottleneck", "multiply"),
    "frames": ("bottleneck", "concat"),
    "map": ("input", "add"),
}


@dataclass(frozen=True)
class Site:
    """A point in a separator whose hidden states, (batch, bands, frames, width), can be conditioned.

    Attributes:
        width: The number of features per band.
        hop: The frame spacing in samples.
        offset: The sample on which the first frame is centered.
        bands: The number of bands; 1 for a time-domain or full-band model.
        band_bins: The number of STFT bins in each band, from the lowest bin up. Required for time-frequency maps.
        shared_bands: Whether all bands use the same weights, as when each bin is a band.
    """

    width: int
    hop: int
    offset: int = 0
    bands: int = 1
    band_bins: tuple[int, ...] | None = None
    shared_bands: bool = False


@dataclass(frozen=True)
class FeatureSpec:
    """The static description of a feature.

    Attributes:
        granularity: A single vector, an unaligned sequence, frames aligned with the mixture, or a time-frequency map.
        width: The size of the last axis.
        site, fusion: Override the defaults of the granularity.
        names_target: False for a feature that describes only the acoustic scene, and so cannot be the only cue.
        lookahead: The number of samples that it reads beyond the current frame; None if it reads the whole recording.
        memory: For frames, the receptive field in earlier cue steps. A stream keeps that many between updates.
    """

    granularity: Granularity
    width: int
    site: str | None = None
    fusion: str | None = None
    names_target: bool = True
    lookahead: int | None = 0
    memory: int = 0

    @property
    def default_site(self) -> str:
        return self.site or _DEFAULT_SITE_AND_FUSION[self.granularity][0]

    @property
    def default_fusion(self) -> str:
        return self.fusion or _DEFAULT_SITE_AND_FUSION[self.granularity][1]


@dataclass
class Feature:
    """A batch of one feature.

    Attributes:
        values: (batch, width) for a vector, (batch, steps, width) for a sequence or frames, and
            (batch, frames, bins, width) for a map.
        mask: (batch, steps), False where a step is padding or the cue is absent. None if all steps are valid.
        hop, start: For frames, in samples of the recording: frame `i` begins at `start + i * hop`.
        present: Which samples have the cue. None if all do. Set by `gather`.
        cache: Values that layers derive from this feature once per stream.
    """

    values: Tensor
    mask: Tensor | None = None
    hop: float | None = None
    start: float = 0
    present: tuple[bool, ...] | None = None
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def present_rows(self) -> list[int]:
        return [row for row in range(len(self.values)) if self.present is None or self.present[row]]

    def select(self, rows: Sequence[int]) -> Feature:
        """Index the batch axis. A row may repeat."""
        rows = list(rows)
        if rows == list(range(len(self.values))):
            return self
        present = None if self.present is None else tuple(self.present[row] for row in rows)
        return replace(
            self,
            values=self.values[rows],
            mask=None if self.mask is None else self.mask[rows],
            present=None if present is None or all(present) else present,
        )

    @staticmethod
    def gather(groups: Sequence[tuple[list[int], Feature]], batch_size: int) -> Feature:
        """Combine (row indices, feature) pairs into one padded batch. The remaining rows are absent."""
        first = groups[0][1]
        if len(first.values) == batch_size:
            return first
        covered = {row for rows, _ in groups for row in rows}
        present = None if len(covered) == batch_size else tuple(row in covered for row in range(batch_size))
        num_steps = max(feature.values.shape[1] for _, feature in groups)
        values = first.values.new_zeros(batch_size, num_steps, *first.values.shape[2:])
        mask = torch.zeros(batch_size, num_steps, dtype=torch.bool, device=values.device)
        for rows, feature in groups:
            values[rows, : feature.values.shape[1]] = feature.values.to(values.dtype)
            mask[rows, : feature.values.shape[1]] = True if feature.mask is None else feature.mask
        return replace(first, values=values, mask=mask if values.ndim > 2 else None, present=present)
