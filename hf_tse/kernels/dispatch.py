"""Decides where the custom kernels apply."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

HAS_X86_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
_HAS_ONLY_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
HAS_BF16 = bool(HAS_X86_ONEDNN and not _HAS_ONLY_AVX2 and torch.cpu.get_capabilities().get("avx512_bf16"))
# Below this, packing the weights and building a kernel for a new shape costs more than it saves.
_MIN_ROWS = 256

_is_disabled = False


@contextmanager
def plain_layers() -> Iterator[None]:
    """Disable the custom kernels in the entire process, for a baseline."""
    global _is_disabled
    was_disabled, _is_disabled = _is_disabled, True
    try:
        yield
    finally:
        _is_disabled = was_disabled


def can_use_cpu_kernels(hidden: Tensor) -> bool:
    """Return whether `hidden` is a float32 CPU tensor outside autocast, export and `plain_layers`."""
    disabled = _is_disabled or torch.jit.is_tracing() or torch.compiler.is_compiling()
    return not disabled and hidden.is_cpu and hidden.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def can_use_onednn(rows: Tensor) -> bool:
    """Return whether oneDNN is available for `rows`, (..., features), and they are numerous enough to benefit."""
    # An exported graph must not depend on the size. The size is checked next, since a stream's chunks fail on it.
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or rows.numel() < _MIN_ROWS * rows.shape[-1]:
        return False
    return HAS_X86_ONEDNN and can_use_cpu_kernels(rows) and bool(torch.backends.mkldnn.enabled)


def has_slow_weight_gradient(rows: Tensor, weight: Tensor) -> bool:
    """Without AVX-512, oneDNN computes a convolution's weight gradient more slowly than a matmul does."""
    return _HAS_ONLY_AVX2 and weight.requires_grad and torch.is_grad_enabled() and can_use_onednn(rows)
