"""Connects cue features to a separator's sites: alignment, fusion, and the mixture that both sides read."""

from .features import SPECTRUM, Feature, FeatureSpec, Site
from .injection import Conditioner, Injection, Injector
from .mixture import Mixture, StreamingChunk, StreamingState
from .stft import STFT

__all__ = [
    "SPECTRUM",
    "STFT",
    "Conditioner",
    "Feature",
    "FeatureSpec",
    "Injection",
    "Injector",
    "Mixture",
    "Site",
    "StreamingChunk",
    "StreamingState",
]
