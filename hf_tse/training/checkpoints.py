"""Atomic checkpoints: saving, rotation, validation, averaging and resumption."""

import io
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import TrainerState
from transformers.trainer import OPTIMIZER_NAME, SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import TrainOutput, has_length
from transformers.utils import SAFE_WEIGHTS_NAME

from ..core.components import find_shape_mismatch
from ..errors import InputError
from ..utils.files import (
    add_path_to_errors,
    create_temporary_directory,
    remove_stale_temporary_directories,
    write_directory_atomically,
)
from .arguments import TSETrainingArguments
from .callbacks import ResumeCallback, RollbackCallback
from .distributed import broadcast_directory, broadcast_weights, run_on_all_processes, run_on_main_process
from .hub import HubTrainer

logger = logging.getLogger(__name__)

LOCK_NAME = "_run.lock"
# Marks a checkpoint that a failure caused. It is never averaged, and the next scheduled checkpoint replaces it.
_RECOVERY_MARKER = "_recovery"


class CheckpointingTrainer(HubTrainer):
    """A trainer that can be killed at any time, and resumes to the weights of an uninterrupted run.

    `Trainer` has no public hook for `_init_training_state` or `_save_checkpoint`, hence the bound on its version.
    """

    args: TSETrainingArguments

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._resume_callback, self._rollback_callback = ResumeCallback(), RollbackCallback()
        self.add_callback(self._resume_callback)
        self.add_callback(self._rollback_callback)
        self._lock = FileLock(self.output_directory / LOCK_NAME, timeout=0)

    @contextmanager
    def lock_output_directory(self) -> Iterator[None]:
        """A reentrant lock, which all processes must enter. The operating system releases it after a kill."""
        run_on_main_process(self._acquire_lock)
        try:
            yield
        finally:
            self._lock.release()

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, **kwargs: Any) -> TrainOutput:
        """As `Trainer.train`, but save a checkpoint on failure, and end with the averaged weights."""
        with self.lock_output_directory():
            checkpoint = run_on_main_process(lambda: self.resolve_checkpoint(resume_from_checkpoint))
            self._rollback_callback.reset()
            try:
                with broadcast_directory(checkpoint) as local_checkpoint:
                    output = super().train(local_checkpoint, **kwargs)
            except Exception:
                self._save_after_failure()
                raise
            if self.args.average_checkpoints > 1 and self.is_world_process_zero():
                scheduled = [path for path in list_checkpoints(self.output_directory) if not _is_recovery(path)]
                if scheduled:
                    self.model.load_state_dict(_average_weights(scheduled[-self.args.average_checkpoints :]))
        broadcast_weights(self.model)
        return output

    def resolve_checkpoint(self, resume_from_checkpoint: str | Path | bool | None) -> Path | None:
        """Return the validated checkpoint that `train` starts from. Another run's checkpoints raise `InputError`."""
        latest = next(reversed(list_checkpoints(self.output_directory)), None)
        if resume_from_checkpoint is not True:
            checkpoint = Path(resume_from_checkpoint) if resume_from_checkpoint else None
        elif (checkpoint := latest) is None:
            raise InputError(f"There is no checkpoint in {str(self.output_directory)!r} to resume from.")
        if checkpoint:
            _check_checkpoint_files(checkpoint)
        if latest and not (checkpoint and checkpoint.samefile(latest)):
            raise InputError(
                f"{str(latest)!r} is from an earlier run. Resume it with `resume_from_checkpoint=True`, or choose "
                "another `output_dir`."
            )
        if checkpoint and (mismatch := find_shape_mismatch(self.get_checkpoint_weights(), _read_weights(checkpoint))):
            raise InputError(f"{str(checkpoint)!r} is of another model: {mismatch}.")
        return checkpoint

    def get_checkpoint_weights(self) -> dict[str, Tensor]:
        return self.model.state_dict()

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        # A read error on any rank must reach rank 0, which saves the checkpoint.
        get_batch_samples = super().get_batch_samples
        try:
            return run_on_all_processes(lambda: get_batch_samples(*args, **kwargs))
        except InputError as error:
            # `DataLoader` prefixes the message with the worker's traceback.
            raise InputError(str(error).rpartition(f".{InputError.__name__}: ")[2].strip()) from error

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        scheduler = super().create_scheduler(num_training_steps, optimizer)
        # `Trainer` overwrites these next, with the checkpoint's.
        self._resume_callback.hyperparameters = [
            {name: value for name, value in group.items() if name not in ("params", "lr")}
            for group in (optimizer or self.optimizer).param_groups
        ]
        return scheduler

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._rollback_callback.skipped_steps and "loss" in logs:
            logs["skipped_steps"] = self._rollback_callback.skipped_steps
        super().log(logs, start_time)

    def write_checkpoint(self, directory: Path) -> None:
        self.write_model(directory)
        if not self.args.save_only_model:
            states = {
                OPTIMIZER_NAME: self.optimizer,
                SCHEDULER_NAME: self.lr_scheduler,
                SCALER_NAME: self.accelerator.scaler,
            }
            for name, stateful in states.items():
                if stateful is not None:
                    # Given a path, `torch.save` reports a full disk as a `RuntimeError` that does not name the cause.
                    torch.save(stateful.state_dict(), buffer := io.BytesIO())
                    (directory / name).write_bytes(buffer.getbuffer())
        callbacks = [*self.callback_handler.callbacks, self.control]
        exportable = [callback for callback in callbacks if isinstance(callback, ExportableState)]
        self.state.stateful_callbacks = TrainerState(stateful_callbacks=exportable).stateful_callbacks
        self.state.save_to_json(str(directory / TRAINER_STATE_NAME))

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epoch_count: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        """Return the first epoch's index, and the number of its batches to skip."""
        epoch, skipped_batches = super()._init_training_state(
            max_steps, steps_per_epoch, epoch_count, checkpoint, trial
        )
        self.state.compute_steps(self.args, max_steps)
        if self.state.global_step >= max_steps:
            # `Trainer` would take one more step after the final checkpoint.
            return epoch_count, 0
        if checkpoint is not None and not has_length(self.train_dataset):
            # `Trainer` assumes that a stream is in its first pass. Its `epoch` is passes + batches / total batches.
            saved = read_trainer_state(Path(checkpoint))
            epoch, fraction = int(saved.epoch), saved.epoch % 1
            skipped_batches = round(fraction * saved.max_steps * self.args.gradient_accumulation_steps)
            if self.args.ignore_data_skip:
                epoch, skipped_batches = epoch + 1, 0
        self._resume_callback.dataset, self._resume_callback.next_epoch = self.train_dataset, epoch
        return epoch, skipped_batches

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self.store_flos()
        best = self._get_checkpoint_path(self.state.best_global_step)
        if self.state.best_global_step == self.state.global_step or best.is_dir():
            self.state.best_model_checkpoint = str(best)
        run_on_main_process(self._save_and_rotate)

    def _save_and_rotate(self) -> None:
        if checkpoint := self._save_current_step(is_recovery=False):
            if self.args.push_to_hub:
                self.push_checkpoint(checkpoint)
            best = Path(self.state.best_model_checkpoint or checkpoint)
            _rotate_checkpoints(self.output_directory, self.args.save_total_limit, self.args.average_checkpoints, best)

    def _save_after_failure(self) -> None:
        if not (self.is_world_process_zero() and self._rollback_callback.roll_back(self.model, self.state.global_step)):
            return
        try:
            # Validation precedes a scheduled save, so its failure leaves that save pending.
            if checkpoint := self._save_current_step(is_recovery=not self.control.should_save):
                logger.warning(f"Training failed after step {self.state.global_step}, which is saved in {checkpoint}.")
        except OSError as error:
            logger.warning(f"Training failed after step {self.state.global_step}, which cannot be saved: {error}")

    def _save_current_step(self, is_recovery: bool) -> Path | None:
        """Return the new checkpoint, or None if this step already has one."""
        checkpoint = self._get_checkpoint_path(self.state.global_step)
        if checkpoint.exists():
            return None
        with add_path_to_errors(checkpoint), write_directory_atomically(checkpoint) as staging:
            self.write_checkpoint(staging)
            if is_recovery:
                (staging / _RECOVERY_MARKER).touch()
        return checkpoint

    def _get_checkpoint_path(self, step: int | None) -> Path:
        return self.output_directory / f"checkpoint-{step}"

    def _acquire_lock(self) -> None:
        self.output_directory.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError(
                f"Another run is training in {str(self.output_directory)!r}. Stop it, or choose another `output_dir`."
            ) from None
        remove_stale_temporary_directories(self.output_directory)


