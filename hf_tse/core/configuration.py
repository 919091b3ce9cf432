"""The base class of every config in the package."""

import os
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import fields
from typing import Any, Self

from transformers import MODEL_MAPPING, PROCESSOR_MAPPING, PreTrainedConfig

from ..errors import as_input_error, check_names
from ..hub.mixins import HubMixin
from ..hub.remote_code import build_auto_map, write_remote_code
from ..hub.validation import FORMAT_VERSION, check_format_version
from ..utils.files import write_files_atomically


class BaseConfig(HubMixin, PreTrainedConfig):
    """A config whose `model_type` is `tse_<name>`.

    Args:
        format_version: The version of the saved format. A newer version is rejected.
        credits: Plain-text sentences on the origin of the weights, repeated in every model card.
    """

    format_version: int = FORMAT_VERSION
    credits: list[str] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        check_format_version({"format_version": self.format_version})
        # `auto_map` describes one saved directory, so a component must not pass it to other models.
        kwargs.pop("auto_map", None)
        super().__post_init__(**kwargs)

    @classmethod
    def get_component_name(cls) -> str:
        """Return the name used in recipes and in `TSEConfig.compose`."""
        return cls.model_type.removeprefix("tse_")

    @classmethod
    def get_field_names(cls) -> set[str]:
        """Return the field names, without those of `PreTrainedConfig`."""
        return {field.name for field in fields(cls)} - {field.name for field in fields(PreTrainedConfig)}

    def get_field_values(self) -> dict[str, Any]:
        """Return a deep copy of the fields in `get_field_names`."""
        return {name: deepcopy(getattr(self, name)) for name in self.get_field_names()}

    @classmethod
    def from_fields(cls, **values: Any) -> Self:
        """Build a config. Unlike the constructor, raise `InputError` for an unknown or invalid field."""
        check_names(values, cls.get_field_names(), f"{cls.get_component_name()} setting")
        with as_input_error(f"Bad {cls.get_component_name()} setting: "):
            return cls(**values)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        # Check versions first: a newer format's fields would fail with a less useful message.
        for saved in (config_dict, *config_dict.values()):
            if isinstance(saved, dict) and "model_type" in saved:
                check_format_version(saved)
        return super().from_dict(config_dict, **kwargs)

    @property
    def all_credits(self) -> list[str]:
        """The credits of this config and of its sub-configs."""
        configs = [self, *(getattr(self, name) for name in self.sub_configs)]
        return list(dict.fromkeys(credit for config in configs for credit in getattr(config, "credits", None) or ()))

    def add_credits(self, credits: Iterable[str]) -> None:
        self.credits = list(dict.fromkeys([*(self.credits or ()), *credits])) or None

    def inherit_credits(self, source: BaseConfig) -> None:
        self.add_credits(source.all_credits)

    def require_positive(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) <= 0:
                raise ValueError(f"`{name}` must be positive, got {getattr(self, name)}.")

    def require_non_negative(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) < 0:
                raise ValueError(f"`{name}` cannot be negative, got {getattr(self, name)}.")

    def require_multiple(self, name: str, of: str) -> None:
        if getattr(self, name) % getattr(self, of):
            raise ValueError(f"`{name}` ({getattr(self, name)}) must be a multiple of `{of}` ({getattr(self, of)}).")

    def save_pretrained(self, save_directory: str | os.PathLike, push_to_hub: bool = False, **kwargs: Any) -> None:
        """Save the config and its remote code module. If that fails, the existing files are unchanged."""
        push = self._begin_save(save_directory, kwargs | {"push_to_hub": push_to_hub})
        classes = {"AutoConfig": type(self)}
        for auto_class, mapping in (("AutoModel", MODEL_MAPPING), ("AutoProcessor", PROCESSOR_MAPPING)):
            if type(self) in mapping:
                classes[auto_class] = mapping[type(self)]
        self.auto_map = build_auto_map(classes)
        try:
            with write_files_atomically(save_directory) as staging:
                PreTrainedConfig.save_pretrained(self, staging)
                write_remote_code(staging, classes)
        finally:
            del self.auto_map
        push()
