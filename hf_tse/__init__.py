"""Target speaker extraction for Hugging Face. Importing the package registers its models and its pipeline."""

from importlib import import_module
from typing import Any

from . import cues, separators
from .auto import register_with_transformers
from .conditioning import Conditioner, Feature, FeatureSpec, Mixture, Site
from .configuration_tse import TSEConfig
from .cues import *  # noqa: F403
from .errors import InputError
from .inference import Report, Result, Speaker, Stream, Voice
from .modeling_tse import TSEForExtraction, TSEOutput
from .pipeline import TSEPipeline
from .pretrained import bundled
from .processing_tse import TSEProcessor
from .separators import *  # noqa: F403

# Imported on first use, since inference does not need the training and export libraries.
_LAZY_MODULES = {
    "DataSettings": "data.settings",
    "TSECollator": "data.collator",
    "export_onnx": "export",
    "load_data": "data.loading",
    "TSETrainer": "training.trainer",
    "TSETrainingArguments": "training.arguments",
}

__all__ = [
    "Conditioner",
    "Feature",
    "FeatureSpec",
    "InputError",
    "Mixture",
    "Report",
    "Result",
    "Site",
    "Speaker",
    "Stream",
    "TSEConfig",
    "TSEForExtraction",
    "TSEOutput",
    "TSEPipeline",
    "TSEProcessor",
    "Voice",
    "bundled",
]
__all__ += cues.__all__
__all__ += separators.__all__

register_with_transformers()


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_LAZY_MODULES[name]}", __name__), name)
