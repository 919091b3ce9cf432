"""Linear layers, tanh and attention. The functions mirror those of `torch.nn.functional`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .dispatch import can_use_onednn, has_slow_weight_gradient
from .parallel import concatenate, parallel_map, split_evenly

_MIN_MULTIPLICATIONS = 2**24
_SLICE_QUERIES = 1024
# Dilation has no effect on a 1×1 kernel, but without it torch falls back to MKL on one thread.
_ONEDNN_DILATION = 2


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    use_onednn = can_use_onednn(input) and input.numel() * len(weight) >= _MIN_MULTIPLICATIONS
    if not use_onednn or has_slow_weight_gradient(input, weight):
        return F.linear(input, weight, bias)
    image = input.reshape(1, 1, -1, input.shape[-1]).movedim(-1, 1)
    output = F.conv2d(image, weight[..., None, None], bias, dilation=_ONEDNN_DILATION)
    return output.movedim(1, -1).reshape(*input.shape[:-1], len(weight))


def tanh(input: Tensor) -> Tensor:
    """Computed through the sigmoid, which is much faster than MKL's tanh on AMD CPUs."""
    if input.requires_grad or not can_use_onednn(input):
        return input.tanh()
    return (2 * input).sigmoid_().mul_(2).sub_(1)


def attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Inputs are (batch, heads, steps, head_dim). `mask`, (batch, key steps), is False on padding."""
    # torch's kernel saves no scores for the backward pass, which matters unless the values are even larger.
    if (
        mask is not None
        or not can_use_onednn(queries[0, 0])
        or (queries.requires_grad and values.shape[-1] < values.shape[-2])
    ):
        return F.scaled_dot_product_attention(queries, keys, values, None if mask is None else mask[:, None, None])
    heads = parallel_map(_attend_one_head, *(tensor.flatten(0, 1) for tensor in (queries, keys, values)))
    return torch.stack(heads).unflatten(0, queries.shape[:2])


def _attend_one_head(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    keys, values = keys * keys.shape[-1] ** -0.5, values.T.contiguous()
    slices = split_evenly(queries, math.ceil(len(queries) / _SLICE_QUERIES))
    return concatenate([linear(linear(rows, keys).softmax(-1), values) for rows in slices], 0)


class Pointwise(nn.Linear):
    """`nn.Linear` through `linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class PointwiseConv(nn.Conv1d):
    """A 1×1 convolution of (batch, channels, frames) through oneDNN."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 1, dilation=_ONEDNN_DILATION)
