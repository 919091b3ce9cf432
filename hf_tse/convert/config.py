"""Validated access to another toolkit's YAML config."""

import reprlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError

_REQUIRED: Any = object()


class SourceConfig:
    """One section of another toolkit's config. Errors name a key by its dotted path, which starts with `prefix`."""

    def __init__(self, values: Any, prefix: str = "") -> None:
        if not isinstance(values, dict):
            name = prefix.rstrip(".") or "The config"
            raise InputError(f"{name} must be a mapping (`key: value` lines), got {reprlib.repr(values)}.")
        self.values = values
        self.prefix = prefix

    def get_section(self, key: str) -> SourceConfig:
        """Return the nested section, which is empty if `key` is missing."""
        return SourceConfig(self.values.get(key) or {}, f"{self.prefix}{key}.")

    def get_flag(self, key: str, default: bool = False) -> bool:
        return bool(self.values.get(key, default))

    def get_size(self, key: str, default: int = _REQUIRED) -> int:
        value = self._get_value(key, default)
        if type(value) is not int or value < 1:
            raise self.make_error(key, "it must be a positive integer")
        return value

    def get_choice(self, key: str, supported: Collection[Any], default: Any = _REQUIRED) -> Any:
        value = self._get_value(key, default)
        if value not in list(supported):
            raise self.make_error(key, f"only {', '.join(map(repr, supported))} can be converted")
        return value

    def check_values(self, **expected: Any) -> None:
        """Raise if one of these keys is present with another value."""
        for key, value in expected.items():
            self.get_choice(key, [value], value)

    def check_keys(self, *known: str) -> None:
        """Raise for any other key, since it may change the computation."""
        for key in self.values:
            if key not in known:
                raise self.make_error(key, "the converter does not know it")

    def make_error(self, key: str, reason: str) -> InputError:
        value = self.values.get(key)
        suffix = f": {reprlib.repr(value) if isinstance(value, list | dict) else value}" if key in self.values else ""
        return InputError(f"The config entry `{self.prefix}{key}{suffix}` is not supported: {reason}.")

    def _get_value(self, key: str, default: Any) -> Any:
        if key not in self.values and default is _REQUIRED:
            raise InputError(f"The config lacks the key `{self.prefix}{key}`.")
        return self.values.get(key, default)


class _Loader(yaml.SafeLoader):
    """YAML 1.1, as the toolkits read it. Their saved configs tag tuples that came from a command line."""


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.construct_sequence)


def read_config(path: Path) -> SourceConfig:
    try:
        return SourceConfig(yaml.load(path.read_bytes(), _Loader))
    except yaml.YAMLError as error:
        raise InputError(f"{path.name} is not plain YAML: {error}") from None
