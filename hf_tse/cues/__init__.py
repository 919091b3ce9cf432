"""The built-in cues, one package per modality. Importing this package registers them."""

from . import spatial, speaker, text, visual
from .base import CUES, CueConfig, CueEncoder, CuePreparer, register_cue
from .spatial import *  # noqa: F403
from .speaker import *  # noqa: F403
from .text import *  # noqa: F403
from .visual import *  # noqa: F403

__all__ = ["CUES", "CueConfig", "CueEncoder", "CuePreparer", "register_cue"]
__all__ += speaker.__all__
__all__ += spatial.__all__
__all__ += visual.__all__
__all__ += text.__all__
