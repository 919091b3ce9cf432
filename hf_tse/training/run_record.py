"""`_run.json`: the settings and input checksums of the run in an `output_dir`, so that only that run resumes there."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from fnmatch import fnmatchcase
from functools import cache
from os.path import isfile
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import torch
from huggingface_hub import dataset_info
from transformers.trainer_utils import has_length
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_NAME, cached_file

from ..core.locating import locate_model
from ..data.loading import load_data
from ..errors import InputError
from ..hub.cards import CARD_NAME
from ..hub.validation import check_format_version
from ..utils.files import InputFiles, as_path, write_file_atomically
from .base import BaseTrainer
from .checkpoints import list_checkpoints, read_trainer_state
from .hub import MODEL_FILES
from .recipe import Recipe

RECORD_NAME = "_run.json"
# Version 2 adds `checksums`.
RECORD_VERSION = 2

# Patterns of dotted setting names.
_PATH_SETTINGS = ("train_data", "data.noise_data", "pretrained.*")
_OPTIMIZER_SETTINGS = ("task", "*freeze*", "training.adam_l2", "training.muon", "training.optim")
_FINALIZATION_SETTINGS = ("*.max_steps", "*.num_train_epochs", "*.average_checkpoints", "*best_model*")
_UNRECORDED_SETTINGS = (
    *("eval_*", "data.validation_*", "training.*eval*", "training.audio_samples"),
    *("training.log*", "training.report_to", "training.run_name", "training.disable_tqdm", "training.*hub*"),
    *("training.output_dir", "training.resume_from_checkpoint", "training.save_*"),
    *("training.dataloader_[mnp]*", "training.ddp_*", "training.use_cpu", "training.*_checkpointing*"),
    # Only the total batch size, which is recorded, determines the samples of a step.
    *("training.per_device_train_batch_size", "training.gradient_accumulation_steps", "training.ignore_data_skip"),
)

type Record = dict[str, Any]


def claim_output_directory(recipe: Recipe, trainer: BaseTrainer) -> str | bool:
    """Reject an `output_dir` that contains other work, write this run's record, and return `resume_from_checkpoint`."""
    directory, resume = trainer.output_directory, trainer.args.resume_from_checkpoint
    record, previous = _build_record(recipe, trainer), _read_record(directory / RECORD_NAME)
    changes = {} if previous is None else _find_changes(previous, record)
    if conflict := _find_conflict(directory, previous, changes, resume):
        raise InputError(f"{str(directory)!r} {conflict}")
    resume = resume or bool(list_checkpoints(directory))
    checkpoint = trainer.resolve_checkpoint(resume)
    ineffective = [change for name, change in changes.items() if not _matches_any(name, _FINALIZATION_SETTINGS)]
    if checkpoint and ineffective and read_trainer_state(checkpoint).global_step >= _count_steps(trainer):
        raise InputError(
            f"{str(checkpoint)!r} is the last step, so these changes would have no effect: {'; '.join(ineffective)}. "
            "Increase --max_steps, or choose another --output_dir."
        )
    _protect_pretrained_files(recipe, directory)
    with write_file_atomically(directory / RECORD_NAME, overwrite=True) as staging:
        staging.write_text(json.dumps(record, indent=2), encoding="utf-8")
    return resume


def _find_conflict(directory: Path, previous: Record | None, changes: dict[str, str], resume: Any) -> str | None:
    checkpoints = list_checkpoints(directory)
    model_files = [directory / name for name in (SAFE_WEIGHTS_NAME, CONFIG_NAME) if (directory / name).exists()]
    if checkpoints and resume is False:
        return "contains checkpoints, so a new run needs another --output_dir."
    # An explicit request to resume accepts changes.
    accepts_changes = bool(resume and checkpoints)
    if previous is None:
        if (existing := [*checkpoints, *model_files, *directory.glob(CARD_NAME)]) and not accepts_changes:
            return f"contains {existing[0].name}, which this recipe did not write. Choose another --output_dir."
        return None
    can_resume = checkpoints and not any(_matches_any(name, _OPTIMIZER_SETTINGS) for name in changes)
    if changes and (checkpoints or model_files) and not (accepts_changes and can_resume):
        hint = ", or add --resume_from_checkpoint to continue with the changes" if can_resume else ""
        return f"contains a different run: {'; '.join(changes.values())}. Choose another --output_dir{hint}."
    if directory / CONFIG_NAME in model_files:
        if not checkpoints:
            return "contains this recipe's finished model. To train it again, choose another --output_dir."
        if "checksums" not in previous and not accepts_changes:
            return (
                "contains a finished run without checksums, so its data may have changed since. To train again, "
                "choose another --output_dir; to keep its weights, add --resume_from_checkpoint."
            )
    return None


def _find_changes(previous: Record, current: Record) -> dict[str, str]:
    """Map the name of each changed setting or input to a description of the change."""
    changes = {
        name: f"{name} was {previous.get(name, 'unset')} and is {current.get(name, 'unset')}"
        for name in previous | current
        if name not in ("format_version", "checksums", "processes") and previous.get(name) != current.get(name)
    }
    for name, checksum in previous.get("checksums", {}).items():
        if current["checksums"].get(name) == checksum:
            # The same content at another path is the same input.
            if _matches_any(name, _PATH_SETTINGS):
                changes.pop(name, None)
        else:
            changes.setdefault(name, f"the content of {name} has changed")
    return changes


