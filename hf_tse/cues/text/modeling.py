"""The `keywords` feature, an embedding of the speaker who says the keywords, and its pretraining."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.utils import ModelOutput

from ...conditioning import Feature
from ...core import BaseModel
from ...errors import InputError
from ...media.audio import Audio
from ..base import CueEncoder, register_cue
from .backbone import KeywordBackbone, SpeechEncoderFrontEnd
from .configuration import ENCODER_SAMPLING_RATE, TextConfig
from .processing import KeywordPreparer, get_search_span
from .speech_encoders import load_speech_encoder_config, load_speech_weights
from .spotting import split_windows

_LAYER_WEIGHT_PENALTY = 0.01


def _remove_padding(audio: Tensor, lengths: Tensor | None) -> list[Tensor]:
    if lengths is None:
        return list(audio)
    return [row[:length] for row, length in zip(audio, lengths.tolist(), strict=True)]


@register_cue
class TextEncoder(CueEncoder):
    """DAE-TSE's keyword encoder. It also reads the mixture: all of a short one, or the best window of a long one."""

    config: TextConfig
    main_input_name = "keyword_ids"
    preparer_class = KeywordPreparer
    input_names = ("keyword_ids", "keyword_audio_values")
    masks_padding = True
    _keys_to_ignore_on_load_unexpected = [r"^classifier\."]

    def __init__(self, config: TextConfig) -> None:
        super().__init__(config)
        self.backbone = KeywordBackbone(config)
        self.adapter = nn.Linear(config.hidden_size, config.embedding_size)
        self.norm = nn.LayerNorm(config.embedding_size) if config.normalize_embedding else nn.Identity()
        self.post_init()
        self.train()

    @classmethod
    def from_speech_encoder(cls, source: str | os.PathLike, **fields: Any) -> Self:
        """Create an encoder whose front end is the pretrained speech model in `source`, a directory or a Hub id."""
        encoder = cls(TextConfig.from_fields(speech_encoder_config=load_speech_encoder_config(source), **fields))
        encoder.load_speech_encoder(source)
        return encoder

    def load_speech_encoder(self, source: str | os.PathLike) -> None:
        """Load the weights of the model that `speech_encoder_config` describes."""
        if not isinstance(self.backbone.front_end, SpeechEncoderFrontEnd):
            raise InputError("This keyword encoder has no speech encoder: its `speech_encoder_config` is not set.")
        speech_encoder = self.backbone.front_end.speech_encoder
        load_speech_weights(speech_encoder, source)
        # A local path must not be published.
        name = f"a `{speech_encoder.config.model_type}` model" if Path(source).exists() else f"`{source}`"
        credit = f"The keyword encoder includes the speech encoder of {name}, whose terms apply to those weights."
        self.config.add_credits([credit])

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.config.freeze_backbone:
            self.backbone.eval().requires_grad_(False)
        if self.config.freeze_speech_encoder and isinstance(self.backbone.front_end, SpeechEncoderFrontEnd):
            self.backbone.front_end.speech_encoder.eval().requires_grad_(False)
        return self

    def forward(  # type: ignore[override]
        self,
        keyword_ids: Tensor,
        keyword_audio_values: Tensor,
        keyword_audio_lengths: Tensor | None = None,
        **lengths: Tensor,
    ) -> dict[str, Feature]:
        """`keyword_ids` is (batch, phonemes), padded with 0, and `keyword_audio_values` (batch, samples) at 16 kHz."""
        waveforms = _remove_padding(keyword_audio_values, keyword_audio_lengths)
        windows = [self._select_window(ids, waveform) for ids, waveform in zip(keyword_ids, waveforms, strict=True)]
        return {"keywords": Feature(self.norm(self.adapter(self.backbone(keyword_ids, windows).embedding)))}

    def resolve_arguments(self, arguments: Mapping[str, Any], mixture: Audio) -> dict[str, Any]:
        if arguments.get("keywords") is None:
            return {}
        spans = split_windows(*get_search_span(arguments, mixture), self.config.window_seconds)
        if len(spans) == 1:
            return {}
        preparer = KeywordPreparer(self.config)
        ids = torch.tensor(preparer.tokenizer.encode_keywords(arguments["keywords"]), device=self.device)
        prepared = (preparer({**arguments, "keywords_span": span}, mixture) for span in spans)
        windows = (torch.tensor(inputs["keyword_audio_values"], device=self.device) for inputs in prepared)
        return {"keywords_span": spans[self._find_best_window(ids, windows)]}

    def _select_window(self, ids: Tensor, waveform: Tensor) -> Tensor:
        size = round(self.config.window_seconds * ENCODER_SAMPLING_RATE)
        windows = [waveform[round(start) :][:size] for start, _ in split_windows(0, len(waveform), size)]
        return waveform if len(windows) == 1 else windows[self._find_best_window(ids, windows)]

    @torch.no_grad()
    def _find_best_window(self, ids: Tensor, windows: Iterable[Tensor]) -> int:
        """Return the index of the best-matching window. Only one window's activations are in memory at a time."""
        scores = [self.backbone(ids[None], [window], return_match_score=True).match_score.item() for window in windows]
        return scores.index(max(scores))


