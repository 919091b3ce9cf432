"""Callbacks for exact resumption, failed steps and per-tensor gradient clipping."""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback, TrainerState, TrainingArguments, set_seed

from ..errors import InputError

logger = logging.getLogger(__name__)

MAX_CONSECUTIVE_SKIPS = 50


class ResumeCallback(TrainerCallback):
    """Makes a resumed run equal to an uninterrupted one. The trainer sets the attributes before training begins."""

    def __init__(self) -> None:
        self.dataset: Any = None
        self.next_epoch = 0
        self.hyperparameters: list[dict[str, Any]] = []

    def on_train_begin(
        self, args: Any, state: TrainerState, control: Any, optimizer: Any, lr_scheduler: Any, **_: Any
    ) -> None:
        """Keep the checkpoint's moments and progress, but restore this run's hyperparameters, which may differ."""
        if not state.global_step:
            return
        for group, hyperparameters in zip(optimizer.param_groups, self.hyperparameters, strict=False):
            group.update(hyperparameters)
        if isinstance(lr_scheduler, LambdaLR):
            lr_scheduler.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
            lr_scheduler.last_epoch -= 1
            lr_scheduler.step()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:
        # `Trainer` misses the dataset under DDP, and the sampler after resuming.
        for source in (self.dataset, train_dataloader):
            if hasattr(source, "set_epoch"):
                source.set_epoch(self.next_epoch)
        self.next_epoch += 1

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: Any, **_: Any) -> None:
        # Saving the RNG state is not enough: data loaders also consume it, and differently after resuming.
        set_seed(int(np.random.SeedSequence([args.seed, state.global_step, args.process_index]).generate_state(1)[0]))


class RollbackCallback(TrainerCallback):
    """Keeps a non-finite or failed step from changing the weights, the optimizer state and the batch statistics.

    Gradients are checked after they are averaged, so all processes skip the same steps.
    """

    def __init__(self) -> None:
        self.skipped_steps = 0
        self.reset()

    def reset(self) -> None:
        self._consecutive_skips = 0
        self._buffers: list[Tensor] = []
        self._last_started_step: int | None = None
        self._last_updated_step: int | None = None

    def on_step_begin(self, args: Any, state: TrainerState, control: Any, model: nn.Module, **_: Any) -> None:
        self._buffers = [buffer.clone() for buffer in model.buffers()]
        self._last_started_step = state.global_step

    def on_pre_optimizer_step(self, args: Any, state: TrainerState, control: Any, model: nn.Module, **_: Any) -> None:
        has_finite_gradients = _are_finite(parameter.grad for parameter in model.parameters())
        if not (has_finite_gradients and _are_finite(model.buffers())):
            self._restore_buffers(model)
        self._consecutive_skips = 0 if has_finite_gradients else self._consecutive_skips + 1
        if not has_finite_gradients:
            # Optimizers skip parameters without a gradient.
            model.zero_grad(set_to_none=True)
            self.skipped_steps += 1
            if state.is_world_process_zero:
                logger.warning(f"Step {state.global_step + 1} was skipped: its gradient is not finite.")
        if self._consecutive_skips >= MAX_CONSECUTIVE_SKIPS:
            raise InputError(
                f"The last {self._consecutive_skips} steps all had non-finite gradients, so training stopped. Try a "
                "lower `learning_rate`, or bf16 instead of fp16."
            )
        self._last_updated_step = state.global_step

    def roll_back(self, model: nn.Module, global_step: int) -> bool:
        """Undo an incomplete step. Return False if no step has completed, or if the optimizer failed in its update."""
        if self._last_updated_step in (None, global_step):
            return False
        if self._last_started_step == global_step:
            self._restore_buffers(model)
        return True

    def _restore_buffers(self, model: nn.Module) -> None:
        for buffer, saved in zip(model.buffers(), self._buffers, strict=True):
            buffer.copy_(saved)


class PerTensorClippingCallback(TrainerCallback):
    """Clips each parameter's gradient by its own norm. `Trainer` has already unscaled the gradients."""

    def __init__(self, max_norm: float) -> None:
        self.max_norm = max_norm

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: nn.Module, **_: Any) -> None:
        if gradients := [parameter.grad for parameter in model.parameters() if parameter.grad is not None]:
            norms = torch.stack(torch._foreach_norm(gradients))
            torch._foreach_mul_(gradients, (self.max_norm / (norms + 1e-6)).clamp(max=1).unbind())


def _are_finite(tensors: Iterable[Tensor | None]) -> bool:
    floats = [tensor for tensor in tensors if tensor is not None and tensor.is_floating_point()]
    return bool(torch.nn.utils.get_total_norm(floats).isfinite())
