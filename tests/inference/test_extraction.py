import re
import tracemalloc

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_tse.inference.chunking import WindowChunker
from hf_tse.inference.extraction import GainEstimator
from hf_tse.media import audio
from tests import tiny
from tests.tiny.voices import RATE, compute_snr_db

CONFIG = tiny.build_config("fullband", ["tf_map"])


def make_passthrough_pipeline(case, gain=1.0):
    """Return a pipeline whose model outputs its input times `gain`."""
    case.model.separate = lambda mixture, cues: mixture.reference * gain
    return case.pipeline()


@given(st.integers(1, 200_000), st.integers(8000, 30_000), st.integers(500, 70_000))
def test_windows_reconstruct_signal_with_bounded_overhead(length, size, block):
    signal = np.random.default_rng(0).random((1, length), np.float32)
    windows, joined, processed_length = WindowChunker(CONFIG, length, size), [], 0
    for start in range(0, length, block):
        for window in windows.split(signal[:, start : start + block], start + block >= length):
            samples = window.waveform[0].copy()
            assert samples[0] == signal[0, window.start]
            assert len(samples) <= size + CONFIG.separator.hop_length
            processed_length += len(samples)
            joined.append(windows.overlap_add(samples, window.is_last))
    assert np.array_equal(np.concatenate(joined), signal[0])
    assert processed_length <= 1.25 * length


def test_windows_are_crossfaded_without_discontinuity():
    windows = WindowChunker(CONFIG, 3 * RATE, RATE)
    chunks = windows.split(np.zeros((1, 3 * RATE), np.float32), True)
    joined = np.concatenate(
        [windows.overlap_add(chunk.waveform[0] + index % 2, chunk.is_last) for index, chunk in enumerate(chunks)]
    )
    assert np.ptp(joined) == 1
    assert abs(np.diff(joined)).max() < 0.002


@pytest.mark.parametrize("feature", ["speaker_embedding", "viseme", "cdf", "multiply_emb"])
def test_cues_are_encoded_once_and_stay_aligned(feature):
    # The receptive field is shorter than the overlap, so windows must equal a single forward pass.
    case = tiny.Case("conv_tasnet", [feature], causal=True)
    case.model.config.separator.causal = False
    sample, calls = case.sample(1.4), []
    if "direction" in sample:
        sample["direction"] = [[0.1 * row, 40 * row, 0] for row in range(14)]
    expected = case.run(sample)[0]
    next(iter(case.model.cues.values())).register_forward_hook(lambda *_: calls.append("cue"))
    case.model.separator.register_forward_hook(lambda *_: calls.append("window"))
    assert compute_snr_db(case.pipeline()(sample, window_seconds=0.6)["audio"], expected) > 80
    assert calls == ["cue"] + ["window"] * 3


@pytest.mark.parametrize("separator", tiny.SEPARATORS)
def test_every_separator_processes_long_recording(separator):
    causal = tiny.SEPARATORS[separator].CAN_BE_CAUSAL
    case = tiny.Case(separator, ["tf_map"], causal=causal)
    sample = case.sample(4.2 if causal else 0.9)
    estimate = case.pipeline()(sample, window_seconds=0.5)["audio"]
    assert compute_snr_db(estimate, case.run(sample)[0]) > (80 if causal else 3)


@pytest.mark.parametrize("rate", [8000, 44100])
def test_file_is_processed_in_constant_memory_and_aligned(rate, tmp_path, monkeypatch):
    monkeypatch.setattr(audio, "_MAX_BUFFERED_SAMPLES", 1000)
    case = tiny.Case("fullband", ["tf_map"], output_gain=None)
    extract, peaks = make_passthrough_pipeline(case, gain=-300), []
    for length in (400_001, 1_600_003):
        signal = np.sin(np.arange(length) * 0.05).astype(np.float32) * np.hanning(length) / 2
        soundfile.write(tmp_path / "in.wav", np.stack([signal, -signal], 1), rate, "FLOAT")
        tracemalloc.start()
        extract.to_file(
            tmp_path / "in.wav", tmp_path / "out.wav", enrollment_span=(3, 4), window_seconds=2, overwrite=True
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        written, written_rate = soundfile.read(tmp_path / "out.wav")
        assert written_rate == rate
        assert compute_snr_db(written.T, [signal, -signal]) > 80
    assert peaks[1] < peaks[0] + 1e6


def test_leakage_in_long_pauses_does_not_raise_gain():
    target, other = np.random.default_rng(0).standard_normal((2, 20 * RATE), np.float32)
    target[RATE:] = 0
    estimator = GainEstimator(RATE)
    estimator.add_mixture(target + other)
    estimator.update(50 * (target + 0.1 * other))
    assert estimator.gain * 50 == pytest.approx(1, abs=0.15)


def test_gain_is_shared_by_all_windows():
    case = tiny.Case("fullband", ["tf_map"], output_gain=None)
    case.model.separate = lambda mixture, cues: mixture.reference * torch.tensor(0.7 if mixture.start else 70)
    sample = case.sample(3)
    estimate = case.pipeline()(sample, window_seconds=1)["audio"]
    assert compute_snr_db(estimate[:8000], sample["mixture"][:8000]) > 20
    assert estimate[-RATE:].std() < 0.012 * sample["mixture"][-RATE:].std()


def test_input_level_does_not_affect_result():
    case = tiny.Case("bsrnn", ["speaker_embedding"])
    extract, sample = case.pipeline(), case.sample()
    expected, *others = (
        extract(sample | {"mixture": sample["mixture"] * gain})["audio"] / gain for gain in (1, 1e-6, 3e4)
    )
    assert min(compute_snr_db(other, expected) for other in others) > 50
    assert not extract(sample | {"mixture": sample["mixture"] * 0})["audio"].any()


def test_progress_bar_shows_seconds(capsys):
    case = tiny.Case("fullband", ["tf_map"])
    make_passthrough_pipeline(case)(case.sample(2), window_seconds=0.5, progress=True)
    assert re.search("Extracting.*/2 s of audio.*Rendering", capsys.readouterr().err)
