"""The speaker cue: an enrollment recording of the target's voice."""

from .configuration import SpeakerConfig
from .modeling import SpeakerEncoder, SpeakerForClassification

__all__ = ["SpeakerConfig", "SpeakerEncoder", "SpeakerForClassification"]
