"""Pretrained transformers speech encoders, as the keyword encoder's front end."""

import os
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torchaudio.functional import melscale_fbanks, spectrogram
from transformers import AutoConfig, AutoModel, PreTrainedModel

from ...errors import InputError, check_names
from .configuration import ENCODER_SAMPLING_RATE, SPEECH_ENCODERS

# Dropped layers would shift the hidden states that are read, and SpecAugment could hide the keywords.
_NO_MASKING = {"layerdrop": 0.0, "mask_time_prob": 0.0, "mask_feature_prob": 0.0}
_UNSAVED_KEYS = ("_name_or_path", "architectures", "transformers_version", "dtype", "id2label", "label2id")
_WHISPER_N_FFT, _WHISPER_HOP = 400, 160


def load_speech_encoder_config(source: str | os.PathLike) -> dict[str, Any]:
    """Return `TextConfig.speech_encoder_config` for the model in `source`, a directory or a Hub id."""
    config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    check_names([config.model_type], SPEECH_ENCODERS, "speech encoder")
    return {key: value for key, value in config.to_dict().items() if key not in _UNSAVED_KEYS} | _NO_MASKING


def build_speech_encoder(fields: Mapping[str, Any]) -> PreTrainedModel:
    """Build the encoder with randomly initialized weights."""
    config = AutoConfig.for_model(**{**fields, **_NO_MASKING})
    if config.model_type == "whisper":
        return transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
    return AutoModel.from_config(config, dtype=torch.get_default_dtype())


def load_speech_weights(encoder: PreTrainedModel, source: str | os.PathLike) -> None:
    model, loading_info = AutoModel.from_pretrained(source, output_loading_info=True, trust_remote_code=False)
    prefix = "encoder." if model.config.model_type == "whisper" else ""
    weights = {key: value for key, value in model.state_dict().items() if key not in loading_info["missing_keys"]}
    if missing := [key for key in encoder.state_dict() if prefix + key not in weights]:
        raise InputError(f"The speech encoder {str(source)!r} lacks {len(missing)} weights, such as {missing[0]!r}.")
    encoder.load_state_dict({key: weights[prefix + key] for key in encoder.state_dict()})


def compute_hidden_states(encoder: PreTrainedModel, waveform: Tensor) -> list[Tensor]:
    """Return the (batch, frames, hidden_size) states before the first layer and after each, at 50 frames a second."""
    if encoder.config.model_type == "whisper":
        return _compute_whisper_states(encoder, waveform)
    normalized = F.layer_norm(waveform.float(), waveform.shape[-1:], eps=1e-7)
    return list(encoder(normalized.to(encoder.dtype), output_hidden_states=True).hidden_states)


def _compute_whisper_states(encoder: nn.Module, waveform: Tensor) -> list[Tensor]:
    """Whisper's own `forward` requires 30 s, which for a short clip is mostly padding."""
    whisper: Any = encoder
    features = _compute_whisper_features(waveform, whisper.config.num_mel_bins).to(whisper.dtype)
    hidden = F.gelu(whisper.conv2(F.gelu(whisper.conv1(features)))).mT
    if hidden.shape[1] > whisper.config.max_source_positions:
        seconds, limit = waveform.shape[1] / ENCODER_SAMPLING_RATE, whisper.config.max_source_positions / 50
        raise InputError(f"Whisper accepts at most {limit:g} s at once, got {seconds:.1f} s.")
    states = [hidden + whisper.embed_positions.weight[: hidden.shape[1]].to(hidden.dtype)]
    for layer in whisper.layers:
        states.append(layer(states[-1], None))
    return [*states[:-1], whisper.layer_norm(states[-1])]


def _compute_whisper_features(waveform: Tensor, mel_bins: int) -> Tensor:
    """Return the (batch, mel_bins, frames) features of `WhisperFeatureExtractor`, on the device of `waveform`."""
    rate, size = ENCODER_SAMPLING_RATE, _WHISPER_N_FFT
    with torch.autocast(waveform.device.type, enabled=False):
        window = torch.hann_window(size, device=waveform.device, dtype=torch.float32)
        power = spectrogram(waveform.float(), 0, window, size, _WHISPER_HOP, size, power=2, normalized=False)[..., :-1]
        filters = melscale_fbanks(size // 2 + 1, 0, rate / 2, mel_bins, rate, "slaney", "slaney").to(power)
        log_mel = (filters.T @ power).clamp(min=1e-10).log10()
        return (torch.maximum(log_mel, log_mel.amax((1, 2), keepdim=True) - 8) + 4) / 4
