"""Converts `direction` and `mic_positions` to encoder inputs, and checks them against the mixture's channels."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...errors import InputError
from ...media.audio import Audio
from ..base import CuePreparer
from .arguments import read_direction, read_mic_positions
from .configuration import MAX_ANY_ARRAY_MICROPHONES, SpatialConfig


def check_channels(channels: int, microphones: int, owner: str = "the model's ") -> None:
    if channels != microphones:
        raise InputError(
            f"The mixture has {channels} channel{'s' * (channels != 1)}, but {owner}`mic_positions` has "
            f"{microphones} microphone{'s' * (microphones != 1)}. It needs one channel for each, in the same order."
        )


def _count_any_array_microphones(positions: np.ndarray | None, mixture: Audio | None) -> int:
    if mixture is not None and mixture.channels == 1:
        raise InputError("`direction` needs a recording with a channel for each microphone, but the mixture is mono.")
    if positions is None:
        raise InputError("`direction` needs `mic_positions`: the x, y and z of each channel's microphone, in meters.")
    if not 2 <= len(positions) <= MAX_ANY_ARRAY_MICROPHONES:
        raise InputError(f"`mic_positions` must have 2 to {MAX_ANY_ARRAY_MICROPHONES} rows, got {len(positions)}.")
    return len(positions)


class DirectionPreparer(CuePreparer):
    config: SpatialConfig
    arguments = ("direction", "mic_positions")
    settings = ("mic_positions",)

    def __call__(self, given: Mapping[str, Any], mixture: Audio | None) -> dict[str, np.ndarray]:
        track, positions = read_direction(given.get("direction")), read_mic_positions(given.get("mic_positions"))
        microphones = self.config.num_microphones
        if self.config.any_array:
            if track is None:
                return {}
            microphones = _count_any_array_microphones(positions, mixture)
        if mixture is not None and positions is not None:
            check_channels(mixture.channels, len(positions), owner="")
        channels = len(positions) if positions is not None else microphones if mixture is None else mixture.channels
        if track is None and channels != microphones and (positions is None or channels == 1):
            # Not an array recording: the model's other cues may still apply.
            return {}
        check_channels(channels, microphones)
        inputs = {"microphone_values": np.array(self.config.mic_positions if positions is None else positions, "f4")}
        if track is not None:
            inputs["direction_values"] = track.astype(np.float32)
        return inputs

    def keeps_channels(self, prepared: Mapping[str, np.ndarray]) -> bool:
        return "microphone_values" in prepared
