import numpy as np
import pytest
import torch
from torchaudio.compliance import kaldi
from torchaudio.transforms import MelSpectrogram

from hf_tse.conditioning import STFT
from hf_tse.cues.fbank import compute_kaldi_fbank, compute_stft_fbank
from tests.tiny.voices import RATE, synthesize_voice

WAVEFORMS = torch.from_numpy(
    np.stack([synthesize_voice(index, 0.3, np.random.default_rng(index)) for index in range(2)])
)


@pytest.mark.parametrize(("rate", "window_type", "scale"), [(RATE, "hamming", 2**15), (8000, "povey", 1)])
def test_kaldi_fbank_matches_torchaudio(rate, window_type, scale):
    options = {"sample_frequency": rate, "num_mel_bins": 40, "window_type": window_type}
    expected = torch.stack([kaldi.fbank(scale * waveform[None], **options) for waveform in WAVEFORMS])
    fbank = compute_kaldi_fbank(WAVEFORMS, rate, 40, window_type, scale)
    torch.testing.assert_close(fbank, expected, atol=1e-3, rtol=0)


def test_stft_fbank_matches_torchaudio():
    transform = MelSpectrogram(RATE, 512, hop_length=128, f_min=20, n_mels=80, window_fn=torch.hamming_window)
    emphasized = WAVEFORMS - 0.97 * torch.cat([WAVEFORMS[:, 1:2], WAVEFORMS[:, :-1]], 1)
    expected = (transform(emphasized).mT + 1e-8).log()
    torch.testing.assert_close(compute_stft_fbank(WAVEFORMS, RATE, STFT(512, 128), 80), expected, atol=1e-3, rtol=0)
