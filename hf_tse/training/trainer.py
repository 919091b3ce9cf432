"""The trainer of extraction models."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import EvalPrediction
from transformers.trainer_utils import TrainOutput, has_length

from ..data.collator import TSECollator
from ..data.samples import as_samples
from ..data.settings import DataSettings
from ..errors import InputError
from ..evaluation.metrics import ACCURACY_THRESHOLD_DB, compute_scores
from ..losses import SPEAKER_LOSS, WAVEFORM_LOSSES, Signals, compute_energy, constrains_gain
from ..modeling_tse import TSEForExtraction
from ..processing_tse import TSEProcessor
from .arguments import TSETrainingArguments
from .base import BaseTrainer, override_attribute, resolve_arguments
from .distributed import run_on_main_process
from .speaker_loss import HEAD_NAME, SpeakerLoss, collate_with_speaker_labels

_CALIBRATION_SAMPLE_COUNT = 32
_VALIDATION_METRICS = ("si_sdri", "suppression")


class TSETrainer(BaseTrainer):
    """Trains `TSEForExtraction` on mix-target rows, or on single-speaker rows with dynamic mixing.

    Args:
        train_dataset, eval_dataset: Hugging Face datasets, streamed or not, or any sequence of samples.
        processing_class: Saved with every checkpoint. By default, it is built from the model's config.
        data_settings: How samples are generated from the rows.
    """

    def __init__(
        self,
        model: TSEForExtraction,
        args: TSETrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: TSEProcessor | None = None,
        data_settings: DataSettings | None = None,
        **kwargs: Any,
    ) -> None:
        args = resolve_arguments(args)
        losses = model.config.losses or {}
        if not all(0 <= weight < math.inf for weight in losses.values()) or not any(map(losses.get, WAVEFORM_LOSSES)):
            raise InputError(f"`losses` needs a positive weight on a waveform loss and no negative one, got {losses}.")
        self.processor: TSEProcessor = processing_class or TSEProcessor.from_config(model.config)
        self.data_settings = data_settings or DataSettings()
        samples = self._build_samples(train_dataset, self.data_settings, args.data_seed or 0)
        self._has_logged_audio = False
        self.speaker_loss = None
        if losses.get(SPEAKER_LOSS) and samples is not None:
            self.speaker_loss = SpeakerLoss(model, _list_speakers(samples))
        kwargs.setdefault("data_collator", TSECollator(self.processor))
        kwargs.setdefault("compute_metrics", _summarize_predictions)
        super().__init__(
            model,
            args,
            # Each process iterates over the full stream, and should mix only its own shard.
            train_dataset=samples.with_lazy_samples() if hasattr(samples, "with_lazy_samples") else samples,
            eval_dataset=self._build_validation_samples(eval_dataset),
            **kwargs,
        )
        self.set_card_sources(train_dataset, eval_dataset)

    def train(self, resume_from_checkpoint: Any = None, **kwargs: Any) -> TrainOutput:
        """As `Trainer.train`, but end with the averaged weights and a calibrated `config.output_gain`."""
        config = self.model.config
        if config.output_gain is None and constrains_gain(config.losses):
            # Otherwise the gain error dominates the first steps, which degrade pretrained weights.
            config.output_gain = self.calibrate_output_gain() or 1.0
        head = self.speaker_loss
        with nullcontext() if head is None else head.attach_to(self.model, self.accelerator.autocast):
            output = super().train(resume_from_checkpoint, **kwargs)
        if not constrains_gain(config.losses):
            config.output_gain = self.calibrate_output_gain()
        return output

    def calibrate_output_gain(self) -> float | None:
        """Return the `output_gain` of the current weights, fitted on a few training samples."""
        if hasattr(self.train_dataset, "set_epoch"):
            self.train_dataset.set_epoch(0)
        batches = self._iter_single_sample_batches(self.train_dataset, _CALIBRATION_SAMPLE_COUNT)
        return run_on_main_process(lambda: _fit_output_gain(self.model.eval(), batches))

    def get_checkpoint_weights(self) -> dict[str, Tensor]:
        head = {} if self.speaker_loss is None else self.speaker_loss.state_dict(prefix=f"{HEAD_NAME}.")
        return super().get_checkpoint_weights() | head

    def write_checkpoint(self, directory: Path) -> None:
        config = self.model.config
        # The gain is unknown until calibration. With None, the pipeline fits it to each mixture.
        with override_attribute(config, "output_gain", config.output_gain if constrains_gain(config.losses) else None):
            super().write_checkpoint(directory)

    def get_train_dataloader(self) -> torch.utils.data.DataLoader:
        collate = self.data_collator
        if self.speaker_loss is not None:
            collate = partial(collate_with_speaker_labels, collate, self.speaker_loss.class_indices)
        with override_attribute(self, "data_collator", collate):
            return super().get_train_dataloader()

    def get_test_dataloader(self, test_dataset: Any) -> torch.utils.data.DataLoader:
        return super().get_test_dataloader(self._build_validation_samples(test_dataset))

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        samples = eval_dataset if isinstance(eval_dataset, str) else self._build_validation_samples(eval_dataset)
        metrics = super().evaluate(samples, *args, **kwargs)
        if eval_dataset is None and self.tensorboard is not None and self.tensorboard.tb_writer is not None:
            self._log_audio(self.tensorboard.tb_writer)
        return metrics

    @torch.no_grad()
    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return `(batch, 2)` SI-SDRi and suppression, NaN where undefined, as predictions, so no audio accumulates."""
        inputs = send_to_device(inputs, self.args.device)
        output = model(**inputs)
        rows = []
        for *signals, length in zip(*_get_signals(inputs, output.audio_values), strict=True):
            estimate, target, mixture = (signal[:length].cpu().numpy() for signal in signals)
            scores = compute_scores(estimate, target, mixture, self.processor.sampling_rate)
            rows.append([scores.get(name, math.nan) for name in _VALIDATION_METRICS])
        return output.loss, output.loss.new_tensor(rows), inputs["input_lengths"]

    def _build_samples(self, data: Any, settings: DataSettings, seed: int = 0) -> Any:
        settings = settings.for_model(self.processor.preparers)
        return as_samples(data, settings, self.processor.sampling_rate, seed, cues=self.processor.cue_arguments)

    def _build_validation_samples(self, data: Any) -> Any:
        if isinstance(data, dict):
            return {name: self._build_validation_samples(dataset) for name, dataset in data.items()}
        samples = self._build_samples(data, self.data_settings.for_validation())
        if samples is None or has_length(samples):
            return samples
        # Distributed loaders pad the last batches of a stream with repeats, which would count twice.
        return list(islice(samples, self.data_settings.validation_samples))

    def _iter_single_sample_batches(self, samples: Any, count: int) -> Iterator[dict[str, Tensor]]:
        """Yield `count` evenly spaced samples, or the first `count` of a stream."""
        if not isinstance(samples, torch.utils.data.IterableDataset):
            indices = np.linspace(0, len(samples) - 1, min(count, len(samples))).round().astype(int)
            samples = map(samples.__getitem__, indices.tolist())
        for sample in islice(samples, count):
            yield send_to_device(self.data_collator([sample]), self.args.device)

    @torch.no_grad()
    def _log_audio(self, writer: Any) -> None:
        datasets = self.eval_dataset if isinstance(self.eval_dataset, dict) else {"validation": self.eval_dataset}
        for name, samples in datasets.items():
            for index, batch in enumerate(self._iter_single_sample_batches(samples, self.args.audio_samples)):
                signals = _get_signals(batch, self.model(**batch).audio_values)
                for role in ("estimate",) if self._has_logged_audio else ("mixture", "target", "estimate"):
                    waveform = getattr(signals, role)[0].nan_to_num().cpu()
                    # A scale-invariant loss leaves the gain arbitrary.
                    waveform = waveform * (0.9 / waveform.abs().max().clamp(min=1e-9))
                    tag = f"{name}_{index}/{role}"
                    writer.add_audio(tag, waveform, self.state.global_step, self.processor.sampling_rate)
        self._has_logged_audio = True
        writer.flush()


