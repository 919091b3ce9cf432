"""Normalizes recordings, lists, datasets, directories and manifests to rows, and `targets` to named cues."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import InputError
from ..media.audio import Audio
from ..media.samples import is_clip_list
from ..media.sources import CONTENT_KEYS, MEDIA_SUFFIXES, is_file
from ..processing_tse import Sample, TSEProcessor, filter_present_values
from ..utils.files import InputFiles, as_path, find_files
from ..utils.manifests import is_manifest, list_manifest_inputs, read_manifest
from ..utils.rows import is_empty, to_id

_SAMPLE_COLUMNS = ("mixture", "sampling_rate", "channel", "mixture_id", "speaker_id")
# `enrolment` is at least this similar to `enrollment`, and `enrollment_1` is not.
_MIN_MISSPELLING_SIMILARITY = 0.92
# Matched against a column's lowercase words, in this order.
_CUE_SYNONYMS = {
    "keywords_span": r"keywords? (span|time|range)",
    "enrollment_span": r"\bspans?\b|\b(enrol|ref)\w* (start|end|time|range|segment)|^(start|end|(time )?range)\b",
    "enrollment": r"enrol|\b(ref|reference|aux|anchor)\b|^(clip|voice)$|(speaker|spk|voice) (wav|file|path|audio|clip)",
    "direction": r"\b(azimuth|doa|angle)\b",
    "keywords": r"\b(key ?words?|phrase)\b",
}


@dataclass
class InputRow:
    """One recording.

    Attributes:
        sample: The `mixture` and its own cues.
        output_name, subdirectory: Determine its path in an output directory.
        audio_span: The start and end of the mixture within its file, in seconds.
        other_values: The values of ignored columns, which may name input files.
        audio: The mixture, if it is already open.
    """

    sample: dict[str, Any]
    output_name: Any = None
    subdirectory: Path = Path()
    audio_span: Any = None
    other_values: list[Any] = field(default_factory=list)
    audio: Audio | None = None


def is_batch_input(inputs: Any) -> bool:
    if isinstance(inputs, list | tuple):
        return is_clip_list(inputs)
    is_audio = isinstance(inputs, Mapping | np.ndarray | torch.Tensor) or hasattr(inputs, "get_all_samples")
    return isinstance(inputs, Iterable) and not (is_audio or is_file(inputs))


def count_rows(inputs: Any) -> int | None:
    """Return the number of rows, or None for an iterable that may be readable only once."""
    if not is_batch_input(inputs):
        return 1
    is_table = hasattr(inputs, "column_names") and hasattr(inputs, "__len__")
    return len(inputs) if is_table or isinstance(inputs, list | tuple) else None


def iter_rows(inputs: Any, processor: TSEProcessor) -> Iterator[InputRow]:
    if hasattr(inputs, "column_names"):
        # Imported here because it loads `datasets`.
        from ..utils.arrow import Table, disable_decoding

        rows = Table(inputs) if hasattr(inputs, "__len__") else disable_decoding(inputs)
        return (_parse_table_row(row, processor) for row in rows)
    return (_parse_item(item, processor) for item in (inputs if is_batch_input(inputs) else [inputs]))


def list_inputs(
    source: str | os.PathLike, output_directory: Path, input_files: InputFiles, processor: TSEProcessor
) -> tuple[list[Any], list[str]]:
    """Return the rows of a directory, a manifest or a recording, and an error message for each invalid row.

    Every file that a manifest names is added to `input_files`.
    """
    path = as_path(source).absolute()
    if not path.exists():
        raise InputError(f"{os.fspath(source)!r} does not exist.")
    if is_manifest(path):
        input_files.add([path, *list_manifest_inputs(path)])
        rows, errors = [], []
        for row in read_manifest(path):
            if row.error:
                errors.append(f"{row.location}: {row.error}")
            else:
                rows.append(_parse_table_row(row.fields, processor))
        return rows, errors
    if not path.is_dir():
        return [source], []
    if output_directory.exists() and output_directory.samefile(path):
        raise InputError("The outputs need their own directory: a rerun would read them as recordings.")
    # Earlier outputs in a subdirectory are not recordings.
    excluded = output_directory.resolve() if output_directory.resolve().is_relative_to(path.resolve()) else None
    files = [file for file in find_files(path, MEDIA_SUFFIXES) if excluded not in file.resolve().parents]
    if not files:
        raise InputError(f"The directory {os.fspath(source)!r} has no recordings.")
    return [InputRow({"mixture": file}, subdirectory=file.parent.relative_to(path)) for file in files], []


def parse_targets(targets: Any) -> dict[Any, Sample]:
    """Return each target's cues by its name or index. A target that is not a dict of cues is an enrollment."""
    if targets is None:
        return {None: {}}
    if not isinstance(targets, Mapping | list | tuple) or not targets:
        raise InputError("`targets` must be a list or a dict of enrollments, or of dicts of cues.")
    return {
        name: target if isinstance(target, Mapping) and not target.keys() & CONTENT_KEYS else {"enrollment": target}
        for name, target in (targets.items() if isinstance(targets, Mapping) else enumerate(targets))
    }


def _parse_item(item: Any, processor: TSEProcessor) -> InputRow:
    if isinstance(item, InputRow):
        return item
    if not isinstance(item, Mapping):
        return InputRow(filter_present_values({"mixture": item}))
    if "mixture" not in item:
        # The dict is itself the recording. Like a dataset row, it may have cues beside its `audio`.
        return InputRow({"mixture": item} | filter_present_values(item, [*processor.cue_arguments, "channel"]))
    sample = filter_present_values(item)
    return InputRow(sample, sample.pop("output", None))


def _parse_table_row(row: Mapping[str, Any], processor: TSEProcessor) -> InputRow:
    """Select the columns that the model can use. Raise for another column that was probably meant as a cue."""
    values = {name: value for name, value in row.items() if not is_empty(value)}
    if "mixture" not in values and "audio" in values:
        values["mixture"] = values.pop("audio")
    else:
        values.pop("audio_span", None)
    if (channel := to_id(values.get("channel")) or "").isdecimal():
        values["channel"] = int(channel)
    cue_names = tuple(processor.cue_arguments)
    sample = {name: values.pop(name) for name in (*_SAMPLE_COLUMNS, *cue_names) if name in values}
    output_name, audio_span = values.pop("output", None), values.pop("audio_span", None)
    has_cue = not sample.keys().isdisjoint(processor.target_arguments)
    for column in values:
        # Ignoring the column would apply the call's cue to this row, and extract another speaker.
        if (cue_name := _match_cue_name(column, cue_names, has_cue)) and cue_name not in sample:
            raise InputError(f"Unknown column {column!r}. Did you mean {cue_name!r}? Rename or remove the column.")
    return InputRow(sample, output_name, audio_span=audio_span, other_values=[*values.values()])


@lru_cache
def _match_cue_name(column: str, cue_names: tuple[str, ...], misspellings_only: bool) -> str | None:
    if matches := get_close_matches(column.lower(), cue_names, 1, _MIN_MISSPELLING_SIMILARITY):
        return matches[0]
    if misspellings_only:
        return None
    words = " ".join(re.findall(r"[a-z]+", column.lower()))
    patterns = _CUE_SYNONYMS | {name: name.replace("_", " ") for name in cue_names if name not in _CUE_SYNONYMS}
    return next((name for name, pattern in patterns.items() if name in cue_names and re.search(pattern, words)), None)
