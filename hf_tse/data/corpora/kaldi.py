"""Kaldi data directories."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ...errors import InputError
from ...media.audio import Audio
from ...media.reader import AudioReader
from ...utils.rows import Row
from .corpus import SINGLE_SPEAKER_COLUMNS, Corpus, Entry, PathLike
from .kaldi_files import WordAlignments, find_data_directories, read_mapping, resolve_listed_path

# Kaldi's default.
_MAX_OVERSHOOT_SECONDS = 0.5


def kaldi(source: PathLike, word_times: PathLike | None = None) -> Corpus:
    """Return single-speaker rows.

    Args:
        source: A directory with `wav.scp`, `utt2spk` and optionally `segments` and `text`, or with one such
            subdirectory for each split.
        word_times: A CTM file, with times from the start of each utterance.
    """
    alignments = WordAlignments(word_times)
    directories, naming = find_data_directories(source, ["wav.scp"])
    splits = {name: _list_entries(directory, alignments) for name, directory in directories.items()}
    return Corpus([*SINGLE_SPEAKER_COLUMNS, *alignments.columns], splits, is_divided=naming != "none")


def _list_entries(directory: Path, alignments: WordAlignments) -> Iterator[Entry]:
    files, speaker_ids = read_mapping(directory / "wav.scp"), read_mapping(directory / "utt2spk", required=True)
    segments, texts = read_mapping(directory / "segments"), read_mapping(directory / "text")

    def read_rows(utterance_id: str) -> list[Row]:
        if segments and utterance_id not in segments:
            raise InputError("It is not in `segments`.")
        recording_id, *segment = segments[utterance_id].split() or [""] if segments else [utterance_id]
        if recording_id not in files:
            raise InputError(f"wav.scp has no {recording_id!r}.")
        if len(speaker_ids.get(utterance_id, "").split()) != 1:
            raise InputError("utt2spk must give it one speaker. For lists of mixtures, use `prepare wesep`.")
        path = resolve_listed_path(files[recording_id], directory)
        audio = _read_segment(AudioReader(path, "recording"), segment) if segments else path
        row = {"utterance_id": utterance_id, "speaker_id": speaker_ids[utterance_id], "audio": audio}
        return [row | alignments.get_transcript(utterance_id, texts.get(utterance_id))]

    yield from (Entry(name, partial(read_rows, name)) for name in (segments or files) | speaker_ids)


def _read_segment(reader: AudioReader, fields: list[str]) -> Audio:
    """`fields` are a start, an end (-1 for the end of the file), and optionally a channel."""
    try:
        start, end, channel = float(fields[0]), float(fields[1]), int(fields[2]) if fields[2:] else None
    except IndexError, ValueError:
        raise InputError(f"Its segment must be a start and an end in seconds: got {' '.join(fields)!r}.") from None
    end = reader.seconds if end == -1 else end
    if not 0 <= start < min(end, reader.seconds) or end > reader.seconds + _MAX_OVERSHOOT_SECONDS:
        raise InputError(f"Its segment, {start:g} to {end:g} s, is not within the recording's {reader.seconds:g} s.")
    return reader.read_span(start, end).select_channel(channel)
