"""The lists of WeSep's recipes: `samples.jsonl` with `cues/`, or the 2024 toolkit's `wav.scp` with `spk1.enroll`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...cues.spatial import read_direction
from ...errors import InputError
from ...media.audio import Audio
from ...media.reader import AudioReader
from ...utils.rows import InvalidRows, Row, to_id
from ...utils.tables import read_json_object, read_json_records
from .corpus import MIX_TARGET_COLUMNS, SINGLE_SPEAKER_COLUMNS, Corpus, EnrollmentPool, Entry, PathLike
from .kaldi_files import find_data_directories, read_mapping, resolve_listed_path

_CUE_FILES = {"direction": "cues/spatial.json", "video": "cues/visual.json"}


@dataclass
class _Sample:
    """`mixture` and each of `sources` is a list of files, whose channels are concatenated."""

    key: str
    speaker_ids: list[str]
    mixture: list[str]
    sources: list[list[str]]

    def get_utterance_id(self, index: int) -> str:
        """LibriMix's keys join the utterance ids, which shows when two mixtures share an utterance."""
        parts = self.key.split("_")
        is_joined = len(parts) == len(self.speaker_ids) and all(
            map(str.startswith, parts, self.speaker_ids, strict=True)
        )
        return parts[index] if is_joined else f"{self.key}::{self.speaker_ids[index]}"


def wesep(source: PathLike, seed: int = 0) -> Corpus:
    """Return a row for each speaker of each mixture, with the listed cues, or single-speaker rows.

    Args:
        source: A split's directory, such as `data/clean/test`, or its parent.
    """
    directories, naming = find_data_directories(source, ["samples.jsonl", "wav.scp"])
    invalid_rows = InvalidRows()
    samples = {name: list(_read_samples(directory, invalid_rows)) for name, directory in directories.items()}
    mixed_splits = [name for name in samples if any(sample.mixture for sample in samples[name])]
    if not mixed_splits:
        columns = list(SINGLE_SPEAKER_COLUMNS)
        splits = {name: _list_utterances(samples[name], directory) for name, directory in directories.items()}
    elif others := [name for name in samples if name not in mixed_splits]:
        raise InputError(f"{mixed_splits[0]} lists mixtures, but {others[0]} does not. Prepare each one by itself.")
    else:
        cues = [
            cue for cue, name in _CUE_FILES.items() if any((path / name).is_file() for path in directories.values())
        ]
        columns = [*MIX_TARGET_COLUMNS, "enrollment", *cues, *["face"] * ("video" in cues)]
        splits = {name: _list_mixtures(samples[name], directory, seed) for name, directory in directories.items()}
    return Corpus(columns, splits, invalid_rows=invalid_rows, is_divided=naming != "none")


def _read_samples(directory: Path, invalid_rows: InvalidRows) -> Iterator[_Sample]:
    if not (directory / "samples.jsonl").is_file():
        speakers = read_mapping(directory / "utt2spk", required=True)
        for key, value in read_mapping(directory / "wav.scp").items():
            speaker_ids = speakers.get(key, "").split()
            files = [[value]] if value.endswith("|") or len(speaker_ids) == 1 else [[name] for name in value.split()]
            yield _Sample(key, speaker_ids, files.pop(0) if len(speaker_ids) != 1 and files else [], files)
        return
    for location, fields, error, _ in read_json_records(directory / "samples.jsonl"):
        try:
            speaker_ids = [str(to_id(speaker)) for speaker in fields["spk"]]
            mixture = _to_file_list(next(iter(fields["mix"].values()))) if fields.get("mix") else []
            yield _Sample(
                str(fields["key"]), speaker_ids, mixture, [_to_file_list(fields["src"][name]) for name in speaker_ids]
            )
        except KeyError, TypeError, AttributeError:
            invalid_rows.append(
                f"{location}: {error or 'It must have `key`, `spk`, and files in `src` for each speaker.'}"
            )


