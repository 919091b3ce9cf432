import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_tse.media.dc_offset import DCOffsetFilter, remove_dc_offset

RATE = 16000
TIME = np.arange(6 * RATE) / RATE
SIGNAL = (0.002 * np.stack([np.cos(2 * np.pi * 90 * TIME), np.sin(2 * np.pi * 200 * TIME)])).astype(np.float32)


@pytest.mark.parametrize("lookahead_seconds", [0.001, 0.032])
def test_signal_without_offset_is_unchanged(lookahead_seconds):
    for signal in (SIGNAL, 0 * SIGNAL):
        assert np.array_equal(DCOffsetFilter(RATE, lookahead_seconds)(signal, is_last=True), signal)


def test_offset_is_removed_from_the_first_sample_of_each_channel():
    error = remove_dc_offset(SIGNAL + np.float32([[0.02], [-0.5]]), RATE) - SIGNAL
    assert abs(error).max() < 2e-4
    assert abs(error[:, RATE:]).max() < 2e-5


def test_changing_offset_is_tracked():
    error = remove_dc_offset(SIGNAL + np.float32(0.02) * (TIME > 1), RATE) - SIGNAL
    assert abs(error[:, -RATE:]).max() < 2e-5


@given(st.lists(st.integers(0, 1200), max_size=5))
def test_output_does_not_depend_on_block_boundaries(boundaries):
    signal, dc_filter = SIGNAL[:, :RATE] + np.float32(0.02), DCOffsetFilter(RATE)
    blocks = [dc_filter(block) for block in np.split(signal, sorted(boundaries), 1)]
    assert np.allclose(np.concatenate(blocks, 1), remove_dc_offset(signal, RATE), rtol=0, atol=1e-8)
