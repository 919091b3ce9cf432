"""The visual cue: the lip movement of the target speaker."""

from .configuration import VisualConfig
from .cropping import find_faces, read_lips
from .modeling import VisualEncoder

__all__ = ["VisualConfig", "VisualEncoder", "find_faces", "read_lips"]
