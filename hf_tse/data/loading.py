"""Opens a directory, a manifest, a saved dataset or a Hub id, with its audio left undecoded."""

import os
import warnings
from itertools import islice
from pathlib import Path
from typing import Any

import datasets

from ..errors import InputError
from ..media.sources import is_hub_id
from ..utils.arrow import Table, disable_decoding
from ..utils.files import as_path
from ..utils.manifests import MANIFEST_SUFFIXES, is_manifest, read_column_names
from ..utils.rows import InvalidRows
from ..utils.tables import normalize_column_name
from .manifests import load_directory, load_manifest
from .splits import (
    STANDARD_SPLITS,
    Splits,
    divide_by_column,
    find_splits,
    get_split_kind,
    list_split_column_candidates,
    normalize_split_name,
    read_split_labels,
)
from .storage import download_metadata, is_saved_dataset, open_parquet, open_saved_dataset

_ROWS_PER_SHARD = 100
_MAX_SHARDS = 64


def load_data(
    source: str | os.PathLike, split: str | None = None, streaming: bool = False, *, default_split: str = "train"
) -> Any:
    """Return a `datasets.Dataset`, or with `streaming` a `datasets.IterableDataset`.

    Args:
        source: The output of `hf-tse prepare` or `save_to_disk`; a CSV, JSONL or Parquet file; a directory with a
            manifest, Parquet files or audio files; or a Hub id.
        split: A split that the data has. Undivided data serves as train, validation or test.
        default_split: Applies without `split`. Data with one split gives that one instead, except that a split which
            its author named `train` never replaces a held-out one.
    """
    path, invalid_rows = as_path(source), InvalidRows()
    splits = find_splits(path) if path.exists() else _load_from_hub(_to_hub_id(source), streaming)
    is_single = len(splits.parts) == 1
    name = next(iter(splits.parts)) if is_single else splits.select_name(split, default_split)
    part = splits.parts[name]
    data = open_split(part, invalid_rows, streaming) if path.exists() else disable_decoding(part)
    if is_single:
        splits = splits._replace(parts={name: data})
        if path.exists() or not streaming:
            splits = divide_by_column(splits, invalid_rows)
        elif column := _find_streamed_split_column(data):
            raise InputError(
                f"{str(source)!r} defines its splits in the column `{column}`, so all of it must be read to find them. "
                "Load it without streaming."
            )
    invalid_rows.raise_if_any()
    if is_single:
        name = splits.select_name(split, default_split)
        if name in STANDARD_SPLITS and (unused := [other for other in splits.parts if other not in STANDARD_SPLITS]):
            warnings.warn(
                f"Rows of these splits are used only if requested by name: {', '.join(unused)}.", stacklevel=2
            )
        data = splits.parts[name]
    if streaming and isinstance(data, datasets.Dataset):
        return data.to_iterable_dataset(min(len(data) // _ROWS_PER_SHARD + 1, _MAX_SHARDS))
    return data


def list_splits(source: str | os.PathLike) -> list[str]:
    """Return the normalized names of the splits that `load_data` finds in `source`."""
    path, invalid_rows = as_path(source), InvalidRows()
    splits = find_splits(path) if path.exists() else _load_from_hub(_to_hub_id(source), streaming=True)
    (name, part), *other_splits = splits.parts.items()
    if not other_splits and path.exists() and _may_have_split_column(part[0]):
        # As a stream, which copies no Parquet file into the cache.
        splits = divide_by_column(splits._replace(parts={name: open_split(part, invalid_rows, True)}), invalid_rows)
    elif not other_splits and not path.exists() and _find_streamed_split_column(disable_decoding(part)):
        splits = divide_by_column(_load_from_hub(str(source), streaming=False), invalid_rows)
    invalid_rows.raise_if_any()
    return list(map(normalize_split_name, splits.parts))


def open_split(paths: list[Path], invalid_rows: InvalidRows, streaming: bool = False) -> Any:
    """Open one entry of `find_splits`. Only Arrow and Parquet files are streamed."""
    path = paths[0]
    if path.suffix == ".parquet":
        return open_parquet(paths, streaming)
    if is_saved_dataset(path):
        return open_saved_dataset(path, streaming)
    if path.is_dir():
        return load_directory(path)
    if not is_manifest(path):
        raise InputError(f'{str(path)!r} is not a .csv, .tsv, .jsonl or .parquet file. Save a table as "CSV UTF-8".')
    return load_manifest(path, invalid_rows)


def _load_from_hub(hub_id: str, streaming: bool) -> Splits:
    naming = download_metadata(hub_id).naming
    return Splits(datasets.load_dataset(hub_id, streaming=streaming), naming)


def _find_streamed_split_column(stream: Any) -> str | None:
    """Decide from the first row, because a remote stream cannot be read through."""
    if stream.column_names and not list_split_column_candidates(stream.column_names):
        return None
    for column, labels in read_split_labels(Table(list(islice(stream, 1)), features=stream.features)).items():
        if normalize_column_name(column) == "split" or any(map(get_split_kind, labels)):
            return column
    return None


def _may_have_split_column(path: Path) -> bool:
    """Avoids searching for every audio file a second time."""
    if is_manifest(path):
        return bool(list_split_column_candidates(read_column_names(path)))
    return path.is_file() or is_saved_dataset(path)


def _to_hub_id(source: str | os.PathLike) -> str:
    if not is_hub_id(source) or Path(source).suffix in MANIFEST_SUFFIXES:
        raise InputError(f"The data {str(source)!r} does not exist.")
    return str(source)
