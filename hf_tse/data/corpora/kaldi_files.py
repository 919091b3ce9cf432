"""Kaldi's file formats, which WeSep's recipes use too: data directories, key-value lists and CTM alignments."""

from pathlib import Path

from ...errors import InputError
from ...utils.rows import Row
from ...utils.tables import read_numbered_lines
from ..splits import Splits, group_by_split, name_single_split
from .corpus import PathLike, require_path

_NON_WORDS = ("<eps>", "<sil>", "!sil", "sil", "sp")


def find_data_directories(source: PathLike, file_names: list[str]) -> Splits:
    """Return, by split, `source` or else its subdirectories that have any of `file_names`."""
    root = require_path(source, "directory")
    root = root.parent if root.is_file() else root
    if any((root / name).is_file() for name in file_names):
        return name_single_split(root.name, root)
    directories = [child for child in sorted(root.iterdir()) if any((child / name).is_file() for name in file_names)]
    if not directories:
        raise InputError(f"Neither {str(root)!r} nor a directory in it has {' or '.join(file_names)}.")
    return Splits(group_by_split(directories), "explicit")


def read_mapping(path: Path, required: bool = False) -> dict[str, str]:
    """Map the first word of each line to the remainder."""
    mapping: dict[str, str] = {}
    for location, line in read_numbered_lines(path) if required or path.is_file() else ():
        key, *value = line.split(maxsplit=1)
        if key in mapping:
            raise InputError(f"{location} lists {key!r} a second time.")
        mapping[key] = "".join(value)
    return mapping


def resolve_listed_path(name: str, directory: Path) -> Path:
    """Paths are relative to where the recipe ran, which is usually a parent of the list's `directory`."""
    if name.endswith("|"):
        raise InputError(f"{name!r} is a command, and commands are never run. List the audio file itself.")
    for parent in (directory, *directory.parents, Path.cwd()):
        if (parent / name).is_file():
            return parent / name
    raise InputError(f"The file {name!r} does not exist.")


class WordAlignments:
    """A CTM file: lines of `utterance channel start duration word`. Without `path`, no utterance is aligned."""

    def __init__(self, path: PathLike | None) -> None:
        self.columns = ["text"] if path is None else ["text", "word_times"]
        self._words: dict[str, list[tuple[float, float, str]]] = {}
        for location, line in () if path is None else read_numbered_lines(require_path(path, "CTM file")):
            if line.startswith(";;"):
                continue
            try:
                utterance_id, _, start, seconds, word, *_ = line.split()
                aligned_word = float(start), round(float(start) + float(seconds), 6), word
            except ValueError:
                raise InputError(f"{location} must be `utterance channel start duration word`: got {line!r}.") from None
            if word.lower() not in _NON_WORDS:
                self._words.setdefault(utterance_id, []).append(aligned_word)

    def get_transcript(self, utterance_id: str, text: str | None) -> Row:
        """Return `text` and `word_times`. `text` is kept if it fits, because aligners write `<unk>` for rare words."""
        if not (words := sorted(self._words.get(utterance_id, ()))):
            return {"text": text} if text else {}
        if len((text or "").split()) != len(words):
            text = " ".join(word for _, _, word in words)
        return {"text": text, "word_times": [[start, end] for start, end, _ in words]}
