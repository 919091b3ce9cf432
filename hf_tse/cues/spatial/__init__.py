"""The spatial cue: the target's direction from a microphone array."""

from .arguments import read_direction as read_direction
from .arguments import read_mic_positions as read_mic_positions
from .configuration import SpatialConfig
from .modeling import SpatialEncoder

__all__ = ["SpatialConfig", "SpatialEncoder"]
