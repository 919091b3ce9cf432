"""Complex tensors as pairs of real ones. ONNX has no complex arithmetic, and torch's exporter lowers only some."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_COMPONENTWISE = ("clone", "contiguous", "detach", "flatten", "narrow", "permute", "reshape", "transpose", "unflatten")


@dataclass(frozen=True, eq=False)
class ComplexPair:
    """Replaces a complex tensor during tracing. It implements only the operations that models use."""

    real: Tensor
    imag: Tensor

    def map_parts(self, function: Callable[[Tensor], Tensor]) -> ComplexPair:
        return ComplexPair(function(self.real), function(self.imag))

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "device"):
            return getattr(self.real, name)
        if name in _COMPONENTWISE:
            return lambda *args, **kwargs: self.map_parts(lambda part: getattr(part, name)(*args, **kwargs))
        raise AttributeError(f"`{name}` of a complex tensor has no ONNX equivalent")

    def __getitem__(self, index: Any) -> ComplexPair:
        return self.map_parts(lambda part: part[index])

    @property
    def mT(self) -> ComplexPair:
        return self.transpose(-1, -2)

    def conj(self) -> ComplexPair:
        return ComplexPair(self.real, -self.imag)

    def abs(self) -> Tensor:
        return (self.real.square() + self.imag.square()).sqrt()

    def __add__(self, other: ComplexPair) -> ComplexPair:
        return ComplexPair(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: ComplexPair) -> ComplexPair:
        return ComplexPair(self.real - other.real, self.imag - other.imag)

    def __rsub__(self, other: float) -> ComplexPair:
        return ComplexPair(other - self.real, -self.imag)

    def __mul__(self, other: ComplexPair | Tensor | float) -> ComplexPair:
        if not isinstance(other, ComplexPair):
            return self.map_parts(lambda part: part * other)
        return ComplexPair(
            self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real
        )

    __rmul__ = __mul__

    def __truediv__(self, other: Tensor | float) -> ComplexPair:
        return self.map_parts(lambda part: part / other)

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        first, other_args, kwargs = args[0], args[1:], kwargs or {}
        if func is torch.view_as_real:
            return torch.stack([first.real, first.imag], -1)
        if func is F.pad:
            return first.map_parts(lambda part: func(part, *other_args, **kwargs))
        if func is torch.cat:
            parts = [pair.real for pair in first], [pair.imag for pair in first]
            return ComplexPair(*(func(part, *other_args, **kwargs) for part in parts))
        if func is Tensor.mul:
            return other_args[0] * first
        raise NotImplementedError(f"`{func.__name__}` of a complex tensor has no ONNX equivalent")
