"""Cue repositories: datasets in which a sample's cues are looked up by its speaker or mixture."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Self

import datasets
import numpy as np

from ..errors import InputError
from ..utils.arrow import Labels, Table
from ..utils.rows import Row, to_id
from .loading import load_data
from .settings import REPOSITORY_KEYS, RepositorySettings


class CueRepository:
    """
    Args:
        keys: The id columns in which a candidate must equal the sample.
        shuffle: Whether candidates come in random order.
        enrollment_column: The column that holds enrollments.
    """

    def __init__(self, table: Table, keys: Sequence[str], shuffle: bool, enrollment_column: str) -> None:
        if not keys or not set(keys) <= set(table.column_names):
            expected = " and ".join(f"`{key}`" for key in keys) or "`speaker_id` or `mixture_id`"
            raise InputError(f"A cue repository needs {expected} to look cues up by: it has {table.column_names}.")
        self.table, self.keys, self.shuffle, self.enrollment_column = table, keys, shuffle, enrollment_column
        self._present_masks: dict[tuple[str, ...], np.ndarray] = {}

    @classmethod
    def from_settings(cls, settings: RepositorySettings, fixed: bool) -> Self:
        data = settings.data
        table = Table(data if isinstance(data, datasets.Dataset) else load_data(data, default_split=settings.split))
        keys = [key for key in REPOSITORY_KEYS[settings.key or "both"] if settings.key or key in table.column_names]
        enrollment_column = "enrollment" if "enrollment" in table.column_names else "audio"
        return cls(table, keys, settings.choice == "random" and not fixed, enrollment_column)

    @cached_property
    def labels(self) -> dict[str, Labels]:
        return {key: self.table.get_labels(key) for key in self.keys}

    def find_candidates(self, sample: Row, columns: tuple[str, ...]) -> np.ndarray:
        """Return the indices of the rows that have the sample's keys and a value in any of `columns`."""
        indices, *others = (labels.find_indices(to_id(sample.get(key))) for key, labels in self.labels.items())
        for other in others:
            indices = np.intersect1d(indices, other, assume_unique=True)
        if columns not in self._present_masks:
            self._present_masks[columns] = np.any(list(map(self.table.get_present_mask, columns)), axis=0)
        return indices[self._present_masks[columns][indices]]

    def iter_candidates(self, sample: Row, columns: tuple[str, ...], rng: np.random.Generator) -> Iterator[Row]:
        indices = self.find_candidates(sample, columns)
        rows = (self.table[index] for index in (rng.permutation(indices) if self.shuffle else indices))
        return (row for row in rows if any(name in row for name in columns))
