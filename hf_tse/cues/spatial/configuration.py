"""The config of the spatial cue."""

import os
from collections.abc import Sequence
from typing import Any

from huggingface_hub.dataclasses import strict

from ...conditioning import FeatureSpec
from ...errors import InputError
from ..base import CueConfig
from .arguments import read_mic_positions
from .geometry import PAPER_ARRAY

MAX_ANY_ARRAY_MICROPHONES = 8


@strict
class SpatialConfig(CueConfig):
    """The defaults are the paper's.

    Args:
        mic_positions: (microphones, 3) in meters. It fixes the channel count; a sample may override the positions.
        any_array: Accept 2 to 8 microphones in any layout, which each `direction` must then give as `mic_positions`.
            It needs `steered` as the only feature. The config's `mic_positions` only serve simulated rooms.
        mic_pairs: The channels to compare. By default each with the next, and the first with the last.
        encoding_size: Sinusoids for each angle in `multiply_emb` and `init_state_emb`.
        embedding_size: The size of `multiply_emb`.
    """

    model_type = "tse_spatial"
    feature_names = ("cdf", "sdf", "ipd", "delta_stft", "multiply_emb", "init_state_emb", "steered")

    mic_positions: Any = PAPER_ARRAY
    any_array: bool = False
    mic_pairs: list[list[int] | tuple[int, ...]] | None = None
    encoding_size: int = 40
    embedding_size: int = 128

    def __post_init__(self, **kwargs: Any) -> None:
        # A config is untrusted, so it must not name a file to read.
        is_text = isinstance(self.mic_positions, str | os.PathLike)
        positions = None if is_text else read_mic_positions(self.mic_positions)
        if positions is None or len(positions) < 2:
            raise InputError(f"`mic_positions` must list two or more (x, y, z), got {self.mic_positions!r}.")
        self.mic_positions = positions.tolist()
        super().__post_init__(**kwargs)

    @property
    def num_microphones(self) -> int:
        return len(self.mic_positions)

    @property
    def pairs(self) -> Sequence[Sequence[int]]:
        if self.mic_pairs is not None:
            return self.mic_pairs
        last = self.num_microphones - 1
        return [(index, index + 1) for index in range(last)] + ([(0, last)] if last > 1 else [])

    def describe(self, feature: str) -> FeatureSpec:
        pairs = len(self.pairs)
        return {
            "cdf": FeatureSpec("map", pairs),
            "sdf": FeatureSpec("map", pairs),
            "ipd": FeatureSpec("map", 2 * pairs, names_target=False),
            "delta_stft": FeatureSpec("map", 2 * pairs, names_target=False),
            "multiply_emb": FeatureSpec("frames", self.embedding_size, fusion="multiply"),
            "init_state_emb": FeatureSpec("frames", 2 * self.encoding_size, site="state", fusion="add"),
            "steered": FeatureSpec("map", 4),
        }[feature]

    def validate_sizes(self) -> None:
        self.require_positive("encoding_size", "embedding_size")
        if self.encoding_size % 2:
            raise ValueError(f"`encoding_size` must be even, got {self.encoding_size}.")
        if self.any_array and self.features != ["steered"]:
            raise ValueError(f"`any_array` needs `steered` as the only spatial feature, got {self.features}.")
        channels = set(range(self.num_microphones))
        if not self.pairs or any(len(pair) != 2 or len(channels & set(pair)) != 2 for pair in self.pairs):
            raise ValueError(
                f"`mic_pairs` must be pairs of different channels from 0 to {max(channels)}, got {self.mic_pairs}."
            )
