"""Sharding of samples across processes, and gathering of their results, in bounded memory."""

import pickle
from collections.abc import Callable, Iterator
from itertools import chain, islice, zip_longest
from typing import Any

import datasets
import torch
from torch import distributed
from tqdm import tqdm

_SAMPLES_PER_GATHER = 16
_ROWS_PER_REMAP = 200


def get_rank_and_world_size() -> tuple[int, int]:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def shard_samples(
    data: Any, open_samples: Callable[[Any], Any], limit: int | None
) -> tuple[int | None, Iterator[tuple[int, Any]]]:
    """Return the total sample count, if it is known, and this process's (index, sample) pairs."""
    rank, world_size = get_rank_and_world_size()
    samples = open_samples(data)
    if isinstance(samples, Iterator | torch.utils.data.IterableDataset):
        stream = samples.with_lazy_samples() if hasattr(samples, "with_lazy_samples") else samples
        return None, islice(enumerate(stream), rank, limit, world_size)
    total = min(len(samples), limit or len(samples))
    is_mapped = isinstance(data, datasets.Dataset) and data.cache_files and data.format["type"] != "custom"

    def iter_samples(current: Any) -> Iterator[tuple[int, Any]]:
        for count, index in enumerate(range(rank, total, world_size)):
            if is_mapped and "mixture" in data.column_names and count % _ROWS_PER_REMAP == 0:
                # Pages of a mapped file stay resident until it is unmapped. This copy has a new mapping.
                current = open_samples(pickle.loads(pickle.dumps(data)))
            yield index, current[index]

    return total, iter_samples(samples)


def gather_results[Result](local_results: Iterator[list[Result]], total: int | None) -> Iterator[Result]:
    """Yield the results of all processes in dataset order. `local_results` has a list for each local sample."""
    rank, world_size = get_rank_and_world_size()
    batch_size = _SAMPLES_PER_GATHER if world_size > 1 else 1
    with tqdm(desc="Evaluating", total=total, unit="sample", disable=True if rank else None) as progress:
        while any(shards := gather_objects(list(islice(local_results, batch_size)))):
            for results in filter(None, chain.from_iterable(zip_longest(*shards))):
                yield from results
                progress.update()


def gather_objects(local_object: Any) -> list[Any]:
    """Return `local_object` of each process, by rank."""
    objects = [local_object] * get_rank_and_world_size()[1]
    if len(objects) > 1:
        distributed.all_gather_object(objects, local_object)
    return objects
