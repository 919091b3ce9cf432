"""The base of separators that treat each bin as a band and predict the target's spectrum instead of a mask."""

from dataclasses import replace

import torch
from huggingface_hub.dataclasses import strict
from torch import Tensor

from ..conditioning import Conditioner, Mixture, Site
from .base import Separator, SeparatorConfig

_MIN_SCALE = 1e-8


@strict
class SpectralMappingConfig(SeparatorConfig):
    def make_bin_site(self, width: int) -> Site:
        bins = self.grid.bins
        return Site(width, self.hop_length, bands=bins, band_bins=(1,) * bins, shared_bands=True)

    def make_input_sites(self, width: int) -> dict[str, Site]:
        """Return the sites before the first block."""
        site = self.make_bin_site(width)
        return {"spectrum": replace(site, width=2), "input": site, "bottleneck": site}

    def validate_causal(self) -> None:
        if self.causal:
            raise ValueError(
                f"The separator {self.get_component_name()!r} has no causal form: it reads the whole recording."
            )


class SpectralMapping(Separator):
    """Normalizes the spectrum by its mean magnitude and rescales the output, since internal norms discard the gain."""

    def forward(self, mixture: Mixture, condition: Conditioner) -> Tensor:
        scale = mixture.spectrum.abs().mean((1, 2), keepdim=True)
        maps = torch.view_as_real(mixture.spectrum / scale.clamp(min=_MIN_SCALE)).to(self.dtype)
        estimate = self.estimate_spectrum(condition_frames_first(condition, maps, "spectrum"), condition)
        return mixture.synthesise(torch.complex(*estimate.float().unbind(-1)) * scale)

    def estimate_spectrum(self, maps: Tensor, condition: Conditioner) -> Tensor:
        """(batch, frames, bins, channels) to the target's real and imaginary parts, (batch, frames, bins, 2)."""
        raise NotImplementedError


def condition_frames_first(condition: Conditioner, hidden: Tensor, *sites: str) -> Tensor:
    """Call `condition` at each of `sites` for hidden states of shape (batch, frames, bins, width)."""
    hidden = hidden.transpose(1, 2)
    for site in sites:
        hidden = condition(site, hidden)
    return hidden.transpose(1, 2).contiguous()
