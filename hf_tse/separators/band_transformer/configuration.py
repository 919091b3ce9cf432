"""The config of the band-split transformer."""

from typing import Any

from huggingface_hub.dataclasses import strict

from ...conditioning import Site
from ..base import SeparatorConfig


@strict
class BandTransformerConfig(SeparatorConfig):
    """The defaults are sized to train on one GPU.

    Args:
        band_groups: (band count, bins per band) pairs from the lowest bin. Higher bins take the mask of the last one.
        hidden_size: Features in each band.
        intermediate_size: Features in each band within the feed-forward networks.
        num_blocks: Blocks, which alternate between the band axis and the time axis.
        head_dim: The size of one attention head.
        context_frames: Earlier frames that a causal block attends to. The level is averaged over twice as many.
    """

    model_type = "tse_band_transformer"

    hop_length: int = 256
    window_shape: str = "sine"
    band_groups: Any = ((12, 2), (6, 4), (6, 8), (4, 16), (4, 24))
    hidden_size: int = 128
    intermediate_size: int = 256
    num_blocks: int = 16
    head_dim: int = 32
    context_frames: int = 64

    @property
    def band_bins(self) -> tuple[int, ...]:
        return tuple(num_bins for num_bands, num_bins in self.band_groups for _ in range(num_bands))

    @property
    def sites(self) -> dict[str, Site]:
        site = Site(self.hidden_size, self.hop_length, bands=len(self.band_bins), band_bins=self.band_bins)
        return dict.fromkeys(["input", "bottleneck", *(f"block.{index}" for index in range(self.num_blocks))], site)

    def validate_sizes(self) -> None:
        self.require_positive("hidden_size", "intermediate_size", "num_blocks", "head_dim", "context_frames")
        self.require_multiple("hidden_size", of="head_dim")
        if self.head_dim % 4:
            raise ValueError(f"`head_dim` must be a multiple of 4, got {self.head_dim}.")
        is_valid = all(len(group) == 2 and min(group) > 0 for group in self.band_groups)
        if not is_valid or not 0 < sum(self.band_bins) <= self.grid.bins:
            raise ValueError(
                f"`band_groups` must be positive (band count, bins per band) pairs that cover at most "
                f"{self.grid.bins} bins, got {self.band_groups}."
            )
