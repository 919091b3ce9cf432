"""Split names, and the splits that directories, file names or a column define."""

import re
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import datasets
import numpy as np

from ..errors import InputError
from ..utils.arrow import Table
from ..utils.manifests import MANIFEST_SUFFIXES, has_manifest_columns
from ..utils.rows import InvalidRows, format_row_label, join_truncated, to_id
from ..utils.tables import normalize_column_name
from .storage import is_saved_dataset, list_saved_splits, read_metadata

STANDARD_SPLITS = ("train", "validation", "test")
MISSING_SPLIT_MESSAGE = "It has no `split`. Write train, dev or test."

_ALIASES = {
    **dict.fromkeys(("train", "training", "tr"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "devel", "development", "cv"), "validation"),
    **dict.fromkeys(("test", "testing", "tt"), "test"),
    # Corpora use these for either validation or test data.
    **dict.fromkeys(("eval", "evaluation", "holdout", "heldout"), "eval"),
}
_FILLER_WORDS = "set|data|dataset|split|manifest"
_COLUMN_NAMES = ("split", "set", "subset", "partition")
_MANIFEST_STEMS = ("metadata", "mixtures", "manifest")
_TYPO_SIMILARITY = 0.75


class Splits(NamedTuple):
    """
    Attributes:
        parts: Each split's paths, or its dataset.
        naming: `explicit` if the data's author named the splits. `implicit` if a name may be a library's default, as
            `train` is, or the user named that very file. `none` for undivided data, whose only part is called `train`.
    """

    parts: Mapping[str, Any]
    naming: Literal["explicit", "implicit", "none"]

    def select_name(self, split: str | None, default_split: str) -> str:
        """Return the name of `split`, which must exist, or else of `default_split` or of the only split."""
        requested = default_split if split is None else split
        if requested in self.parts:
            return requested
        if names := [name for name in self.parts if normalize_split_name(name) == normalize_split_name(requested)]:
            return names[0]
        if len(self.parts) == 1 and normalize_split_name(requested) in STANDARD_SPLITS:
            (name,) = self.parts
            is_leak = self.naming == "explicit" and get_split_kind(name) == "train" != get_split_kind(requested)
            if self.naming == "none" or (split is None and not is_leak):
                return name
        advice = "It is undivided." if self.naming == "none" else f"Name one of its splits: {', '.join(self.parts)}."
        raise InputError(f"The data has no split {requested!r}. {advice}")


@lru_cache(maxsize=1024)
def _split_into_words(name: str) -> list[str]:
    words = re.findall(r"[^\W\d_]+|\d+", name.lower())
    return [stem for word in words if (stem := re.sub(f"(?:{_FILLER_WORDS})$", "", word))]


def normalize_split_name(name: str) -> str:
    """Return `validation` for `dev` or `Dev set`. Another name keeps its letters and digits, as in `train_360`."""
    words = _split_into_words(name)
    # LibriMix's train-100 is the usual training set.
    return _ALIASES.get("train" if words == ["train", "100"] else " ".join(words)) or re.sub(r"\W", "_", name)


def get_split_kind(name: str) -> str | None:
    """Return the split that a word of `name` refers to: `test` for `test-clean` or `speech_test`."""
    words = (word for index, word in enumerate(_split_into_words(name)) if index == 0 or len(word) > 2)
    return next((_ALIASES[word] for word in words if word in _ALIASES), None)


def mixes_train_and_held_out(names: Iterable[str]) -> bool:
    kinds = set(map(get_split_kind, names)) - {None}
    return "train" in kinds and len(kinds) > 1


def is_split_alias(name: str) -> bool:
    return normalize_split_name(name) in _ALIASES


def _includes_split_names(names: Collection[str]) -> bool:
    """Val, Dev and initials such as TT may be speakers, so they count only beside other splits."""

    def is_unambiguous(name: str) -> bool:
        prefix = re.split("[-_]", name)[0]
        is_full_word = is_split_alias(prefix) and prefix.lower().startswith(("train", "test", "validation"))
        return is_full_word or prefix in ("dev", "val", "valid")

    return any(map(is_unambiguous, names)) or mixes_train_and_held_out(names) or all(map(is_split_alias, names))


