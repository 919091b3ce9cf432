"""Evaluation on recordings that have speaker turns in an RTTM file, but no clean target."""

import os
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..data.cue_selection import CueSelector
from ..data.settings import DataSettings
from ..errors import InputError
from ..media.audio import Audio, open_audio, to_samples
from ..media.rttm import read_rttm
from ..media.sources import MEDIA_SUFFIXES
from ..media.spans import Span
from ..pipeline import TSEPipeline
from ..utils.files import InputFiles, as_path, find_files
from .distributed import gather_results, get_rank_and_world_size
from .metrics import compute_ratio_db
from .report import open_results_writer, prepare_output

DEFAULT_COLLAR_SECONDS = 0.25
SCORE_NAMES = ("others_level", "alone_level", "alone_snr")
_COLUMNS = ("recording", "speaker", "enrollment_span", "others_seconds", "alone_seconds", *SCORE_NAMES, "speaker_model")
_MIN_ENROLLMENT_SECONDS = 1
_MAX_ENROLLMENT_SECONDS = 6
_MIN_SCORED_SECONDS = 0.25
_BLOCK_SECONDS = 30


def evaluate_conversations(
    extract: TSEPipeline,
    recordings: str | os.PathLike,
    rttm: str | os.PathLike,
    collar_seconds: float = DEFAULT_COLLAR_SECONDS,
    results: str | os.PathLike | None = None,
    overwrite: bool = False,
    max_samples: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Extract each speaker, enrolled from their longest turn without overlap, and compare the output with the input.

    The pipeline does not receive the turns. In a process group, each process scores a shard of the recordings.

    Args:
        recordings: An audio file, or a directory of them.
        rttm: An RTTM file of all recordings, or a directory with an RTTM file named like each recording.
        collar_seconds: The margin around a turn in which the absence of its speaker is not assumed.
        results: A CSV file for each target's scores, which `overwrite` replaces.
        max_samples: Score only this many recordings from the start.
        options: Passed to `extract`, such as `assign=False`.

    Returns:
        The median of each of `SCORE_NAMES` in dB, the scores of the `targets`, and the `skipped` speakers.
    """
    if not 0 <= collar_seconds < np.inf:
        raise InputError(f"`collar_seconds` must be 0 or more, got {collar_seconds}.")
    if max_samples is not None and max_samples < 1:
        raise InputError(f"`max_samples` must be positive, got {max_samples}.")
    if "enrollment_span" not in extract.processor.cue_arguments:
        raise InputError("Scoring against `rttm` needs a model that takes an enrollment.")
    labels = _find_labels(as_path(recordings), as_path(rttm))
    if results is not None:
        InputFiles(list(labels), list(labels.values())).check_output(results)
    results_path = prepare_output(results, (".csv",), overwrite)
    # Every file is parsed first, so that an invalid one does not stop a long run.
    is_shared = len(set(labels.values())) < len(labels)
    turns = [(path, read_rttm(labels[path], path.name, strict=is_shared)) for path in list(labels)[:max_samples]]
    rank, world_size = get_rank_and_world_size()
    local_rows = (_score_recording(extract, *item, collar_seconds, options) for item in turns[rank::world_size])
    rows = list(gather_results(local_rows, len(turns)))
    if not (targets := [row for row in rows if "enrollment_span" in row]):
        raise InputError(
            f"No speaker in {os.fspath(rttm)!r} has {_MIN_ENROLLMENT_SECONDS} s without overlap to enroll from."
        )
    if results_path is not None:
        with open_results_writer(results_path, _COLUMNS, overwrite) as write_row:
            for row in targets:
                write_row(row)
    values = {name: [row[name] for row in targets if name in row] for name in SCORE_NAMES}
    medians = {name: statistics.median(scores) for name, scores in values.items() if scores}
    skipped = [row for row in rows if "enrollment_span" not in row]
    return {"samples": len(targets), **medians, "targets": targets, "skipped": skipped}


def _find_labels(recordings: Path, rttm: Path) -> dict[Path, Path]:
    """Map each audio file to its RTTM file."""
    paths = list(find_files(recordings, MEDIA_SUFFIXES)) if recordings.is_dir() else [recordings]
    if not paths:
        raise InputError(f"The directory {str(recordings)!r} has no audio files.")
    if not rttm.is_dir():
        return dict.fromkeys(paths, rttm)
    rttm_paths, labels = list(find_files(rttm, (".rttm",))), {}
    for path in paths:
        matches = [rttm_path for rttm_path in rttm_paths if rttm_path.stem in (path.stem, path.name)]
        matches = [rttm_path for rttm_path in matches if rttm_path.parent == path.parent] or matches
        if len(matches) != 1:
            raise InputError(f"{str(rttm)!r} has {len(matches)} files named {path.stem}.rttm, expected 1.")
        labels[path] = matches[0]
    return labels


def _score_recording(
    extract: TSEPipeline, path: Path, turns: Mapping[str, list[Span]], collar_seconds: float, options: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Return a row for each speaker. One who cannot be enrolled has no `enrollment_span`."""
    mixture, rows = open_audio(path, "recording"), []
    if (last_start := max((spans[-1][0] for spans in turns.values()), default=0)) > mixture.seconds + 1:
        raise InputError(f"A turn starts at {last_start:g} s, but {path.name!r} lasts {mixture.seconds:g} s.")
    is_array = CueSelector(extract.processor.cue_arguments, DataSettings()).is_array(mixture.channels)
    reference = mixture.select_channel(0) if is_array else mixture
    for name, spans in turns.items():
        rows.append(row := dict[str, Any](recording=path.name, speaker=name))
        other_spans = [span for other_name in turns if other_name != name for span in turns[other_name]]
        past_end = [(mixture.seconds, np.inf)]
        alone = _subtract_spans(spans, _widen_spans(other_spans, collar_seconds) + past_end)
        others = _subtract_spans(other_spans, _widen_spans(spans, collar_seconds) + past_end)
        start, end = max(alone, key=lambda span: span[1] - span[0], default=(0, 0))
        if end - start < _MIN_ENROLLMENT_SECONDS:
            continue
        enrollment_span = start, min(end, start + _MAX_ENROLLMENT_SECONDS)
        result = extract(mixture, enrollment_span=enrollment_span, **options)
        if not np.isfinite(result["audio"]).all():
            raise InputError(f"The model's output for {name!r} in {path.name!r} is not finite.")
        row["enrollment_span"] = "{:.3f}-{:.3f}".format(*enrollment_span)
        row |= compute_turn_scores(result["audio"], reference, _subtract_spans(alone, [enrollment_span]), others)
        if result.get("speaker_model"):
            row["speaker_model"] = result["speaker_model"]
    return rows


def compute_turn_scores(
    estimate: np.ndarray, mixture: Audio, alone: Sequence[Span], others: Sequence[Span]
) -> dict[str, float]:
    """Compare the (samples,) `estimate` with the downmix where only the target speaks, and where only `others` do."""
    scores = {}
    for name, spans in {"others": others, "alone": alone}.items():
        scores[f"{name}_seconds"] = seconds = round(sum(end - start for start, end in spans), 3)
        energies = sum(_iter_energies(estimate, mixture, spans), np.zeros(3))
        mixture_energy, estimate_energy, error_energy = energies
        if seconds >= _MIN_SCORED_SECONDS and mixture_energy:
            scores[f"{name}_level"] = compute_ratio_db(estimate_energy, mixture_energy)
            if name == "alone":
                scores["alone_snr"] = compute_ratio_db(mixture_energy, error_energy)
    return scores


def _iter_energies(estimate: np.ndarray, mixture: Audio, spans: Iterable[Span]) -> Iterator[np.ndarray]:
    """Yield the energies of the mixture, the estimate and their difference, block by block."""
    for span_start, span_end in spans:
        for start in np.arange(span_start, span_end, _BLOCK_SECONDS).tolist():
            block = mixture.crop(start, min(start + _BLOCK_SECONDS, span_end)).to_mono(mixture).samples[0]
            output = estimate[to_samples(start, mixture.sampling_rate) :][: len(block)]
            yield np.square([block, output, block - output], dtype=np.float64).sum(1)


def _widen_spans(spans: Iterable[Span], seconds: float) -> list[Span]:
    return [(start - seconds, end + seconds) for start, end in spans]


def _subtract_spans(spans: Iterable[Span], excluded: Iterable[Span]) -> list[Span]:
    """Return the sorted, disjoint spans of the times that are in any of `spans` and in none of `excluded`."""
    events = [(time, 0, step) for span in spans for time, step in zip(span, (1, -1), strict=True)]
    events += [(time, 1, step) for span in excluded for time, step in zip(span, (1, -1), strict=True)]
    depths, previous_time, remaining = [0, 0], 0.0, []
    for time, index, step in sorted(events):
        if depths[0] and not depths[1] and time > previous_time:
            remaining.append((previous_time, time))
        depths[index] += step
        previous_time = time
    return remaining
