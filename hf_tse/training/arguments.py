"""Training arguments with defaults for extraction."""

import math
import sys
from dataclasses import dataclass, field
from importlib.util import find_spec

import torch
from transformers import TrainingArguments

from ..errors import InputError, import_extra

_POSITIVE_SETTINGS = (
    "learning_rate",
    "final_learning_rate",
    "num_train_epochs",
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "average_checkpoints",
)


@dataclass
class TSETrainingArguments(TrainingArguments):
    """`TrainingArguments` with these additions.

    Args:
        adam_l2: Adam with `weight_decay` added to every gradient, as in the paper, instead of AdamW.
        muon: Update weight matrices with Muon, scaled to AdamW's step size, and other parameters with AdamW.
        final_learning_rate: Decay exponentially to this value, instead of `lr_scheduler_type`.
        clip_each_tensor: Apply `max_grad_norm` to each tensor's gradient separately, as in the paper.
        freeze: Patterns of modules whose weights and batch statistics stay fixed, such as `speaker.backbone` or
            `separator.blocks.[0-2]`.
        average_checkpoints: End with the mean of this many last checkpoints.
        audio_samples: The number of validation samples to log in TensorBoard.
    """

    adam_l2: bool = False
    muon: bool = False
    final_learning_rate: float | None = None
    clip_each_tensor: bool = False
    freeze: list[str] | str = field(default_factory=list)
    average_checkpoints: int = 1
    audio_samples: int = 4

    learning_rate: float = 1e-3
    max_grad_norm: float = 5.0
    remove_unused_columns: bool = False
    label_names: list[str] | None = field(default_factory=lambda: ["labels"])
    # A cue that no sample on a rank has leaves its encoder unused.
    ddp_find_unused_parameters: bool | None = True
    use_cpu: bool = field(default_factory=lambda: not torch.accelerator.is_available())
    report_to: str | list[str] | None = field(default_factory=lambda: "tensorboard" if _has_tensorboard() else "none")
    resume_from_checkpoint: str | bool | None = None
    data_seed: int | None = None
    hub_private_repo: bool | None = True
    activation_checkpointing: bool | None = None

    def __post_init__(self) -> None:
        self._check_settings()
        if self.activation_checkpointing is None:
            # The better-known name, which transformers has deprecated.
            self.activation_checkpointing = self.gradient_checkpointing
        super().__post_init__()
        if "tensorboard" in (self.report_to or ()) and not _has_tensorboard():
            import_extra("tensorboard.version", "tensorboard")
        self.freeze = [self.freeze] if isinstance(self.freeze, str) else self.freeze
        self.data_seed = self.seed if self.data_seed is None else self.data_seed
        if self.dataloader_num_workers and sys.platform == "linux":
            # Python's default, forkserver, imports torch and transformers in each worker of each epoch and validation.
            self.dataloader_multiprocessing_context: str = self.dataloader_multiprocessing_context or "fork"
        # Batches of a stream differ in length and in their cues, so rank 0 cannot concatenate and dispatch them.
        self.accelerator_config.dispatch_batches = False
        if self.save_total_limit:
            minimum_count = 1 if self.metric_for_best_model is None else 2
            self.save_total_limit: int = max(self.save_total_limit, self.average_checkpoints, minimum_count)

    @property
    def n_gpu(self) -> int:
        """Disable `DataParallel`. `accelerate launch` starts one process per GPU."""
        return min(super().n_gpu, 1)

    def _check_settings(self) -> None:
        for name in _POSITIVE_SETTINGS:
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"`{name}` must be positive, got {value}.")
        if self.max_steps == 0:
            raise InputError("`max_steps` must be positive, or -1 to use `num_train_epochs`.")
        if self.adam_l2 + self.muon + (self.optim != TrainingArguments.optim) > 1:
            raise InputError("Choose one of `adam_l2`, `muon` and `optim`. To disable one: --adam_l2 false.")
        if self.final_learning_rate is not None and self.lr_scheduler_type != TrainingArguments.lr_scheduler_type:
            raise InputError("`lr_scheduler_type` needs the exponential decay off: --final_learning_rate null.")
        if self.average_checkpoints > 1 and (self.load_best_model_at_end or self.save_strategy in ("no", "best")):
            raise InputError(
                "`average_checkpoints` needs regular checkpoints, and excludes `load_best_model_at_end`. "
                "To disable it: --average_checkpoints 1."
            )
        if self.fsdp or self.deepspeed:
            raise InputError("FSDP and DeepSpeed are not supported. `accelerate launch` provides data parallelism.")


def _has_tensorboard() -> bool:
    """transformers' own check mistakes a log directory with that name for the package."""
    return any(spec is not None and spec.origin for spec in map(find_spec, ("tensorboard", "tensorboardX")))
