"""The values of a recipe's `task`: extraction, and pre-training of the speaker and keyword encoders."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from transformers import default_data_collator

from ..core.components import get_component
from ..cues import PhonemeTokenizer, SpeakerConfig, SpeakerForClassification, TextConfig, TextForPreTraining
from ..cues.text import load_speech_encoder_config
from ..data.collator import TSECollator
from ..data.samples import as_samples
from ..data.settings import DataSettings
from ..data.speaker_pool import SpeakerClassDataset
from ..errors import InputError, check_names
from ..processing_tse import Sample, TSEProcessor
from ..utils.rows import add_row_context
from .arguments import TSETrainingArguments
from .base import BaseTrainer
from .model_building import build_model, copy_encoder_weights, load_pretrained
from .recipe import Recipe
from .speaker_loss import IGNORE_INDEX
from .trainer import TSETrainer

type Task = Callable[[Recipe, TSETrainingArguments, DataSettings], BaseTrainer]
TASKS: dict[str, Task] = {}


def register_task(name: str) -> Callable[[Task], Task]:
    """Decorate a function that builds a recipe's trainer. The command finds it through an `hf_tse` entry point."""

    def register(task: Task) -> Task:
        TASKS[name] = task
        return task

    return register


@register_task("extraction")
def build_extraction_trainer(recipe: Recipe, args: TSETrainingArguments, settings: DataSettings) -> TSETrainer:
    model = build_model(recipe)
    return TSETrainer(model, args, recipe.load_train_data(), recipe.load_eval_data(), data_settings=settings)


@register_task("speaker")
def build_speaker_trainer(recipe: Recipe, args: TSETrainingArguments, settings: DataSettings) -> BaseTrainer:
    """`recipe.model` has the fields of `SpeakerConfig`. `recipe.pretrained` may name a `speaker` encoder."""
    if recipe.streaming or recipe.eval_data:
        raise InputError("The speaker task classifies a fixed set of speakers: it takes no `streaming` or `eval_data`.")
    check_names(recipe.pretrained, ["speaker"], "pretrained component")
    config = SpeakerConfig.from_fields(**recipe.model)
    clips = SpeakerClassDataset(recipe.load_train_data(), settings, config.sampling_rate, args.data_seed or 0)
    config.num_speakers = clips.num_classes
    model = SpeakerForClassification(config)
    if source := recipe.pretrained.get("speaker"):
        copy_encoder_weights(model.encoder, "speaker", load_pretrained(source))
    return BaseTrainer(model, args, train_dataset=clips, data_collator=default_data_collator)


@register_task("keywords")
def build_keyword_trainer(recipe: Recipe, args: TSETrainingArguments, settings: DataSettings) -> BaseTrainer:
    """`recipe.model` has the fields of `TextConfig`. `recipe.pretrained` may name `speech_encoder` and `text`."""
    if recipe.streaming:
        raise InputError("The keywords task classifies a fixed set of speakers: it takes no `streaming`.")
    check_names(recipe.pretrained, ("speech_encoder", "text"), "pretrained component")
    speech_encoder = recipe.pretrained.get("speech_encoder")
    pretrained = load_pretrained(recipe.pretrained["text"]) if "text" in recipe.pretrained else None
    config = TextConfig.from_fields(**recipe.model)
    if pretrained is not None:
        pretrained_settings = get_component(pretrained, "text").config.to_diff_dict()
        config = TextConfig.from_dict(pretrained_settings | {"freeze_backbone": False} | recipe.model)
    if speech_encoder is not None:
        config.speech_encoder_config = load_speech_encoder_config(speech_encoder)
    sampling_rate, cues = config.sampling_rate, ["keywords"]
    samples = as_samples(recipe.load_train_data(), settings, sampling_rate, args.data_seed or 0, cues)
    validation = as_samples(recipe.load_eval_data(), settings.for_validation(), sampling_rate, cues=cues)

    config.num_speakers = len(samples.speaker_ids)
    model = TextForPreTraining(config)
    if pretrained is not None:
        copy_encoder_weights(model.encoder, "text", pretrained)
    if speech_encoder is not None:
        model.encoder.load_speech_encoder(speech_encoder)
    collator = KeywordCollator(config, samples.speaker_ids)
    return BaseTrainer(model, args, train_dataset=samples, eval_dataset=validation, data_collator=collator)


class KeywordCollator:
    """Collates samples with `mixture`, `keywords`, `text` and `speaker_id` into the inputs of `TextForPreTraining`.

    Args:
        speakers: The classes, in order. Other speakers, as in validation, contribute only to the phoneme loss.
    """

    def __init__(self, config: TextConfig, speakers: Sequence[Any]) -> None:
        self.processor = TSEProcessor(config.sampling_rate, [config.to_diff_dict()])
        self.tokenizer = PhonemeTokenizer(config.phonemes, config.pronunciations)
        self.class_indices = {str(speaker): index for index, speaker in enumerate(speakers)}

    def __call__(self, rows: Sequence[Sample]) -> dict[str, Tensor]:
        batch = self.processor.collate([self._prepare_row(row) for row in rows])
        # A target with an empty transcript is absent from the mixture.
        labels = [
            self.class_indices.get(str(row.get("speaker_id")), IGNORE_INDEX) if row["text"] else IGNORE_INDEX
            for row in rows
        ]
        return {**batch, "speaker_labels": batch["labels"].new_tensor(labels)}

    def _prepare_row(self, row: Sample) -> dict[str, np.ndarray]:
        with add_row_context(row):
            if row.get("text") is None:
                raise InputError("Pre-training the keyword encoder needs `text`: the target's full transcript.")
            sample = TSECollator(self.processor).select_columns(row)
            inputs = self.processor.prepare_cues(sample, self.processor.load_mixture(sample))
            return inputs | {"labels": self._encode_transcript(str(row["text"]), inputs["keyword_ids"].tolist())}

    def _encode_transcript(self, text: str, keyword_ids: list[int]) -> np.ndarray:
        """As in DAE-TSE, the keywords keep their start and end markers within the transcript."""
        token_ids, unmarked_ids = self.tokenizer.encode(text), keyword_ids[1:-1]
        for start in range(len(token_ids)):
            if token_ids[start : start + len(unmarked_ids)] == unmarked_ids:
                token_ids[start : start + len(unmarked_ids)] = keyword_ids
                break
        return np.array(token_ids, np.int64)
