"""Libri2Mix and Libri3Mix, from a generated tree or from LibriSpeech and the official lists."""

import re
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from ...errors import InputError, check_names
from ...media.audio import Audio
from ...media.reader import AudioReader, resample_to_mono
from ...utils.manifests import parse_number
from ...utils.rows import InvalidRows, Row, join_truncated
from ...utils.tables import find_header, normalize_column_name, read_lines, read_numbered_lines, read_records
from ..premixed import mix_sources
from ..splits import normalize_split_name
from ..transcripts import truncate_transcript
from .corpus import MIX_TARGET_COLUMNS, SAMPLING_RATE, Corpus, EnrollmentPool, Entry, PathLike, require_path
from .kaldi_files import WordAlignments
from .librispeech import CREDIT, LICENSE, find_subsets, get_speaker_id, index_utterances, read_utterance_metadata

_CROSSFADE_LENGTH = SAMPLING_RATE // 2 + 1
_CREDIT = f"{CREDIT} Mixtures: LibriMix (Cosentino et al., 2020), MIT."
_NOISE_CREDIT = " Noise: WHAM! (Wichern et al., 2019), CC BY-NC 4.0."


def librimix(
    source: PathLike,
    lists: PathLike | None = None,
    mode: str | None = None,
    noisy: bool = False,
    wham: PathLike | None = None,
    enrollment_lists: Mapping[str, PathLike] | None = None,
    transcripts: PathLike | None = None,
    word_times: PathLike | None = None,
    needs_text: bool = False,
    seed: int = 0,
) -> Corpus:
    """Return a row for each speaker of each mixture, with a fixed enrollment.

    Args:
        source: A tree such as `Libri2Mix/wav16k/min` or a parent of it. With `lists`, LibriSpeech.
        lists: LibriMix's `metadata/Libri2Mix` or `metadata/Libri3Mix`, or one list in it.
        mode: `min` truncates the sources to the shortest, and `max` pads them. By default the tree's mode, or `min`.
        noisy: Use a tree's `mix_both`.
        wham: The `wham_noise` directory, to add the noise that the lists name.
        enrollment_lists: By split, a copy of SpeakerBeam's `map_mixture2enrollment`. By default they are sampled.
        transcripts: LibriSpeech, to give a tree's rows their `text`.
        word_times: A CTM file, without which a truncated source has no `text`.
        needs_text: Raise unless every row can have `text`.
    """
    check_names([mode or "min"], ("min", "max"), "mode")
    alignments, root, invalid_rows = WordAlignments(word_times), require_path(source, "source"), InvalidRows()
    splits: dict[str, _GeneratedSplit | _ListedSplit] = {}
    if lists is None:
        if wham is not None:
            raise InputError("--wham goes with --lists. For the noise of a generated tree, give --noisy.")
        root, mode = _find_tree(root, mode)
        subsets = [] if transcripts is None else list(find_subsets(transcripts).values())
        for directory in sorted(path.parent for path in root.glob("*/s1/")):
            splits[normalize_split_name(directory.name)] = _GeneratedSplit(directory, noisy, subsets, alignments)
    else:
        if noisy and wham is None:
            raise InputError("Noisy mixtures need the noise: give --wham.")
        noise_directory = None if wham is None else require_path(wham, "noise directory")
        for subset, mixtures in _read_lists(root, require_path(lists, "LibriMix list"), invalid_rows).items():
            name = normalize_split_name(subset.name.replace("-clean", ""))
            splits[name] = _ListedSplit(mixtures, subset, mode or "min", noise_directory, alignments)
    has_text, has_noise = lists is not None or transcripts is not None, noisy or wham is not None
    if needs_text and not has_text:
        raise InputError("Keywords need the transcripts: give LibriSpeech as --transcripts.")
    if needs_text and mode != "max" and word_times is None:
        raise InputError(
            "`min` mixtures truncate sources, so keywords may be missing. Give --mode max or --word_times."
        )
    paths = {
        normalize_split_name(name): require_path(path, "enrollment list")
        for name, path in (enrollment_lists or {}).items()
    }
    check_names(paths, splits, "split")
    return Corpus(
        [*MIX_TARGET_COLUMNS, "enrollment", *(alignments.columns if has_text else ())],
        {name: _list_entries(split, paths.get(name), seed) for name, split in splits.items()},
        _CREDIT + _NOISE_CREDIT * has_noise,
        "cc-by-nc-4.0" if has_noise else LICENSE,
        invalid_rows=invalid_rows,
    )


