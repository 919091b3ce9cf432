"""Preparation of the keywords' phoneme ids, and of the audio in which they are searched."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...errors import InputError
from ...media.audio import Audio
from ...media.spans import parse_spans
from ..base import CuePreparer
from .configuration import ENCODER_SAMPLING_RATE, TextConfig
from .tokenizer import PhonemeTokenizer


class KeywordPreparer(CuePreparer):
    arguments = ("keywords", "keywords_span")
    settings = ("keywords_span",)

    def __init__(self, config: TextConfig) -> None:
        super().__init__(config)
        self.tokenizer = PhonemeTokenizer(config.phonemes, config.pronunciations)

    def __call__(self, given: Mapping[str, Any], mixture: Audio | None) -> dict[str, np.ndarray]:
        if "keywords" not in given:
            return {}
        token_ids = self.tokenizer.encode_keywords(given["keywords"])
        if mixture is None:
            raise InputError("Keywords are searched in the complete mixture: they cannot be encoded alone or streamed.")
        audio = mixture.crop(*get_search_span(given, mixture)).to_mono().resample(ENCODER_SAMPLING_RATE)
        return {"keyword_ids": np.array(token_ids, np.int64), "keyword_audio_values": audio.samples[0]}


def get_search_span(arguments: Mapping[str, Any], mixture: Audio) -> tuple[float, float]:
    """Return the (start, end) in seconds in which the keywords are searched."""
    value = arguments.get("keywords_span")
    spans = [] if value is None else parse_spans(value, "`keywords_span`", mixture.seconds)
    if len(spans) > 1:
        raise InputError(f"`keywords_span` must be a single span, got {len(spans)}.")
    return spans[0] if spans else (0, mixture.seconds)
