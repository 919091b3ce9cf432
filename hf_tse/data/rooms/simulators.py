"""The image-source method, from either library.

Both give (sources, microphones, `length`) responses that start at emission, in which a path of `d` meters
has the amplitude `1 / d` before wall absorption.
"""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import torch

from ...cues.spatial.geometry import SPEED_OF_SOUND
from ...errors import InputError, import_extra
from .layout import Room

Simulator = Callable[[Room, int, int], np.ndarray]


def _simulate_with_pyroomacoustics(room: Room, length: int, sampling_rate: int) -> np.ndarray:
    pra = import_extra("pyroomacoustics", "rooms")
    max_distance = SPEED_OF_SOUND * length / sampling_rate
    # The highest reflection order within `max_distance`, except for rare images of a source near a corner.
    order = int(max_distance * np.linalg.norm(1 / room.size)) + 2 if room.rt60_seconds else 0
    box = pra.ShoeBox(room.size, sampling_rate, materials=pra.Material(1 - room.reflected_energy), max_order=order)
    box.add_microphone_array(room.microphones.T)
    for source in room.sources:
        box.add_source(source)
    box.compute_rir()
    filter_delay = pra.constants.get("frac_delay_length") // 2
    responses = np.zeros((len(room.sources), len(room.microphones), length))
    for source, microphone in np.ndindex(responses.shape[:2]):
        response = box.rir[microphone][source][filter_delay : filter_delay + length]
        responses[source, microphone, : len(response)] = response
    return responses


def _simulate_with_gpurir(room: Room, length: int, sampling_rate: int) -> np.ndarray:
    gpurir = import_module("gpuRIR")
    seconds = length / sampling_rate
    images = [count + 2 for count in gpurir.t2n(seconds, room.size)]
    walls = [room.reflected_energy**0.5] * 6
    # Without `Tdiff`: gpuRIR's own tail comes from a generator that cannot be seeded.
    responses = gpurir.simulateRIR(room.size, walls, room.sources, room.microphones, images, seconds, sampling_rate)
    return 4 * np.pi * responses[..., :length]


def _get_gpurir_obstacle() -> str | None:
    """Return why gpuRIR cannot run, or None. It exits the process on a CUDA error, even at import."""
    if find_spec("gpuRIR") is None:
        return "it is not installed"
    if torch.utils.data.get_worker_info() is not None:
        return "a loader worker must not initialize CUDA"
    return None if torch.cuda.is_available() else "there is no CUDA device"


def select_simulator(name: str) -> Simulator:
    if name == "pyroomacoustics":
        return _simulate_with_pyroomacoustics
    obstacle = _get_gpurir_obstacle()
    if obstacle and name == "gpuRIR":
        raise InputError(f"The room simulator gpuRIR cannot run: {obstacle}.")
    return _simulate_with_pyroomacoustics if obstacle else _simulate_with_gpurir