class _GeneratedSplit:
    """A split directory with `s1`, `s2` and `mix_clean`. `utterance_ids` lists the sources of each mixture id."""

    def __init__(self, directory: Path, noisy: bool, subsets: list[Path], alignments: WordAlignments) -> None:
        self.directory, self.subsets, self.alignments = directory, subsets, alignments
        self.mixture_directory = mixtures = directory / ("mix_both" if noisy else "mix_clean")
        if not mixtures.is_dir():
            raise InputError(
                f"{str(mixtures)!r} does not exist. --noisy takes mix_both, and otherwise it is mix_clean."
            )
        # From the sources too, so that a missing mixture is reported.
        names = {path.stem for parent in (mixtures, directory / "s1") for path in parent.glob("[!.]*.wav")}
        self.utterance_ids = {name: name.split("_") for name in sorted(names)}

    def index_enrollments(self, seed: int) -> EnrollmentPool[Path]:
        pool: EnrollmentPool[Path] = EnrollmentPool(seed)
        for mixture_id, utterance_ids in self.utterance_ids.items():
            for index, utterance_id in enumerate(utterance_ids):
                if (path := self.get_source(mixture_id, index)).is_file():
                    pool.add(get_speaker_id(utterance_id), utterance_id, path)
        return pool

    def get_source(self, mixture_id: str, index: int) -> Path:
        return self.directory / f"s{index + 1}" / f"{mixture_id}.wav"

    def read_rows(self, mixture_id: str) -> list[Row]:
        path = self.mixture_directory / f"{mixture_id}.wav"
        return [
            self._read_metadata(utterance_id, path) | {"mixture": path, "target": self.get_source(mixture_id, index)}
            for index, utterance_id in enumerate(self.utterance_ids[mixture_id])
        ]

    def _read_metadata(self, utterance_id: str, mixture_path: Path) -> Row:
        if not self.subsets:
            return {"utterance_id": utterance_id, "speaker_id": get_speaker_id(utterance_id)}
        mixture = AudioReader(mixture_path, "mixture")
        paths = (subset.joinpath(*utterance_id.split("-")[:2], f"{utterance_id}.flac") for subset in self.subsets)
        if (path := next(filter(Path.is_file, paths), None)) is None:
            raise InputError(f"The LibriSpeech directory has no utterance {utterance_id}.")
        row = read_utterance_metadata(path, self.alignments)
        is_truncated = AudioReader(path, "utterance").seconds > mixture.seconds + 1 / mixture.sampling_rate
        return truncate_transcript(row, mixture.seconds) if is_truncated else row


class _ListedSplit:
    """The same interface as `_GeneratedSplit`, for mixtures that are computed from one list and its subset."""

    def __init__(
        self,
        mixtures: dict[str, Row],
        subset: Path,
        mode: str,
        noise_directory: Path | None,
        alignments: WordAlignments,
    ) -> None:
        self.mixtures, self.subset, self.mode = mixtures, subset, mode
        self.noise_directory, self.alignments = noise_directory, alignments
        self.utterance_ids = {name: [path.stem for path in self._get_paths(name)] for name in mixtures}

    def index_enrollments(self, seed: int) -> EnrollmentPool[Path]:
        return index_utterances(self.subset, seed)

    def get_source(self, mixture_id: str, index: int) -> Audio:
        audio = Audio(self._read_waveform(mixture_id, index)[None], SAMPLING_RATE)
        return audio.resample(SAMPLING_RATE, self._get_length(mixture_id))

    def read_rows(self, mixture_id: str) -> list[Row]:
        fields, paths, length = self.mixtures[mixture_id], self._get_paths(mixture_id), self._get_length(mixture_id)
        waveforms = [self._read_waveform(mixture_id, index) for index in range(len(paths))]
        noise = np.zeros(length, np.float32)
        if self.noise_directory is not None:
            if not {"noise_path", "noise_gain"} <= set(fields):
                raise InputError("The list has no `noise_path` and `noise_gain`.")
            noise = _read_noise(self.noise_directory / fields["noise_path"], length)
            noise = noise * parse_number(fields["noise_gain"], "gain")
        rows = [read_utterance_metadata(path, self.alignments) for path in paths]
        return mix_sources(rows, waveforms, length, SAMPLING_RATE, noise)

    def _get_paths(self, mixture_id: str) -> list[Path]:
        fields = self.mixtures[mixture_id]
        return [self.subset.parent / fields[name] for name in fields if re.fullmatch(r"source_\d_path", name)]

    def _get_length(self, mixture_id: str) -> int:
        durations = [AudioReader(path, "source").seconds for path in self._get_paths(mixture_id)]
        return round((min if self.mode == "min" else max)(durations) * SAMPLING_RATE)

    def _read_waveform(self, mixture_id: str, index: int) -> np.ndarray:
        waveform = resample_to_mono(AudioReader(self._get_paths(mixture_id)[index], "source").read(), SAMPLING_RATE)
        return waveform * parse_number(self.mixtures[mixture_id].get(f"source_{index + 1}_gain", ""), "gain")


