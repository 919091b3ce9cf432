"""The models that ship with the package, as ordinary `from_pretrained` directories."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import check_names

MODELS_DIRECTORY = Path(__file__).parent
DEFAULT_MODEL = "voice"


def list_bundled_models() -> list[str]:
    return sorted(config.parent.name for config in MODELS_DIRECTORY.glob("*/config.json"))


def bundled(name: str = DEFAULT_MODEL) -> str:
    """Return the directory of the bundled model `name`, for `from_pretrained`."""
    check_names([name], list_bundled_models(), "bundled model")
    return str(MODELS_DIRECTORY / name)


def suggest_bundled_model(predicate: Callable[[dict[str, Any]], Any]) -> str:
    """Return a sentence for an error message that names the models whose config.json satisfies `predicate`, or ""."""
    configs = {name: Path(bundled(name), "config.json").read_bytes() for name in list_bundled_models()}
    names = [name for name, config in configs.items() if predicate(json.loads(config))]
    return f" The bundled {' or '.join(names)} can: {format_model_arguments(names[0])}." if names else ""


def format_model_arguments(name: str) -> str:
    return f'`model=hf_tse.bundled("{name}")`, or `--model {name}`'
