"""Applies features at a separator's sites: an alignment followed by a fusion."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..errors import InputError, check_names
from .alignment import (
    Alignment,
    AttentionAlignment,
    BroadcastAlignment,
    FrameAlignment,
    MapAlignment,
    SpectrumAlignment,
)
from .features import SPECTRUM, Feature, FeatureSpec, Site
from .fusion import FUSIONS, SPECTRUM_FUSIONS, AddProjected, Concat, FiLM, Multiply
from .mixture import Mixture


@dataclass(frozen=True)
class Injection:
    """The configuration of one feature at one site. The attention fields apply only to a sequence."""

    feature: str
    site: str
    fusion: str
    attention_width: int = 128
    attention_heads: int = 2

    @property
    def key(self) -> str:
        """The prefix of its weight names, which does not change when other injections are added."""
        return f"{self.feature}_at_{self.site}".replace(".", "_")

    def check_compatible(self, spec: FeatureSpec, sites: Mapping[str, Site], separator_name: str) -> None:
        """Raise `InputError` if the feature, the site and the fusion cannot be combined."""
        prefix = (
            f"The feature {self.feature!r} cannot be injected into the separator {separator_name!r} at {self.site!r}"
        )
        if self.site not in sites:
            raise InputError(f"{prefix}: it has no such site, only {', '.join(sites)}.")
        check_names([self.fusion], FUSIONS | SPECTRUM_FUSIONS, "fusion")
        if (self.site == SPECTRUM) != (self.fusion in SPECTRUM_FUSIONS):
            raise InputError(f"{prefix} by {self.fusion!r}: 'stack' and 'replace' go with the site {SPECTRUM!r}.")
        if self.site == SPECTRUM and spec.granularity != "map":
            raise InputError(f"{prefix}: only time-frequency maps can.")
        if spec.granularity == "map" and sites[self.site].band_bins is None:
            raise InputError(f"{prefix}: it is a time-frequency map, and that site has no `band_bins`.")
        if min(self.attention_width, self.attention_heads) < 1 or self.attention_width % self.attention_heads:
            raise InputError(f"{prefix}: `attention_width` must be a positive multiple of `attention_heads`.")
        if (self.site, self.fusion) == ("state", "multiply"):
            raise InputError(f"{prefix} by 'multiply': the state starts at zero. Use 'add'.")


class Injector(nn.Module):
    """The weights of one injection. Where its cue is absent, hidden states pass through unchanged."""

    def __init__(self, injection: Injection, spec: FeatureSpec, site: Site, causal: bool) -> None:
        super().__init__()
        self.injection = injection
        self.alignment: Alignment
        if injection.site == SPECTRUM:
            self.alignment = SpectrumAlignment(spec.width, site)
        elif spec.granularity == "map":
            self.alignment = MapAlignment(spec.width, site, causal)
        elif spec.granularity == "sequence":
            self.alignment = AttentionAlignment(spec.width, site, injection.attention_width, injection.attention_heads)
        elif spec.granularity == "frames":
            self.alignment = FrameAlignment(spec.width, site)
        else:
            self.alignment = BroadcastAlignment(spec.width, site)

        self.fusion: nn.Module
        if injection.site == SPECTRUM:
            self.fusion = SPECTRUM_FUSIONS[injection.fusion]()
        elif spec.granularity == "map" and injection.fusion == "add":
            self.fusion = AddProjected()
        else:
            self.fusion = FUSIONS[injection.fusion](self.alignment.output_size, site.width)

    def forward(self, hidden: Tensor, feature: Feature, mixture: Mixture) -> Tensor:
        if feature.present is None:
            return self._align_and_fuse(hidden, feature, mixture)
        rows = feature.present_rows
        fused = self._align_and_fuse(hidden[rows], feature.select(rows), mixture)
        return hidden.index_copy(0, torch.tensor(rows, device=hidden.device), fused.to(hidden.dtype))

    def bind_feature(self, hidden: Tensor, feature: Feature, mixture: Mixture) -> Callable[[Tensor], Tensor] | None:
        """Return the injection as a function of the hidden states, or None if it varies between a stream's chunks."""
        if feature.present is None and isinstance(self.alignment, BroadcastAlignment) and isinstance(self.fusion, FiLM):
            return self.fusion.bind_feature(self.alignment(feature, hidden, mixture)[0])
        return None

    @torch.no_grad()
    def reset_to_identity(self) -> None:
        """Reset only the last projection, so that it gets gradients at once and earlier layers from the second step."""
        last_layer = (
            self.alignment.get_submodule("projections") if isinstance(self.fusion, AddProjected) else self.fusion
        )
        for parameter in last_layer.parameters():
            parameter.zero_()
        if isinstance(self.fusion, Multiply):
            self.fusion.projection.bias.fill_(1)
        elif isinstance(self.fusion, Concat):
            self.fusion.projection.weight.diagonal().fill_(1)

    def _align_and_fuse(self, hidden: Tensor, feature: Feature, mixture: Mixture) -> Tensor:
        aligned, valid = self.alignment(feature, hidden, mixture)
        fused = self.fusion(hidden, aligned)
        return fused if valid is None else torch.where(valid[:, None, :, None], fused, hidden)


class Conditioner:
    """The callback that a separator invokes at each of its sites: `hidden = condition("bottleneck", hidden)`.

    Attributes:
        enrolled: Returns another conditioner, whose only cue is a (batch, samples) waveform used as the enrollment.
    """

    def __init__(
        self,
        injectors: Iterable[Injector],
        features: Mapping[str, Feature],
        mixture: Mixture,
        enrolled: Callable[[Tensor], Conditioner],
    ) -> None:
        self.enrolled = enrolled
        self._features = features
        self._mixture = mixture
        self._is_streaming = mixture.carry is not None and not torch.compiler.is_compiling()
        self._injectors: dict[str, list[Injector]] = {}
        for injector in injectors:
            if injector.injection.feature in features:
                self._injectors.setdefault(injector.injection.site, []).append(injector)

    def uses_site(self, site: str) -> bool:
        """Return whether any feature is injected at `site`, so that a separator can skip preparing it."""
        return site in self._injectors

    def __call__(self, site: str, hidden: Tensor) -> Tensor:
        for injector in self._injectors.get(site, ()):
            feature = self._features[injector.injection.feature]
            if self._is_streaming and injector not in feature.cache:
                feature.cache[injector] = injector.bind_feature(hidden, feature, self._mixture)
            bound = feature.cache[injector] if self._is_streaming else None
            hidden = bound(hidden) if bound else injector(hidden, feature, self._mixture)
        return hidden