def _list_entries(split: _GeneratedSplit | _ListedSplit, enrollment_list: Path | None, seed: int) -> Iterator[Entry]:
    pool = split.index_enrollments(seed)
    published = {} if enrollment_list is None else _read_enrollment_list(enrollment_list)

    def get_utterance_id(mixture_id: str, index: int) -> str:
        return dict(enumerate(split.utterance_ids.get(mixture_id, ()))).get(index, "")

    if leaks := {key for key, source in published.items() if get_utterance_id(*source) == key[1]}:
        warnings.warn(
            f"{len(leaks)} lines of the enrollment list name the target's own utterance, from another mixture. "
            f"Another is sampled for: {join_truncated([' '.join(key) for key in sorted(leaks)], ', ')}.",
            stacklevel=2,
        )

    def get_enrollment(mixture_id: str, utterance_id: str) -> Path | Audio:
        if enrollment_list is None or (mixture_id, utterance_id) in leaks:
            return pool.sample(mixture_id, get_speaker_id(utterance_id), utterance_id)
        if (mixture_id, utterance_id) not in published:
            raise InputError(f"The enrollment list has no line for {utterance_id}.")
        other_id, index = published[mixture_id, utterance_id]
        if get_speaker_id(get_utterance_id(other_id, index)) != get_speaker_id(utterance_id):
            raise InputError(f"s{index + 1}/{other_id} is not an utterance of this speaker in this split.")
        return split.get_source(other_id, index)

    def read_rows(mixture_id: str) -> list[Row]:
        return [
            row | {"mixture_id": mixture_id, "enrollment": get_enrollment(mixture_id, row["utterance_id"])}
            for row in split.read_rows(mixture_id)
        ]

    yield from (Entry(mixture_id, partial(read_rows, mixture_id)) for mixture_id in split.utterance_ids)


def _read_enrollment_list(path: Path) -> dict[tuple[str, str], tuple[str, int]]:
    """Map each (mixture id, utterance id) to the (mixture id, source index) of its enrollment."""
    published = {}
    for location, line in read_numbered_lines(path):
        if not (match := re.fullmatch(r"(\S+)\s+(\S+)\s+s(\d)/(\S+?)(?:\.wav)?", line)):
            raise InputError(f"{location} must be `MIXTURE UTTERANCE s1/MIXTURE`: got {line!r}.")
        published[match[1], match[2]] = match[4], int(match[3]) - 1
    return published


def _find_tree(root: Path, mode: str | None) -> tuple[Path, str]:
    for candidate in [mode] if mode else ["min", "max"]:
        for directory in (root, root / candidate, root / "wav16k" / candidate):
            if any(directory.glob("*/s1")) and directory.name != {"min": "max", "max": "min"}[candidate]:
                return directory, candidate
    raise InputError(
        f"{str(root)!r} has no tree such as wav16k/{mode or 'min'}/test/s1. If it is LibriSpeech, give --lists."
    )


def _read_lists(root: Path, lists: Path, invalid_rows: InvalidRows) -> dict[Path, dict[str, Row]]:
    """Return the mixtures of each LibriSpeech subset under `root` that a list uses."""
    subsets = {subset.name: subset for subset in find_subsets(root).values()}
    paths = (
        [lists]
        if lists.is_file()
        else [path for path in sorted(lists.glob("libri?mix_*.csv")) if "_info" not in path.name]
    )
    if not paths:
        raise InputError(f"{str(lists)!r} has no lists such as libri2mix_test-clean.csv. Name metadata/Libri2Mix.")
    mixtures_by_subset, missing = {}, []
    for path in paths:
        mixtures = _read_list(path, invalid_rows)
        name = next(iter(mixtures.values()), {}).get("source_1_path", "").split("/")[0]
        if name in subsets:
            mixtures_by_subset[subsets[name]] = mixtures
        else:
            missing.append(name or path.name)
    if not mixtures_by_subset:
        raise InputError(f"{str(root)!r} has none of the speech that the lists need: {', '.join(missing)}.")
    if missing:
        warnings.warn(f"No split is made from {', '.join(missing)}, which {str(root)!r} lacks.", stacklevel=3)
    return mixtures_by_subset


def _read_list(path: Path, invalid_rows: InvalidRows) -> dict[str, Row]:
    header = find_header(read_lines(path), lambda names: "mixture_id" in map(normalize_column_name, names))
    if header is None:
        raise InputError(f"{str(path)!r} has no header that names `mixture_ID`.")
    mixtures: dict[str, Row] = {}
    for location, fields, error, _ in read_records(header, read_lines(path), path.name):
        if (mixture_id := fields.get("mixture_id")) and mixture_id not in mixtures:
            mixtures[mixture_id] = fields
        else:
            invalid_rows.append(f"{location}: {error or f'It needs a unique `mixture_ID`, got {mixture_id!r}.'}")
    return mixtures


def _read_noise(path: Path, length: int) -> np.ndarray:
    """Return the first channel, repeated with a crossfade of half a second if it is too short, as LibriMix does."""
    clip = noise = resample_to_mono(AudioReader(path, "noise").read().select_channel(0), SAMPLING_RATE)
    if len(clip) < length and len(clip) <= _CROSSFADE_LENGTH:
        raise InputError(f"The noise {str(path)!r} is too short to repeat.")
    fade_in = np.hanning(2 * _CROSSFADE_LENGTH - 1)[:_CROSSFADE_LENGTH].astype(np.float32)
    while len(noise) < length:
        overlap = noise[-_CROSSFADE_LENGTH:] * fade_in[::-1] + clip[:_CROSSFADE_LENGTH] * fade_in
        noise = np.concatenate([noise[:-_CROSSFADE_LENGTH], overlap, clip[_CROSSFADE_LENGTH:]])
    return noise[:length]
