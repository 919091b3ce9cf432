import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_tse.media.audio import Audio
from hf_tse.media.spans import parse_spans
from hf_tse.plots import before_and_after, compute_overview, format_time, plot_extraction, save_plot
from tests import tiny


def make_tone(hertz, seconds, rate):
    return np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate).astype(np.float32)


@pytest.mark.parametrize(("rate", "seconds"), [(8000, 200), (16000, 4), (44100, 30)])
def test_a_tone_shows_at_its_time_frequency_and_level(rate, seconds):
    samples = 0.1 * make_tone(1000, seconds, rate)
    samples[: len(samples) * 3 // 4] = 0
    view = compute_overview(Audio(np.stack([samples, -samples]), rate))
    rows, columns = view.decibels.shape
    assert columns <= 1500 and np.flatnonzero(view.peaks)[0] == pytest.approx(0.75 * columns, abs=1.5)
    assert view.decibels[:, -20].argmax() * view.max_frequency / (rows - 1) == pytest.approx(1000, abs=16)
    assert view.decibels[:, -20].max() == pytest.approx(-20, abs=1.5)


@given(st.integers(1, 140000), st.floats(0, 1))
def test_no_sample_is_missed(length, fraction):
    samples = np.zeros((1, length), np.float32)
    samples[0, round(fraction * (length - 1))] = -0.5
    view = compute_overview(Audio(samples, 16000))
    assert view.peaks.max() == 0.5 and np.isfinite(view.decibels).all()


def test_both_signals_use_the_same_scales():
    loud = {"array": make_tone(440, 0.5, 16000), "sampling_rate": 16000}
    axes = before_and_after(loud, loud | {"array": loud["array"] / 100}).axes
    assert axes[0].get_ylim() == axes[2].get_ylim()
    assert axes[1].images[0].get_clim() == axes[3].images[0].get_clim()


@pytest.mark.parametrize(
    ("feature", "cues", "expected"), [("cdf", {}, [0]), ("tf_map", {"channel": 2}, [2]), ("tf_map", {}, [0, 1, 2, 3])]
)
def test_plotted_mixture_has_the_channels_that_the_model_received(monkeypatch, feature, cues, expected):
    monkeypatch.setattr("hf_tse.plots.save_plot", lambda before, *_: before)
    mixture = Audio(np.arange(4, dtype=np.float32)[:, None].repeat(100, 1), 16000)
    before = plot_extraction(tiny.build_config("fullband", [feature]), mixture, cues, None, None)
    assert next(before.iter_blocks())[:, 0].tolist() == expected


@given(st.floats(0.1, 20000))
def test_times_are_shown_as_spans_are_typed(seconds):
    assert parse_spans(f"0-{format_time(seconds)}", "span")[0][1] == pytest.approx(seconds, abs=0.0501)


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ModuleNotFoundError, match=r"hf_tse\[plot\]"):
        save_plot("mixture.wav", "voice.wav", tmp_path / "plot.png")
