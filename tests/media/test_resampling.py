import numpy as np
import pytest

from hf_tse.media.audio import Audio
from hf_tse.media.resampling import Resampler, get_resampling_latency
from tests.tiny.voices import RATE, compute_snr_db


@pytest.mark.parametrize("is_streaming", [False, True])
@pytest.mark.parametrize("rate", [8000, 11025, 22050, 44100, 44101, 48000, 96000])
def test_resampling_does_not_depend_on_the_blocks(rate, is_streaming):
    rng = np.random.default_rng(rate)
    for rates in ((rate, RATE), (RATE, rate)):
        samples, resample = rng.standard_normal((2, 9000), np.float32), Resampler(*rates, 2, is_streaming)
        boundaries = [0, 1, *sorted(rng.integers(2, 9000, 30)), 9000]
        outputs = [resample(block) for block in np.split(samples, boundaries, 1)[:-1]]
        latencies = np.divide(boundaries, rates[0]) - np.cumsum([output.shape[1] for output in outputs]) / rates[1]
        joined = np.concatenate([*outputs, resample(samples[:, :0], True)], 1)
        assert compute_snr_db(joined, Resampler(*rates, 2, is_streaming)(samples, True)) > 100
        assert compute_snr_db(joined[:, 600:], Audio(samples, rates[0]).resample(rates[1]).samples[:, 600:]) > 100
        if is_streaming:
            assert latencies.max() <= get_resampling_latency(*rates) < (0.2 if rate == 44101 else 0.013)
