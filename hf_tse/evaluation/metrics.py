"""Metrics of a single estimate. Signals are arrays shaped (samples,)."""

import warnings
from collections.abc import Callable, Collection
from typing import cast

import numpy as np
import torch

from ..errors import check_names, import_extra
from ..losses import si_snr
from ..media.audio import Audio

ACCURACY_THRESHOLD_DB = 1.0
LIMIT_DB = 80.0
"""Ratios are clipped to ± this, so that one silent or perfect output does not make a mean infinite."""

_TARGET_ONLY_DB = 60
_SDR_FILTER_TAPS = 512
_WIDEBAND_RATE, _NARROWBAND_RATE = 16000, 8000
_MIN_PESQ = 1.0
# The reference code has room for 50 utterances, and overruns its memory beyond them.
_MAX_PESQ_SECONDS = 40


def compute_si_sdr(estimate: np.ndarray, target: np.ndarray) -> float:
    """Return the SI-SDR in dB, with means removed. A silent `estimate` gets the lowest score."""
    signals = torch.from_numpy(np.stack([estimate, target]).astype(np.float64))
    signals -= signals.mean(-1, keepdim=True)
    return _clip_decibels(si_snr(*signals / signals.norm(dim=-1, keepdim=True)).item())


def compute_si_sdr_improvement(estimate: np.ndarray, target: np.ndarray, mixture: np.ndarray) -> float:
    return compute_si_sdr(estimate, target) - compute_si_sdr(mixture, target)


def compute_suppression(estimate: np.ndarray, mixture: np.ndarray) -> float:
    """Return the energy ratio of `mixture` to `estimate`, in dB."""
    estimate_energy, mixture_energy = (np.square(signal, dtype=np.float64).sum() for signal in (estimate, mixture))
    return compute_ratio_db(mixture_energy, estimate_energy) if estimate_energy else LIMIT_DB


def compute_ratio_db(numerator: float, denominator: float) -> float:
    """Return the ratio of two energies in dB, of which at most one may be 0."""
    with np.errstate(divide="ignore"):
        return _clip_decibels(10 * (np.log10(numerator) - np.log10(denominator)))


def compute_sdr(estimate: np.ndarray, target: np.ndarray, sampling_rate: int) -> float | None:
    """Return BSS Eval's signal-to-distortion ratio, which allows a filter of 512 taps."""
    if len(target) <= _SDR_FILTER_TAPS:
        return None
    measure = import_extra(METRIC_LIBRARIES["sdr"], "metrics").signal_distortion_ratio
    value = measure(*torch.from_numpy(np.stack([estimate, target]).astype(np.float64)), None, _SDR_FILTER_TAPS).item()
    # Rounding errors give NaN for a perfect estimate.
    return LIMIT_DB if np.isnan(value) and np.isfinite(estimate).all() else _clip_decibels(value)


def compute_stoi(estimate: np.ndarray, target: np.ndarray, sampling_rate: int) -> float | None:
    """Return the short-time objective intelligibility, or None if `target` has under 0.4 s of speech."""
    if len(target) < 0.4 * sampling_rate:
        return None
    measure = import_extra(METRIC_LIBRARIES["stoi"], "metrics").stoi
    with warnings.catch_warnings():
        # pystoi would only warn, and return a placeholder.
        warnings.filterwarnings("error", "Not enough STFT frames")
        try:
            return float(measure(target, estimate, sampling_rate))
        except RuntimeWarning:
            return None


def compute_pesq(estimate: np.ndarray, target: np.ndarray, sampling_rate: int) -> float | None:
    """Return wideband PESQ (narrowband below 16 kHz), or None if `target` is too long or has no utterance."""
    if len(target) > _MAX_PESQ_SECONDS * sampling_rate:
        return None
    if not estimate.any():
        return _MIN_PESQ
    library = import_extra(METRIC_LIBRARIES["pesq"], "metrics")
    rate, mode = (_WIDEBAND_RATE, "wb") if sampling_rate >= _WIDEBAND_RATE else (_NARROWBAND_RATE, "nb")
    # PESQ normalizes both signals itself, but in float32, where a low-level signal would underflow.
    pair = np.stack([signal / np.abs(signal).max() for signal in (target, estimate)])
    try:
        return float(library.pesq(rate, *Audio(pair, sampling_rate).resample(rate).samples, mode))
    except library.NoUtterancesError, library.BufferTooShortError:
        return None


EXTRA_METRICS: dict[str, Callable[[np.ndarray, np.ndarray, int], float | None]] = {
    "sdr": compute_sdr,
    "stoi": compute_stoi,
    "pesq": compute_pesq,
}
METRIC_LIBRARIES = {
    "sdr": "torchmetrics.functional.audio.sdr",
    "stoi": "pystoi",
    "pesq": "pesq",
    "wer": "torchmetrics.functional.text",
}
# These are absolute, so the unprocessed mixture's score is reported too, as `mixture_<name>`.
_METRICS_WITH_BASELINE = ("stoi", "pesq", "wer")


def require_metrics(names: Collection[str]) -> None:
    """Reject an unknown metric, or one whose library is not installed."""
    check_names(names, METRIC_LIBRARIES, "metric")
    for name in names:
        import_extra(METRIC_LIBRARIES[name], "metrics")


def get_score_names(extras: Collection[str] = ()) -> list[str]:
    """Return every key that a sample's scores can have."""
    baselines = {name: [f"mixture_{name}"] for name in _METRICS_WITH_BASELINE}
    extra_names = [key for name in extras for key in (name, *baselines.get(name, []))]
    return ["si_sdri", "accuracy", "si_sdr", *extra_names, "suppression", "alone_si_sdr"]


def compute_scores(
    estimate: np.ndarray, target: np.ndarray, mixture: np.ndarray, sampling_rate: int, extras: Collection[str] = ()
) -> dict[str, float]:
    """Return the scores that are defined for these signals.

    A silent target gives only `suppression`. A target that equals the mixture gives only `alone_si_sdr`, since
    nothing can improve on it.
    """
    if np.ptp(target) == 0:
        return {"suppression": compute_suppression(estimate, mixture)}
    mixture_db, estimate_db = compute_si_sdr(mixture, target), compute_si_sdr(estimate, target)
    if mixture_db > _TARGET_ONLY_DB:
        return {"alone_si_sdr": estimate_db}
    improvement = estimate_db - mixture_db
    scores = {"si_sdri": improvement, "accuracy": float(improvement > ACCURACY_THRESHOLD_DB), "si_sdr": estimate_db}
    for name in filter(EXTRA_METRICS.__contains__, extras):
        signals = {name: estimate} | ({f"mixture_{name}": mixture} if name in _METRICS_WITH_BASELINE else {})
        measured = {key: EXTRA_METRICS[name](signal, target, sampling_rate) for key, signal in signals.items()}
        # Both means cover the same samples.
        if None not in measured.values():
            scores |= cast(dict[str, float], measured)
    return scores


def _clip_decibels(decibels: float) -> float:
    return -LIMIT_DB if np.isnan(decibels) else float(np.clip(decibels, -LIMIT_DB, LIMIT_DB))
