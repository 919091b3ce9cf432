"""Convolves sources with the impulse responses of a random room."""

from dataclasses import dataclass

import numpy as np
import scipy.fft
import torch
from torchaudio.functional import fftconvolve

from ...errors import InputError
from .layout import sample_room
from .responses import simulate_impulse_responses
from .settings import RoomSettings


@dataclass(frozen=True)
class SpatializedSources:
    """Float32 arrays.

    Attributes:
        images: (sources, microphones, samples). At the first microphone, each has its source's RMS and timing.
        directions: (sources, 2): azimuth and elevation in degrees.
        mic_positions: (microphones, 3) in meters, as in the settings.
    """

    images: np.ndarray
    directions: np.ndarray
    mic_positions: np.ndarray


def spatialise(
    sources: np.ndarray, settings: RoomSettings, sampling_rate: int, rng: np.random.Generator
) -> SpatializedSources:
    """Place `sources`, shaped (sources, samples), in a new room that depends only on `rng`."""
    if sources.ndim != 2 or not sources.size:
        raise InputError(f"Expected sources of shape (sources, samples), got {sources.shape}.")
    room, length = sample_room(len(sources), settings, rng), sources.shape[1]
    responses = simulate_impulse_responses(room, sampling_rate, rng, settings.simulator)
    # torchaudio's FFT has the output's length, which is slow if that has large prime factors.
    output_length = length + responses.shape[-1] - 1
    padded = np.pad(
        sources.astype(np.float32), [(0, 0), (0, scipy.fft.next_fast_len(output_length, True) - output_length)]
    )
    convolved = fftconvolve(torch.from_numpy(padded)[:, None], torch.from_numpy(responses)).numpy()
    delays = np.rint(room.arrival_seconds[:, 0] * sampling_rate).astype(int)
    images = np.stack([image[:, delay : delay + length] for image, delay in zip(convolved, delays, strict=True)])
    for image, source in zip(images, sources, strict=True):
        if image[0].any():
            image *= np.sqrt(np.square(source, dtype=float).sum() / np.square(image[0], dtype=float).sum())
    return SpatializedSources(images, room.directions.astype(np.float32), np.array(settings.mic_positions, np.float32))
