"""Runs a recipe."""

import logging
import threading
from typing import Any

import torch
from transformers import set_seed

from ..core.registry import load_plugins
from ..data.settings import DataSettings
from ..errors import InputError, as_input_error, check_names
from ..utils.settings import build_settings
from .arguments import TSETrainingArguments
from .base import BaseTrainer, override_attribute
from .checkpoints import list_checkpoints
from .distributed import run_on_all_processes, run_on_main_process
from .recipe import Recipe
from .run_record import claim_output_directory
from .tasks import TASKS

logger = logging.getLogger(__name__)

_NON_SCORE_SUFFIXES = ("time", "_per_second", "epoch")


def run_recipe(recipe: Recipe) -> BaseTrainer:
    """Train, resuming from the latest checkpoint in `output_dir` if there is one, and save the model there."""
    trainer = build_trainer(recipe)
    with trainer.lock_output_directory(), override_attribute(threading, "excepthook", _log_thread_error):
        resume = run_on_main_process(lambda: claim_output_directory(recipe, trainer))
        if resume and trainer.is_world_process_zero():
            logger.warning(
                f"Resuming from {list_checkpoints(trainer.output_directory)[-1] if resume is True else resume}"
            )
        # Denormal numbers, which vanishing gradients reach, are many times slower on a CPU.
        torch.set_flush_denormal(True)
        try:
            trainer.train(resume)
        finally:
            torch.set_flush_denormal(False)
        if trainer.args.eval_strategy != "no":
            # For the card: averaging and calibration came after the last validation.
            metrics = trainer.evaluate()
            scores = (
                f"{name} {value:.3f}" for name, value in metrics.items() if not name.endswith(_NON_SCORE_SUFFIXES)
            )
            if trainer.is_world_process_zero():
                logger.warning(f"The finished model: {', '.join(scores)}")
        run_on_all_processes(trainer.save_model)
    return trainer


def build_trainer(recipe: Recipe) -> BaseTrainer:
    """Validate `recipe`, and build its model, datasets and trainer."""
    load_plugins()
    check_names([recipe.task], TASKS, "task")
    if not (recipe.train_data and recipe.training.get("output_dir")):
        raise InputError("Both --train_data and --output_dir are required.")
    # By default, each checkpoint is validated.
    defaults = {
        "eval_strategy": "epoch" if recipe.training.get("save_strategy") == "epoch" else "steps",
        "eval_steps": recipe.training.get("save_steps", TSETrainingArguments.save_steps),
    }
    with as_input_error():
        settings = build_settings(DataSettings, recipe.data, "data setting")
        args = build_settings(TSETrainingArguments, defaults | recipe.training, "training setting")
        set_seed(args.seed)
        trainer = TASKS[recipe.task](recipe, args, settings)
    trainer.set_card_sources(recipe.train_data, recipe.eval_data, recipe.pretrained.get("model", ""))
    return trainer


def _log_thread_error(arguments: Any) -> None:
    """TensorBoard's writer thread would print a traceback on a full disk, before the main thread reports the error."""
    if isinstance(arguments.exc_value, OSError):
        logger.warning(f"A background write failed: {arguments.exc_value}")
    else:
        threading.__excepthook__(arguments)
