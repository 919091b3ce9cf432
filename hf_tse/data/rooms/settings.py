"""The distribution of simulated rooms."""

from dataclasses import dataclass

import numpy as np
from huggingface_hub.dataclasses import strict

from ...cues.spatial.geometry import PAPER_ARRAY
from ...errors import InputError, check_names
from ...utils.settings import Number, Numbers

_MAX_RT60_SECONDS = 10


@strict
@dataclass
class RoomSettings:
    """The `data.room` section of a recipe, with the paper's values. A pair of numbers is a range to sample from.

    Args:
        smallest_metres, largest_metres: Length, width and height.
        rt60_seconds: The reverberation time. Zero gives the direct sound alone.
        distance_metres: From the center of the array to a source.
        wall_gap_metres: The minimum distance from a wall to a source or a microphone.
        mic_positions: (microphones, 3) in meters, along the room's axes. One microphone gives mono reverberation.
        simulator: `pyroomacoustics`, `gpuRIR`, or `auto` for gpuRIR wherever it can run.
    """

    smallest_metres: Numbers = (3, 3, 2.5)
    largest_metres: Numbers = (10, 10, 4)
    rt60_seconds: Numbers = (0.1, 0.5)
    distance_metres: Numbers = (0.5, 5)
    wall_gap_metres: Number = 0.5
    mic_positions: list[Numbers] | tuple[Numbers, ...] = PAPER_ARRAY
    simulator: str = "auto"

    def validate_simulator(self) -> None:
        check_names([self.simulator], ("auto", "gpuRIR", "pyroomacoustics"), "room simulator")

    def validate_ranges(self) -> None:
        rt60, distance = self.rt60_seconds, self.distance_metres
        if len(rt60) != 2 or not 0 <= rt60[0] <= rt60[1] <= _MAX_RT60_SECONDS:
            raise InputError(
                f"`rt60_seconds` must be a minimum and a maximum from 0 to {_MAX_RT60_SECONDS}, got {rt60}."
            )
        if len(distance) != 2 or not 0 < distance[0] <= distance[1] < np.inf:
            raise InputError(f"`distance_metres` must be a minimum and a maximum above 0, got {distance}.")
        if not self.wall_gap_metres > 0:
            raise InputError(f"`wall_gap_metres` must be positive, got {self.wall_gap_metres}.")

    def validate_sizes(self) -> None:
        smallest, largest = self.smallest_metres, self.largest_metres
        if len(smallest) != 3 or len(largest) != 3 or not np.less_equal(smallest, largest).all():
            raise InputError(
                "`smallest_metres` and `largest_metres` must each be a length, a width and a height, "
                f"the first no larger than the second, got {smallest} and {largest}."
            )
        if {len(position) for position in self.mic_positions} != {3}:
            raise InputError(f"`mic_positions` must be x, y and z for each microphone, got {self.mic_positions}.")
        if not (np.ptp(self.mic_positions, axis=0) + 2 * self.wall_gap_metres <= smallest).all():
            raise InputError(
                f"The array does not fit in a room of {smallest} m, {self.wall_gap_metres} m from the walls. "
                "Are `mic_positions` in meters?"
            )
