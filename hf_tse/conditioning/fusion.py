"""Merges an aligned feature into hidden states. Both broadcast as (batch, bands, frames, features)."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ..kernels import Pointwise, linear
from ..layers import ZeroLinear


class Add(nn.Module):
    def __init__(self, feature_size: int, hidden_size: int) -> None:
        super().__init__()
        self.projection = Pointwise(feature_size, hidden_size)

    def forward(self, hidden: Tensor, feature: Tensor) -> Tensor:
        return hidden + self.projection(feature)


class AddProjected(nn.Module):
    """`add` for a map, which its alignment has already projected."""

    def forward(self, hidden: Tensor, feature: Tensor) -> Tensor:
        return hidden + feature


class Multiply(nn.Module):
    def __init__(self, feature_size: int, hidden_size: int) -> None:
        super().__init__()
        self.projection = Pointwise(feature_size, hidden_size)

    def forward(self, hidden: Tensor, feature: Tensor) -> Tensor:
        return hidden * self.projection(feature)


class Concat(nn.Module):
    """Projects the concatenation of both inputs, in two terms so that the feature is not repeated over bands."""

    def __init__(self, feature_size: int, hidden_size: int) -> None:
        super().__init__()
        self.input_sizes = [hidden_size, feature_size]
        self.projection = Pointwise(hidden_size + feature_size, hidden_size)

    def forward(self, hidden: Tensor, feature: Tensor) -> Tensor:
        hidden_weight, feature_weight = self.projection.weight.split(self.input_sizes, 1)
        return linear(hidden, hidden_weight) + linear(feature, feature_weight, self.projection.bias)


class FiLM(nn.Module):
    """Feature-wise linear modulation: `hidden * (1 + gain) + shift`."""

    def __init__(self, feature_size: int, hidden_size: int) -> None:
        super().__init__()
        self.projection = ZeroLinear(feature_size, 2 * hidden_size)

    def forward(self, hidden: Tensor, feature: Tensor) -> Tensor:
        return self.bind_feature(feature)(hidden)

    def bind_feature(self, feature: Tensor) -> Callable[[Tensor], Tensor]:
        """Return the modulation as a function of the hidden states."""
        gain, shift = self.projection(feature).chunk(2, -1)
        return partial(torch.addcmul, shift, 1 + gain)


class Stack(nn.Module):
    """Appends a map to the channels of the spectrum."""

    def forward(self, hidden: Tensor, feature: Tensor) -> Tensor:
        return torch.cat([hidden, feature], -1)


class Replace(nn.Module):
    """Replaces the spectrum with a map."""

    def forward(self, hidden: Tensor, feature: Tensor) -> Tensor:
        return feature


FUSIONS = {"add": Add, "concat": Concat, "film": FiLM, "multiply": Multiply}
SPECTRUM_FUSIONS = {"replace": Replace, "stack": Stack}
"""These change the number of spectrum channels, so their cue cannot be absent."""
