"""Recipes: YAML files that define an experiment."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType
from typing import Any

import yaml

from ..data.loading import list_splits, load_data
from ..data.settings import DataSettings
from ..data.splits import normalize_split_name
from ..errors import InputError, check_names
from ..utils.files import as_path
from ..utils.settings import build_settings, get_setting_types, get_union_members
from .arguments import TSETrainingArguments

_FLAT_SECTIONS = {"data": DataSettings, "training": TSETrainingArguments}
# A recipe that lists losses means only those, not their union with the inherited ones.
_UNMERGED_KEYS = {"losses"}


@dataclass
class Recipe:
    """
    Args:
        task: `extraction`, or the pre-training of a cue, such as `speaker`.
        model: The arguments of `TSEConfig.compose`; for the pre-training of a cue, the fields of its config.
        pretrained: Initial weights, as directories, Hub ids or bundled names: for the full `model`, the `separator`,
            a `similar` model with other settings, or a cue by its name.
        data: See `DataSettings`.
        training: See `TSETrainingArguments`.
        train_data, eval_data: Sources for `load_data`. By default, validation uses `eval_split` of `train_data`.
        train_split, eval_split: The splits to use, if the data has several.
        streaming: Read the data on demand, without downloading or indexing it first.
    """

    task: str = "extraction"
    model: dict[str, Any] = field(default_factory=dict)
    pretrained: dict[str, str] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    train_data: str | None = None
    eval_data: str | None = None
    train_split: str = "train"
    eval_split: str = "validation"
    streaming: bool = False

    def __post_init__(self) -> None:
        # Setting name -> (source, dataset), for the checksums in the run record.
        self.loaded_datasets: dict[str, tuple[str, Any]] = {}

    def load_train_data(self) -> Any:
        return self._load_dataset("train_data", str(self.train_data), self.train_split, Recipe.train_split)

    def load_eval_data(self) -> Any:
        """Return None if there is no validation data. The training split is never used, under any alias."""
        if self.eval_data is None:
            names, eval_split = list_splits(str(self.train_data)), normalize_split_name(self.eval_split)
            is_default_missing = self.eval_split == Recipe.eval_split and eval_split not in names
            if len(names) == 1 or is_default_missing or eval_split == normalize_split_name(self.train_split):
                return None
        source = str(self.eval_data or self.train_data)
        return self._load_dataset("eval_data", source, self.eval_split, Recipe.eval_split)

    def _load_dataset(self, name: str, source: str, split: str, default_split: str) -> Any:
        # Only the default may fall back to the data's single split.
        dataset = load_data(source, None if split == default_split else split, self.streaming, default_split=split)
        self.loaded_datasets[name] = source, dataset
        return dataset


_KEY_PATHS = {name: [section, name] for section, cls in _FLAT_SECTIONS.items() for name in get_setting_types(cls)}
_KEY_PATHS |= {name: [name] for name in get_setting_types(Recipe)}


def load_recipe(path: str | os.PathLike, overrides: Mapping[str, str] | None = None) -> Recipe:
    """
    Args:
        path: A YAML file. Its `extends` names one or more parent recipes, relative to itself.
        overrides: Command-line values, keyed by a top-level, data or training setting, or by a dotted path.
    """
    values = _read_recipe(as_path(path), ())
    for name, text in (overrides or {}).items():
        if "." not in name:
            check_names([name], _KEY_PATHS, "option")
        keys = _KEY_PATHS.get(name, name.split("."))
        section = values
        for key in keys[:-1]:
            section[key] = section.get(key) or {}
            if not isinstance(section := section[key], dict):
                raise InputError(f"--{name} cannot be set: `{key}` is not a section.")
        is_literal = _is_string_setting(keys) and text != "null"
        section[keys[-1]] = text if is_literal else _parse_yaml(text, f"The value of --{name}")
    # An empty value selects the default, which lets a recipe undo a setting of its parent.
    values = _drop_empty_values(values)
    for name in (*_FLAT_SECTIONS, "pretrained"):
        if isinstance(values.get(name), dict):
            values[name] = _drop_empty_values(values[name])
    _check_sections(values)
    return build_settings(Recipe, values, "recipe section")


def _read_recipe(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    label = f"The recipe {str(path)!r}"
    if not path.is_file():
        raise InputError(f"{label} does not exist{f', but {str(children[-1])!r} extends it' if children else ''}.")
    if any(map(path.samefile, children)):
        raise InputError(f"{label} extends itself.")
    with path.open("rb") as file:
        values = _parse_yaml(file, label) or {}
    if not isinstance(values, dict):
        raise InputError(f"{label} must be sections of `name: value` lines.")
    parents = values.pop("extends", None) or []
    inherited: dict[str, Any] = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        inherited = _merge_sections(inherited, _read_recipe(path.parent / as_path(str(parent)), (*children, path)))
    # An empty section changes nothing.
    values = {key: value for key, value in values.items() if value is not None or key not in (*_FLAT_SECTIONS, "model")}
    return _merge_sections(inherited, values)


def _merge_sections(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = base | changes
    for key in base.keys() & changes.keys() - _UNMERGED_KEYS:
        if isinstance(base[key], dict) and isinstance(changes[key], dict):
            merged[key] = _merge_sections(base[key], changes[key])
    return merged


def _drop_empty_values(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _is_string_setting(keys: list[str]) -> bool:
    """Whether the setting is a name or a path, which YAML could parse as a number, a date or a comment."""
    if len(keys) == 2 and keys[0] == "pretrained":
        return True
    if _KEY_PATHS.get(keys[-1]) != keys:
        return False
    annotation = get_setting_types(_FLAT_SECTIONS[keys[0]] if len(keys) == 2 else Recipe)[keys[-1]]
    return set(get_union_members(annotation)) <= {str, NoneType}


def _check_sections(values: dict[str, Any]) -> None:
    """Reject a known setting in the wrong section, and name the right one."""
    key_paths = [[key] for key in values]
    key_paths += [[name, key] for name in _FLAT_SECTIONS if isinstance(values.get(name), dict) for key in values[name]]
    for keys in key_paths:
        if (expected := _KEY_PATHS.get(keys[-1], keys)) != keys:
            location = f"under `{expected[0]}:`" if len(expected) == 2 else "at the top of the recipe, not indented"
            raise InputError(f"`{keys[-1]}` belongs {location}.")
    check_names(values, [*get_setting_types(Recipe), "extends"], "recipe section")


def _parse_yaml(source: Any, label: str) -> Any:
    try:
        return yaml.load(source, _Yaml12Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{label} is not valid YAML: {error}") from None


class _Yaml12Loader(yaml.SafeLoader):
    """YAML 1.2 scalars and unique keys. PyYAML's 1.1 reads `1e-3` as a string, `no` as false and `010` as 8."""

    yaml_implicit_resolvers: dict[Any, Any] = {}

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"duplicate key {key.value!r}", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?\d[\d_]*|0x[\da-fA-F]+",
    "float": r"[-+]?((\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?|\.(inf|Inf|INF))|\.(nan|NaN|NAN)",
    "merge": r"<<",
}.items():
    _Yaml12Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)
_Yaml12Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value, 16 if "x" in node.value else 10))
