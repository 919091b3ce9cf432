"""Configuration of the text cue."""

from huggingface_hub.dataclasses import strict

from ...conditioning import FeatureSpec
from ...errors import check_names
from ..base import CueConfig
from .tokenizer import PHONEMES, PhonemeTokenizer

ENCODER_SAMPLING_RATE = 16000
"""The encoder receives its own copy of the mixture at this rate, whatever the separator's rate."""

SPEECH_ENCODERS = ("hubert", "wav2vec2", "wavlm", "whisper")
_MAX_WINDOW_SECONDS = 30


@strict
class TextConfig(CueConfig):
    """The defaults are the sizes of DAE-TSE's keyword encoder.

    Args:
        phonemes, pronunciations: The tokenizer's inventory, and custom pronunciations by word.
        hidden_size, feed_forward_size, attention_heads: Of the layers over both phonemes and audio.
        keyword_layers: Transformer layers over the phonemes.
        audio_layers: Conformer layers over the mixture, which attend to the phonemes.
        cross_attention_heads, conv_kernel_size: Of those layers.
        mel_bins: Of the filterbank, where there is no speech encoder.
        speech_encoder_config: The config, as a dict, of a Whisper, wav2vec 2.0, HuBERT or WavLM encoder that replaces
            the filterbank. `TextEncoder.from_speech_encoder` fills it in and loads the weights.
        freeze_speech_encoder: Freeze that encoder's weights.
        pooling: Average `all` frames, as DAE-TSE does, or the `spotted` ones, in which the keywords occur.
        embedding_size: Of `keywords`.
        normalize_embedding: End with a layer norm, which DAE-TSE's released model lacks.
        freeze_backbone: Train only the final adapter, as for a pretrained encoder.
        window_seconds: A longer mixture is scanned in windows of this length, and the best match is kept.
        num_speakers, speaker_loss_weight: The classes of `TextForPreTraining`, and their weight beside CTC.
    """

    model_type = "tse_text"
    feature_names = ("keywords",)

    phonemes: list[str] | tuple[str, ...] = PHONEMES
    pronunciations: dict[str, str] | None = None
    hidden_size: int = 256
    feed_forward_size: int = 2048
    attention_heads: int = 4
    keyword_layers: int = 4
    audio_layers: int = 9
    cross_attention_heads: int = 1
    conv_kernel_size: int = 15
    mel_bins: int = 80
    speech_encoder_config: dict | None = None
    freeze_speech_encoder: bool = True
    pooling: str = "all"
    embedding_size: int = 128
    normalize_embedding: bool = True
    freeze_backbone: bool = False
    window_seconds: float | int = 20
    num_speakers: int = 0
    speaker_loss_weight: float | int = 0.5

    def describe(self, feature: str) -> FeatureSpec:
        return FeatureSpec("vector", self.embedding_size, fusion="film", lookahead=None)

    def validate_settings(self) -> None:
        self.require_positive("hidden_size", "feed_forward_size", "attention_heads", "keyword_layers", "audio_layers")
        self.require_positive("cross_attention_heads", "conv_kernel_size", "embedding_size")
        check_names([self.pooling], ("all", "spotted"), "pooling")
        if self.speech_encoder_config is not None:
            check_names([self.speech_encoder_config.get("model_type", "")], SPEECH_ENCODERS, "speech encoder")
        if any(self.hidden_size % divisor for divisor in (2, self.attention_heads, self.cross_attention_heads)):
            raise ValueError(f"`hidden_size` must be even and a multiple of the heads, got {self.hidden_size}.")
        if self.conv_kernel_size % 2 == 0:
            raise ValueError(f"`conv_kernel_size` must be odd, got {self.conv_kernel_size}.")
        if self.mel_bins < 7:
            raise ValueError(f"`mel_bins` must be at least 7, got {self.mel_bins}.")
        if not 1 <= self.window_seconds <= _MAX_WINDOW_SECONDS:
            raise ValueError(f"`window_seconds` must be 1 to {_MAX_WINDOW_SECONDS}, got {self.window_seconds}.")
        PhonemeTokenizer(self.phonemes, self.pronunciations)
