"""Configuration of the visual cue."""

from huggingface_hub.dataclasses import strict

from ...conditioning import FeatureSpec
from ..base import CueConfig

FRAME_RATE = 25
LIP_SIZE = 112
MAX_GRAY_LEVEL = 255
MAX_SECONDS = 3 * 3600
NUM_STAGES = 4
WINDOW_FRAMES = 5
# The front end halves a frame five times, and the batch statistics of a single frame need more than one value.
_MIN_LIP_SIZE = 2 ** (NUM_STAGES + 1) + 1


@strict
class VisualConfig(CueConfig):
    """The defaults are MuSE's.

    Args:
        lip_size: The side, in pixels, to which mouth crops are resized.
        front_end_width: Channels of the 3-D convolution and of ResNet-18's first stage. `viseme` has eight times as
            many.
        freeze_front_end: Freeze its weights and batch statistics, as for a pretrained front end.
        temporal_blocks: The number of residual convolutions over time, after the front end.
        pixel_mean, pixel_deviation: The statistics that standardize gray levels in [0, 1].
    """

    model_type = "tse_visual"
    feature_names = ("viseme",)
    # A pretrained front end lacks these layers, which are then trained from scratch.
    layers_added_to_pretrained = ("temporal_blocks",)

    lip_size: int = LIP_SIZE
    front_end_width: int = 64
    freeze_front_end: bool = False
    temporal_blocks: int = 5
    pixel_mean: float | int = 0.4161
    pixel_deviation: float | int = 0.1688

    @property
    def hidden_size(self) -> int:
        return self.front_end_width * 2 ** (NUM_STAGES - 1)

    @property
    def context_frames(self) -> int:
        """The number of other frames on which a frame's feature depends."""
        return WINDOW_FRAMES - 1 + 2 * self.temporal_blocks

    def describe(self, feature: str) -> FeatureSpec:
        return FeatureSpec("frames", self.hidden_size, lookahead=0 if self.causal else None, memory=self.context_frames)

    def validate_sizes(self) -> None:
        self.require_positive("front_end_width", "pixel_deviation")
        if self.lip_size < _MIN_LIP_SIZE:
            raise ValueError(f"`lip_size` must be at least {_MIN_LIP_SIZE}, got {self.lip_size}.")
        self.require_non_negative("temporal_blocks")
