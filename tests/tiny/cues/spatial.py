import numpy as np

from hf_tse.cues.spatial.geometry import PAPER_ARRAY
from tests.tiny.voices import RATE

SETTINGS = {"encoding_size": 8, "embedding_size": 8}
AZIMUTHS = (30, 130)


def simulate_plane_wave(signal, azimuth, elevation=0, positions=PAPER_ARRAY):
    """A plane wave at each microphone. The first channel is `signal`."""
    azimuth, elevation = np.radians([azimuth, elevation])
    direction = [np.cos(azimuth) * np.cos(elevation), np.sin(azimuth) * np.cos(elevation), np.sin(elevation)]
    time_differences = np.subtract(positions, positions[0]) @ direction / 343
    shifts = np.exp(2j * np.pi * time_differences[:, None] * np.fft.rfftfreq(len(signal), 1 / RATE))
    return np.fft.irfft(np.fft.rfft(signal) * shifts, len(signal)).astype(np.float32)


def make_arguments(speaker, voices, rng):
    """The direction varies, so that the shared tests also cover time alignment."""
    track = [[0.07 * row, AZIMUTHS[speaker] + 5 * (row % 2), 0] for row in range(rng.integers(3, 6))]
    return {"mixture": sum(map(simulate_plane_wave, voices, AZIMUTHS, strict=True)), "direction": track}
