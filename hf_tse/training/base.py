"""The trainer that extraction and cue pre-training share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from transformers.integrations import TensorBoardCallback
from transformers.trainer_utils import IntervalStrategy, TrainOutput

from ..data.speaker_pool import SpeakerPoolDataset
from ..errors import InputError, check_names
from .arguments import TSETrainingArguments
from .callbacks import PerTensorClippingCallback
from .checkpoints import CheckpointingTrainer
from .distributed import run_on_main_process
from .optimizers import MuonWithAdamW, create_adam_with_l2, create_exponential_schedule

_MODE_DEPENDENT_LAYERS = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)


class BaseTrainer(CheckpointingTrainer):
    """A `Trainer` that implements `TSETrainingArguments`, for any model whose output has a mean `loss`."""

    optimizer: torch.optim.Optimizer | None
    lr_scheduler: torch.optim.lr_scheduler.LRScheduler | None

    def __init__(self, model: nn.Module, args: TSETrainingArguments | None = None, **kwargs: Any) -> None:
        args = resolve_arguments(args)
        if kwargs.get("eval_dataset") is None and not args.load_best_model_at_end:
            # The same recipe runs with and without validation data.
            args.eval_strategy = IntervalStrategy.NO
        self._frozen_layers = _freeze_modules(model, args.freeze)
        super().__init__(model=model, args=args, **kwargs)
        # `Trainer` adds this language-model setting, which would be saved.
        vars(getattr(model, "config", model)).pop("use_cache", None)
        if args.clip_each_tensor and args.max_grad_norm > 0:
            self.add_callback(PerTensorClippingCallback(args.max_grad_norm))
        callbacks = self.callback_handler.callbacks
        self.tensorboard = next((callback for callback in callbacks if isinstance(callback, TensorBoardCallback)), None)
        if self.tensorboard is not None and self.tensorboard.logging_dir is None:
            self.tensorboard.logging_dir = str(self.output_directory / "_tensorboard")

    def train(self, resume_from_checkpoint: Any = None, **kwargs: Any) -> TrainOutput:
        run_on_main_process(self._check_data_files)
        # 0 disables `Trainer`'s global clipping.
        max_global_norm = 0 if self.args.clip_each_tensor else self.args.max_grad_norm
        with (
            self.model.register_forward_hook(_keep_loss_differentiable),
            override_attribute(self.args, "max_grad_norm", max_global_norm),
        ):
            return super().train(resume_from_checkpoint, **kwargs)

    def get_train_dataloader(self) -> torch.utils.data.DataLoader:
        # These samples are already random, and sequential order puts both targets of a mixture in one batch.
        strategy = (
            "sequential" if isinstance(self.train_dataset, SpeakerPoolDataset) else self.args.train_sampling_strategy
        )
        with override_attribute(self.args, "train_sampling_strategy", strategy):
            return super().get_train_dataloader()

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        # Each step puts the full model in training mode.
        for layer in self._frozen_layers:
            layer.eval()
        return super().compute_loss(model, inputs, *args, **kwargs)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None and (self.args.muon or self.args.adam_l2):
            self.optimizer = (MuonWithAdamW if self.args.muon else create_adam_with_l2)(self.model, self.args)
        return super().create_optimizer(model)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> torch.optim.lr_scheduler.LRScheduler:
        if self.lr_scheduler is None and self.args.final_learning_rate is not None:
            self.lr_scheduler = create_exponential_schedule(optimizer or self.optimizer, self.args, num_training_steps)
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def _check_data_files(self) -> None:
        validation = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        for samples in (self.train_dataset, *validation):
            if hasattr(samples, "check_files"):
                samples.check_files()


def resolve_arguments(args: Any) -> TSETrainingArguments:
    if args is not None and not isinstance(args, TSETrainingArguments):
        raise TypeError(f"`args` must be `TSETrainingArguments`, got {type(args).__name__}.")
    return args or TSETrainingArguments()


@contextmanager
def override_attribute(target: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, original)


def _freeze_modules(model: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    """Disable the gradients of the modules that match `patterns`, and return their layers that need eval mode.

    Other layers stay in training mode, which cuDNN's LSTM and activation checkpointing need to backpropagate.
    """
    modules = {name: module for name, module in model.named_modules() if name}
    modules |= {name.removeprefix("cues."): module for name, module in modules.items()}
    layers = []
    for pattern in patterns:
        names = [name for name in modules if fnmatchcase(name, pattern)]
        if not names:
            candidates = (name for name in modules if name.count(".") <= pattern.count("."))
            check_names([pattern], candidates, "module to freeze")
        for name in names:
            modules[name].requires_grad_(False)
            layers += [layer for layer in modules[name].modules() if isinstance(layer, _MODE_DEPENDENT_LAYERS)]
    if patterns and not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"Freezing {', '.join(patterns)} leaves nothing to train.")
    return list(dict.fromkeys(layers))


def _keep_loss_differentiable(model: nn.Module, inputs: Any, output: Any) -> None:
    """A batch without the only trainable cue uses no trainable weight, but must still join the backward pass."""
    loss = getattr(output, "loss", None)
    if torch.is_grad_enabled() and loss is not None and not loss.requires_grad:
        output.loss = loss + 0 * next(parameter for parameter in model.parameters() if parameter.requires_grad).sum()
