"""Faster implementations of torch layers for x86 CPUs, with the same weights and results.

They use oneDNN, whose matmuls are faster than MKL's on AMD CPUs, and process cache-sized slices, one per core. Other
devices and exported graphs use torch's reference implementations.
"""

from .convolution import patch_convolution
from .dispatch import HAS_BF16, HAS_X86_ONEDNN, can_use_cpu_kernels, can_use_onednn, plain_layers
from .lstm import LSTMState, SlicedLSTM
from .matmul import Pointwise, PointwiseConv, attention, linear, tanh
from .parallel import map_frames, parallel_map

__all__ = [
    "HAS_BF16",
    "HAS_X86_ONEDNN",
    "LSTMState",
    "Pointwise",
    "PointwiseConv",
    "SlicedLSTM",
    "attention",
    "can_use_cpu_kernels",
    "can_use_onednn",
    "linear",
    "map_frames",
    "parallel_map",
    "patch_convolution",
    "plain_layers",
    "tanh",
]
