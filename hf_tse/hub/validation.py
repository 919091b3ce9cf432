"""Checks on a saved model: its format version, and that its weights match its config."""

from collections.abc import Mapping
from typing import Any

from ..errors import InputError

# Covers the meaning of config fields, and the names and shapes of weights.
FORMAT_VERSION = 1


def check_format_version(saved: Mapping[str, Any], label: str = "This model", supported: int = FORMAT_VERSION) -> None:
    """Reject a `saved["format_version"]` above `supported`. A missing key means version 1."""
    version = saved.get("format_version", 1)
    if type(version) is not int or version < 1:
        raise InputError(f"`format_version` must be a positive integer, got {version!r}.")
    if version > supported:
        raise InputError(
            f"{label} was saved by a newer hf_tse: its `format_version` is {version}, and this release reads up to "
            f"{supported}. Upgrade hf_tse to open it."
        )


def check_loading_info(loading_info: Mapping[str, Any], source: Any, allow_resized: bool) -> None:
    """Reject missing, mismatched and unexpected weights, which transformers only logs."""
    mismatched = [] if allow_resized else loading_info["mismatched_keys"]
    problems = {
        "missing": loading_info["missing_keys"],
        "of another shape": [f"{key} is {tuple(saved)}, not {tuple(expected)}" for key, saved, expected in mismatched],
        "unexpected": loading_info["unexpected_keys"],
    }
    details = [f"{len(keys)} {problem} ({', '.join(sorted(keys)[:3])})" for problem, keys in problems.items() if keys]
    if details:
        raise InputError(
            f"The weights of {str(source)!r} do not match its config: {'; '.join(details)}. "
            "To initialize missing weights randomly and train them, load it with `strict=False`."
        )
