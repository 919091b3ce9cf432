"""ONNX export of models that take an enrollment."""

import os
import sys
from copy import deepcopy
from importlib.util import find_spec
from numbers import Real

import torch

from ..errors import InputError, import_extra
from ..inference.chunking import get_streaming_error
from ..modeling_tse import TSEForExtraction
from ..utils.files import InputFiles, check_output_directory, write_directory_atomically
from .graphs import SPEAKER_CUE

__all__ = ["export_onnx"]

_DEFAULT_CHUNK_SECONDS = 0.016
_MAX_CHUNK_SECONDS = 10


def export_onnx(
    model: TSEForExtraction, out: str | os.PathLike, chunk_seconds: float | None = None
) -> dict[str, float]:
    """Write and verify `enroll.onnx`, `extract.onnx` and, for a causal model, `stream.onnx`, atomically.

    Args:
        model: It is not modified. The graphs compute in float32 and have no cue but the enrollment.
        out: A new or empty directory.
        chunk_seconds: The duration of one streaming step, rounded up to whole frames. By default 0.016.

    Returns:
        For each file that outputs audio, its lowest SNR against `model` in dB, at lengths that were not traced.
    """
    if not isinstance(model, TSEForExtraction):
        raise InputError(f"Only a full extraction model can be exported, not a {type(model).__name__}.")
    if SPEAKER_CUE not in model.config.cues:
        raise InputError(
            "This model cannot be exported: only models that take an `enrollment` can, and its cues are "
            f"{', '.join(model.config.cues)}."
        )
    if chunk_seconds is None:
        chunk_seconds = _DEFAULT_CHUNK_SECONDS
    elif reason := get_streaming_error(model.config):
        raise InputError(f"`chunk_seconds` applies to a stream, and this model cannot stream: {reason}.")
    if not isinstance(chunk_seconds, Real) or not 0 < chunk_seconds <= _MAX_CHUNK_SECONDS:
        raise InputError(
            f"`chunk_seconds` must be more than 0 and at most {_MAX_CHUNK_SECONDS} s, got {chunk_seconds!r}."
        )
    InputFiles(model.name_or_path or None).check_output(out)
    check_output_directory(out)
    _check_dependencies()

    from .writing import write_graphs

    chunk_size = max(round(chunk_seconds * model.config.sampling_rate), 1)
    with write_directory_atomically(out) as directory:
        return write_graphs(directory, deepcopy(model).to("cpu", torch.float32).eval(), chunk_size)


def _check_dependencies() -> None:
    # Installing the extra would not help here: its environment marker omits onnxruntime.
    if sys.version_info >= (3, 15) and find_spec("onnxruntime") is None:
        raise ModuleNotFoundError(
            "ONNX export needs onnxruntime, which has no build for Python 3.15 yet. "
            "Export from Python 3.14, with the `onnx` extra."
        )
    for module in ("onnx", "onnx_ir", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx")