def _get_signals(batch: Mapping[str, Tensor], estimate: Tensor) -> Signals:
    mixture = batch["input_values"] if batch["input_values"].ndim == 2 else batch["input_values"][:, 0]
    return Signals.from_waveforms(estimate, batch["labels"], mixture, batch["input_lengths"])


@torch.no_grad()
def _fit_output_gain(model: TSEForExtraction, batches: Iterable[Mapping[str, Tensor]]) -> float | None:
    """Return the signed median of the samples' least-squares gains, which is robust to speaker confusions, or None."""
    batch_gains = []
    for batch in batches:
        estimate, target, *_ = _get_signals(batch, model(**batch).audio_values)
        batch_gains.append((estimate * target).sum(-1) / compute_energy(estimate))
    gains = torch.cat(batch_gains)
    gains = gains[gains.isfinite() & (gains != 0)]
    if not len(gains):
        return None
    sign = 1 if gains.median() > 0 else -1
    return sign * gains.abs().median().item() * (model.config.output_gain or 1.0)


def _list_speakers(samples: Any) -> list[str]:
    if isinstance(samples, list | tuple):
        return list({str(sample["speaker_id"]) for sample in samples if sample.get("speaker_id") is not None})
    return list(getattr(samples, "speaker_ids", ()))


def _summarize_predictions(prediction: EvalPrediction) -> dict[str, float]:
    improvements, suppressions = (column[~np.isnan(column)] for column in prediction.predictions.T)
    values = {"si_sdri": improvements, "accuracy": improvements > ACCURACY_THRESHOLD_DB, "suppression": suppressions}
    return {name: float(column.mean()) for name, column in values.items() if len(column)}
