import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hf_tse.media.audio import Audio
from hf_tse.media.downmix import StreamingDownmixer
from tests.media.fixtures import make_tones
from tests.tiny.voices import RATE, compute_snr_db


@given(st.lists(st.sampled_from([1, -1, 0]), min_size=2, max_size=6).filter(any), st.floats(1e-6, 1))
def test_inverted_and_silent_channels_do_not_attenuate(signs, gain):
    signal = make_tones(0.3) * gain
    samples, expected = (np.array(signs)[:, None] * signal).astype(np.float32), signal * next(filter(None, signs))
    assert compute_snr_db(Audio(samples, RATE).to_mono().samples, expected) > 100
    downmixer = StreamingDownmixer(len(signs))
    assert compute_snr_db(np.hstack([downmixer(chunk) for chunk in np.split(samples, [0, 1, 300], 1)]), expected) > 100


def test_mostly_silent_channel_is_kept():
    samples = make_tones(2, channels=2)
    samples[1, 20:] = 0
    assert np.allclose(Audio(samples, RATE).to_mono().samples, samples.sum(0))


def test_peak_excludes_dc_offset():
    assert np.isclose(Audio(np.float32([[0.5, 0.7], [-0.9, -0.3]]), RATE).peak, 0.3)