def _read_record(path: Path) -> Record | None:
    if not path.is_file():
        return None
    try:
        record = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{str(path)!r} is corrupt ({error}). To resume without it, delete it and add --resume_from_checkpoint."
        ) from None
    check_format_version(record, repr(str(path)), RECORD_VERSION)
    return record


def _build_record(recipe: Recipe, trainer: BaseTrainer) -> Record:
    record = {
        "format_version": RECORD_VERSION,
        "checksums": _compute_checksums(recipe, trainer),
        "processes": trainer.args.world_size,
        "samples in a step": trainer.get_total_train_batch_size(trainer.args),
        "samples in an epoch": len(trainer.train_dataset) if has_length(trainer.train_dataset) else None,
    }
    for name, value in _flatten_settings(asdict(recipe)):
        if _matches_any(name, _PATH_SETTINGS) and Path(value).exists():
            value = str(Path(value).resolve())
        if not _matches_any(name, _UNRECORDED_SETTINGS):
            record[name] = value
    return json.loads(json.dumps(record, default=str))


def _compute_checksums(recipe: Recipe, trainer: BaseTrainer) -> dict[str, str]:
    """Hash each input that determines the weights. Content, not mtime, so that a copy of the data is the same input."""
    hash_file, loaded = cache(_hash_file), dict(recipe.loaded_datasets)
    if trainer.args.metric_for_best_model is None:
        loaded.pop("eval_data", None)
    if source := recipe.data.get("noise_data"):
        loaded["data.noise_data"] = source, load_data(source)
    for index, repository in enumerate(recipe.data.get("cue_repositories", ())):
        source, split = repository["data"], repository.get("split", "train")
        dataset = source if isinstance(source, datasets.Dataset) else load_data(source, default_split=split)
        loaded[f"data.cue_repositories.{index}"] = source, dataset
    checksums = {name: _hash_dataset(source, dataset, hash_file) for name, (source, dataset) in loaded.items()}
    file_lists = {f"pretrained.{name}": paths for name, paths in _list_pretrained_files(recipe).items()}
    if "train_data" not in loaded:
        # A plug-in task with its own data format.
        path = as_path(str(recipe.train_data))
        file_lists["train_data"] = sorted(filter(Path.is_file, [path, *path.rglob("*")]))
    for name, paths in file_lists.items():
        checksums[name] = hashlib.sha256(b"".join(map(hash_file, paths))).hexdigest()
    return checksums


def _hash_dataset(source: Any, dataset: Any, hash_file: Callable[[Any], bytes]) -> str:
    """Hash the rows, with each file path replaced by the file's content. A Hub stream is identified by its commit."""
    if isinstance(dataset, datasets.IterableDataset) and not as_path(source).exists():
        return str(dataset_info(source).sha)
    digest = hashlib.sha256()

    def add_array(array: pa.Array) -> None:
        array = array.storage if isinstance(array, pa.ExtensionArray) else array
        if isinstance(array, pa.StructArray):
            for child in array.flatten():
                add_array(child)
        elif isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
            add_array(array.value_lengths())
            add_array(array.flatten())
        elif pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
            digest.update(array.to_numpy(zero_copy_only=False).tobytes())
        else:
            for value in array.to_pylist():
                is_path = isinstance(value, str) and "." in value and isfile(value)  # noqa: PTH113
                content = hash_file(value) if is_path else value
                digest.update(content if isinstance(content, bytes) else repr(content).encode())

    for batch in dataset.with_format("arrow").iter(batch_size=32):
        digest.update(repr(batch.column_names).encode())
        for column in batch.columns:
            add_array(column.combine_chunks())
    return digest.hexdigest()


def _hash_file(path: str | Path) -> bytes:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _list_pretrained_files(recipe: Recipe) -> dict[str, list[Path]]:
    files = {}
    for name, source in recipe.pretrained.items():
        path = as_path(source)
        if not (path.is_file() or (path / CONFIG_NAME).is_file()):
            # A bundled name, or a Hub id that building the model has downloaded.
            path = Path(cached_file(source if name == "speech_encoder" else locate_model(source), CONFIG_NAME)).parent
        files[name] = [path] if path.is_file() else [path / CONFIG_NAME, *sorted(path.glob("*.safetensors"))]
    return files


def _protect_pretrained_files(recipe: Recipe, directory: Path) -> None:
    """Training replaces the model in `directory`, and deletes old checkpoints."""
    inputs = InputFiles(*(path for paths in _list_pretrained_files(recipe).values() for path in paths))
    for parent in (directory, *list_checkpoints(directory)):
        for name in MODEL_FILES:
            inputs.check_output(parent / name)


def _count_steps(trainer: BaseTrainer) -> int:
    # Only rank 0 gets here, and building a loader may consume random numbers.
    with torch.random.fork_rng(devices=[]):
        return trainer.set_initial_training_values(trainer.args, trainer.get_train_dataloader())[-1]


def _flatten_settings(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _matches_any(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
