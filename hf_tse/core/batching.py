"""Batches whose samples differ in length and in which cues they have.

An input `name` is zero-padded along axis 1, and `name_lengths` holds each sample's length. Zero means absent.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor


def get_lengths_name(name: str) -> str:
    return f"{name.removesuffix('_values')}_lengths"


def pad_and_stack(arrays: Sequence[np.ndarray | None]) -> np.ndarray:
    """Zero-pad every axis to its maximum size and stack. None becomes all zeros."""
    if len(arrays) == 1 and isinstance(arrays[0], np.memmap) and arrays[0].flags.writeable:
        # The cue of a long recording stays on disk.
        return np.asarray(arrays[0])[None]
    present = [array for array in arrays if array is not None]
    shape = map(max, zip(*(array.shape for array in present), strict=True))
    batch = np.zeros((len(arrays), *shape), present[0].dtype)
    for row, array in zip(batch, arrays, strict=True):
        if array is not None:
            row[tuple(map(slice, array.shape))] = array
    return batch


def group_indices(keys: Iterable[Hashable]) -> list[list[int]]:
    """Group the indices of equal keys, in order of first occurrence."""
    groups: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def iter_uniform_groups(
    inputs: Mapping[str, Tensor], names: Sequence[str], equal_lengths: bool
) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
    """Yield (row indices, inputs) for each group of rows that has the same non-empty subset of `names`.

    Args:
        equal_lengths: Also split rows whose lengths differ, so that no group contains padding.
    """
    lengths = {
        name: inputs[get_lengths_name(name)].tolist()
        if get_lengths_name(name) in inputs
        else [inputs[name].shape[1]] * len(inputs[name])
        for name in names
        if name in inputs
    }
    samples = zip(*lengths.values(), strict=True)
    for rows in group_indices(sizes if equal_lengths else tuple(map(bool, sizes)) for sizes in samples):
        group = {}
        for name, sizes in lengths.items():
            if max_length := max(sizes[row] for row in rows):
                group[name] = inputs[name][rows if len(rows) < len(sizes) else slice(None), :max_length]
                group[get_lengths_name(name)] = torch.tensor([sizes[row] for row in rows], device=inputs[name].device)
        if group:
            yield rows, group
