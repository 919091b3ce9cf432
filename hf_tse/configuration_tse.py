"""The config that combines one separator with any cues."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from fnmatch import fnmatchcase
from typing import Any, Self

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

from .conditioning import SPECTRUM, FeatureSpec, Injection
from .core import BaseConfig, Registry
from .cues import CUES, CueConfig
from .errors import InputError, as_input_error, check_names
from .losses import LOSSES
from .separators import SEPARATORS, SeparatorConfig

_SHARED_FIELDS = ("sampling_rate", "n_fft", "hop_length", "window_shape", "causal")
# An LSTM state starts at zero, so multiplying it would have no effect.
_DEFAULT_FUSION_BY_SITE = {SPECTRUM: "stack", "state": "add"}


def _copy_component_config(registry: Registry, config: Any, default_name: str) -> Any:
    """Build a new config from a config or a dict, since the caller's object may belong to another model."""
    values = config.to_dict() if isinstance(config, PreTrainedConfig) else dict(config or {})
    # `_name_or_path` would leak a local path.
    for key in ("_name_or_path", "architectures", "transformers_version"):
        values.pop(key, None)
    return registry[values.pop("model_type", default_name)].config_class(**values)


def _get_shared_fields(separator: SeparatorConfig) -> dict[str, Any]:
    return {key: getattr(separator, key) for key in _SHARED_FIELDS}


def _as_list(features: str | Sequence[str]) -> list[str]:
    return [features] if isinstance(features, str) else list(dict.fromkeys(features))