@dataclass
class TextPreTrainingOutput(ModelOutput):
    """
    Attributes:
        loss: When labels were given: `ctc_loss` plus the weighted `speaker_loss`.
        logits: Log probabilities of the target's phonemes, (batch, frames, inventory).
        speaker_logits: (batch, speakers).
        ctc_loss, speaker_loss: The mean over samples of each.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    speaker_logits: Tensor | None = None
    ctc_loss: Tensor | None = None
    speaker_loss: Tensor | None = None


class TextForPreTraining(BaseModel):
    """Learns to transcribe and identify the speaker who says the keywords in a mixture.

    `TextEncoder.from_pretrained` loads its checkpoints.
    """

    config: TextConfig
    base_model_prefix = "encoder"
    main_input_name = "keyword_ids"

    def __init__(self, config: TextConfig) -> None:
        super().__init__(config)
        config.require_positive("num_speakers")
        self.encoder = TextEncoder(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_speakers)
        self.post_init()

    def forward(
        self,
        keyword_ids: Tensor,
        keyword_audio_values: Tensor,
        keyword_ids_lengths: Tensor | None = None,
        keyword_audio_lengths: Tensor | None = None,
        labels: Tensor | None = None,
        speaker_labels: Tensor | None = None,
    ) -> TextPreTrainingOutput:
        """
        Args:
            labels: The token ids of all the target's phonemes, (batch, phonemes), padded with 0 or -100.
            speaker_labels: Class indices, (batch,); -100 for a speaker without a class.
        """
        backbone = self.encoder.backbone
        backbone_output = backbone(keyword_ids, _remove_padding(keyword_audio_values, keyword_audio_lengths))
        outputs = {
            "logits": backbone_output.log_probabilities,
            "speaker_logits": self.classifier(backbone_output.embedding).float(),
        }
        if labels is None:
            return TextPreTrainingOutput(**outputs)

        time_major, label_mask = backbone_output.log_probabilities.transpose(0, 1), labels > 0
        ctc_loss = F.ctc_loss(
            time_major, labels[label_mask], backbone_output.lengths, label_mask.sum(1), 0, "none", True
        ).mean()
        speaker_loss = _LAYER_WEIGHT_PENALTY * (backbone.layer_weights.norm() - 1).square()
        if speaker_labels is not None:
            losses = F.cross_entropy(outputs["speaker_logits"], speaker_labels, reduction="none")
            speaker_loss = speaker_loss + losses.mean()
        loss = ctc_loss + self.config.speaker_loss_weight * speaker_loss
        return TextPreTrainingOutput(loss=loss, ctc_loss=ctc_loss, speaker_loss=speaker_loss, **outputs)
