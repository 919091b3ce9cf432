"""Assigns each sample a path in an output directory."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..media.sources import get_path
from ..media.spans import parse_spans
from ..media.writing import FORMATS
from ..utils.files import InputFiles
from .inputs import InputRow

_RESERVED_CHARACTERS = dict.fromkeys(map(ord, '/\\:*?"<>|\0'), "_")


class OutputDirectory:
    """Gives each sample a unique path, which is the same in a rerun and never that of an input.

    Args:
        all_rows: Every row, if they can be read in advance. Names then do not depend on the order of the rows.
    """

    def __init__(
        self, path: Path, format: str, overwrite: bool, input_files: InputFiles, all_rows: Iterable[InputRow] | None
    ) -> None:
        self._path, self._suffix, self._input_files = path, f".{format}", input_files
        self._may_replace_later_input = overwrite and all_rows is None
        self._candidate_counts: Counter[str] = Counter()
        self._assigned: set[str] = set()
        for index, row in enumerate(all_rows or ()):
            input_files.add([row.sample, row.other_values])
            self._candidate_counts.update({name.casefold() for name in self._iter_names(row, index)})

    def assign_path(self, row: InputRow, index: int, target: Any) -> Path:
        self._input_files.add([row.sample, row.other_values])
        for name in self._iter_names(row, index):
            path = Path(name) if target is None else Path(name).with_stem(f"{Path(name).stem}-{_sanitize(target)}")
            if self._candidate_counts[name.casefold()] <= 1 and str(path).casefold() not in self._assigned:
                break
        else:
            raise InputError(f"Another sample would be written to {str(path)!r} too. Give each its own `output` name.")
        if path.is_absolute() or os.pardir in path.parts:
            raise InputError(f"The output {str(path)!r} is not within the directory {str(self._path)!r}.")
        self._assigned.add(str(path).casefold())
        self._input_files.check_output(path := self._path / path)
        mixture = get_path(row.sample.get("mixture"))
        is_among_inputs = mixture and mixture.parent.resolve() == path.parent.resolve()
        if self._may_replace_later_input and path.exists() and is_among_inputs:
            raise InputError(f"The output {str(path)!r} is among the inputs, and may be a later one. Give a list.")
        return path

    def _iter_names(self, row: InputRow, index: int) -> Iterator[str]:
        if row.output_name is None:
            yield from (str(row.subdirectory / f"{_sanitize(stem)}{self._suffix}") for stem in _iter_stems(row, index))
        else:
            name = str(row.output_name).strip()
            yield name if Path(name).suffix[1:].lower() in FORMATS else name + self._suffix


def _iter_stems(row: InputRow, index: int) -> Iterator[str]:
    """Yield candidates for the stem of the output, in order of preference."""
    sample = row.sample
    mixture, enrollment = get_path(sample.get("mixture")), get_path(sample.get("enrollment"))
    yield (stem := str(sample.get("mixture_id", f"{index:06}" if mixture is None else mixture.stem)))
    if "speaker_id" in sample:
        yield f"{stem}-{sample['speaker_id']}"
    if enrollment:
        yield f"{stem}-{enrollment.stem}"
    if mixture:
        yield mixture.name
        directories = mixture.absolute().parts[1:-1]
        yield from ("-".join([*directories[-depth:], stem]) for depth in range(1, len(directories) + 1))
    # An invalid span is reported when the cue is prepared.
    with suppress(InputError):
        for start, end in parse_spans(sample.get("enrollment_span", []), "`enrollment_span`")[:1]:
            yield f"{stem}-{start:g}-{end:g}s"
    yield f"{stem}-{index:06}"


def _sanitize(name: Any) -> str:
    return str(name).translate(_RESERVED_CHARACTERS)
