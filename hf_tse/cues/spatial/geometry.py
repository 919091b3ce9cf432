"""Array geometry. Azimuth runs counter-clockwise from +x, and elevation up from the x-y plane."""

import numpy as np

SPEED_OF_SOUND = 343.0
PAPER_ARRAY = ((-0.05, 0.0, 0.0), (-0.05 / 3, 0.0, 0.0), (0.05 / 3, 0.0, 0.0), (0.05, 0.0, 0.0))
"""Four microphones in a line over 10 cm."""


def compute_angles(offsets: np.ndarray) -> np.ndarray:
    """(..., 3) vectors to (..., 2): azimuth from 0 to 360, and elevation, in degrees."""
    x, y, z = np.moveaxis(offsets, -1, 0)
    return np.stack([np.degrees(np.arctan2(y, x)) % 360, np.degrees(np.arctan2(z, np.hypot(x, y)))], -1)
