"""The config of the full-band separator."""

from huggingface_hub.dataclasses import strict

from ...conditioning import Site
from ..base import SeparatorConfig


@strict
class FullBandConfig(SeparatorConfig):
    """
    Args:
        hidden_size: The number of features per frame.
        num_blocks: The number of gated convolution blocks.
        num_patches: The number of patches into which the low-band branch splits the lower half of the spectrum.
        patch_size: The number of features per patch.
        num_refinement_layers: The number of low-band convolutions after the blocks.
        num_further_passes: The number of refinement passes, enrolled alternately from the residual and from the
            estimate. They need the speaker cue.
        num_beamforming_passes: The number of multichannel Wiener filter passes. With any, mono input is rejected.
        revises_frames: With each new frame, mask its overlap with the previous frame again. This needs `causal` and
            the sine window, since the Hann window starts at zero.
    """

    model_type = "tse_fullband"

    hop_length: int = 256
    hidden_size: int = 256
    num_blocks: int = 12
    num_patches: int = 32
    patch_size: int = 32
    num_refinement_layers: int = 3
    num_further_passes: int = 0
    num_beamforming_passes: int = 0
    revises_frames: bool = False

    @property
    def enrolls_estimates(self) -> bool:
        return self.num_further_passes > 0

    @property
    def requires_array(self) -> bool:
        # Only the last pass is trained towards the target, so the mask alone has the wrong gain.
        return self.num_beamforming_passes > 0

    @property
    def sites(self) -> dict[str, Site]:
        site = Site(self.hidden_size, self.hop_length, band_bins=(self.grid.bins,))
        names = ["input", "bottleneck", *(f"block.{index}" for index in range(self.num_blocks))]
        band_bins = (self.bins_per_patch,) * self.num_patches
        low_band = Site(self.patch_size, self.hop_length, bands=len(band_bins), band_bins=band_bins, shared_bands=True)
        return dict.fromkeys(names, site) | {"detail": low_band}

    @property
    def bins_per_patch(self) -> int:
        return self.n_fft // 4 // self.num_patches

    @property
    def num_low_bins(self) -> int:
        return self.num_patches * self.bins_per_patch

    def validate_sizes(self) -> None:
        self.require_positive("hidden_size", "num_blocks", "num_patches", "patch_size", "bins_per_patch")
        self.require_non_negative("num_further_passes", "num_beamforming_passes")
        if self.causal and self.num_beamforming_passes:
            raise ValueError("`num_beamforming_passes` reads a whole window, so it cannot be `causal`.")
        if self.revises_frames and not (self.causal and self.window_shape == "sine"):
            raise ValueError("`revises_frames` needs `causal: true` and `window_shape: sine`.")
