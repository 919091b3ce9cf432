"""A small full-band separator. It consists almost entirely of large matmuls, so it can be trained on a CPU."""

from .configuration import FullBandConfig
from .modeling import FullBand

__all__ = ["FullBand", "FullBandConfig"]
