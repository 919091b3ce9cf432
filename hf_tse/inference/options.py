"""The arguments of an extraction that are not cues."""

from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

import numpy as np

from ..errors import InputError
from ..media.samples import check_format
from ..processing_tse import Sample
from .enrollment import SpeakerLabel
from .inputs import count_rows

_OFFLINE_OPTIONS = ("remove", "keep_channels", "output_sampling_rate", "assign", "num_speakers", "rttm")


@dataclass(frozen=True)
class Options:
    """The constructor of `TSEPipeline` and each of its extraction methods accept these.

    Attributes:
        remove: Output everything except the target.
        keep_channels: Whether the output has the channels of the mixture. By default a file has, unless they are a
            microphone array, and an array is mono.
        output_sampling_rate: By default that of the mixture.
        assign: Whether to determine who speaks when, and to use the separator only in overlaps. By default it is on
            if the enrollment is the only cue, except for a causal model or an array. False turns it off.
        num_speakers: The number of speakers in the recording. By default it is estimated.
        rttm: An RTTM file with the speakers' turns, which are then not estimated.
        batch_size: The number of samples that are processed together. It does not affect the results.
        window_seconds: The maximum duration of one forward pass. By default 6 to 20, depending on the model.
        progress: Whether to show progress bars. By default only on a terminal, after a delay.
    """

    remove: bool = False
    keep_channels: bool | None = None
    output_sampling_rate: int | None = None
    assign: bool | None = None
    num_speakers: int | None = None
    rttm: Any = None
    batch_size: int = 1
    window_seconds: float | None = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        for name in ("remove", "keep_channels", "assign"):
            if not isinstance(value := getattr(self, name), bool | np.bool_ | None):
                raise InputError(f"`{name}` must be True or False, got {value!r}.")
        for name in ("batch_size", "num_speakers"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, Integral) and int(value) > 0):
                raise InputError(f"`{name}` must be a positive integer, got {value!r}.")
        if self.output_sampling_rate is not None:
            check_format(1, self.output_sampling_rate, "`output_sampling_rate`: the output")
        if self.rttm is not None and self.num_speakers is not None:
            raise InputError("Give either `rttm` or `num_speakers`: an RTTM file determines the number of speakers.")

    @property
    def requests_assignment(self) -> bool:
        return bool(self.assign or self.num_speakers or self.rttm is not None)

    def check_inputs(self, inputs: Any) -> None:
        if self.rttm is not None and count_rows(inputs) != 1:
            raise InputError("`rttm` describes one recording, but several were given.")

    def check_streaming(self, cues: Sample) -> None:
        """Raise for an argument that needs the entire recording."""
        names = [name for name in _OFFLINE_OPTIONS if getattr(self, name)]
        if names := names + ["speaker"] * isinstance(cues.get("enrollment"), SpeakerLabel):
            raise InputError(f"A stream does not support `{names[0]}`. Extract from the complete recording instead.")

    def get_output_values(self) -> list[Any]:
        """Return the values that affect the output of any sample."""
        return [self.remove, self.keep_channels, self.output_sampling_rate]

    def get_analysis_values(self) -> list[Any]:
        """Return the values that affect the output of a sample whose recording is analyzed."""
        return [self.assign is False, self.requests_assignment, self.num_speakers, self.rttm]


OPTION_NAMES = tuple(field.name for field in fields(Options))