def _to_file_list(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(map(str, value))


def _list_utterances(samples: list[_Sample], directory: Path) -> Iterator[Entry]:
    def read_rows(sample: _Sample) -> list[Row]:
        if len(sample.speaker_ids) != 1 or len(sample.sources) != 1:
            raise InputError("It must have one speaker and one recording, or a mixture.")
        audio = _resolve_signal(sample.sources[0], directory)
        return [{"utterance_id": sample.key, "speaker_id": sample.speaker_ids[0], "audio": audio}]

    return (Entry(sample.key, partial(read_rows, sample)) for sample in samples)


def _list_mixtures(samples: list[_Sample], directory: Path, seed: int) -> Iterator[Entry]:
    cue_lists = _CueLists(directory, samples, seed)

    def read_rows(sample: _Sample) -> list[Row]:
        mixture, rows = _resolve_signal(sample.mixture, directory), []
        if len(sample.sources) != len(sample.speaker_ids):
            raise InputError(f"It has {len(sample.sources)} sources, but {len(sample.speaker_ids)} speakers.")
        for index, (speaker_id, source) in enumerate(zip(sample.speaker_ids, sample.sources, strict=True)):
            row = {"mixture_id": sample.key, "speaker_id": speaker_id, "utterance_id": sample.get_utterance_id(index)}
            try:
                row |= cue_lists.get_cues(sample, index)
            except KeyError, IndexError, TypeError, StopIteration:
                raise InputError(f"The cues of speaker {speaker_id!r} are not in WeSep's format.") from None
            rows.append(row | {"mixture": mixture, "target": _resolve_signal(source, directory)})
        return rows

    yield from (Entry(sample.key, partial(read_rows, sample)) for sample in samples)


class _CueLists:
    """An enrollment comes from a list if one has it, and is otherwise sampled from the speaker's utterances."""

    def __init__(self, directory: Path, samples: list[_Sample], seed: int) -> None:
        self.directory = directory
        paths = (directory / name for name in (*_CUE_FILES.values(), "cues/fixed_enroll.json"))
        self.directions, self.videos, self.enrollments = (
            read_json_object(path) if path.is_file() else {} for path in paths
        )
        self.enrollment_lists = {path.stem: read_mapping(path) for path in directory.glob("spk?.enroll")}
        self.enrollment_files = read_mapping(directory / "single.wav.scp")
        self.pool: EnrollmentPool[list[str]] = EnrollmentPool(seed)
        for sample in samples:
            for index, (speaker_id, source) in enumerate(zip(sample.speaker_ids, sample.sources, strict=False)):
                self.pool.add(speaker_id, sample.get_utterance_id(index), source)

    def get_cues(self, sample: _Sample, index: int) -> Row:
        speaker_id, cues = sample.speaker_ids[index], dict[str, Any]()
        key = f"{sample.key}::{speaker_id}"
        if key in self.directions:
            source = next(source for source in self.directions[key]["sources"] if str(source["spk"]) == speaker_id)
            cues["direction"] = read_direction(np.degrees([source["azimuth"], source["elevation"]]))
        if key in self.videos:
            cues |= {"video": resolve_listed_path(self.videos[key][0]["path"], self.directory), "face": "whole"}
        # In WeSep's lists, an asterisk requests a random utterance.
        name = self.enrollment_lists.get(f"spk{index + 1}", {}).get(sample.key, "*")
        if key in self.enrollments:
            files = [self.enrollments[key][0]["path"]]
        elif not name.startswith("*"):
            files = [self.enrollment_files.get(name, name)]
        elif cues and len(self.pool.clips[speaker_id]) == 1:
            return cues
        else:
            files = self.pool.sample(sample.key, speaker_id, sample.get_utterance_id(index))
        return cues | {"enrollment": _resolve_signal(files, self.directory)}


def _resolve_signal(names: list[str], directory: Path) -> Path | Audio:
    paths = [resolve_listed_path(name, directory) for name in names]
    if len(paths) == 1:
        return paths[0]
    channels = [AudioReader(path, "channel").read() for path in paths]
    if len({(audio.length, audio.sampling_rate) for audio in channels}) != 1:
        raise InputError(f"The files of a signal must be one or more, of equal lengths and rates: got {names}.")
    return Audio(np.concatenate([audio.samples for audio in channels]), channels[0].sampling_rate)
