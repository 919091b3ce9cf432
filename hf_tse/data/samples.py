"""Converts any kind of dataset to mix-target samples."""

from collections.abc import Collection
from functools import partial
from typing import Any

import datasets

from ..errors import InputError
from ..utils.arrow import Table
from ..utils.manifests import get_column_role
from .base import SeededDataset
from .dynamic_mixing import DynamicMixingDataset
from .premixed import PredefinedMixtureDataset, PremixedDataset
from .schema import RowKind, get_row_kind
from .settings import DataSettings
from .streaming import StreamingDataset

_DATASET_CLASSES = {
    RowKind.SINGLE_SPEAKER: DynamicMixingDataset,
    RowKind.MIX_TARGET: PremixedDataset,
    RowKind.LISTED: PredefinedMixtureDataset,
}
_OPTIONAL_CUES = ("direction", "mic_positions", "video", "lips", "keywords")


def as_samples(
    data: Any,
    settings: DataSettings | None = None,
    sampling_rate: int = 16000,
    seed: int = 0,
    cues: Collection[str] | None = None,
) -> Any:
    """Return map-style samples for a `datasets.Dataset`, or a stream for a `datasets.IterableDataset`.

    Both have `set_epoch`. A sample has `mixture` and `target` at `sampling_rate`, `mixture_id`, `speaker_id` and its
    cues. Any other `data` is returned unchanged.

    Args:
        settings: For scoring, the result of `DataSettings.for_validation`.
        cues: A processor's `cue_arguments`. By default `enrollment`, and any built-in cue that mix-target rows have.
    """
    settings = settings or DataSettings()
    create_dataset = partial(_create_dataset, settings=settings, sampling_rate=sampling_rate, seed=seed, cues=cues)
    if isinstance(data, datasets.IterableDataset):
        return StreamingDataset(data, create_dataset, settings, seed)
    if isinstance(data, datasets.DatasetDict | datasets.IterableDatasetDict):
        raise InputError(f"Give one split of the data: {', '.join(map(str, data))}.")
    return create_dataset(Table(data)) if isinstance(data, datasets.Dataset) else data


def _create_dataset(
    table: Table, settings: DataSettings, sampling_rate: int, seed: int, cues: Collection[str] | None
) -> SeededDataset:
    if not len(table):
        raise InputError("The data has no rows.")
    kind = get_row_kind(table.column_names)
    if cues is None:
        roles = () if kind == RowKind.SINGLE_SPEAKER else set(map(get_column_role, table.column_names))
        cues = ["enrollment", *(name for name in _OPTIONAL_CUES if name in roles)]
    return _DATASET_CLASSES[kind](table, settings, sampling_rate, seed, cues)
