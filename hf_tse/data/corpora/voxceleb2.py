"""VoxCeleb2-mix, from VoxCeleb2's videos and a list in MuSE's format."""

from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...media.reader import AudioReader, resample_to_mono
from ...utils.manifests import parse_number
from ...utils.rows import InvalidRows, Row
from ...utils.tables import read_numbered_lines
from ..augmentation import compute_rms
from ..premixed import mix_sources
from ..splits import normalize_split_name
from .corpus import MIX_TARGET_COLUMNS, SAMPLING_RATE, Corpus, Entry, PathLike, require_path

_PEAK = 0.95
_FIELDS_PER_SOURCE = 4
_CREDIT = "Videos: VoxCeleb2 (Chung et al., 2018), under its own terms. Mixtures: as listed by MuSE (Pan et al., 2021)."


def voxceleb2mix(source: PathLike, lists: PathLike) -> Corpus:
    """Return a row for each speaker of each mixture, with the `video` of their face.

    Args:
        source: The parent of `dev` (or `train`) and `test`, which contain `[mp4/]SPEAKER/VIDEO/00001.mp4`.
        lists: Lines of `split`, then `part,speaker,video/clip,dB` for each speaker, then the length in seconds.
    """
    root, invalid_rows = require_path(source, "VoxCeleb2 directory"), InvalidRows()
    splits: dict[str, list[Entry]] = {}
    for location, line in read_numbered_lines(require_path(lists, "mixture list")):
        split, *fields = (field.strip() for field in line.split(","))
        if len(fields) % _FIELDS_PER_SOURCE != 1 or len(fields) < 2 * _FIELDS_PER_SOURCE:
            expected = "a split, `part,speaker,video/clip,dB` for each speaker, and a length"
            invalid_rows.append(f"{location}: It must be {expected}: got {line!r}.")
            continue
        # MuSE's file name.
        mixture_id = "_".join([split, *fields]).replace("/", "_")
        entry = Entry(f"{location} ({mixture_id})", partial(_read_rows, mixture_id, fields[:-1], root))
        splits.setdefault(normalize_split_name(split), []).append(entry)
    if not splits:
        invalid_rows.raise_if_any()
        raise InputError(f"The mixture list {str(lists)!r} is empty.")
    return Corpus([*MIX_TARGET_COLUMNS, "video", "face"], splits, _CREDIT, invalid_rows=invalid_rows)


def _read_rows(mixture_id: str, fields: list[str], root: Path) -> list[Row]:
    rows, waveforms = [], []
    for part, speaker_id, clip, gain_db in batched(fields, _FIELDS_PER_SOURCE, strict=True):
        parts = [part, "dev"] if part == "train" else [part]
        candidates = [root / name / inner / speaker_id / f"{clip}.mp4" for name in parts for inner in ("", "mp4")]
        path = next(filter(Path.is_file, candidates), candidates[0])
        waveform = resample_to_mono(AudioReader(path, "video").read(), SAMPLING_RATE)
        if not waveform.any():
            raise InputError(f"The video {str(path)!r} is silent.")
        # The gains apply to entire utterances, before they are truncated to the shortest.
        waveforms.append(waveform * (10 ** (parse_number(gain_db, "gain") / 20) / compute_rms(waveform)))
        ids = {"mixture_id": mixture_id, "speaker_id": speaker_id, "utterance_id": f"{speaker_id}/{clip}"}
        rows.append(ids | {"video": path, "face": "whole"})
    length = min(map(len, waveforms))
    sources = np.array([waveform[:length] for waveform in waveforms])
    peak = float(max(np.abs(sources).max(), np.abs(sources.sum(0)).max()))
    return mix_sources(rows, list(sources * (_PEAK / peak)), length, SAMPLING_RATE)
