"""An LSTM that processes groups of sequences, in slices of their steps."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .dispatch import HAS_BF16, HAS_X86_ONEDNN, can_use_onednn
from .matmul import linear
from .parallel import concatenate, get_available_threads, parallel_map, split_evenly

LSTMState = tuple[Tensor, Tensor]
Projection = Callable[[Tensor], Tensor]

_MAX_GROUP_SIZE = 128
_SLICE_ROWS = 2048
_ONEDNN_LSTM_MODE = 2


class SlicedLSTM(nn.LSTM):
    """A single-layer LSTM that projects each slice of its output immediately, so the full output is never stored.

    Attributes:
        has_few_sequences: Whether a recording yields only a few dozen sequences, so that each step is cheap.
    """

    has_few_sequences = False
    # With fewer sequences, each step is limited by the memory bandwidth for its weights.
    _min_group_size = 16

    def __init__(self, input_size: int, hidden_size: int, bidirectional: bool) -> None:
        super().__init__(input_size, hidden_size, bidirectional=bidirectional)

    def map_groups(
        self,
        layer: Callable[[Tensor, LSTMState | None], tuple[Tensor, LSTMState]],
        rows: Tensor,
        state: LSTMState | None,
    ) -> tuple[Tensor, LSTMState]:
        """Apply `layer`, which wraps this LSTM, to cache-sized groups of `rows`, (sequences, steps, features)."""
        if not can_use_onednn(rows):
            return layer(rows, state)
        count = self._count_groups(len(rows))
        states = (
            [None] * count if state is None else zip(*(split_evenly(tensor, count, 1) for tensor in state), strict=True)
        )
        outputs, last_state = zip(*parallel_map(layer, split_evenly(rows, count), states), strict=True)
        hidden, cell = (concatenate(tensors, 1) for tensors in zip(*last_state, strict=True))
        return concatenate(outputs, 0), (hidden, cell)

    def forward_projected(
        self, inputs: Tensor, weight: Tensor, state: LSTMState | None = None
    ) -> tuple[Tensor, LSTMState]:
        """Return `linear(output, weight)` and the final state, for `inputs` of shape (steps, sequences, features)."""
        if not self._uses_slices(inputs):
            output, last_state = self._run_reference(inputs, state)
            return linear(output, weight), last_state
        projections = self._get_projections(weight)
        if state is None:
            state = (inputs.new_zeros(len(projections), inputs.shape[1], self.hidden_size),) * 2
        count = math.ceil(len(inputs) / max(_SLICE_ROWS // inputs.shape[1], 1))
        slices = [tensor.contiguous() for tensor in split_evenly(inputs, count)]
        run = partial(self._project_direction, slices)
        # Waking a thread would take longer than a stream's chunk does.
        map_directions = parallel_map if can_use_onednn(inputs) else map
        projected, hidden, cell = zip(*map_directions(run, range(len(projections)), projections, *state), strict=True)
        return sum(projected[1:], projected[0]), (torch.stack(hidden), torch.stack(cell))

    def _run_reference(self, inputs: Tensor, state: LSTMState | None) -> tuple[Tensor, LSTMState]:
        # torch would ask oneDNN for a bf16 LSTM even on a CPU for which it has none.
        if inputs.is_cpu and HAS_X86_ONEDNN and not HAS_BF16 and torch.is_autocast_enabled("cpu"):
            with torch.autocast("cpu", enabled=False):
                return self(inputs.float(), state and (state[0].float(), state[1].float()))
        return self(inputs, state)

    def _count_groups(self, sequences: int) -> int:
        count, threads = math.ceil(sequences / _MAX_GROUP_SIZE), get_available_threads()
        # The directions already occupy that many threads.
        if count == 1 and threads <= 1 + self.bidirectional:
            return 1
        return max(min(math.ceil(count / threads) * threads, sequences // self._min_group_size), count)

    def _project_direction(
        self, slices: list[Tensor], direction: int, project: Projection, hidden: Tensor, cell: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        order = slice(None, None, -1 if direction else 1)
        state, projected = (hidden.contiguous(), cell.contiguous()), []
        for inputs in slices[order]:
            output, state = self._run_slice(inputs, state, direction)
            projected.append(project(output))
        return concatenate(projected[order], 0), *state

    def _uses_slices(self, inputs: Tensor) -> bool:
        return can_use_onednn(inputs)

    def _get_projections(self, weight: Tensor) -> list[Projection]:
        """Return the projection of `_run_slice`'s output for each direction."""
        return [partial(linear, weight=tensor.contiguous()) for tensor in weight.split(self.hidden_size, 1)]

    def _get_weights(self, direction: int) -> list[Tensor]:
        suffix = "_l0_reverse" if direction else "_l0"
        return [getattr(self, name + suffix) for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]

    def _run_slice(self, inputs: Tensor, state: LSTMState, direction: int) -> tuple[Tensor, LSTMState]:
        output, hidden, cell = _RecomputedLSTM.apply(bool(direction), inputs, *self._get_weights(direction), *state)
        return output, (hidden, cell)


def run_onednn_lstm(reverse: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Map (inputs, four weights, hidden, cell) to (output, hidden, cell) for one direction.

    `nn.LSTM` calls this operator too, but offers neither a reverse-only pass nor bfloat16 with a float32 cell.
    """
    return torch.ops.aten.mkldnn_rnn_layer(
        *tensors,
        reverse=reverse,
        batch_sizes=[],
        mode=_ONEDNN_LSTM_MODE,
        hidden_size=tensors[-1].shape[-1],
        num_layers=1,
        has_biases=True,
        bidirectional=False,
        batch_first=False,
        train=torch.is_grad_enabled(),
    )[:3]


class _RecomputedLSTM(torch.autograd.Function):
    """Recomputes the gates in the backward pass. On a CPU, that costs about as much as allocating them."""

    @staticmethod
    def forward(ctx: Any, reverse: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.reverse = reverse
        ctx.save_for_backward(*tensors)
        return run_onednn_lstm(reverse, *tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        tensors = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with torch.enable_grad():
            return None, *torch.autograd.grad(run_onednn_lstm(ctx.reverse, *tensors), tensors, gradients)
