import pytest
import torch

import hf_tse
from hf_tse.conditioning import STFT, Mixture
from tests import tiny


@pytest.mark.parametrize("shape", ["hann", "sine"])
@pytest.mark.parametrize("length", [1, 255, 700, 1024])
def test_inverse_stft_restores_waveform(shape, length):
    torch.manual_seed(0)
    mixture = Mixture(torch.randn(1, 1, length), STFT(512, 256, window_shape=shape))
    torch.testing.assert_close(mixture.synthesise(mixture.spectrum), mixture.reference)


@pytest.mark.parametrize("separator", tiny.SEPARATORS)
def test_cues_use_separator_window(separator):
    config = hf_tse.TSEConfig.compose(separator, ["tf_map", "cdf"], {"window_shape": "sine"})
    assert {component.grid.window_shape for component in (config.separator, *config.cues.values())} == {"sine"}


def test_unknown_window_shape_is_rejected():
    with pytest.raises(hf_tse.InputError, match="window shape"):
        hf_tse.TSEConfig.compose("fullband", ["tf_map"], {"window_shape": "hanning"})
