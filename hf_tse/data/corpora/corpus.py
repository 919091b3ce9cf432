"""A corpus whose entries have been listed, but not yet read."""

import os
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import InputError
from ...utils.files import as_path
from ...utils.rows import InvalidRows, Row

type PathLike = str | os.PathLike

SAMPLING_RATE = 16000
MIX_TARGET_COLUMNS = ("mixture_id", "speaker_id", "utterance_id", "mixture", "target")
SINGLE_SPEAKER_COLUMNS = ("utterance_id", "speaker_id", "audio")


class Entry(NamedTuple):
    """An utterance, or a mixture with a row for each speaker. `name` identifies it in the corpus's own lists."""

    name: str
    read: Callable[[], list[Row]]


@dataclass
class Corpus:
    """
    Attributes:
        credit: The attribution for the dataset card, in Markdown.
        license: The Hub's id of the strictest license among its parts, if known.
        features: The types of those `columns` that the package does not define.
        invalid_rows: The errors that were found while listing it.
        is_divided: False if the source has no splits, so that its only part is merely called `train`.
    """

    columns: Sequence[str]
    splits: Mapping[str, Iterable[Entry]]
    credit: str = ""
    license: str = ""
    features: dict[str, Any] = field(default_factory=dict)
    invalid_rows: InvalidRows = field(default_factory=InvalidRows)
    is_divided: bool = True


class EnrollmentPool[Clip]:
    """Each speaker's clips by utterance id, from which every target gets one fixed enrollment."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.clips: dict[str, dict[str, Clip]] = {}

    def add(self, speaker_id: str, utterance_id: str, clip: Clip) -> None:
        self.clips.setdefault(speaker_id, {}).setdefault(utterance_id, clip)

    def sample(self, mixture_id: str, speaker_id: str, utterance_id: str) -> Clip:
        candidates = [clip for name, clip in self.clips.get(speaker_id, {}).items() if name != utterance_id]
        if not candidates:
            raise InputError(f"Speaker {speaker_id!r} has no other utterance to enroll from.")
        return candidates[create_rng(self.seed, mixture_id, speaker_id).integers(len(candidates))]


def create_rng(seed: int, *ids: Any) -> np.random.Generator:
    """Seed by ids and not by position, so that a row does not depend on the other rows."""
    return np.random.default_rng([seed, *(zlib.crc32(str(value).encode()) for value in ids)])


def require_path(source: PathLike, role: str) -> Path:
    path = as_path(source).absolute()
    if not path.exists():
        raise InputError(f"The {role} {os.fspath(source)!r} does not exist.")
    return path