def list_checkpoints(output_directory: Path) -> list[Path]:
    """Return the checkpoints in ascending order of step."""
    matches = filter(None, (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in output_directory.glob("*")))
    return [output_directory / match[0] for match in sorted(matches, key=lambda match: int(match[1]))]


def read_trainer_state(checkpoint: Path) -> TrainerState:
    with _report_corruption(checkpoint / TRAINER_STATE_NAME) as path:
        return TrainerState.load_from_json(str(path))


def _read_weights(checkpoint: Path) -> dict[str, Tensor]:
    with _report_corruption(checkpoint / SAFE_WEIGHTS_NAME) as path:
        return load_file(path)


def _check_checkpoint_files(checkpoint: Path) -> None:
    # Without scheduler.pt, `Trainer` silently discards the optimizer state too.
    for name in (TRAINER_STATE_NAME, OPTIMIZER_NAME, SCHEDULER_NAME):
        if not (checkpoint / name).is_file():
            raise InputError(
                f"{str(checkpoint)!r} has no {name}, so it cannot be resumed. To start from its weights only, "
                "pass it as --pretrained.model, with another `output_dir`."
            )
    read_trainer_state(checkpoint)
    for path in checkpoint.glob("*.pt"):
        with _report_corruption(path), ZipFile(path) as archive:
            if member := archive.testzip():
                raise BadZipFile(f"wrong checksum in {member}")


