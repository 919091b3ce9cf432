"""The stages that `TSEPipeline` runs around the model, for recordings of any length and for streams."""

from .enrollment import Voice
from .results import Report, Result, Speaker
from .streaming import Stream

__all__ = ["Report", "Result", "Speaker", "Stream", "Voice"]
