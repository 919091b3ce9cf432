"""Signal changes that preserve the speaker's identity."""

from collections.abc import Sequence

import numpy as np
import scipy.fft

_EQ_FREQUENCIES = (0, 125, 250, 500, 1000, 2000, 4000, 8000)
_TELEPHONE_FREQUENCIES = (150, 300, 3400, 3800)


def compute_rms(waveform: np.ndarray) -> float:
    return float(np.sqrt(np.vdot(waveform, waveform) / waveform.size))


def scale_to_rms(waveform: np.ndarray, rms_db: float) -> np.ndarray:
    """Scale `waveform` to an RMS in dBFS. Silence stays silent."""
    return waveform * (10 ** (rms_db / 20) / max(compute_rms(waveform), 1e-6))


def apply_random_eq(
    waveform: np.ndarray, sampling_rate: int, max_gain_db: float, rng: np.random.Generator
) -> np.ndarray:
    """Simulate another microphone by a random gain at each octave."""
    gains = 10 ** (rng.uniform(-max_gain_db, max_gain_db, len(_EQ_FREQUENCIES)) / 20)
    return _apply_frequency_response(waveform, sampling_rate, _EQ_FREQUENCIES, gains)


def apply_telephone_band(waveform: np.ndarray, sampling_rate: int) -> np.ndarray:
    return _apply_frequency_response(waveform, sampling_rate, _TELEPHONE_FREQUENCIES, np.array([0, 1, 1, 0]))


def _apply_frequency_response(
    waveform: np.ndarray, sampling_rate: int, frequencies: Sequence[int], gains: np.ndarray
) -> np.ndarray:
    """Filter with zero phase, so that targets stay aligned with their cues. torchaudio's IIR filters add a delay."""
    fft_size = scipy.fft.next_fast_len(waveform.shape[-1], real=True)
    response = np.interp(scipy.fft.rfftfreq(fft_size, 1 / sampling_rate), frequencies, gains).astype(np.float32)
    return scipy.fft.irfft(scipy.fft.rfft(waveform, fft_size) * response, fft_size)[..., : waveform.shape[-1]]
