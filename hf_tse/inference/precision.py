"""Runs the separator at a reduced precision. Cues stay in float32, so an encoded enrollment fits every precision."""

from copy import deepcopy
from itertools import chain

import torch

from ..errors import InputError, check_names
from ..kernels import HAS_X86_ONEDNN
from ..kernels.quantization import convert_to_int8
from ..modeling_tse import TSEForExtraction

_HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = ("float32", "int8", *_HALF_DTYPES)


def convert_precision(model: TSEForExtraction, precision: str) -> TSEForExtraction:
    """Return a model for inference at `precision` that shares the weights of `model`, which is not modified."""
    check_names([precision], PRECISIONS, "precision")
    if precision == "float32":
        return model
    _check_support(model, precision)
    converted = deepcopy(model, {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())})
    if precision == "int8":
        convert_to_int8(converted.separator)
    else:
        autocast = torch.autocast(model.device.type, _HALF_DTYPES[precision])
        converted.separator.forward = autocast(converted.separator.forward)  # type: ignore[method-assign]
    return converted


def _check_support(model: TSEForExtraction, precision: str) -> None:
    is_on_cpu = model.device.type == "cpu"
    if model.dtype != torch.float32:
        raise InputError(f"The precision {precision!r} needs a model loaded in float32, but this is in {model.dtype}.")
    if precision in _HALF_DTYPES and is_on_cpu:
        raise InputError(f"The precision {precision!r} is for GPUs, and the model is on the CPU. There, use 'int8'.")
    if precision == "int8" and not is_on_cpu:
        raise InputError(
            f"The precision 'int8' is for CPUs, and the model is on {model.device}. "
            "Use 'bf16' or 'fp16' there, or choose the device 'cpu'."
        )
    if precision == "int8" and not HAS_X86_ONEDNN:
        raise InputError("The precision 'int8' needs an x86 CPU with AVX2, and a torch with oneDNN. Use 'float32'.")
