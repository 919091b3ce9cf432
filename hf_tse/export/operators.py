"""Replacements for torch operators that export at any length, substituted while the unmodified model is traced."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .complex_pair import ComplexPair


def _to_constant(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array, np.float32))


def _make_window(function: Callable, size: int, periodic: bool = True, **_: Any) -> Tensor:
    return _to_constant(function(size + periodic)[:size])


def _rfft(frames: Tensor, n: int) -> ComplexPair:
    """As a matmul: onnxruntime's DFT is slow unless its size is a power of two, and other runtimes have none."""
    basis = np.fft.rfft(np.eye(frames.shape[-1]), n)
    return ComplexPair(frames @ _to_constant(basis.real), frames @ _to_constant(basis.imag))


def _irfft(spectrum: ComplexPair, n: int) -> Tensor:
    bins = np.eye(n // 2 + 1)
    return spectrum.real @ _to_constant(np.fft.irfft(bins, n)) + spectrum.imag @ _to_constant(
        np.fft.irfft(1j * bins, n)
    )


def _stft(waveform: Tensor, n_fft: int, *, hop_length: int, window: Tensor, **options: Any) -> ComplexPair:
    if not options["center"] or options["normalized"]:
        raise NotImplementedError("only a centered STFT without normalization can be exported")
    padded = F.pad(waveform, (n_fft // 2, n_fft // 2), options["pad_mode"])
    return _rfft(padded.unfold(-1, n_fft, hop_length) * window, n_fft).mT


def _lstm(
    sequence: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layer_count: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Emit ONNX's LSTM operator directly. By default torch first traces a loop, which takes far longer."""
    directions, _, hidden_size = state[0].shape
    if layer_count > 1 or len(weights) != 4 * directions:
        raise NotImplementedError("only an LSTM of one layer, with biases and no projection, can be exported")
    gate_order = torch.from_numpy(np.arange(4 * hidden_size).reshape(4, -1)[[0, 3, 1, 2]].ravel())
    stacked = (torch.stack(list(weights[offset::4])) for offset in range(4))
    weight_ih, weight_hh, *biases = (tensor.index_select(1, gate_order) for tensor in stacked)
    sequence = sequence.transpose(0, 1) if batch_first else sequence
    output, hidden, cell = torch.onnx.ops.symbolic_multi_out(
        "LSTM",
        [sequence, weight_ih, weight_hh, torch.cat(biases, 1), None, *state],
        {"hidden_size": hidden_size, "direction": "bidirectional" if bidirectional else "forward"},
        dtypes=[sequence.dtype] * 3,
        shapes=[(sequence.shape[0], *state[0].shape), state[0].shape, state[0].shape],
    )
    return output.permute((2, 0, 1, 3) if batch_first else (0, 2, 1, 3)).flatten(2), hidden, cell


def _avg_pool2d(image: Tensor, kernel: Sequence[int]) -> Tensor:
    """ONNX's pooling needs a fixed kernel size, but DPCCN's shrinks for a short input."""
    for axis, size in zip((2, 3), kernel, strict=True):
        windows = torch.arange(image.shape[axis] // size)[:, None] * size + torch.arange(size)
        image = image[(slice(None),) * axis + (windows,)].mean(axis + 1)
    return image


def _standardize(values: Tensor, axis_count: int, eps: float) -> Tensor:
    """Over the last `axis_count` axes. onnxruntime's norms sum in float32, which is inexact for minutes of audio."""

    def compute_mean(terms: Tensor) -> Tensor:
        return terms.mean(-1, keepdim=True).double().mean(tuple(range(-axis_count, 0)), keepdim=True).float()

    centered = values - compute_mean(values)
    return centered * (compute_mean(centered * centered) + eps).rsqrt()


def _layer_norm(values: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    if len(shape) == 1 or weight is not None:
        return F.layer_norm(values, shape, weight, bias, eps)
    return _standardize(values, len(shape), eps)


def _group_norm(image: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    normed = _standardize(image.unflatten(1, (groups, -1)), image.ndim - 1, eps).flatten(1, 2)
    channel_shape = (-1,) + (1,) * (image.ndim - 2)
    normed = normed if weight is None else normed * weight.view(channel_shape)
    return normed if bias is None else normed + bias.view(channel_shape)


_REPLACEMENTS: dict[Callable, Callable] = {
    torch.complex: ComplexPair,
    torch.fft.irfft: _irfft,
    torch.fft.rfft: _rfft,
    torch.hamming_window: partial(_make_window, np.hamming),
    torch.hann_window: partial(_make_window, np.hanning),
    torch.stft: _stft,
    F.avg_pool2d: _avg_pool2d,
    F.group_norm: _group_norm,
    F.layer_norm: _layer_norm,
}


class ExportableOperators(TorchFunctionMode):
    """Substitutes the functions above for torch's operators."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        # ONNX's LSTM computes nothing outside an export.
        replacement = _lstm if func is torch.lstm and torch.compiler.is_exporting() else _REPLACEMENTS.get(func, func)
        return replacement(*args, **(kwargs or {}))