def name_single_split(name: str, part: Any) -> Splits:
    """Return one part as the split that its file or directory `name` refers to, or else as undivided data."""
    return (
        Splits({normalize_split_name(name): part}, "implicit")
        if is_split_alias(name)
        else Splits({"train": part}, "none")
    )


def group_by_split(paths: Iterable[Path]) -> dict[str, Path]:
    paths_by_split: dict[str, Path] = {}
    for path in paths:
        split = normalize_split_name(path.name if path.is_dir() else path.stem)
        if (other_path := paths_by_split.setdefault(split, path)) != path:
            raise InputError(f"{str(other_path)!r} and {str(path)!r} name the same split. Give one of them.")
    return paths_by_split


def find_splits(path: Path) -> Splits:
    """Return the paths of each split of local data: a directory, a manifest or Parquet files."""
    if path.is_file():
        return name_single_split(path.stem, [path])
    naming = read_metadata(path).naming
    if names := list_saved_splits(path):
        return Splits({name: [path / name] for name in names}, naming)
    if manifest := _find_manifest(path):
        return Splits({"train": [manifest]}, "none")
    if files := sorted([*path.glob("*.parquet"), *path.glob("data/*.parquet")]):
        shards: dict[str, list[Path]] = {}
        for file in files:
            # `datasets` writes SPLIT-00000-of-00002. In other names, any word may be the split.
            name = file.stem.split("-")[0] if "-of-" in file.stem else get_split_kind(file.stem) or "train"
            shards.setdefault(normalize_split_name(name), []).append(file)
        return Splits(shards, "implicit" if any(get_split_kind(file.stem) for file in files) else "none")
    manifests = group_by_split(
        file for file in _list_tables(path) if is_split_alias(file.stem) and has_manifest_columns(file)
    )
    directories = group_by_split(_find_split_directories(path, bool(manifests)))
    parts = {name: _find_only_split(directory) for name, directory in directories.items() if name not in manifests}
    parts |= {name: [file] for name, file in manifests.items()}
    if manifests and "train" not in parts:
        name = next(iter(manifests.values())).name
        raise InputError(f"{str(path)!r} has {name}, but no such file for train. Name the file itself.")
    return Splits(parts, "explicit") if parts else Splits({"train": [path]}, "none")


def _list_tables(directory: Path) -> list[Path]:
    """A .txt file in a directory is a transcript or a list of files."""
    suffixes = set(MANIFEST_SUFFIXES) - {".txt"}
    return sorted(file for file in directory.iterdir() if file.suffix.lower() in suffixes and file.is_file())


def _find_manifest(directory: Path) -> Path | None:
    files = [file for file in _list_tables(directory) if file.stem.lower() in _MANIFEST_STEMS]
    files = [file for file in files if file.suffix.lower() != ".json" or has_manifest_columns(file)]
    if len(files) > 1:
        raise InputError(f"{str(directory)!r} has both {files[0].name} and {files[1].name}. Name one of them.")
    return files[0] if files else None


def _find_split_directories(path: Path, has_manifests: bool) -> list[Path]:
    """Read as speakers, each of these would hold many people, and test data would enter training."""
    directories = [
        child for child in sorted(path.iterdir()) if child.is_dir() and not child.name.startswith((".", "__"))
    ]
    if not _includes_split_names([directory.name for directory in directories]):
        return []
    splits = [directory for directory in directories if get_split_kind(directory.name)]
    others = [directory for directory in directories if directory not in splits]
    if others and not has_manifests and not all(_find_manifest(split) or is_saved_dataset(split) for split in splits):
        raise InputError(
            f"In {str(path)!r}, {splits[0].name!r} looks like a split and {others[0].name!r} like a speaker. "
            "Name one split's directory, or list the files in a metadata.csv."
        )
    return splits


