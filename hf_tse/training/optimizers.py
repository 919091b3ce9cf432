"""Optimizers and a learning rate schedule that `Trainer` lacks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainingArguments

from ..kernels import HAS_BF16, linear

_MIN_MUON_DIMENSION = 32
_ADAMW_UPDATE_RMS = 0.2


class Float32Muon(torch.optim.Muon):
    """Muon with Nesterov momentum and AdamW's update RMS. torch's uses bfloat16, which many CPUs only emulate."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for matrix in group["params"]:
            if matrix.grad is None:
                continue
            momentum = self.state[matrix].setdefault("momentum_buffer", torch.zeros_like(matrix))
            momentum.lerp_(matrix.grad, 1 - group["momentum"])
            update = _orthogonalize(matrix.grad.lerp(momentum, group["momentum"]), group)
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.sub_(update, alpha=group["lr"] * _ADAMW_UPDATE_RMS * max(matrix.shape) ** 0.5)


def _orthogonalize(matrix: Tensor, group: dict[str, Any]) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize(matrix.T, group).T
    first, third, fifth = group["ns_coefficients"]
    matrix = matrix / matrix.norm().clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = linear(matrix, matrix)
        matrix = first * matrix + linear(third * gram + fifth * linear(gram, gram), matrix.T)
    return matrix


class MuonWithAdamW(torch.optim.Optimizer):
    """torch's Muon for matrices and its AdamW for other parameters, as one optimizer with a single state."""

    def __init__(self, model: nn.Module, args: TrainingArguments) -> None:
        matrices: list[nn.Parameter] = []
        other_parameters: list[nn.Parameter] = []
        for parameter in model.parameters():
            if parameter.requires_grad:
                is_matrix = parameter.ndim == 2 and min(parameter.shape) >= _MIN_MUON_DIMENSION
                (matrices if is_matrix else other_parameters).append(parameter)
        lr, betas = args.learning_rate, (args.adam_beta1, args.adam_beta2)
        muon = Float32Muon if args.device.type == "cpu" and not HAS_BF16 else torch.optim.Muon
        self.optimizers = [
            muon([{"params": matrices}], lr, args.weight_decay, args.adam_beta1, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW([{"params": other_parameters}], lr, betas, args.adam_epsilon, weight_decay=0, fused=True),
        ]
        super().__init__([optimizer.param_groups[0] for optimizer in self.optimizers], {})

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for optimizer, group in zip(self.optimizers, self.param_groups, strict=True):
            # Loading a checkpoint replaces both.
            optimizer.param_groups, optimizer.state = [group], self.state
            optimizer.step()


def create_adam_with_l2(model: nn.Module, args: TrainingArguments) -> torch.optim.Adam:
    """The paper's optimizer. Unlike `Trainer`'s, it decays biases and norms too."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    betas = (args.adam_beta1, args.adam_beta2)
    return torch.optim.Adam(trainable, args.learning_rate, betas, args.adam_epsilon, args.weight_decay, fused=True)


def create_exponential_schedule(optimizer: Any, args: Any, step_count: int) -> LambdaLR:
    """Decay from `args.learning_rate` to `args.final_learning_rate` over `step_count`, times a linear warm-up."""
    ratio, warmup_steps = args.final_learning_rate / args.learning_rate, args.get_warmup_steps(step_count)
    return LambdaLR(optimizer, lambda step: ratio ** (step / step_count) * min(1, (step + 1) / (warmup_steps + 1)))
