"""The keyword encoder's network: an audio front end, and layers over the audio that attend to the phonemes."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ...core.batching import group_indices
from ...kernels import Pointwise
from ...layers import ZeroLinear
from ..fbank import compute_kaldi_fbank
from .configuration import ENCODER_SAMPLING_RATE, TextConfig
from .layers import AudioLayer, InputProjection, KeywordLayer
from .speech_encoders import build_speech_encoder, compute_hidden_states
from .spotting import spot_keywords

_MAX_SELECTED_LAYERS = 5
_MIN_SAMPLES = ENCODER_SAMPLING_RATE // 10
# About -45 dBFS. The filterbank is not normalized, so quieter input is amplified to this level.
_MIN_RMS = 0.0056


class FilterbankFrontEnd(nn.Module):
    """Maps (batch, samples) to (batch, frames, hidden_size), at 25 frames a second."""

    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        hidden_size, self.mel_bins = config.hidden_size, config.mel_bins
        self.first = nn.Conv2d(1, hidden_size, 3, 2)
        self.second = nn.Conv2d(hidden_size, hidden_size, 3, 2)
        self.projection = Pointwise(hidden_size * (((config.mel_bins - 1) // 2 - 1) // 2), hidden_size)

    def forward(self, waveform: Tensor) -> Tensor:
        fbank = compute_kaldi_fbank(waveform, ENCODER_SAMPLING_RATE, self.mel_bins, window_type="povey", scale=1)
        fbank = fbank.to(self.first.weight.dtype)
        # Convolutions are faster with the channels last.
        hidden = self.second(self.first(fbank[..., None].movedim(-1, 1)).relu_()).relu_()
        return self.projection(hidden.transpose(1, 2).flatten(2))


class SpeechEncoderFrontEnd(nn.Module):
    """Projects evenly spaced layers of a speech encoder: early layers encode the speaker, and late ones the words."""

    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        self.speech_encoder = build_speech_encoder(config.speech_encoder_config or {})
        depth, input_size = self.speech_encoder.config.num_hidden_layers, self.speech_encoder.config.hidden_size
        self.layer_indices = sorted(
            {depth * step // (_MAX_SELECTED_LAYERS - 1) for step in range(_MAX_SELECTED_LAYERS)}
        )
        self.projection = Pointwise(len(self.layer_indices) * input_size, config.hidden_size)

    def forward(self, waveform: Tensor) -> Tensor:
        # wav2vec 2.0 in training mode requires its input's gradient, even when all its weights are frozen.
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.speech_encoder.training):
            states = compute_hidden_states(self.speech_encoder, waveform)
        selected = torch.stack([states[layer] for layer in self.layer_indices], 2)
        pairs = selected[:, : selected.shape[1] // 2 * 2].unflatten(1, (-1, 2)).mean(2)
        return self.projection(F.layer_norm(pairs, pairs.shape[-1:]).flatten(2))


@dataclass
class KeywordBackboneOutput:
    """
    Attributes:
        embedding: Of the keywords' speaker, (batch, hidden_size).
        log_probabilities: Of that speaker's phonemes, (batch, frames, inventory).
        lengths: The number of unpadded frames, (batch,).
        match_score: The keywords' log match score, (batch,), if it was computed.
    """

    embedding: Tensor
    log_probabilities: Tensor
    lengths: Tensor
    match_score: Tensor | None


class KeywordBackbone(nn.Module):
    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.pools_spotted = config.pooling == "spotted"
        self.phoneme_embedding = nn.Embedding(len(config.phonemes), hidden_size, padding_idx=0)
        self.keyword_input = InputProjection(hidden_size, hidden_size)
        self.keyword_layers = nn.ModuleList(KeywordLayer(config) for _ in range(config.keyword_layers))
        self.front_end = (SpeechEncoderFrontEnd if config.speech_encoder_config else FilterbankFrontEnd)(config)
        self.audio_input = InputProjection(hidden_size, hidden_size)
        self.audio_layers = nn.ModuleList(AudioLayer(config) for _ in range(config.audio_layers))
        # Before pretraining it favors no frame, and only the attention locates the keywords.
        self.phoneme_head = ZeroLinear(hidden_size, len(config.phonemes))
        self.layer_weights = nn.Parameter(torch.empty(config.audio_layers))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.layer_weights, 1 / len(self.layer_weights))

    def forward(self, ids: Tensor, waveforms: list[Tensor], return_match_score: bool = False) -> KeywordBackboneOutput:
        """`ids` is (batch, phonemes), padded with 0; each of the `waveforms` is (samples,)."""
        keyword_mask = ids > 0
        keywords = self.keyword_input(self.phoneme_embedding(ids))
        for layer in self.keyword_layers:
            keywords = layer(keywords, keyword_mask)

        hidden, lengths = self._encode_waveforms(waveforms)
        mask = torch.arange(hidden.shape[1], device=hidden.device) < lengths[:, None]
        hidden = self.audio_input(hidden)
        mixed = torch.zeros_like(hidden)
        for layer, weight in zip(self.audio_layers, self.layer_weights, strict=True):
            hidden, attention = layer(hidden, mask, keywords, keyword_mask)
            mixed = mixed + weight * hidden
        log_probabilities = self.phoneme_head(hidden).float().log_softmax(-1)

        match_score, frame_weights = None, mask / lengths[:, None]
        if return_match_score or self.pools_spotted:
            phoneme_scores = log_probabilities.gather(2, ids[:, None].expand(-1, hidden.shape[1], -1))
            evidence = phoneme_scores + attention.clamp(min=1e-6).log()
            # The markers around the keywords have no audio.
            match_score, spotted = spot_keywords(evidence[..., 1:-1], mask, keyword_mask[:, 2:])
            frame_weights = spotted if self.pools_spotted else frame_weights
        return KeywordBackboneOutput(
            (mixed * frame_weights[..., None]).sum(1).to(hidden.dtype), log_probabilities, lengths, match_score
        )

    def _encode_waveforms(self, waveforms: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Speech encoders cannot mask padding exactly, so only equal lengths share a call."""
        frames: dict[int, Tensor] = {}
        for rows in group_indices(map(len, waveforms)):
            # Several targets in the same mixture share this computation.
            batch, inverse = torch.stack([waveforms[row] for row in rows]).unique_consecutive(
                return_inverse=True, dim=0
            )
            batch = batch.float()
            gain = _MIN_RMS / batch.square().mean(1, keepdim=True).sqrt().clamp(1e-10, _MIN_RMS)
            hidden = self.front_end(F.pad(batch * gain, (0, max(_MIN_SAMPLES - batch.shape[1], 0))))
            frames |= zip(rows, hidden[inverse], strict=True)
        ordered = [frames[row] for row in range(len(waveforms))]
        return pad_sequence(ordered, True), torch.tensor([len(row) for row in ordered], device=ordered[0].device)
