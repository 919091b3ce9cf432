"""Saves a corpus atomically, with its files embedded."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import datasets
import pyarrow as pa
from datasets.arrow_writer import ArrowWriter
from tqdm import tqdm

from ...errors import InputError
from ...utils.files import create_temporary_directory, write_directory_atomically
from ...utils.rows import MAX_LISTED_ITEMS, InvalidRows, Row, join_truncated
from ..cue_sampling import BUILT_IN_SAMPLERS, MIN_SECONDS_TO_HALVE
from ..schema import RowKind, get_row_kind
from ..splits import normalize_split_name
from ..storage import FORMAT_VERSION, DatasetMetadata
from ..transcripts import Transcript
from .corpus import Corpus, Entry, PathLike, create_rng
from .embedding import embed_rows, get_feature, validate_row
from .hub import render_card

INVALID_ROWS_FILE = "bad_rows.txt"
_CUE_COLUMNS = [column for sampler in BUILT_IN_SAMPLERS for column in sampler.columns]
_BATCH_SIZE = 16
# A shuffled stream keeps a batch of each of several shards in memory, and a batch can be an entire shard.
_MAX_SHARD_SIZE = "32MB"


def write_corpus(
    corpus: Corpus,
    out: PathLike,
    splits: Sequence[str] | None = None,
    keywords: int | None = None,
    crop_lips: bool = False,
    skip_bad_rows: bool = False,
    seed: int = 0,
) -> dict[str, Counter[str]]:
    """Write the directory `out`, which `load_data`, `datasets.load_from_disk` and `datasets.load_dataset` read.

    Args:
        splits: By default, all splits of the corpus.
        keywords: Give each mix-target row that has `text` this many consecutive words as `keywords`.
        crop_lips: Store `lips` instead of each `video`, so that faces are not detected again in every epoch.
        skip_bad_rows: List invalid rows in bad_rows.txt and continue. By default they raise, and nothing is written.

    Returns:
        For each split, the number of `rows`, and of those that have each cue.
    """
    columns = list(corpus.columns)
    if keywords is not None and (keywords < 1 or get_row_kind(columns) != RowKind.MIX_TARGET or "text" not in columns):
        raise InputError("`keywords` must be at least 1, and needs rows of `mixture`, `target` and `text`.")
    columns += ["keywords"] * bool(keywords) + ["lips"] * (crop_lips and "video" in columns)
    columns = [name for name in dict.fromkeys(columns) if not (crop_lips and name in ("video", "face"))]
    features = datasets.Features({name: corpus.features.get(name) or get_feature(name) for name in columns})
    invalid_rows, counts = corpus.invalid_rows, {}
    converter = _RowConverter(columns, keywords, crop_lips, seed, invalid_rows, skip_bad_rows)
    with write_directory_atomically(out) as directory, create_temporary_directory(directory) as staging_directory:
        for split in _select_splits(splits, list(corpus.splits)):
            rows = converter.convert_split(tqdm(corpus.splits[split], split, unit=" entries", disable=None), split)
            counts[split] = _write_arrow_file(rows, features, staging_directory / split)
            if invalid_rows and not (skip_bad_rows and counts[split]):
                break
            if not counts[split]:
                raise InputError(f"The split {split!r} has no rows.")
        if not skip_bad_rows:
            invalid_rows.raise_if_any("Nothing was written. Fix them, or leave them out with --skip_bad_rows.")
        if not all(counts.values()):
            invalid_rows.raise_if_any("Nothing was written, since a split has no other rows.")
        if invalid_rows:
            (directory / INVALID_ROWS_FILE).write_text("\n".join(invalid_rows) + "\n", "utf-8")
            message = f"{len(invalid_rows)} left out, as {INVALID_ROWS_FILE} lists:\n  {join_truncated(invalid_rows)}"
            warnings.warn(message, stacklevel=2)
        info = datasets.DatasetInfo(description=corpus.credit, license=corpus.license, features=features)
        datasets.DatasetDict(
            {split: datasets.Dataset.from_file(str(staging_directory / split), info, split) for split in counts}
        ).save_to_disk(str(directory), max_shard_size=_MAX_SHARD_SIZE)
        (directory / "README.md").write_text(render_card(corpus, counts), "utf-8")
        DatasetMetadata(FORMAT_VERSION, "explicit" if corpus.is_divided else "none").save(directory)
    return counts


def _select_splits(requested: Sequence[str] | None, available: list[str]) -> list[str]:
    names = list(
        dict.fromkeys(name if name in available else normalize_split_name(name) for name in requested or available)
    )
    if missing := [name for name in names if name not in available]:
        raise InputError(f"There is no split {missing[0]!r}. The source has: {', '.join(available)}.")
    if invalid := [name for name in names if not re.fullmatch(r"\w+", name) or name == "all"]:
        raise InputError(f"A split cannot be named {invalid[0]!r}.")
    return names


def _write_arrow_file(rows: Iterable[Row], features: datasets.Features, path: Path) -> Counter[str]:
    """Return the number of `rows`, and of those that have each cue."""
    counts: Counter[str] = Counter()
    with path.open("wb") as file, ArrowWriter(features=features, stream=file) as writer:
        # As Arrow tables, because `datasets` needs torchcodec to encode audio values.
        for batch in batched(rows, _BATCH_SIZE, strict=False):
            writer.write_table(pa.Table.from_pylist(list(batch), features.arrow_schema))
            counts.update(name for row in batch for name in ("rows", *_CUE_COLUMNS) if name == "rows" or name in row)
        writer.finalize()
    return counts


@dataclass
class _RowConverter:
    columns: list[str]
    keyword_count: int | None
    crop_lips: bool
    seed: int
    invalid_rows: InvalidRows
    skip_invalid_rows: bool

    def convert_split(self, entries: Iterable[Entry], split: str) -> Iterator[Row]:
        """Yield embedded rows. After an invalid row that is not skipped, only validate, up to a full list of errors."""
        durations_by_speaker = defaultdict(list)
        for entry in entries:
            if not self.skip_invalid_rows and len(self.invalid_rows) >= MAX_LISTED_ITEMS:
                self.invalid_rows.append("Later rows were not checked.")
                return
            with self.invalid_rows.capture_errors(entry.name):
                rows = [{name: value for name, value in row.items() if value is not None} for row in entry.read()]
                durations = [validate_row(row, self.columns) for row in rows]
                embedded = embed_rows(list(map(self._add_keywords, rows)), self.columns, self.crop_lips)
                for row, seconds in zip(rows, durations, strict=True):
                    durations_by_speaker[row.get("speaker_id")].append(seconds)
                yield from embedded if self.skip_invalid_rows or not self.invalid_rows else ()
        if self.skip_invalid_rows or not self.invalid_rows:
            self._warn_of_missing_enrollments(durations_by_speaker, split)

    def _add_keywords(self, row: Row) -> Row:
        if not self.keyword_count or "keywords" in row or not (transcript := Transcript(row)).words:
            return row
        rng = create_rng(self.seed, row.get("mixture_id"), row.get("speaker_id"), row["text"])
        return row | {"keywords": transcript.sample_keywords([self.keyword_count] * 2, rng).text}

    def _warn_of_missing_enrollments(self, durations_by_speaker: dict[str | None, list[float]], split: str) -> None:
        """Such speakers are kept: they can interfere, and a repository or another cue may identify them."""
        is_single_speaker = get_row_kind(self.columns) == RowKind.SINGLE_SPEAKER
        min_seconds = MIN_SECONDS_TO_HALVE if is_single_speaker else float("inf")
        names = [
            repr(speaker_id)
            for speaker_id, (seconds, *others) in durations_by_speaker.items()
            if speaker_id is not None and not others and seconds < min_seconds
        ]
        if names and (is_single_speaker or not set(self.columns) & set(_CUE_COLUMNS)):
            cause = f"one recording, shorter than {min_seconds:g} s" if is_single_speaker else "one row"
            listed = join_truncated(names, ", ")
            warnings.warn(
                f"In {split}, these speakers have {cause}, so nothing to enroll from: {listed}.", stacklevel=2
            )
