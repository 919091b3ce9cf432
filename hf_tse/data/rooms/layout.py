"""Room geometry: the size, and the positions of microphones and sources."""

from dataclasses import dataclass

import numpy as np

from ...cues.spatial.geometry import SPEED_OF_SOUND, compute_angles
from ...errors import InputError
from .settings import RoomSettings

_CANDIDATES_PER_SOURCE = 256
_MAX_ATTEMPTS = 50


@dataclass(frozen=True)
class Room:
    """A box with equally absorbent walls. Lengths are in meters, from one corner.

    Attributes:
        size: (3,).
        microphones, sources: (count, 3) each.
    """

    size: np.ndarray
    rt60_seconds: float
    microphones: np.ndarray
    sources: np.ndarray

    @property
    def volume(self) -> float:
        return float(self.size.prod())

    @property
    def reflected_energy(self) -> float:
        """The fraction that a wall reflects, by Eyring's formula. Sabine's has no solution for a large, dry room."""
        if self.rt60_seconds == 0:
            return 0.0
        mean_free_path = 2 / (1 / self.size).sum()
        return float(10 ** (-6 * mean_free_path / (SPEED_OF_SOUND * self.rt60_seconds)))

    @property
    def directions(self) -> np.ndarray:
        """(sources, 2): azimuth and elevation in degrees, seen from the center of the array."""
        return compute_angles(self.sources - self.microphones.mean(0))

    @property
    def arrival_seconds(self) -> np.ndarray:
        """(sources, microphones): the propagation time of the direct path."""
        return np.linalg.norm(self.sources[:, None] - self.microphones, axis=-1) / SPEED_OF_SOUND


def sample_room(source_count: int, settings: RoomSettings, rng: np.random.Generator) -> Room:
    """Sample a room whose sources are uniform over the volume at an allowed distance from the array."""
    array = np.array(settings.mic_positions, float)
    gap, (min_distance, max_distance) = settings.wall_gap_metres, settings.distance_metres
    for _ in range(_MAX_ATTEMPTS):
        size = rng.uniform(settings.smallest_metres, settings.largest_metres)
        microphones = array + rng.uniform(gap - array.min(0), size - gap - array.max(0))
        # Sampled within the shell and then tested against the walls, so that a fixed distance works too.
        directions = rng.standard_normal((_CANDIDATES_PER_SOURCE * source_count, 3))
        outer_radius = np.clip(np.linalg.norm(size - 2 * gap), min_distance, max_distance)
        distances = np.cbrt(rng.uniform(min_distance**3, outer_radius**3, (len(directions), 1)))
        positions = microphones.mean(0) + distances * directions / np.linalg.norm(directions, axis=1, keepdims=True)
        inside = positions[((positions >= gap) & (positions <= size - gap)).all(1)]
        if len(inside) >= source_count:
            return Room(size, rng.uniform(*settings.rt60_seconds), microphones, inside[:source_count])
    raise InputError(
        f"Sources at `distance_metres` {settings.distance_metres} do not fit in rooms of up to "
        f"{settings.largest_metres} m, {gap} m from the walls."
    )
