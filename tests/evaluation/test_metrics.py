import numpy as np
import pytest
import scipy.linalg
import scipy.signal
import scipy.stats

from hf_tse.evaluation import metrics
from hf_tse.evaluation.summary import RunningMean
from tests.tiny.voices import RATE, synthesize_voice

RNG = np.random.default_rng(0)
TARGET, OTHER = synthesize_voice(0, 1.5, RNG), synthesize_voice(1, 1.5, RNG)
NOISE = RNG.normal(0, TARGET.std(), len(TARGET)).astype(np.float32)


@pytest.mark.parametrize("gain", [1, -3, 1e-8, 1e6])
def test_si_sdr_ignores_gain_and_offset(gain):
    assert metrics.compute_si_sdr(gain * (TARGET + 0.1 * NOISE + 0.2), TARGET) == pytest.approx(20, abs=0.05)


def test_a_silent_output_is_the_worst_for_a_target_and_the_best_for_none():
    silence = np.zeros_like(TARGET)
    scores = metrics.compute_scores(silence, TARGET, TARGET + 3 * OTHER, RATE)
    assert (scores["si_sdr"], scores["accuracy"]) == (-metrics.LIMIT_DB, 0)
    assert metrics.compute_scores(silence, silence, OTHER, RATE) == {"suppression": metrics.LIMIT_DB}
    assert metrics.compute_scores(0.1 * OTHER, silence, OTHER, RATE) == {"suppression": pytest.approx(20)}


def test_target_only_mixture_has_no_improvement():
    assert metrics.compute_scores(TARGET + 0.1 * NOISE, TARGET, TARGET, RATE) == {
        "alone_si_sdr": pytest.approx(20, abs=0.05)
    }


def test_sdr_is_that_of_a_least_squares_filter():
    pytest.importorskip("torchmetrics")
    target = NOISE[:3000].astype(np.float64)
    estimate = scipy.signal.lfilter([0.2, 0.9, -0.4], 1, target) + 0.3 * OTHER[:3000]
    shifts, padded = scipy.linalg.convolution_matrix(target, 512), np.pad(estimate, (0, 511))
    explained = shifts @ np.linalg.solve(shifts.T @ shifts, shifts.T @ padded)
    expected = 10 * np.log10(np.square(explained).sum() / np.square(padded - explained).sum())
    assert metrics.compute_sdr(estimate, target, RATE) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "library", "best", "worst"),
    [("sdr", "torchmetrics", 80, -80), ("stoi", "pystoi", 1, 0), ("pesq", "pesq", 4.64, 1)],
)
def test_extra_metrics_span_their_range(name, library, best, worst):
    pytest.importorskip(library)
    measure = metrics.EXTRA_METRICS[name]
    perfect, noisy, silent = (
        measure(estimate, TARGET, RATE) for estimate in (TARGET, TARGET + 0.3 * NOISE, 0 * TARGET)
    )
    assert (perfect, silent) == (pytest.approx(best, abs=0.01), pytest.approx(worst, abs=0.05))
    assert silent < noisy < perfect
    assert measure(TARGET[:400], TARGET[:400], RATE) is None
    assert measure(1e-6 * (TARGET + 0.3 * NOISE), TARGET, RATE) == pytest.approx(noisy, abs=0.01)


def accumulate_mean(values, mixtures):
    mean = RunningMean()
    for value, mixture in zip(values, mixtures, strict=True):
        mean.add_value(value, str(mixture))
    return mean


def test_intervals_are_students_over_mixtures():
    pairs = np.random.default_rng(0).normal(10, 3, (30, 2))
    mean = accumulate_mean(pairs.flatten(), np.arange(60) // 2)
    assert mean.mean == pytest.approx(pairs.mean())
    assert mean.compute_interval() == pytest.approx(
        list(scipy.stats.ttest_1samp(pairs.mean(1), 0).confidence_interval())
    )
    assert accumulate_mean([1, 2], "aa").compute_interval() is None


@pytest.mark.parametrize("successes", [0, 370, 400])
def test_proportion_interval_is_wilsons(successes):
    mean = accumulate_mean(np.arange(400) < successes, range(400))
    expected = scipy.stats.binomtest(successes, 400).proportion_ci(method="wilson")
    assert mean.compute_interval(is_proportion=True) == pytest.approx(list(expected), abs=3e-4)


@pytest.mark.parametrize(("name", "library"), [("stoi", "pystoi"), ("pesq", "pesq")])
def test_mixture_baseline_is_the_metric_of_the_unprocessed_mixture(name, library):
    pytest.importorskip(library)
    mixture, estimate = TARGET + NOISE, TARGET + 0.01 * NOISE
    scores = metrics.compute_scores(estimate, TARGET, mixture, RATE, [name])
    assert scores[f"mixture_{name}"] == pytest.approx(metrics.EXTRA_METRICS[name](mixture, TARGET, RATE))
    assert scores[name] > scores[f"mixture_{name}"]
