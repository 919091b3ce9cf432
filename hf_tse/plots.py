"""Plots of audio before and after extraction. They need the `plot` extra."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.fft import next_fast_len, rfft

from .errors import InputError, import_extra
from .media.audio import Audio, open_audio, to_samples
from .media.spans import Span, parse_spans
from .utils.files import as_path, check_output_file, write_file_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")

_MAX_COLUMNS = 1500
_FRAME_SECONDS = 0.032
_MAX_FREQUENCY = 8000
_RANGE_DB = 70
_TICK_SECONDS = (5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600)


@dataclass(frozen=True)
class Overview:
    """The spectrogram and envelope of audio of any length, in a bounded number of columns.

    Attributes:
        decibels: (frequencies, columns), where a full-scale sine is 0 dB.
        peaks: Each column's largest magnitude.
        max_frequency: The last row's frequency.
    """

    decibels: np.ndarray
    peaks: np.ndarray
    seconds: float
    max_frequency: float


def compute_overview(audio: Audio) -> Overview:
    """Compute the overview in constant memory. Every sample contributes, so that short events stay visible."""
    size = next_fast_len(to_samples(_FRAME_SECONDS, audio.sampling_rate), real=True)
    hop = int(np.clip(audio.length // _MAX_COLUMNS, size // 8, size // 2))
    frames = -(-audio.length // hop)
    columns, rows = min(frames, _MAX_COLUMNS), min(_MAX_FREQUENCY * size // audio.sampling_rate, size // 2) + 1
    window = np.hanning(size).astype(np.float32)
    window *= 2 / window.sum()
    power, peaks, counts = np.zeros((columns, rows)), np.zeros(columns), np.zeros(columns)
    weights, margin = audio.downmix_weights[0], (size - hop) // 2
    buffer, frame_index, position = np.zeros(margin, np.float32), 0, 0
    for block in audio.iter_blocks():
        position += block.shape[1]
        buffer = np.concatenate([buffer, weights @ block, np.zeros(size * (position == audio.length), np.float32)])
        if len(buffer) < size:
            continue
        framed = sliding_window_view(buffer, size)[::hop][: frames - frame_index]
        column_indices = (frame_index + np.arange(len(framed))) * columns // frames
        updated, starts, frame_counts = np.unique(column_indices, return_index=True, return_counts=True)
        power[updated] += np.add.reduceat(np.abs(rfft(framed * window)[:, :rows]) ** 2, starts)
        counts[updated] += frame_counts
        np.maximum.at(peaks, column_indices, np.abs(framed[:, margin : margin + hop]).max(1))
        buffer, frame_index = buffer[len(framed) * hop :], frame_index + len(framed)
    decibels = 10 * np.log10(power.T / counts + 1e-20)
    return Overview(decibels, peaks, audio.seconds, (rows - 1) * audio.sampling_rate / size)


def before_and_after(mixture: Any, voice: Any, spans: Sequence[Span] = ()) -> Figure:
    """Return a figure of both signals' waveforms and spectrograms, on common scales.

    Args:
        mixture, voice: Audio in any form that carries its sampling rate, such as a file or the pipeline's result.
        spans: The enrollment's (start, end) times, which are highlighted in the mixture.
    """
    figure = import_extra("matplotlib.figure", "plot").Figure((11, 6.6), dpi=140, layout="constrained")
    before, after = compute_overview(open_audio(mixture, "mixture")), compute_overview(open_audio(voice, "voice"))
    axes = figure.subplots(4, sharex=True, height_ratios=(1, 3, 1, 3))
    max_db, peak = before.decibels.max(), 1.05 * max(before.peaks.max(), after.peaks.max()) or 1
    panels = ("Before: the recording", before, "#64748b"), ("After: the extracted voice", after, "#2563eb")
    for (title, view, color), waveform, spectrogram in zip(panels, axes[::2], axes[1::2], strict=True):
        times = np.linspace(0, view.seconds, len(view.peaks))
        waveform.fill_between(times, -view.peaks, view.peaks, color=color, linewidth=0.4)
        waveform.set_title(title, loc="left", fontweight="bold")
        waveform.set_ylim(-peak, peak)
        waveform.set_axis_off()
        image = spectrogram.imshow(
            view.decibels,
            "magma",
            aspect="auto",
            origin="lower",
            extent=(0, view.seconds, 0, view.max_frequency / 1000),
            vmin=max_db - _RANGE_DB,
            vmax=max_db,
        )
        spectrogram.set_ylabel("Frequency (kHz)")
    for start, end in spans:
        patch = axes[0].axvspan(start, end, facecolor="#f59e0b55", edgecolor="#f59e0b")
        axes[0].legend([patch], ["Enrollment"], loc="lower right", bbox_to_anchor=(1, 0.95), frameon=False)
    _label_time_axis(axes[-1], before.seconds)
    figure.colorbar(image, ax=axes, label="Level (dBFS)", shrink=0.6, aspect=30, pad=0.015)
    return figure


def _label_time_axis(axes: Any, seconds: float) -> None:
    """Label times as a player does, so that they can be typed as spans."""
    axes.set(xlim=(0, seconds), xlabel="Time (s)")
    if seconds >= 60:
        step = next((step for step in _TICK_SECONDS if seconds / step <= 12), _TICK_SECONDS[-1])
        ticks = range(0, int(seconds) + 1, step)
        axes.set(xticks=ticks, xticklabels=[format_time(tick) for tick in ticks], xlabel="Time")


def format_time(seconds: float) -> str:
    """Format `seconds` to a tenth of a second, in a form that `parse_spans` accepts.

    Example:
        >>> format_time(75.52), format_time(3600)
        ('1:15.5', '1:00:00')
    """
    minutes, tenths = divmod(round(seconds * 10), 600)
    clock = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else str(minutes)
    return f"{clock}:{tenths / 10:04.1f}".removesuffix(".0")


def check_plot_output(path: Path, overwrite: bool) -> None:
    """Raise if a plot cannot be rendered or written to `path`."""
    if path.suffix[1:].lower() not in FORMATS:
        raise InputError(f"Cannot write the plot {str(path)!r}: its name must end in .{', .'.join(FORMATS)}.")
    check_output_file(path, overwrite)
    import_extra("matplotlib", "plot")


def save_plot(
    mixture: Any, voice: Any, path: str | os.PathLike, spans: Sequence[Span] = (), overwrite: bool = False
) -> Path:
    """Write `before_and_after` atomically, in the format that the suffix of `path` names."""
    check_plot_output(path := as_path(path), overwrite)
    figure = before_and_after(mixture, voice, spans)
    with write_file_atomically(path, overwrite) as temporary_path:
        figure.savefig(temporary_path, format=path.suffix[1:].lower())
    return path


def plot_extraction(
    config: Any, mixture: Audio, cues: Mapping[str, Any], voice: Path, path: Path, overwrite: bool = False
) -> Path:
    """Call `save_plot` for a model with `config`, whose pipeline received the arguments `cues`."""
    spans = parse_spans(cues.get("enrollment_span", ()), "`enrollment_span`", mixture.seconds)
    channel = cues.get("channel")
    # The output refers to an array's first microphone. A downmix of the array would lose high frequencies.
    if channel is None and "spatial" in config.cues and mixture.channels == config.cues["spatial"].num_microphones:
        channel = 0
    return save_plot(mixture.select_channel(channel), voice, path, spans, overwrite)
