"""LibriSpeech, as single-speaker rows and as the source of mixtures."""

from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path

from ...errors import InputError
from ...utils.files import find_files
from ...utils.rows import Row
from ..splits import normalize_split_name
from .corpus import SINGLE_SPEAKER_COLUMNS, Corpus, EnrollmentPool, Entry, PathLike, require_path
from .kaldi_files import WordAlignments, read_mapping

CREDIT = "Speech: LibriSpeech (Panayotov et al., 2015), CC BY 4.0."
LICENSE = "cc-by-4.0"
SPLITS_BY_SUBSET = {"train-clean-100": "train", "dev-clean": "validation", "test-clean": "test"}

_read_transcripts = lru_cache(maxsize=64)(read_mapping)


def librispeech(source: PathLike, word_times: PathLike | None = None) -> Corpus:
    """Return single-speaker rows with their transcripts.

    Args:
        source: The parent directory of subsets such as `train-clean-100`, or one subset.
        word_times: A CTM file, with which keyword samples need not be entire utterances.
    """
    alignments = WordAlignments(word_times)

    def read_rows(path: Path) -> list[Row]:
        return [{"audio": path, **read_utterance_metadata(path, alignments)}]

    def list_entries(subset: Path) -> Iterator[Entry]:
        return (Entry(path.stem, partial(read_rows, path)) for path in find_files(subset, (".flac",)))

    splits = {name: list_entries(subset) for name, subset in find_subsets(source).items()}
    return Corpus([*SINGLE_SPEAKER_COLUMNS, *alignments.columns], splits, CREDIT, LICENSE)


def find_subsets(source: PathLike) -> dict[str, Path]:
    """Return the subset directories by split. Those not in `SPLITS_BY_SUBSET` have names like `train_clean_360`."""
    root = require_path(source, "LibriSpeech directory")
    root = root / "LibriSpeech" if (root / "LibriSpeech").is_dir() else root
    subsets = [path for path in [root, *sorted(root.glob("*"))] if any(path.glob("*/*/*-*-*.flac"))]
    if not subsets:
        raise InputError(f"{str(root)!r} is not LibriSpeech: it has no files such as test-clean/61/70968/*.flac.")
    return {SPLITS_BY_SUBSET.get(subset.name) or normalize_split_name(subset.name): subset for subset in subsets}


def index_utterances(subset: Path, seed: int) -> EnrollmentPool[Path]:
    pool: EnrollmentPool[Path] = EnrollmentPool(seed)
    for path in find_files(subset, (".flac",)):
        pool.add(get_speaker_id(path.stem), path.stem, path)
    return pool


def get_speaker_id(utterance_id: str) -> str:
    return utterance_id.split("-")[0]


def read_utterance_metadata(path: Path, alignments: WordAlignments) -> Row:
    """Return the ids of an utterance, and its words if its chapter has a transcript."""
    text = _read_transcripts(path.with_name(f"{path.stem.rpartition('-')[0]}.trans.txt")).get(path.stem)
    ids = {"utterance_id": path.stem, "speaker_id": get_speaker_id(path.stem)}
    return ids | alignments.get_transcript(path.stem, text)
