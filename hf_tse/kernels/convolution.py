"""A 3×3 convolution over (batch, frames, patches, features), padded over patches and dilated over frames."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .dispatch import has_slow_weight_gradient


def patch_convolution(patches: Tensor, weight: Tensor, bias: Tensor, dilation: int) -> Tensor:
    """`weight` is (out, 9 * in), ordered by frame, patch and input. The output is shorter by `2 * dilation` frames."""
    if has_slow_weight_gradient(patches, weight):
        return _MatmulWeightGradient.apply(patches, weight, bias, dilation)
    return _convolve(patches, weight.unflatten(1, (3, 3, -1)), bias, dilation)


def _convolve(patches: Tensor, kernel: Tensor, bias: Tensor | None, dilation: int, padding: int = 0) -> Tensor:
    image, kernel = patches.permute(0, 3, 1, 2), kernel.permute(0, 3, 1, 2)
    return F.conv2d(image, kernel, bias, padding=(padding, 1), dilation=(dilation, 1)).permute(0, 2, 3, 1)


class _MatmulWeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, patches: Tensor, weight: Tensor, bias: Tensor, dilation: int) -> Tensor:
        kernel = weight.unflatten(1, (3, 3, -1))
        ctx.save_for_backward(patches, kernel)
        ctx.dilation = dilation
        return _convolve(patches, kernel, bias, dilation)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        (patches, kernel), dilation, frames = ctx.saved_tensors, ctx.dilation, gradient.shape[1]
        input_gradient = _convolve(gradient, kernel.flip(1, 2).transpose(0, 3), None, dilation, 2 * dilation)
        weight_gradient = kernel.new_zeros(3, 3 * kernel.shape[3], len(kernel))
        # Sample by sample, so that the copies stay in the cache.
        for sample, output_gradient in zip(patches, gradient.flatten(1, 2), strict=True):
            neighbors = F.pad(sample, (0, 0, 1, 1)).unfold(1, 3, 1).mT.flatten(2).contiguous()
            for index, tap_gradient in enumerate(weight_gradient):
                tap_gradient.addmm_(neighbors.narrow(0, index * dilation, frames).flatten(0, 1).T, output_gradient)
        return input_gradient, weight_gradient.flatten(0, 1).T, gradient.sum((0, 1, 2)), None
