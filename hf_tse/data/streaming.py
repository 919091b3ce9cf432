"""Samples from a `datasets.IterableDataset`, one window of rows at a time."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import Any, Self

import datasets
import torch

from ..utils.arrow import Table, disable_decoding
from ..utils.rows import Row, to_id
from .base import SeededDataset
from .schema import RowKind, get_row_kind
from .settings import DataSettings

# A stream that is sorted by speaker may need more than `stream_rows` rows to contain enough speakers.
_MAX_WINDOW_FACTOR = 20
_SCORING_WINDOW_SIZE = 16
_ORDER_STREAM_ID = 1000


class LazySample(Mapping):
    """A sample that is created when it is first read."""

    def __init__(self, dataset: SeededDataset, index: int) -> None:
        self._dataset, self._index = dataset, index

    @cached_property
    def _values(self) -> Row:
        return self._dataset.create_sample(self._index)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class StreamingDataset(torch.utils.data.IterableDataset):
    """An epoch is one pass. Samples depend on the seed, the epoch and the number of workers, which divide the shards.

    Args:
        create_dataset: Returns the map-style samples of a window's rows.
    """

    def __init__(
        self,
        data: datasets.IterableDataset,
        create_dataset: Callable[[Table], SeededDataset],
        settings: DataSettings,
        seed: int,
    ) -> None:
        self.data = disable_decoding(data.with_format(None))
        self.create_dataset, self.settings, self.seed = create_dataset, settings, seed
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        self._is_lazy = False

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(epoch)

    def with_lazy_samples(self) -> Self:
        """Return a copy whose samples cost nothing until they are read, for a rank that skips the others' samples."""
        dataset = copy.copy(self)
        dataset._is_lazy = True
        return dataset

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        samples = self._iter_lazy_samples()
        return samples if self._is_lazy else map(dict, samples)

    def _iter_lazy_samples(self) -> Iterator[LazySample]:
        worker = torch.utils.data.get_worker_info()
        worker_id, worker_count = (worker.id, min(worker.num_workers, self.data.num_shards)) if worker else (0, 1)
        first_window: SeededDataset | None = None
        row_count = sample_count = 0
        for rows in self._iter_windows():
            table = Table(rows, row_count, self.data.features)
            if first_window is None:
                first_window = self.create_dataset(table)
                first_window.set_epoch(int(self._epoch))
            window = first_window.with_window(table, worker_id, sample_count)
            indices: Iterable[int] = range(len(window))
            if get_row_kind(table.column_names) == RowKind.SINGLE_SPEAKER:
                indices = range(2 * len(rows))
                if self.settings.samples_per_epoch:
                    remaining = len(range(worker_id, self.settings.samples_per_epoch, worker_count)) - sample_count
                    if remaining <= 0:
                        return
                    indices = islice(indices, remaining)
            elif not self.settings.fixed:
                indices = window.create_rng(0, _ORDER_STREAM_ID).permutation(len(window)).tolist()
            for index in indices:
                sample_count += 1
                yield LazySample(window, index)
            row_count += len(rows)

    def _iter_windows(self) -> Iterator[list[Row]]:
        """Each window is buffered until the next is full, so that a short last window can be merged into it."""
        size, data = self.settings.stream_rows, self.data
        if not self.settings.fixed:
            data = data.shuffle(seed=self.seed * 1_000_003 + int(self._epoch), buffer_size=max(size // 5, 1))
        min_speaker_count = self.settings.talkers + (self.settings.absent_probability > 0)
        buffered: list[Row] = []
        rows: list[Row] = []
        speaker_ids = set()
        for row in data:
            rows.append(row)
            speaker_ids.add(to_id(row.get("speaker_id")))
            if get_row_kind(row) == RowKind.SINGLE_SPEAKER:
                limit = size if len(speaker_ids) >= min_speaker_count else size * _MAX_WINDOW_FACTOR
            else:
                limit = _SCORING_WINDOW_SIZE if self.settings.fixed and "enrollment" in row else size
            if len(rows) >= limit:
                if buffered:
                    yield buffered
                buffered, rows, speaker_ids = rows, [], set()
        if buffered or rows:
            yield buffered + rows
