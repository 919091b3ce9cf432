"""The module through which `trust_remote_code=True` imports the installed package, instead of a copy of its source."""

import os
from pathlib import Path

REMOTE_CODE_NAME = "hf_tse_auto.py"
_DEFAULT_CLASSES = ("TSEConfig", "TSEForExtraction", "TSEProcessor")
_HEADER = f'''"""Lets transformers find the classes of this model. They come with the hf_tse package."""

from hf_tse import {", ".join(_DEFAULT_CLASSES)}  # noqa: F401
'''


def build_auto_map(classes: dict[str, type]) -> dict[str, str]:
    """Map Auto class names to classes in the remote code module. Empty if another process could not import them."""
    if any(cls.__module__ == "__main__" or cls.__qualname__ != cls.__name__ for cls in classes.values()):
        return {}
    return {auto_class: f"{Path(REMOTE_CODE_NAME).stem}.{cls.__name__}" for auto_class, cls in classes.items()}


def write_remote_code(directory: str | os.PathLike, classes: dict[str, type]) -> None:
    lines = [_HEADER]
    for cls in classes.values() if build_auto_map(classes) else ():
        # Top-level names are stable across releases; submodule paths are not.
        module = "hf_tse" if cls.__module__.startswith("hf_tse.") else cls.__module__
        if module != "hf_tse" or cls.__name__ not in _DEFAULT_CLASSES:
            lines.append(f"from {module} import {cls.__name__}  # noqa: F401\n")
    Path(directory, REMOTE_CODE_NAME).write_text("".join(lines), encoding="utf-8")
