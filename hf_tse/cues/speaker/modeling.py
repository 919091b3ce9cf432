"""The speaker encoder, and the classifier for pretraining its backbone."""

from typing import Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import SequenceClassifierOutput

from ...conditioning import Feature, Mixture
from ...core import BaseModel
from ..base import CueEncoder, register_cue
from ..fbank import compute_floored_fbank, compute_kaldi_fbank, compute_stft_fbank
from .campplus import CamPlusPlus
from .configuration import SpeakerConfig
from .ecapa import EcapaTDNN
from .maps import USEF, TFMap
from .processing import MAX_ENROLLMENT_SECONDS, MIN_ENROLLMENT_SECONDS, EnrollmentPreparer
from .resnet import ResNet
from .small_resnet import SmallResNet
from .tdnn import SmallTDNN

# Each maps a (batch, frames, mel_bins) fbank to frame features and, if `embed`, an embedding.
_BACKBONES = {
    "campplus": CamPlusPlus,
    "ecapa_tdnn": EcapaTDNN,
    "resnet": ResNet,
    "small_resnet": SmallResNet,
    "tdnn": SmallTDNN,
}
_MAPS = {"tf_map": TFMap, "usef": USEF}
_LOGIT_SCALE = 20


@register_cue
class SpeakerEncoder(CueEncoder):
    """Computes any combination of `speaker_embedding`, `contextual`, `fbank`, `tf_map` and `usef`."""

    config: SpeakerConfig
    main_input_name = "enrollment_values"
    preparer_class = EnrollmentPreparer
    input_names = ("enrollment_values",)
    _keys_to_ignore_on_load_unexpected = [r"^classifier\."]

    def __init__(self, config: SpeakerConfig) -> None:
        super().__init__(config)
        self.enabled_features = enabled = set(config.feature_specs)
        self.backbone = _BACKBONES[config.backbone](config) if enabled & {"speaker_embedding", "contextual"} else None
        self.transform: nn.Module = nn.Identity()
        if (hidden_size := config.embedding_transform_width) and "speaker_embedding" in enabled:
            size = config.embedding_size
            self.transform = nn.Sequential(nn.Linear(size, hidden_size), nn.Tanh(), nn.Linear(hidden_size, size))
        self.maps = nn.ModuleDict({name: _MAPS[name](config) for name in _MAPS if name in enabled})
        self.post_init()
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.config.freeze_backbone and self.backbone is not None:
            self.backbone.eval().requires_grad_(False)
        return self

    def forward(self, enrollment_values: Tensor, **lengths: Tensor) -> dict[str, Feature]:  # type: ignore[override]
        """`enrollment_values` is (batch, samples), without padding."""
        features: dict[str, Feature] = {}
        if self.maps:
            spectrum = self.config.grid.transform(enrollment_values)
            for name, module in self.maps.items():
                features[name] = cast(TFMap | USEF, module).encode_enrollment(spectrum)
        if self.backbone is not None or "fbank" in self.enabled_features:
            fbank = self._compute_fbank(enrollment_values)
            dtype = torch.float32 if self.backbone is None else self.dtype
            features["fbank"] = Feature((fbank - fbank.mean(1, keepdim=True)).to(dtype))
        if self.backbone is not None:
            embed = "speaker_embedding" in self.enabled_features
            frames, embedding = self.backbone(features["fbank"].values, embed=embed)
            features |= {"contextual": Feature(frames), "speaker_embedding": Feature(self.transform(embedding))}
        return {name: feature for name, feature in features.items() if name in self.enabled_features}

    def encode_estimate(self, estimate: Tensor) -> dict[str, Feature]:
        """Truncates a long `estimate`, since attention to its frames has quadratic cost, and pads a short one."""
        rate = self.config.sampling_rate
        estimate = estimate[:, : MAX_ENROLLMENT_SECONDS * rate]
        # `max` would be evaluated once in an export, for the traced length.
        padding = torch.sym_max(round(MIN_ENROLLMENT_SECONDS * rate) - estimate.shape[1], 0)
        return self(F.pad(estimate, (0, cast(int, padding))))

    def relate(self, name: str, kept: Feature, mixture: Mixture) -> Feature:
        return self.maps[name](kept, mixture) if name in self.maps else kept

    def _compute_fbank(self, waveform: Tensor) -> Tensor:
        config = self.config
        if config.front_end == "stft":
            return compute_stft_fbank(waveform, config.sampling_rate, config.grid, config.mel_bins)
        if config.front_end == "floored":
            return compute_floored_fbank(waveform, config.sampling_rate, config.grid, config.mel_bins)
        if config.front_end == "povey":
            return compute_kaldi_fbank(waveform, config.sampling_rate, config.mel_bins, "povey", scale=1)
        return compute_kaldi_fbank(waveform, config.sampling_rate, config.mel_bins)


class CosineClassifier(nn.Module):
    def __init__(self, embedding_size: int, num_classes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(num_classes, embedding_size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # Only directions matter, and a small norm gives a high effective learning rate.
        nn.init.normal_(self.weight, std=0.01)

    def forward(self, embedding: Tensor) -> Tensor:
        return _LOGIT_SCALE * F.linear(F.normalize(embedding, dim=-1), F.normalize(self.weight, dim=-1)).float()


class SpeakerForClassification(BaseModel):
    """A `SpeakerEncoder` with a classification head. `SpeakerEncoder.from_pretrained` loads its saved directory."""

    config: SpeakerConfig
    base_model_prefix = "encoder"
    main_input_name = "enrollment_values"

    def __init__(self, config: SpeakerConfig) -> None:
        super().__init__(config)
        self.encoder = SpeakerEncoder(config)
        self.classifier = CosineClassifier(config.embedding_size, config.num_speakers)
        self.post_init()

    def forward(self, enrollment_values: Tensor, labels: Tensor | None = None) -> SequenceClassifierOutput:
        """`enrollment_values` is (batch, samples), without padding. `labels`, (batch,), are class indices."""
        logits = self.classifier(self.encoder(enrollment_values)["speaker_embedding"].values)
        return SequenceClassifierOutput(loss=None if labels is None else F.cross_entropy(logits, labels), logits=logits)
