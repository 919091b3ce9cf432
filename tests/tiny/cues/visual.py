import numpy as np

from tests.tiny.voices import RATE

SIDE = 36
SETTINGS = {"lip_size": SIDE, "front_end_width": 2, "temporal_blocks": 2}


def make_arguments(speaker, voices, rng):
    """A dark mouth, as wide as suits the speaker, that opens with the voice."""
    hop = RATE // 25
    loudness = np.array([voices[speaker][start : start + hop].std() for start in range(0, len(voices[speaker]), hop)])
    y, x = np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j]
    inside = (x / (0.3 + 0.6 * speaker)) ** 2 + (y / (0.1 + 8 * loudness[:, None, None])) ** 2 < 1
    return {"lips": (np.where(inside, 20, 180) + rng.integers(0, 10, inside.shape)).astype(np.uint8)}