@strict
class TSEConfig(BaseConfig):
    """A separator, its cues, and the injections that connect them. `compose` builds one from names.

    Args:
        separator_config: BSRNN by default.
        cue_names: The cues, in order. The config of each is the keyword argument `<name>_config`.
        injections: Dicts of `feature` and optionally `site` (`block.*` matches every block), `fusion`,
            `attention_width` and `attention_heads`, in order of application. Other features use the paper's defaults.
        losses: The weight of each loss that `forward` sums when it receives `labels`.
        output_gain: Scales the output to the target's level in the mixture. None if that is unknown, as after
            scale-invariant training elsewhere; the pipeline then fits a gain to each recording.
    """

    model_type = "tse"

    separator_config: dict | PreTrainedConfig | None = None
    cue_names: list[str] | None = None
    injections: list[dict] | None = None
    losses: dict[str, float | int] | None = None
    output_gain: float | int | None = 1.0

    def __post_init__(self, **kwargs: Any) -> None:
        self.separator_config = _copy_component_config(SEPARATORS, self.separator_config, "bsrnn")
        self.cue_names = ["speaker"] if self.cue_names is None else list(self.cue_names)
        for name in self.cue_names:
            cue_config = kwargs.pop(f"{name}_config", _get_shared_fields(self.separator))
            setattr(self, f"{name}_config", _copy_component_config(CUES, cue_config, name))
        self.losses = self.losses or {"si_snr": 1.0}
        check_names(self.losses, LOSSES, "loss")
        self.injections = [asdict(injection) for injection in self._resolve_injections()]
        self._check_compatibility()
        self.separator.spectrum_width = self._compute_spectrum_width()
        super().__post_init__(**kwargs)

    @classmethod
    def get_field_names(cls) -> set[str]:
        """Return the field names, without those of the components."""
        return super().get_field_names() - {"separator_config", "cue_names"}

    @classmethod
    def compose(
        cls,
        separator: str,
        features: Sequence[str],
        separator_config: Mapping[str, Any] | None = None,
        cue_configs: Mapping[str, Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> Self:
        """Build a config from the names of a separator and of features.

        Args:
            separator_config: Fields that differ from the separator's defaults.
            cue_configs: The same for each cue, by cue name.
            kwargs: `injections`, `losses` or `output_gain`.

        Example:
            >>> config = TSEConfig.compose("bsrnn", ["tf_map", "contextual"], separator_config={"causal": True})
            >>> config.latency
            0.032
        """
        check_names(kwargs, cls.get_field_names(), "model setting")
        backbone = SEPARATORS[separator].config_class.from_fields(**separator_config or {})
        cue_by_feature = {feature: name for name, cue in CUES.items() for feature in cue.config_class.feature_names}
        features = _as_list(features)
        check_names(features, cue_by_feature, "feature")
        cue_names = list(dict.fromkeys(cue_by_feature[feature] for feature in features))
        check_names(cue_configs or {}, cue_names, "cue of this model")
        for name in cue_names:
            values = _get_shared_fields(backbone) | dict((cue_configs or {}).get(name, {}))
            values["features"] = [feature for feature in features if cue_by_feature[feature] == name]
            kwargs[f"{name}_config"] = CUES[name].config_class.from_fields(**values)
        with as_input_error("Bad model setting: "):
            return cls(separator_config=backbone, cue_names=cue_names, **kwargs)

    @classmethod
    def from_parts(
        cls,
        separator: SeparatorConfig,
        cues: Sequence[CueConfig],
        features: Sequence[str] | None = None,
        cue_configs: Mapping[str, Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> Self:
        """Like `compose`, but start from existing configs. `features` defaults to the features of `cues`."""
        merged = {name: dict(overrides) for name, overrides in (cue_configs or {}).items()}
        for cue in cues:
            name, excluded = cue.get_component_name(), [*_SHARED_FIELDS, *cue.missing_layer_fields]
            values = {key: value for key, value in cue.get_field_values().items() if key not in excluded}
            merged[name] = values | merged.get(name, {})
        if features is None:
            features = [feature for cue in cues for feature in cue.feature_specs]
        return cls.compose(separator.get_component_name(), features, separator.get_field_values(), merged, **kwargs)

    def with_features(
        self,
        features: Sequence[str],
        cue_configs: Mapping[str, Mapping[str, Any]] | None = None,
        injections: Sequence[Mapping[str, Any]] = (),
        cues: Sequence[CueConfig] = (),
    ) -> Self:
        """Return a copy with additional `features`. `cues` holds initial configs for cues that are new."""
        for feature in _as_list(features):
            if feature in self.feature_specs:
                raise InputError(f"This model has the feature {feature!r} already.")
        for cue in cues:
            if (name := cue.get_component_name()) in self.cues:
                raise InputError(f"This model has a {name} encoder already, whose weights would be lost.")
        overrides = dict(cue_configs or {})
        overrides |= {name: cue.get_field_values() | dict(overrides.get(name, {})) for name, cue in self.cues.items()}
        values = self.get_field_values() | {"injections": [*(self.injections or ()), *injections]}
        return self.from_parts(self.separator, cues, [*self.feature_specs, *_as_list(features)], overrides, **values)

    @property
    def sub_configs(self) -> dict[str, type]:
        names = ["separator", *(self.cue_names or ())]
        return {f"{name}_config": type(getattr(self, f"{name}_config", None)) for name in names}

    @property
    def separator(self) -> SeparatorConfig:
        assert isinstance(self.separator_config, SeparatorConfig)
        return self.separator_config

    @property
    def cues(self) -> dict[str, CueConfig]:
        return {name: getattr(self, f"{name}_config") for name in self.cue_names or ()}

    @property
    def feature_specs(self) -> dict[str, FeatureSpec]:
        return {name: spec for cue in self.cues.values() for name, spec in cue.feature_specs.items()}

    @property
    def injection_list(self) -> list[Injection]:
        return [Injection(**injection) for injection in self.injections or ()]

    @property
    def sampling_rate(self) -> int:
        return self.separator.sampling_rate

    @property
    def latency(self) -> float | None:
        """The lookahead of a causal model in seconds, cues included. None if the model is not causal."""
        if not self.separator.causal:
            return None
        separator, specs = self.separator, self.feature_specs
        samples = separator.lookahead + max(spec.lookahead or 0 for spec in specs.values())
        # A time-domain separator also waits for the second half of its cues' STFT window.
        if separator.time_domain and any(spec.granularity == "map" for spec in specs.values()):
            samples += separator.n_fft // 2
        return samples / self.sampling_rate

    def _resolve_injections(self) -> list[Injection]:
        """Add an injection for each feature that has none, fill in defaults and expand site patterns."""
        specs, sites = self.feature_specs, self.separator.sites
        entries = list(self.injections or ())
        entries += [{"feature": name} for name in specs if name not in {entry.get("feature") for entry in entries}]
        injections = []
        for entry in entries:
            check_names(entry, (field.name for field in fields(Injection)), "injection setting")
            check_names([entry.get("feature", "")], specs, "feature of this model")
            spec = specs[entry["feature"]]
            pattern = entry.get("site", spec.default_site)
            fusion = entry.get("fusion", _DEFAULT_FUSION_BY_SITE.get(pattern, spec.default_fusion))
            for site in [name for name in sites if fnmatchcase(name, pattern)] or [pattern]:
                values: dict[str, Any] = entry | {"site": site, "fusion": fusion}
                injections.append(Injection(**values))
        return injections

    def _check_compatibility(self) -> None:
        separator, specs, injections = self.separator, self.feature_specs, self.injection_list
        name, sites = separator.get_component_name(), separator.sites
        if not any(spec.names_target for spec in specs.values()):
            raise InputError(f"None of the features {list(specs)} identifies the target. Add one that does.")
        can_enroll = not separator.causal and any(cue.encodes_estimates for cue in self.cues.values())
        if separator.enrolls_estimates and not can_enroll:
            cues = " or ".join(cue for cue, encoder in CUES.items() if encoder.config_class.encodes_estimates)
            raise InputError(
                f"The separator {name!r} enrolls its own estimates: it needs a {cues} feature and cannot be `causal`."
            )
        for injection in injections:
            injection.check_compatible(specs[injection.feature], sites, name)
            if sum(other.key == injection.key for other in injections) > 1:
                raise InputError(f"The feature {injection.feature!r} is injected twice at {injection.site!r}.")
        for cue in self.cues.values():
            for feature, spec in cue.feature_specs.items():
                prefix = f"The feature {feature!r} is incompatible with the separator {name!r}"
                if cue.sampling_rate != separator.sampling_rate:
                    raise InputError(f"{prefix}: {cue.sampling_rate} Hz against {separator.sampling_rate} Hz.")
                if spec.granularity == "map" and cue.grid != separator.grid:
                    raise InputError(f"{prefix}: {cue.grid} against {separator.grid}.")
                if separator.causal and spec.lookahead is None:
                    raise InputError(f"{prefix}: the separator is causal, and the feature reads the whole recording.")

    def _compute_spectrum_width(self) -> int:
        width = 2
        for injection in self.injection_list:
            if injection.site == SPECTRUM:
                width = self.feature_specs[injection.feature].width + (width if injection.fusion == "stack" else 0)
        return width