def _find_only_split(directory: Path) -> list[Path]:
    paths, *other_splits = find_splits(directory).parts.values()
    if other_splits:
        raise InputError(f"The split {str(directory)!r} holds several splits itself. Name it, or a directory in it.")
    return paths


def list_split_column_candidates(column_names: Iterable[str]) -> list[str]:
    return [name for expected in _COLUMN_NAMES for name in column_names if normalize_column_name(name) == expected]


def read_split_labels(table: Table) -> dict[str, set[str]]:
    """Return the lowercase values of each column that may define splits. An empty value gives ""."""
    labels_by_column = {}
    for column in list_split_column_candidates(table.column_names):
        labels = table.get_labels(column)
        values = [*labels.names, *[None] * bool((labels.codes < 0).any())]
        labels_by_column[column] = {_to_split_label(value, table.features.get(column)) for value in values}
    return labels_by_column


def select_split_column(labels_by_column: Mapping[str, set[str]]) -> str | None:
    """Return `split`, or else a column such as `subset` if its values distinguish splits."""
    for column, labels in labels_by_column.items():
        labels = labels - {""}
        is_dividing = len(set(map(get_split_kind, labels))) > 1 or (labels and all(map(is_split_alias, labels)))
        if normalize_column_name(column) == "split" or (is_dividing and _includes_split_names(labels)):
            return column
    return None


def divide_by_column(splits: Splits, invalid_rows: InvalidRows, remove_column: bool = False) -> Splits:
    """Divide a single dataset by its split column, if it has one. A stream is read through once for this.

    Rows whose value is empty or misspelled are added to `invalid_rows`.
    """
    data, *other_splits = splits.parts.values()
    if other_splits or not (candidates := list_split_column_candidates(data.column_names or next(iter(data), ()))):
        return splits
    is_stream = isinstance(data, datasets.IterableDataset)
    table = Table(list(data.select_columns(candidates)), features=data.features) if is_stream else Table(data)
    if (column := select_split_column(read_split_labels(table))) is None:
        return splits
    labels, feature = table.get_labels(column), table.features.get(column)
    # The last entry is that of code -1.
    names = np.array([*(normalize_split_name(_to_split_label(value, feature)) for value in labels.names), ""])
    parts = {}
    for name in dict.fromkeys(names.tolist()):
        indices = np.flatnonzero((names == name)[labels.codes])
        if error := _get_label_error(name, column):
            invalid_rows += [f"{format_row_label(table[index], index)}: {error}" for index in indices.tolist()]
        elif is_stream:
            parts[name] = data.filter(partial(_is_in_split, name, feature), input_columns=column)
        else:
            parts[name] = data.select(indices).remove_columns([column] if remove_column else [])
    if not parts:
        invalid_rows.raise_if_any()
    return Splits(parts, "explicit") if parts else splits


def check_no_held_out_rows(labels_by_column: Mapping[str, set[str]]) -> None:
    """Reject training data that mixes held-out rows with others. Data that is all held out was chosen on purpose."""
    column = select_split_column(labels_by_column)
    if column and len({get_split_kind(label) in ("train", None) for label in labels_by_column[column]}) > 1:
        labels = join_truncated(sorted(map(repr, labels_by_column[column])), ", ")
        raise InputError(
            f"The training data's `{column}` column mixes held-out rows with others: {labels}. "
            "Leave them out, or remove the column to train on them all."
        )


def _get_label_error(label: str, column: str) -> str | None:
    if not label:
        return MISSING_SPLIT_MESSAGE
    if not get_split_kind(label) and (matches := get_close_matches(label, _ALIASES, 1, _TYPO_SIMILARITY)):
        return f"Its `{column}` is {label!r}. Did you mean {_ALIASES[matches[0]]!r}?"
    return None


def _to_split_label(value: Any, feature: Any) -> str:
    text = to_id(value) or ""
    if text and isinstance(feature, datasets.ClassLabel):
        text = feature.names[int(text)] if int(text) >= 0 else ""
    return text.lower()


def _is_in_split(name: str, feature: Any, value: Any) -> bool:
    return normalize_split_name(_to_split_label(value, feature)) == name
