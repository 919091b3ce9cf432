"""Inference layers with int8 matmuls, for x86 CPUs.

Each row of activations has its own scale, so a result does not depend on the batch or on a stream's chunk magnitudes.
torch has no public API for oneDNN's int8 matmul, so the package bounds the torch version.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .dispatch import HAS_BF16
from .lstm import LSTMState, Projection, SlicedLSTM, run_onednn_lstm
from .matmul import Pointwise

_INT8_MAX = 127
_ZERO_POINT = 128
# Adding it rounds a float32 to an integer and leaves that in the lowest byte, which is faster than a cast.
_ROUNDING_BIAS = torch.tensor(2.0**23 + _ZERO_POINT)
_HALF = torch.tensor(0.5)
_MIN_SCALE = 1e-30
# In a smaller layer, quantizing the input costs as much as the int8 matmul saves.
_MIN_WEIGHT_COUNT = 2**16
# The gates of this many rows stay in the cache until they are used.
_GATE_BLOCK_ROWS = 512
# Groups of positional arguments of `qlinear_pointwise`.
_FLOAT32_OUTPUT = 1.0, 0, torch.float32
_ACCUMULATE = 1.0, 0, "sum", 1.0
_NO_ACTIVATION = "none", (), ""


class Int8Matrix:
    """The weight of a linear layer, quantized to integers up to `max_value` with one scale per output."""

    def __init__(self, weight: Tensor, max_value: int | None = None) -> None:
        max_value = max_value or _get_max_weight()
        scales = (weight.abs().amax(1) / max_value).clamp(min=_MIN_SCALE)
        packed = torch.ops.onednn.qlinear_prepack((weight / scales[:, None]).round().to(torch.int8), None)
        self._weights = packed, scales, torch.zeros(len(weight), dtype=torch.long)

    def matmul(self, rows: Tensor, scale: float = 1 / _INT8_MAX) -> Tensor:
        """Multiply uint8 `rows`. With the default `scale`, they represent values in [-1, 1]."""
        return torch.ops.onednn.qlinear_pointwise.default(
            rows, scale, _ZERO_POINT, *self._weights, None, *_FLOAT32_OUTPUT, *_NO_ACTIVATION
        )

    def matmul_scaled(self, rows: Tensor, scales: Tensor, bias: Tensor) -> Tensor:
        """Multiply the result of `quantize_rows`, and add `bias`."""
        output = self.matmul(rows, 1.0)
        return torch.addcmul(bias, output, scales, out=output)

    def addmm_(self, total: Tensor, rows: Tensor) -> Tensor:
        """Multiply uint8 `rows` that represent values in [-1, 1], and add the result to `total` in place."""
        return torch.ops.onednn.qlinear_pointwise.binary(
            rows,
            1 / _INT8_MAX,
            _ZERO_POINT,
            *self._weights,
            total,
            None,
            *_FLOAT32_OUTPUT,
            *_ACCUMULATE,
            *_NO_ACTIVATION,
        )


def quantize_rows(rows: Tensor, min_scale: float = _MIN_SCALE) -> tuple[Tensor, Tensor]:
    """Return `rows`, (rows, features), as uint8, and the scale of each row."""
    magnitudes = rows.abs()
    scales = magnitudes.amax(-1, keepdim=True).div_(_INT8_MAX).clamp_(min=min_scale)
    return torch.addcdiv(_ROUNDING_BIAS, rows, scales, out=magnitudes).view(torch.int32).to(torch.uint8), scales


@cache
def _get_max_weight() -> int:
    """Without VNNI instructions, pairs of products are summed in 16 bits, which only halved weights cannot overflow."""
    ones = torch.ones(64, 64)
    total = Int8Matrix(ones, _INT8_MAX).matmul_scaled(*quantize_rows(ones), torch.zeros(64))
    return _INT8_MAX if torch.allclose(total, ones @ ones) else _INT8_MAX // 2


class Int8Linear(nn.Module):
    def __init__(self, layer: Pointwise) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self._matrix = Int8Matrix(layer.weight)

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, input.shape[-1]).contiguous()
        return self._matrix.matmul_scaled(*quantize_rows(rows), self.bias).view(*input.shape[:-1], -1)


class _QuantizedLSTM(SlicedLSTM):
    """Has no float32 weights, and therefore no reference implementation to fall back to."""

    def __init__(self, lstm: SlicedLSTM) -> None:
        with torch.device("meta"):
            super().__init__(lstm.input_size, lstm.hidden_size, lstm.bidirectional)
        self._quantized_projections: list[Projection] = []

    def _uses_slices(self, inputs: Tensor) -> bool:
        return True

    def _get_projections(self, weight: Tensor) -> list[Projection]:
        """Cached, since a layer always passes the same `weight`."""
        if not self._quantized_projections:
            self._quantized_projections = [
                self._quantize_projection(tensor) for tensor in weight.split(self.hidden_size, 1)
            ]
        return self._quantized_projections

    def _quantize_projection(self, weight: Tensor) -> Projection:
        raise NotImplementedError


class Bf16LSTM(_QuantizedLSTM):
    """For few sequences, where the per-step overhead of `Int8LSTM` exceeds its savings. The cell stays in float32."""

    def __init__(self, lstm: SlicedLSTM) -> None:
        super().__init__(lstm)
        self._directions = [
            [weight.bfloat16() if weight.ndim == 2 else weight.detach() for weight in lstm._get_weights(direction)]
            for direction in range(1 + lstm.bidirectional)
        ]

    def _quantize_projection(self, weight: Tensor) -> Projection:
        quantized = weight.bfloat16()
        return lambda output: F.linear(output, quantized).float()

    def _run_slice(self, inputs: Tensor, state: LSTMState, direction: int) -> tuple[Tensor, LSTMState]:
        weights = self._directions[direction]
        output, hidden, cell = run_onednn_lstm(
            bool(direction), inputs.bfloat16(), *weights, state[0].bfloat16(), state[1]
        )
        return output, (hidden.float(), cell)


class Int8LSTM(_QuantizedLSTM):
    """The gates and the cell stay in float32."""

    # With fewer sequences, threads mostly contend for the GIL.
    _min_group_size = 32

    def __init__(self, lstm: SlicedLSTM) -> None:
        super().__init__(lstm)
        # One sigmoid serves all four gates, since tanh(x) = 2 sigmoid(2x) - 1.
        gains = torch.tensor([1.0, 1, 2, 1]).repeat_interleave(lstm.hidden_size)
        self._directions: list[tuple[Int8Matrix, Int8Matrix, Tensor]] = []
        for direction in range(1 + lstm.bidirectional):
            input_weight, hidden_weight, *biases = lstm._get_weights(direction)
            first, second = (Int8Matrix(weight * gains[:, None]) for weight in (input_weight, hidden_weight))
            self._directions.append((first, second, sum(biases) * gains))

    def _quantize_projection(self, weight: Tensor) -> Projection:
        return Int8Matrix(weight).matmul

    def _run_slice(self, inputs: Tensor, state: LSTMState, direction: int) -> tuple[Tensor, LSTMState]:
        """The output is uint8."""
        input_weight, hidden_weight, bias = self._directions[direction]
        steps, sequences, _ = inputs.shape
        outputs = inputs.new_empty(steps, sequences, self.hidden_size, dtype=torch.uint8)
        block_steps = max(_GATE_BLOCK_ROWS // sequences, 1)
        quantized = (tensor.split(block_steps * sequences) for tensor in quantize_rows(inputs.flatten(0, 1)))
        order = slice(None, None, -1 if direction else 1)
        hidden, twice_cell = state[0], 2 * state[1]
        buffer = torch.empty_like(twice_cell)
        buffer_bits = buffer.view(torch.int32)
        # Only an initial state from a cue can exceed 1.
        if hidden.abs().max() <= 1:
            hidden = torch.add(_ROUNDING_BIAS, hidden, alpha=_INT8_MAX).view(torch.int32).to(torch.uint8)
        for rows, scales, block_outputs in list(zip(*quantized, outputs.split(block_steps), strict=True))[order]:
            projected = input_weight.matmul_scaled(rows, scales, bias).view(len(block_outputs), sequences, -1)
            for gates, step_output in zip(projected.unbind()[order], block_outputs.unbind()[order], strict=True):
                if hidden.dtype == torch.uint8:
                    gates = hidden_weight.addmm_(gates, hidden)
                else:
                    gates = hidden_weight.matmul_scaled(*quantize_rows(hidden, 1 / _INT8_MAX), gates)
                input_gate, forget_gate, cell_gate, output_gate = gates.sigmoid_().chunk(4, 1)
                twice_cell.mul_(forget_gate).addcmul_(input_gate, cell_gate.sub_(_HALF), value=4)
                half_tanh = torch.sigmoid(twice_cell, out=buffer).sub_(_HALF)
                torch.addcmul(_ROUNDING_BIAS, output_gate, half_tanh, value=2 * _INT8_MAX, out=buffer)
                hidden = step_output.copy_(buffer_bits)
        return outputs, ((hidden.float() - _ZERO_POINT) / _INT8_MAX, twice_cell / 2)


@torch.no_grad()
def convert_to_int8(module: nn.Module) -> None:
    """Replace the LSTMs and large linear layers of `module` in place."""
    for name, child in module.named_children():
        if isinstance(child, SlicedLSTM):
            setattr(module, name, (Bf16LSTM if HAS_BF16 and child.has_few_sequences else Int8LSTM)(child))
        elif isinstance(child, Pointwise) and child.bias is not None and child.weight.numel() >= _MIN_WEIGHT_COUNT:
            setattr(module, name, Int8Linear(child))
        else:
            convert_to_int8(child)
