"""Converters for other toolkits' checkpoints. Each toolkit has a module with `convert(src, out)`."""

import os
from collections.abc import Callable
from pathlib import Path

from ..core import BaseModel
from ..errors import InputError
from ..utils.files import InputFiles, as_path, check_output_directory, write_directory_atomically


def run_conversion(import_model: Callable[[Path], BaseModel], src: str | os.PathLike, out: str | os.PathLike) -> Path:
    """Save `import_model(src)` atomically to the new or empty directory `out`, and return its path."""
    src, out = as_path(src), as_path(out)
    InputFiles(src).check_output(out)
    check_output_directory(out)
    if not src.exists():
        raise InputError(f"{str(src)!r} does not exist.")
    model = import_model(src)
    with write_directory_atomically(out) as directory:
        model.save_pretrained(directory)
    return out
