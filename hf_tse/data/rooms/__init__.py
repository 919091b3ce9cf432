"""Room simulation: the image of each source at a microphone array."""

from .layout import Room, sample_room
from .responses import simulate_impulse_responses
from .settings import RoomSettings
from .spatialization import SpatializedSources, spatialise

__all__ = ["Room", "RoomSettings", "SpatializedSources", "sample_room", "simulate_impulse_responses", "spatialise"]