@contextmanager
def _report_corruption(path: Path) -> Iterator[Path]:
    try:
        yield path
    except (BadZipFile, SafetensorError, ValueError) as error:
        raise InputError(
            f"{str(path)!r} is truncated or corrupt ({error}). Restore it, or delete {path.parent.name} to resume from "
            "the previous checkpoint."
        ) from None


def _is_recovery(checkpoint: Path) -> bool:
    return (checkpoint / _RECOVERY_MARKER).exists()


def _rotate_checkpoints(output_directory: Path, limit: int | None, latest_count: int, best: Path) -> None:
    """Keep `limit` scheduled checkpoints, always including the last `latest_count` and `best`."""
    checkpoints = list_checkpoints(output_directory)
    obsolete = list(filter(_is_recovery, checkpoints))
    scheduled = [path for path in checkpoints if path not in obsolete]
    if limit:
        obsolete += [path for path in scheduled[:-latest_count] if path != best][: max(len(scheduled) - limit, 0)]
    for path in obsolete:
        # Renamed first, so that a kill leaves no partial checkpoint.
        with create_temporary_directory(output_directory) as trash:
            path.rename(trash / path.name)


def _average_weights(checkpoints: Sequence[Path]) -> dict[str, Tensor]:
    """Average in float64, which leaves frozen weights exact. Integer tensors come from the last checkpoint."""
    last = _read_weights(checkpoints[-1])
    sums = {name: tensor.double() for name, tensor in last.items() if tensor.is_floating_point()}
    for weights in map(_read_weights, checkpoints[:-1]):
        sums = {name: total + weights[name] for name, total in sums.items()}
    return last | {name: (total / len(checkpoints)).to(last[name].dtype) for name, total in sums.items()}
