"""Loading of trained separators and cue encoders, and the checks before their weights are transferred."""

import os
from collections.abc import Mapping, Sequence
from typing import Self

from torch import Tensor, nn
from transformers import AutoModel

from ..errors import InputError
from .modeling import BaseModel
from .registry import load_plugins

Source = BaseModel | str | os.PathLike
"""A component or a full model, or the directory or Hub id of either."""


class Component(BaseModel):
    """A separator or a cue encoder."""

    @property
    def role(self) -> str:
        """Its key in `load_parts`: `separator` or the name of its cue."""
        return self.config.get_component_name()

    def build_transfer_template(self, trained: Self) -> Self:
        """Return a module that has exactly the weights that `trained` must provide."""
        return self


def load_source(source: Source) -> BaseModel:
    if isinstance(source, str | os.PathLike):
        load_plugins()
        source = AutoModel.from_pretrained(source, trust_remote_code=False)
    if not isinstance(source, BaseModel):
        raise InputError(f"Expected an hf_tse model, separator or cue encoder, but got a {type(source).__name__}.")
    return source


def find_components(source: Source) -> dict[str, Component]:
    """Return the components in `source` by their `role`."""
    return {module.role: module for module in load_source(source).modules() if isinstance(module, Component)}


def get_component(source: Source, role: str) -> Component:
    components = find_components(source)
    if role not in components:
        raise InputError(f"The source for {role!r} has no such component, only: {', '.join(components)}.")
    return components[role]


def load_cue_sources(sources: Source | Sequence[Source]) -> dict[str, BaseModel]:
    """Map each cue name to the loaded source that contains its encoder."""
    models: dict[str, BaseModel] = {}
    for source in [sources] if isinstance(sources, str) or not isinstance(sources, Sequence) else sources:
        model = load_source(source)
        found = {role: model for role in find_components(model) if role != "separator"}
        if not found:
            raise InputError("One of `cues` is a separator, not a cue encoder.")
        if duplicates := found.keys() & models.keys():
            raise InputError(f"`cues` contains two {min(duplicates)} encoders. A model has one for each cue.")
        models |= found
    return models


def check_compatible(component: Component, trained: Component) -> None:
    """Raise `InputError` unless all weights of `trained` load into `component`."""
    name = component.config.get_component_name()
    if type(component) is not type(trained):
        raise InputError(f"The trained component is {trained.config.get_component_name()!r}, but this one is {name!r}.")
    rate, trained_rate = component.config.sampling_rate, trained.config.sampling_rate
    if rate != trained_rate:
        raise InputError(f"The trained {name!r} works at {trained_rate} Hz, but this model at {rate} Hz.")
    check_same_shapes(component.build_transfer_template(trained), trained, name)


def check_same_shapes(module: nn.Module, trained: nn.Module, name: str) -> None:
    if mismatch := find_shape_mismatch(module.state_dict(), trained.state_dict()):
        raise InputError(f"The trained {name!r} has other settings than this model's: {mismatch}.")


def find_shape_mismatch(expected: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> str | None:
    """Describe the first tensor that is missing from one state dict, or whose shapes differ."""
    for key in {**expected, **saved}:
        expected_shape, saved_shape = (
            tuple(state[key].shape) if key in state else "absent" for state in (expected, saved)
        )
        if expected_shape != saved_shape:
            return f"its {key} is {saved_shape}, and here it is {expected_shape}"
    return None
