"""A trainer's saved model, card and uploads. A push contains the model files only, not the rest of `output_dir`."""

import json
import logging
import re
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import CommitInfo, HfApi
from safetensors.torch import save
from transformers import PreTrainedModel, Trainer
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import HubStrategy
from transformers.utils import CONFIG_NAME, PROCESSOR_NAME, SAFE_WEIGHTS_NAME, PushInProgress

from ..hub.cards import CARD_NAME, CardInfo, is_user_written, read_card, render_card, write_card
from ..hub.mixins import create_repository, push_directory
from ..hub.remote_code import REMOTE_CODE_NAME
from ..media.sources import HUB_ID, is_hub_id
from ..processing_tse import TSEProcessor
from ..utils.files import add_path_to_errors, write_files_atomically

logger = logging.getLogger(__name__)

MODEL_FILES = (CONFIG_NAME, SAFE_WEIGHTS_NAME, PROCESSOR_NAME, REMOTE_CODE_NAME)


class HubTrainer(Trainer):
    # Not `processing_class`: `Trainer` fails on a processor without a tokenizer.
    processor: TSEProcessor | None = None
    push_in_progress: PushInProgress | None = None
    hub_model_id: str | None

    _card_info = CardInfo()
    _validation_name = "validation data"
    # The checksum of the weights that `_card_info.results` were measured on.
    _evaluated_checksum: float | None = None

    @property
    def output_directory(self) -> Path:
        return Path(self.args.output_dir)

    def set_card_sources(self, train_data: Any, eval_data: Any = None, base_model: str = "") -> None:
        """Record datasets, or their sources, and the initial model. The card quotes Hub ids, never local paths."""
        hub_id, description = _describe_dataset(train_data)
        if description:
            self._card_info = replace(self._card_info, datasets=[hub_id] if hub_id else (), data=[description])
        if is_hub_id(base_model):
            self._card_info = replace(self._card_info, base_model=base_model)
        self._validation_name = _describe_dataset(eval_data)[0] or self._validation_name

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> dict:
        metrics = super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)
        name = self._validation_name if eval_dataset is None else f"{metric_key_prefix.removeprefix('eval_')} data"
        scores = {key.removeprefix(f"{metric_key_prefix}_"): value for key, value in metrics.items()}
        self._card_info = replace(self._card_info, results=self._get_current_results() | {name: scores})
        self._evaluated_checksum = self._compute_checksum()
        return metrics

    def create_model_card(
        self,
        language: str | None = None,
        license: str | None = None,
        tags: str | list[str] | None = None,
        model_name: str | None = None,
        finetuned_from: str | None = None,
        tasks: Any = None,
        dataset_tags: str | list[str] | None = None,
        dataset: str | list[str] | None = None,
        dataset_args: Any = None,
    ) -> None:
        """Write the card into `output_dir`, unless it has a user-written one. Later cards keep these arguments.

        Args:
            finetuned_from, dataset_tags: Hub ids.
            dataset: A description of each training dataset, such as its name and license.
        """
        changes: dict[str, Any] = {"language": language, "license": license, "name": model_name}
        changes["base_model"] = finetuned_from
        for key, value in {"tags": tags, "datasets": dataset_tags, "data": dataset or dataset_tags}.items():
            changes[key] = [value] if isinstance(value, str) else value
        self._card_info = replace(self._card_info, **{key: value for key, value in changes.items() if value})
        if self.is_world_process_zero():
            self.output_directory.mkdir(parents=True, exist_ok=True)
            write_card(self.output_directory, self._render_card())

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save atomically. `training_args.bin`, a pickle with local paths and the Hub token, is not written."""
        if self.is_world_process_zero():
            directory = Path(output_dir or self.output_directory)
            with add_path_to_errors(directory), write_files_atomically(directory) as staging:
                self.write_model(staging)
            write_card(directory, self._render_card())
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub("Model save")

    def write_model(self, staging: Path) -> None:
        if isinstance(self.model, PreTrainedModel):
            self.model.save_pretrained(staging)
        else:
            (staging / SAFE_WEIGHTS_NAME).write_bytes(save(self.model.state_dict(), {"format": "pt"}))
        if (processor := self.processor or self.processing_class) is not None:
            processor.save_pretrained(staging)
        # Checkpoints need no card, and this one would replace a user-written card in the destination.
        (staging / CARD_NAME).unlink(missing_ok=True)

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        if self.is_world_process_zero():
            self.hub_model_id = create_repository(
                HfApi(token=token or self.args.hub_token),
                self.args.hub_model_id or self.output_directory.absolute().name,
                self.args.hub_private_repo if private is None else private,
            )

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card_arguments: Any,
    ) -> CommitInfo | Future | None:
        """Save the model in `output_dir`, and upload it. `card_arguments` go to `create_model_card`."""
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        if self.hub_model_id is None:
            self.init_hf_repo(token, private)
        self.save_model(_internal_call=True)
        self.create_model_card(**card_arguments)
        if not self.is_world_process_zero():
            return None
        upload = self._start_upload(self.output_directory, commit_message, token=token, revision=revision)
        return upload.result() if blocking else upload

    def push_checkpoint(self, checkpoint: Path) -> None:
        """Upload `checkpoint` in the background, according to `hub_strategy`."""
        strategy = self.args.hub_strategy
        is_optional = not self.args.hub_always_push and strategy != HubStrategy.ALL_CHECKPOINTS
        is_busy = self.push_in_progress is not None and not self.push_in_progress.is_done()
        if strategy == HubStrategy.END or (is_optional and is_busy):
            return
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        subdirectories = {HubStrategy.CHECKPOINT: "last-checkpoint", HubStrategy.ALL_CHECKPOINTS: checkpoint.name}
        message = f"Training in progress, step {self.state.global_step}"
        self._start_upload(checkpoint, message, subdirectories.get(strategy)).add_done_callback(_log_upload_failure)

    def _start_upload(
        self,
        directory: Path,
        message: str | None,
        checkpoint_subdirectory: str | None = None,
        token: str | None = None,
        revision: str | None = None,
    ) -> Future:
        """Upload a copy of `directory`, because training may replace or delete its files meanwhile."""
        temporary_directory = TemporaryDirectory(prefix="hf-tse-")
        copy = Path(temporary_directory.name)
        _copy_files(directory, copy, MODEL_FILES)
        card = read_card(self.output_directory)
        (copy / CARD_NAME).write_bytes(card if is_user_written(card) else self._render_card())
        if checkpoint_subdirectory:
            _copy_files(directory, copy / checkpoint_subdirectory, (*MODEL_FILES, "*.pt"))
            # `best_model_checkpoint` is a local path.
            state = json.loads((directory / TRAINER_STATE_NAME).read_bytes()) | {"best_model_checkpoint": None}
            (copy / checkpoint_subdirectory / TRAINER_STATE_NAME).write_text(json.dumps(state, indent=2))
        token, revision = token or self.args.hub_token, revision or self.args.hub_revision

        def upload_copy() -> CommitInfo:
            with temporary_directory:
                return push_directory(
                    copy, str(self.hub_model_id), commit_message=message, token=token, revision=revision
                )

        upload = self._upload_executor.submit(upload_copy)
        self.push_in_progress = PushInProgress([upload])
        return upload

    @cached_property
    def _upload_executor(self) -> ThreadPoolExecutor:
        # A single thread keeps the commits in order.
        return ThreadPoolExecutor(1)

    def _render_card(self) -> bytes:
        args, losses = self.args, getattr(self.model.config, "losses", None) or {}
        settings = {
            "Steps": self.state.global_step,
            "Samples per step": self.get_total_train_batch_size(args),
            "Learning rate": args.learning_rate,
            "Losses": ", ".join(f"{weight:g} × {name}" for name, weight in losses.items()),
            "Seed": args.seed,
        }
        training = {name: value for name, value in settings.items() if value != "" and self.state.global_step}
        return render_card(self.model, replace(self._card_info, results=self._get_current_results(), training=training))

    def _get_current_results(self) -> dict[str, Any]:
        """Return no scores if averaging or further steps have changed the weights since they were measured."""
        return dict(self._card_info.results) if self._evaluated_checksum == self._compute_checksum() else {}

    def _compute_checksum(self) -> float:
        # The training head is attached only during training.
        parameters = (value for name, value in self.model.named_parameters() if not name.startswith("training_head."))
        return sum(float(parameter.detach().float().abs().sum()) for parameter in parameters)


def _describe_dataset(data: Any) -> tuple[str | None, str | None]:
    """Return the Hub id and a description of a dataset or its source, each None if unknown."""
    if isinstance(data, str):
        description = f"{data} from the Hub, under the license that its card states"
        return (data, description) if is_hub_id(data) else (None, None)
    info = getattr(data, "info", None)
    for url in getattr(info, "download_checksums", None) or ():
        if match := re.match(f"hf://datasets/({HUB_ID})", url):
            return _describe_dataset(match[1])
    if description := getattr(info, "description", "").strip().rstrip("."):
        return None, f"{description} (license: {getattr(info, 'license', '') or 'not stated'})"
    return None, None


def _copy_files(source: Path, destination: Path, patterns: tuple[str, ...]) -> None:
    destination.mkdir(exist_ok=True)
    for path in (path for pattern in patterns for path in source.glob(pattern)):
        shutil.copyfile(path, destination / path.name)


def _log_upload_failure(upload: Future) -> None:
    if error := upload.exception():
        logger.warning(f"A push to the Hub failed; training continues: {error}")
