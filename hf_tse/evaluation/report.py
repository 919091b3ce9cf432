"""The output files of an evaluation: a CSV table of scores, and a self-contained HTML page without scripts."""

import csv
import io
import math
import os
from base64 import b64encode
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import product
from pathlib import Path
from typing import Any, Self

import jinja2
import numpy as np
import soundfile

from ..errors import InputError
from ..media.audio import Audio, to_samples
from ..utils.files import as_path, check_output_file, write_file_atomically
from .distributed import get_rank_and_world_size
from .metrics import ACCURACY_THRESHOLD_DB

# By primary score. Each sample has exactly one of them.
_MAX_CASES = {"si_sdri": 10, "suppression": 3, "alone_si_sdr": 3}
_EXCERPT_SECONDS = 15
_MAX_PEAK = 0.98
_MAX_BARS = 40
_MIN_BARS = 12
_BAR_WIDTHS_DB = (1, 2, 5, 10)
_FORMULA_PREFIXES = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def prepare_output(name: str | os.PathLike | None, suffixes: tuple[str, ...], overwrite: bool) -> Path | None:
    """Check that `name` can be written, and return its path. Only rank 0 writes files."""
    if name is None or get_rank_and_world_size()[0] != 0:
        return None
    if (path := as_path(name)).suffix.lower() not in suffixes:
        raise InputError(f"Cannot write {str(path)!r}: its name must end in {suffixes[0]}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    check_output_file(path, overwrite)
    return path


@contextmanager
def open_results_writer(
    path: Path, columns: Sequence[str], overwrite: bool
) -> Iterator[Callable[[Mapping[str, Any]], Any]]:
    """Yield a function that writes a CSV row. The file is written atomically, and is safe to open in a spreadsheet."""
    # Without the byte order mark, Excel misreads anything but ASCII.
    with (
        write_file_atomically(path, overwrite) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8-sig") as file,
    ):
        # Quotes keep text in one field where the spreadsheet also splits at semicolons.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(columns)
        yield lambda row: writer.writerow([_format_csv_field(row.get(name)) for name in columns])


def _format_csv_field(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES):
        return f"'{value}"
    return round(value, 4) if isinstance(value, float) else value


@dataclass
class Case:
    """A sample whose audio the report embeds.

    Attributes:
        clips: FLAC files, by role.
        start: Their offset in the sample, in seconds, or None if they contain all of it.
    """

    metadata: Mapping[str, Any]
    scores: Mapping[str, float]
    clips: dict[str, bytes]
    start: float | None


@dataclass
class ReportData:
    """The score distribution, as sample `counts` by integer decibel, and the `worst` cases, by primary score."""

    counts: dict[str, Counter[int]] = field(default_factory=lambda: {name: Counter() for name in _MAX_CASES})
    worst: dict[str, list[Case]] = field(default_factory=lambda: {name: [] for name in _MAX_CASES})

    def add_sample(
        self, metadata: Mapping[str, Any], scores: Mapping[str, float], load_signals: Callable[[], Mapping[str, Audio]]
    ) -> None:
        """`load_signals` returns the mono `mixture`, `output`, `target` and any `enrollment`, for a worst case only."""
        name = next(name for name in _MAX_CASES if name in scores)
        self.counts[name][math.floor(scores[name])] += 1
        if len(self.worst[name]) < _MAX_CASES[name] or scores[name] < self.worst[name][-1].scores[name]:
            self._insert_cases(name, [_build_case(metadata, scores, load_signals())])

    @classmethod
    def from_shards(cls, shards: Sequence[Self]) -> Self:
        merged = cls()
        for shard, name in product(shards, _MAX_CASES):
            merged.counts[name] += shard.counts[name]
            merged._insert_cases(name, shard.worst[name])
        return merged

    def _insert_cases(self, name: str, cases: list[Case]) -> None:
        ranked = sorted(self.worst[name] + cases, key=lambda case: (case.scores[name], case.metadata["sample"]))
        self.worst[name] = ranked[: _MAX_CASES[name]]


def _build_case(metadata: Mapping[str, Any], scores: Mapping[str, float], signals: Mapping[str, Audio]) -> Case:
    is_long = signals["mixture"].seconds > _EXCERPT_SECONDS
    start = _find_worst_excerpt(signals["output"], signals["target"]) if is_long else 0
    end = start + _EXCERPT_SECONDS
    clips = _encode_clips({role: signals[role].crop(start, end) for role in ("mixture", "output", "target")})
    if "enrollment" in signals:
        clips |= _encode_clips({"enrollment": signals["enrollment"].crop(0, _EXCERPT_SECONDS)})
    return Case(metadata, scores, clips, start if is_long else None)


def _find_worst_excerpt(output: Audio, target: Audio) -> int:
    """Return the integer second at which the excerpt with the largest error starts."""
    errors = np.concatenate([[0], np.square(output.samples[0] - target.samples[0], dtype=np.float64).cumsum()])
    length, rate = to_samples(_EXCERPT_SECONDS, target.sampling_rate), target.sampling_rate
    return int((errors[length::rate] - errors[:-length:rate]).argmax())


def _encode_clips(signals: Mapping[str, Audio]) -> dict[str, bytes]:
    """Encode mono `signals` as FLAC with a common gain, so that their levels can be compared by listening."""
    gain = _MAX_PEAK / max(_MAX_PEAK, *(float(np.abs(audio.samples).max()) for audio in signals.values()))
    clips = {}
    for role, audio in signals.items():
        soundfile.write(file := io.BytesIO(), audio.samples[0] * gain, audio.sampling_rate, "PCM_16", format="FLAC")
        clips[role] = file.getvalue()
    return clips


@dataclass(frozen=True)
class _ScoreFormat:
    label: str
    description: str
    unit: str = "dB"
    decimals: int = 1

    def format_value(self, value: float) -> str:
        return f"{value * (100 if self.unit == '%' else 1):z.{self.decimals}f}".replace("-", "−")


_SCORE_FORMATS = {
    "si_sdri": _ScoreFormat("SI-SDRi", "Gain in SI-SDR over the mixture"),
    "accuracy": _ScoreFormat("Accuracy", f"Samples that gain more than {ACCURACY_THRESHOLD_DB:g} dB", "%"),
    "si_sdr": _ScoreFormat("SI-SDR", "Output against target, at any scale"),
    "sdr": _ScoreFormat("SDR", "Output against target, by BSS Eval"),
    "stoi": _ScoreFormat("STOI", "Intelligibility, up to 1", "", 3),
    "mixture_stoi": _ScoreFormat("Mixture STOI", "Before extraction", "", 3),
    "pesq": _ScoreFormat("PESQ", "Quality, from 1 to 4.6", "", 2),
    "mixture_pesq": _ScoreFormat("Mixture PESQ", "Before extraction", "", 2),
    "wer": _ScoreFormat("WER", "Word error rate; lower is better", "%"),
    "mixture_wer": _ScoreFormat("Mixture WER", "Before extraction", "%"),
    "suppression": _ScoreFormat("Suppression", "Output below the mixture, where the target is absent"),
    "alone_si_sdr": _ScoreFormat("SI-SDR alone", "Where the mixture contains only the target"),
}


def write_report(path: Path, title: str, summary: Mapping[str, Any], data: ReportData, overwrite: bool) -> None:
    """Write the page for the `summary` that `evaluate` returns. The template escapes every value."""
    first_case = next(case for cases in data.worst.values() for case in cases)
    by_cues = summary.get("by_cues") or {first_case.metadata["cues"]: summary}
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["base64"] = lambda content: b64encode(content).decode()
    page = environment.from_string(files(__package__).joinpath("report_template.html").read_text("utf-8")).render(
        title=title,
        summary=summary,
        by_cues=sorted(by_cues.items(), key=lambda row: row[0].count("+")),
        scores={name: score for name, score in _SCORE_FORMATS.items() if name in summary},
        histograms={name: _build_histogram(counts) for name, counts in data.counts.items() if counts},
        worst={name: cases for name, cases in data.worst.items() if cases},
        threshold=ACCURACY_THRESHOLD_DB,
        excerpt_seconds=_EXCERPT_SECONDS,
    )
    with write_file_atomically(path, overwrite) as temporary_path:
        temporary_path.write_text(page, "utf-8", errors="replace")


def _build_histogram(counts: Counter[int]) -> dict[str, Any]:
    """Return `bars` by their lower edge, with a round `width` and a label every `step` decibels."""
    minimum, maximum = min(counts), max(counts)
    width = next(width for width in _BAR_WIDTHS_DB if maximum - minimum < width * _MAX_BARS)
    margin = max(math.ceil((_MIN_BARS - (maximum - minimum + 1) / width) / 2), 1) * width
    edges = range(minimum // width * width - margin, maximum + margin + 1, width)
    bars = {edge: sum(counts[edge + offset] for offset in range(width)) for edge in edges}
    return {"bars": bars, "width": width, "step": width * (2 if len(bars) <= 20 else 5), "total": counts.total()}
