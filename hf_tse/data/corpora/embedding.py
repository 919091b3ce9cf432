"""Validates the rows of a corpus, and embeds their files and arrays as bytes."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import soundfile
from scipy.io import wavfile

from ...cues.visual.configuration import MAX_SECONDS
from ...cues.visual.processing import load_lips
from ...errors import InputError
from ...media.reader import AudioReader, get_file
from ...media.video import Video
from ...utils.manifests import AUDIO_COLUMNS, NUMERIC_COLUMNS, get_column_role
from ...utils.rows import Row
from ..cue_sampling import LipsSampler
from ..premixed import count_sources, expand_sources
from ..schema import RowKind, check_enrollment, get_row_kind, open_mixture_and_target
from ..transcripts import Transcript
from .corpus import SAMPLING_RATE

_MAX_FLAC_CHANNELS = 8


def get_feature(column: str) -> Any:
    """Return the `datasets` feature in which a prepared dataset stores `column`."""
    role = get_column_role(column)
    if role in (*AUDIO_COLUMNS, "video"):
        return (datasets.Video if role == "video" else datasets.Audio)(decode=False)
    if role in NUMERIC_COLUMNS and role != "gain":
        return datasets.List(datasets.List(datasets.Value("float64")))
    return datasets.Value({"lips": "binary", "gain": "float64"}.get(role, "string"))


def validate_row(row: Row, columns: Sequence[str]) -> float:
    """Raise an `InputError` if training could not use `row`, and return its duration in seconds."""
    Transcript(row)
    match get_row_kind(columns):
        case RowKind.LISTED:
            return expand_sources(row, count_sources(columns), SAMPLING_RATE)[0]["mixture"].seconds
        case RowKind.MIX_TARGET:
            mixture, _ = open_mixture_and_target(row)
            check_enrollment(row)
            return mixture.seconds
    if "speaker_id" not in row:
        raise InputError("It has no `speaker_id`.")
    return AudioReader(row.get("audio"), "audio", row.get("sampling_rate")).seconds


def embed_rows(rows: Sequence[Row], columns: Sequence[str], crop_lips: bool) -> list[Row]:
    """Return `columns` of one entry's rows, with their files embedded. A shared mixture is encoded once."""
    audio_by_id: dict[int, Any] = {}

    def embed_value(row: Row, column: str) -> Any:
        if get_column_role(column) not in AUDIO_COLUMNS:
            return _embed_cue(row[column], get_column_role(column))
        if id(row[column]) not in audio_by_id:
            audio_by_id[id(row[column])] = _embed_audio(row[column], column, row.get("sampling_rate"))
        return audio_by_id[id(row[column])]

    if crop_lips:
        rows = [row | (LipsSampler().load_frames(row) or {"lips": None}) if "video" in row else row for row in rows]
    return [{column: embed_value(row, column) for column in columns if row.get(column) is not None} for row in rows]


def _embed_audio(value: Any, column: str, sampling_rate: int | None) -> Any:
    """A seekable file is stored unchanged. Other audio becomes 16-bit FLAC, or float WAV if FLAC cannot hold it."""
    if isinstance(value, list):
        return [_embed_audio(clip, column, sampling_rate) for clip in value]
    reader = AudioReader(value, column, sampling_rate)
    audio = reader.read()
    if get_column_role(column) in ("audio", "enrollment") and not audio.samples.any():
        raise InputError(f"{reader.name} is silent.")
    if reader.is_seekable:
        return _embed_file(value)
    buffer = io.BytesIO()
    if audio.channels > _MAX_FLAC_CHANNELS or np.abs(audio.samples).max() > 1:
        wavfile.write(buffer, audio.sampling_rate, audio.samples.T)
    else:
        soundfile.write(buffer, audio.samples.T, audio.sampling_rate, "PCM_16", format="FLAC")
    return _embed_file(buffer.getvalue())


def _embed_cue(value: Any, role: str) -> Any:
    if role == "video":
        # Raises unless it is a video.
        Video(value, MAX_SECONDS)
        return _embed_file(value)
    if role == "lips":
        if (frames := load_lips(value)) is None:
            return None
        np.save(buffer := io.BytesIO(), frames)
        return buffer.getvalue()
    return value.tolist() if isinstance(value, np.ndarray) else value


def _embed_file(value: Any) -> dict[str, Any]:
    """The file's name is stored without its directories, which belong to the author's machine."""
    if isinstance(file := get_file(value), str):
        return {"bytes": Path(file).read_bytes(), "path": Path(file).name}
    return {"bytes": file, "path": None}
