"""Impulse responses: image sources for the early sound, and a diffuse field for the late.

The number of images grows with the cube of time, so a full response is too slow to simulate for each sample. It also
decays more slowly than the reverberation time that its walls were chosen for.
"""

from functools import lru_cache

import numpy as np
import scipy.fft
import torch
from scipy.spatial.distance import cdist
from torchaudio.functional import highpass_biquad

from ...cues.spatial.geometry import SPEED_OF_SOUND
from .layout import Room
from .simulators import select_simulator

_EARLY_SECONDS = 0.04
_FADE_SECONDS = 0.01
_HIGH_PASS_HZ = 50


def simulate_impulse_responses(
    room: Room, sampling_rate: int, rng: np.random.Generator, simulator: str = "auto"
) -> np.ndarray:
    """Return float32 (sources, microphones, samples), from emission until the room has decayed by 60 dB."""
    early_ends = room.arrival_seconds.max(1)[:, None, None] + _EARLY_SECONDS
    seconds = np.arange(int((early_ends.max() + room.rt60_seconds) * sampling_rate)) / sampling_rate
    early_length = int(early_ends.max() * sampling_rate)
    late_weight = np.clip(1 + (seconds - early_ends) / _FADE_SECONDS, 0, 1)

    responses = _simulate_diffuse_field(room, seconds, sampling_rate, rng) * np.sqrt(late_weight)
    early = select_simulator(simulator)(room, early_length, sampling_rate)
    responses[..., :early_length] += early * np.sqrt(1 - late_weight[..., :early_length])
    # Every image is positive, so they sum to a DC offset that no real room has. The filter clips at 1, hence the scale.
    scale = 4 * np.abs(responses).max()
    filtered = highpass_biquad(torch.from_numpy(responses / scale), sampling_rate, _HIGH_PASS_HZ, Q=0.5**0.5)
    return (filtered.numpy() * scale).astype(np.float32)


def _simulate_diffuse_field(
    room: Room, seconds: np.ndarray, sampling_rate: int, rng: np.random.Generator
) -> np.ndarray:
    """Return isotropic noise with the expected power of the image sources at each time."""
    shape = (len(room.sources), len(room.microphones))
    if room.rt60_seconds == 0:
        return np.zeros((*shape, len(seconds)))
    size = 1 << (len(seconds) - 1).bit_length()
    spacings = cdist(room.microphones, room.microphones).round(6)
    white = scipy.fft.rfft(rng.standard_normal((*shape, size), np.float32))
    coherent = np.einsum(
        "ijf,sjf->sif", _compute_coherence_factors(tuple(map(tuple, spacings)), size, sampling_rate), white
    )
    power = 4 * np.pi * SPEED_OF_SOUND / (room.volume * sampling_rate)
    return scipy.fft.irfft(coherent)[..., : len(seconds)] * (np.sqrt(power) * 10 ** (-3 * seconds / room.rt60_seconds))


@lru_cache(maxsize=8)
def _compute_coherence_factors(spacings: tuple[tuple[float, ...], ...], size: int, sampling_rate: int) -> np.ndarray:
    """Return (microphones, microphones, bins) matrices that give independent noises a diffuse field's coherence."""
    frequencies = scipy.fft.rfftfreq(size, 1 / sampling_rate)
    coherence = np.sinc(2 * frequencies[:, None, None] * np.array(spacings) / SPEED_OF_SOUND)
    # The symmetric root, since at low frequencies the matrix is singular.
    values, vectors = np.linalg.eigh(coherence)
    roots = (vectors * np.sqrt(values.clip(0))[:, None]) @ vectors.mT
    return np.ascontiguousarray(roots.transpose(1, 2, 0), np.float32)
