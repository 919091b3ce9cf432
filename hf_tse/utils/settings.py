"""Validation of settings from YAML or the command line, with the type checks of the Hub's strict dataclasses."""

from collections.abc import Mapping
from dataclasses import fields
from enum import EnumType
from typing import Any, Union, get_args, get_origin

from huggingface_hub.dataclasses import type_validator

from ..errors import InputError, check_names

# Not `type` statements: strict dataclasses do not resolve those.
Number = float | int
Numbers = list[Number] | tuple[Number, ...]

_TYPE_DESCRIPTIONS = {
    bool: "true or false",
    float: "a number",
    int: "an integer",
    str: "a string",
    list: "a list, as [a, b]",
    dict: "a mapping, as {name: value}",
}


def build_settings[Settings](settings_class: type[Settings], values: Any, label: str) -> Settings:
    """Instantiate the dataclass `settings_class` from the mapping `values`, after `validate_settings`."""
    return settings_class(**validate_settings(values, get_setting_types(settings_class), label))


def validate_settings(values: Any, types: Mapping[str, Any], label: str) -> dict[str, Any]:
    """Return `values` converted to `types`. An unknown key or a wrong type raises `InputError`.

    Args:
        label: What error messages call a key, such as "data setting".
    """
    if not isinstance(values, Mapping):
        raise InputError(f"Expected {label}s as `name: value` lines, got {values!r}.")
    check_names(values, types, label)
    return {name: _convert_value(name, value, types[name], label) for name, value in values.items()}


def get_setting_types(settings_class: type) -> dict[str, Any]:
    return {field.name: field.type for field in fields(settings_class) if field.init}


def get_union_members(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if isinstance(annotation, Union) else (annotation,)  # type: ignore[arg-type]


def _convert_value(name: str, value: Any, annotation: Any, label: str) -> Any:
    for member in get_union_members(annotation):
        if isinstance(member, EnumType) and isinstance(value, str):
            check_names([value], [choice.value for choice in member], f"`{name}`")  # type: ignore[var-annotated]
    if _has_type(value, annotation) or (type(value) is int and _has_type(float(value), annotation)):
        return value
    # YAML parses 1e5 as a float, and has no tuples.
    if isinstance(value, float) and value.is_integer() and _has_type(int(value), annotation):
        return int(value)
    if isinstance(value, list) and _has_type(tuple(value), annotation):
        return tuple(value)
    received = f"the string {value!r}" if isinstance(value, str) else repr(value)
    raise InputError(f"The {label} `{name}` must be {_describe_type(annotation)}, got {received}.")


def _has_type(value: Any, annotation: Any) -> bool:
    try:
        type_validator("", value, annotation)
    except TypeError:
        return False
    return True


def _describe_type(annotation: Any) -> str:
    origins = {get_origin(member) or member: get_args(member) for member in get_union_members(annotation)}
    if float in origins:
        origins.pop(int, None)
    if tuple in origins:
        origins.setdefault(list, origins[tuple])
    descriptions = []
    for origin, description in _TYPE_DESCRIPTIONS.items():
        if origin in origins:
            item_types = [argument for argument in origins[origin] if argument not in (..., Any)][origin is dict :]
            descriptions.append(f"{description}, each {_describe_type(item_types[0])}" if item_types else description)
    return " or ".join(descriptions) or str(annotation)
