"""The cues that a model takes, and which of them a sample keeps."""

from collections.abc import Collection, Sequence

import numpy as np

from ..cues import CUES
from ..errors import check_names
from .cue_sampling import BUILT_IN_SAMPLERS, CueSampler, FrameSampler
from .settings import DataSettings

_SAMPLERS_BY_COLUMN = {column: sampler for sampler in BUILT_IN_SAMPLERS for column in sampler.columns}


class CueSelector:
    """
    Args:
        arguments: A processor's `cue_arguments`.

    Attributes:
        columns: For each cue's name, the columns that can hold it.
        auxiliary_arguments: Columns that describe the recording, which dropout never removes.
        resampled_names: Cues that are sampled again even where a row holds them.
    """

    def __init__(self, arguments: Collection[str], settings: DataSettings) -> None:
        auxiliary = {name for cue in CUES.values() for name in cue.preparer_class.settings}
        self.auxiliary_arguments = [name for name in arguments if name in auxiliary]
        self.samplers = list(dict.fromkeys(_create_sampler(name) for name in arguments if name not in auxiliary))
        self.columns = {sampler.name: sampler.columns for sampler in self.samplers}
        self.needs_array = any(sampler.needs_array for sampler in self.samplers)
        self._microphone_count = len(settings.room_settings.mic_positions)

        dropout = settings.cue_dropout
        if not isinstance(dropout, dict):
            dropout = dict.fromkeys(self.columns, dropout)
        check_names(map(_get_cue_name, [*dropout, *settings.redraw_cues]), self.columns, "cue of this model")
        self.resampled_names = set() if settings.fixed else set(map(_get_cue_name, settings.redraw_cues))
        self._dropout = {} if settings.fixed else {_get_cue_name(name): value for name, value in dropout.items()}

    def is_array(self, channel_count: int) -> bool:
        """Return whether the model keeps that many channels separate. Any other mixture is downmixed."""
        return self.needs_array and channel_count == self._microphone_count

    def apply_dropout(self, available: Sequence[CueSampler], rng: np.random.Generator) -> list[CueSampler]:
        """If every cue is dropped, one is restored, in proportion to its probability of being kept."""
        keep_probabilities = 1 - np.array([self._dropout.get(sampler.name, 0) for sampler in available], float)
        indices = np.flatnonzero(rng.random(len(available)) < keep_probabilities).tolist()
        weights = keep_probabilities / keep_probabilities.sum() if keep_probabilities.any() else None
        return [available[index] for index in indices or [rng.choice(len(available), p=weights)]]


def _get_cue_name(column: str) -> str:
    return _SAMPLERS_BY_COLUMN[column].name if column in _SAMPLERS_BY_COLUMN else column


def _create_sampler(argument: str) -> CueSampler:
    if argument in _SAMPLERS_BY_COLUMN:
        return _SAMPLERS_BY_COLUMN[argument]
    for preparer_class in (cue.preparer_class for cue in CUES.values()):
        if argument in preparer_class.frame_rates:
            return FrameSampler(argument, preparer_class.frame_rates[argument], preparer_class)
    return CueSampler(argument)
