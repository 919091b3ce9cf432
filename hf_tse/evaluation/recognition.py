"""Word error rates, with a speech recognition model of transformers."""

import math
import os
from typing import Any

import numpy as np
import transformers
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from ..errors import InputError, import_extra
from ..media.audio import Audio
from ..media.sources import is_hub_id
from ..utils.files import as_path
from .metrics import METRIC_LIBRARIES

DEFAULT_ASR_MODEL = "openai/whisper-small"
# Whisper can repeat itself without end, and one such sample would outweigh all others.
_MAX_TOKENS_PER_SECOND = 12
_PROMPT_TOKENS = 4


class WordErrorScorer:
    """
    Args:
        model: A Hub id, a directory or an `automatic-speech-recognition` pipeline. By default `DEFAULT_ASR_MODEL`.
        language: For a multilingual Whisper model, which otherwise detects the language of each signal.
    """

    def __init__(self, model: Any = None, language: str | None = None, device: Any = None) -> None:
        model = DEFAULT_ASR_MODEL if model is None else model
        self._recognizer = _load_recognizer(model, device) if isinstance(model, str | os.PathLike) else model
        self._is_whisper = self._recognizer.model.config.model_type == "whisper"
        if language is not None and not self._is_whisper:
            raise InputError(f"`asr_language` ({language!r}) only applies to Whisper models.")
        self._language = language
        spellings = getattr(self._recognizer.tokenizer, "english_spelling_normalizer", None)
        self._normalize = EnglishTextNormalizer(spellings or {})

    def compute_scores(self, estimate: Audio, target: Audio, mixture: Audio, text: str | None) -> dict[str, float]:
        """Return `wer`, `mixture_wer` and the reference's `word_count`, or {} if it has no words. Signals are mono.

        The reference is `text`, or else the transcript of `target`.
        """
        if not (reference := self._normalize(text or self.transcribe_audio(target)).strip()):
            return {}
        measure = import_extra(METRIC_LIBRARIES["wer"], "metrics").word_error_rate
        signals = {"wer": estimate, "mixture_wer": mixture}
        hypotheses = {name: self._normalize(self.transcribe_audio(audio)) for name, audio in signals.items()}
        scores = {name: measure(hypothesis, reference).item() for name, hypothesis in hypotheses.items()}
        return scores | {"word_count": len(reference.split())}

    def transcribe_audio(self, audio: Audio) -> str:
        # Whisper invents words for silence.
        if np.ptp(audio.samples) == 0:
            return ""
        feature_extractor, options = self._recognizer.feature_extractor, dict[str, Any]()
        samples = audio.resample(rate := feature_extractor.sampling_rate).samples[0]
        if self._is_whisper:
            max_tokens = self._recognizer.model.config.max_target_positions - _PROMPT_TOKENS
            # Not `max_new_tokens`, for which each call logs a warning. Whisper adds its prompt to `max_length`.
            token_limit = min(_MAX_TOKENS_PER_SECOND * math.ceil(audio.seconds), max_tokens)
            options["generate_kwargs"] = {
                "max_length": token_limit,
                "max_new_tokens": None,
                "num_beams": 1,
                "language": self._language,
            }
            # Long-form decoding needs timestamps.
            options["return_timestamps"] = len(samples) > feature_extractor.n_samples
        return self._recognizer({"raw": samples, "sampling_rate": rate}, **options)["text"]


def _load_recognizer(source: str | os.PathLike, device: Any) -> Any:
    is_directory = as_path(source).is_dir()
    if not (is_directory or is_hub_id(source)):
        raise InputError(f"`asr_model` {os.fspath(source)!r} is neither a directory nor a Hub id.")
    name = os.fspath(as_path(source) if is_directory else source)
    return transformers.pipeline("automatic-speech-recognition", name, device=device, trust_remote_code=False)
