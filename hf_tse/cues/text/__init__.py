"""The text cue: words that the target speaker says."""

from .configuration import TextConfig
from .modeling import TextEncoder, TextForPreTraining
from .speech_encoders import load_speech_encoder_config as load_speech_encoder_config
from .tokenizer import PhonemeTokenizer

__all__ = ["PhonemeTokenizer", "TextConfig", "TextEncoder", "TextForPreTraining"]
