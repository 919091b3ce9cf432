"""A band-split transformer with two outputs: the target, and all other speech."""

from .configuration import BandTransformerConfig
from .modeling import BandTransformer

__all__ = ["BandTransformer", "BandTransformerConfig"]
