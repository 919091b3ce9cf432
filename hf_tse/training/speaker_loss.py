"""The auxiliary speaker cross-entropy loss."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..conditioning import Feature
from ..errors import InputError
from ..losses import SPEAKER_LOSS
from ..modeling_tse import TSEForExtraction, TSEOutput

HEAD_NAME = "training_head"
_FEATURE = "speaker_embedding"
_LABELS = "speaker_labels"
IGNORE_INDEX = -100
_NON_CUE_INPUTS = ("input_values", "input_lengths", "labels")


class SpeakerLoss(nn.Module):
    """A linear classifier of the speaker embedding. It is attached to the model only during training.

    Checkpoints contain it, and the finished model does not. A sample without an enrollment or a speaker adds nothing.
    """

    def __init__(self, model: TSEForExtraction, speakers: Sequence[str]) -> None:
        super().__init__()
        if _FEATURE not in model.config.feature_specs:
            raise InputError(f"The loss {SPEAKER_LOSS!r} needs the feature {_FEATURE!r}.")
        if len(speakers) < 2:
            raise InputError(
                f"The loss {SPEAKER_LOSS!r} needs a fixed set of speakers: it takes data that is not "
                "streamed, with a `speaker_id` column that names at least two."
            )
        self.loss_weight = (model.config.losses or {})[SPEAKER_LOSS]
        self.class_indices = {speaker: index for index, speaker in enumerate(sorted(speakers))}
        self.classifier = nn.Linear(model.config.feature_specs[_FEATURE].width, len(speakers))
        # Zero initialization is identical in every process.
        for parameter in self.classifier.parameters():
            nn.init.zeros_(parameter)

    def forward(self, embedding: Feature, labels: Tensor) -> Tensor:
        rows = embedding.present_rows
        logits = self.classifier(embedding.values[rows].float())
        # Dividing by the full batch size makes the mean over processes equal the single-process loss.
        return F.cross_entropy(logits, labels[rows], ignore_index=IGNORE_INDEX, reduction="sum") / len(labels)

    @contextmanager
    def attach_to(self, model: TSEForExtraction, autocast: Callable[[], Any]) -> Iterator[None]:
        """Hooks run inside the model's call, where DDP looks for the weights that a batch has used."""
        labels: list[Tensor] = []

        def encode_cues(_: nn.Module, args: tuple, inputs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
            if _LABELS not in inputs:
                return None
            labels[:] = [inputs.pop(_LABELS)]
            other_inputs = {name: inputs.pop(name) for name in _NON_CUE_INPUTS if name in inputs}
            with autocast():
                return args, other_inputs | {"encoded_cues": model.encode_cues(**inputs)}

        def add_loss(_: nn.Module, args: tuple, inputs: dict[str, Any], output: TSEOutput) -> None:
            if embedding := inputs.get("encoded_cues", {}).get(_FEATURE):
                output.loss = output.loss + self.loss_weight * self(embedding, labels[0])

        model.add_module(HEAD_NAME, self.to(model.device))
        try:
            with (
                model.register_forward_pre_hook(encode_cues, with_kwargs=True),
                model.register_forward_hook(add_loss, with_kwargs=True),
            ):
                yield
        finally:
            delattr(model, HEAD_NAME)


def collate_with_speaker_labels(
    collate: Callable[[Any], Mapping[str, Tensor]], class_indices: Mapping[str, int], samples: Sequence[Any]
) -> dict[str, Tensor]:
    labels = [class_indices.get(str(sample.get("speaker_id")), IGNORE_INDEX) for sample in samples]
    return {**collate(samples), _LABELS: torch.tensor(labels)}
