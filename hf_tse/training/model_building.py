"""Builds a recipe's model, and initializes it from pretrained weights."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..configuration_tse import TSEConfig
from ..core import BaseModel
from ..core.components import check_compatible, get_component, load_source
from ..core.locating import locate_model
from ..cues import CUES
from ..cues.text import load_speech_encoder_config
from ..errors import InputError, check_names
from ..modeling_tse import TSEForExtraction
from ..separators import SEPARATORS
from ..utils.settings import get_setting_types, validate_settings
from .recipe import Recipe

logger = logging.getLogger(__name__)

# The arguments of `TSEConfig.compose` that determine which weights a model has.
_ARCHITECTURE_TYPES = {
    "separator": str | None,
    "features": list[str] | str | None,
    "separator_config": dict[str, Any] | None,
    "cue_configs": dict[str, dict[str, Any]] | None,
    "injections": list[dict[str, Any]] | None,
}


def build_model(recipe: Recipe) -> TSEForExtraction:
    """Return the extraction model of `recipe.model`, with the weights of `recipe.pretrained`."""
    types = get_setting_types(TSEConfig)
    types = {name: types[name] for name in TSEConfig().get_field_values()} | _ARCHITECTURE_TYPES
    section = validate_settings(recipe.model, types, "model setting")
    sources = dict(recipe.pretrained)
    check_names(sources, ["model", "similar", "separator", "speech_encoder", *CUES], "pretrained component")
    speech_encoder = sources.pop("speech_encoder", None)
    if {"model", "similar"} <= sources.keys():
        raise InputError("Give `pretrained.model` or `pretrained.similar`, not both.")
    base, similar = (_load_full_model(sources.pop(name)) if name in sources else None for name in ("model", "similar"))
    components = {name: load_pretrained(source) for name, source in sources.items()}
    encoders = {} if base is None else dict(base.cues.items())
    encoders |= {name: get_component(source, name) for name, source in components.items() if name != "separator"}

    pretrained_names = [*encoders, *recipe.pretrained, *(() if similar is None else similar.cues)]
    section["cue_configs"] = _unfreeze_untrained_cues(section.get("cue_configs") or {}, pretrained_names)
    if speech_encoder is not None:
        section["cue_configs"].setdefault("text", {})["speech_encoder_config"] = load_speech_encoder_config(
            speech_encoder
        )
    model = TSEForExtraction(_build_config(section, base, encoders))
    if similar is not None:
        adapt_weights(model, similar)
    model.load_parts(base, **components)
    if base is not None and (unused := sorted(base.injectors.keys() - model.injectors.keys())):
        raise InputError(
            f"The recipe's model does not use the pretrained model's {unused[0]}. To load only some components, "
            "pass it as --pretrained.separator, or under a cue's name."
        )
    for name in model.cues.keys() & encoders.keys():
        _check_pretrained_encoder(name, model.cues[name], encoders[name], is_explicit=name in components)
    if speech_encoder is not None:
        model.cues["text"].load_speech_encoder(speech_encoder)  # type: ignore[operator]
    for source in filter(None, [base, similar, *components.values()]):
        model.config.inherit_credits(source.config)
    model.config.output_gain = section.get("output_gain", model.config.output_gain)
    return model


def load_pretrained(source: str) -> BaseModel:
    """Load a model or component in float32, from a directory, a Hub id or a bundled name."""
    return load_source(locate_model(source)).float()


def copy_encoder_weights(encoder: BaseModel, name: str, source: BaseModel) -> None:
    """Initialize `encoder` from `source`, which is an encoder of the cue `name` or a model that has one."""
    pretrained = get_component(source, name)
    check_compatible(encoder, pretrained)
    # Not strict: either may have features that the other lacks.
    encoder.load_state_dict(pretrained.state_dict(), strict=False)
    encoder.config.inherit_credits(source.config)


@torch.no_grad()
def adapt_weights(model: TSEForExtraction, similar: TSEForExtraction) -> None:
    """Copy the weights of `similar` by name, interpolating other shapes. New features start with no effect."""
    expected, actual = (
        (config.separator.get_component_name(), config.sampling_rate) for config in (model.config, similar.config)
    )
    if actual != expected:
        raise InputError(
            f"A similar model needs the same separator and sampling rate, but it has {actual[0]!r} at {actual[1]} Hz "
            f"and the recipe {expected[0]!r} at {expected[1]} Hz."
        )
    weights, pretrained = model.state_dict(), similar.state_dict()
    common = [name for name in weights if name in pretrained and weights[name].ndim == pretrained[name].ndim]
    for name in common:
        weights[name].copy_(_interpolate_weight(pretrained[name], weights[name].shape))
    for key in model.injectors.keys() - similar.injectors.keys():
        model.injectors[key].reset_to_identity()  # type: ignore[operator]
    model.separator.adapt_from(similar.separator)
    resized_count = sum(weights[name].shape != pretrained[name].shape for name in common)
    logger.warning(
        f"Of {len(weights)} weights, {len(common) - resized_count} are copied from the similar model, "
        f"{resized_count} are interpolated, and {len(weights) - len(common)} are new."
    )


def _interpolate_weight(weight: Tensor, shape: torch.Size) -> Tensor:
    """Interpolate linearly along each axis whose size differs, which suits frequency bins."""
    for axis, (old_size, new_size) in enumerate(zip(weight.shape, shape, strict=True)):
        if old_size != new_size:
            rows = weight.movedim(axis, -1)
            resized = F.interpolate(rows.reshape(1, -1, old_size), new_size, mode="linear", align_corners=True)
            # A layer sums over all axes but the first.
            scale = old_size / new_size if axis else 1
            weight = resized.reshape(*rows.shape[:-1], new_size).movedim(-1, axis) * scale
    return weight


def _load_full_model(source: str) -> TSEForExtraction:
    model = load_pretrained(source)
    if not isinstance(model, TSEForExtraction):
        raise InputError(f"The pretrained model {source!r} is only a component: a {type(model).__name__}.")
    return model


def _check_pretrained_encoder(name: str, encoder: nn.Module, pretrained: nn.Module, is_explicit: bool) -> None:
    """Two encoders of a cue may have different features, and so different layers."""
    pretrained_keys = pretrained.state_dict().keys()
    if is_explicit and not pretrained_keys & encoder.state_dict().keys():
        raise InputError(f"The pretrained {name} encoder has no weights for any of the recipe's features.")
    for key, parameter in encoder.named_parameters():
        if not parameter.requires_grad and key not in pretrained_keys:
            raise InputError(f"The pretrained {name} encoder has no {key}, which the recipe would freeze untrained.")


def _build_config(section: dict[str, Any], base: TSEForExtraction | None, encoders: Mapping[str, Any]) -> TSEConfig:
    """The settings in `section` override those of the pretrained `base` and `encoders`."""
    separator, features, separator_config, cue_configs, injections = map(section.get, _ARCHITECTURE_TYPES)
    settings = {name: value for name, value in section.items() if name not in _ARCHITECTURE_TYPES}
    features = [features] if isinstance(features, str) else features or []
    if base is not None and not (separator or separator_config):
        config = base.config.with_features(
            [feature for feature in features if feature not in base.config.feature_specs],
            cue_configs,
            injections or (),
            [encoder.config for name, encoder in encoders.items() if name not in base.config.cues],
        )
        return TSEConfig.from_dict(config.to_diff_dict() | settings)
    if not (separator and features):
        raise InputError(
            "The recipe's `model` section needs a `separator` and `features`. To fine-tune a model unchanged, omit "
            "the section and set `pretrained: {model: ...}`."
        )
    backbone = SEPARATORS[separator].config_class.from_fields(**separator_config or {})
    cues = [encoder.config for encoder in encoders.values()]
    return TSEConfig.from_parts(backbone, cues, features, cue_configs, injections=injections, **settings)


def _unfreeze_untrained_cues(cue_configs: Mapping[str, dict], pretrained_names: Collection[str]) -> dict[str, dict]:
    """Disable `freeze_*` settings that would freeze randomly initialized weights."""
    configs = {cue: dict(settings) for cue, settings in cue_configs.items()}
    for cue, settings in configs.items():
        for name in [name for name, value in settings.items() if name.startswith("freeze_") and value is True]:
            if cue not in pretrained_names and name.removeprefix("freeze_") not in pretrained_names:
                settings[name] = False
                logger.warning(f"The {cue} cue trains from scratch: `{name}` applies only with --pretrained.{cue}.")
    return configs
