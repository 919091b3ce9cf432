"""Log mel filter bank features, with torchaudio's filters."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torchaudio.compliance.kaldi import get_mel_banks
from torchaudio.functional import melscale_fbanks

from ..conditioning import STFT
from ..layers import compute_power

FRAME_SECONDS = 0.025
HOP_SECONDS = 0.010
_PRE_EMPHASIS = 0.97
_POVEY_EXPONENT = 0.85
_MIN_FREQUENCY = 20
_STFT_POWER_FLOOR = 1e-8


def compute_kaldi_fbank(
    waveform: Tensor,
    sampling_rate: int,
    mel_bins: int = 80,
    window_type: Literal["hamming", "povey"] = "hamming",
    scale: float = 2**15,
) -> Tensor:
    """(batch, samples) to float32 (batch, frames, mel_bins), as `torchaudio.compliance.kaldi.fbank(scale * waveform)`.

    That function takes no batch, and cannot be exported with a dynamic length. The defaults are WeSpeaker's.
    """
    frame_length, hop = int(FRAME_SECONDS * sampling_rate), int(HOP_SECONDS * sampling_rate)
    n_fft = 1 << (frame_length - 1).bit_length()
    with torch.autocast(waveform.device.type, enabled=False):
        frames = (waveform.float() * scale).unfold(-1, frame_length, hop)
        frames = frames - frames.mean(-1, keepdim=True)
        frames = torch.sub(frames, torch.cat([frames[..., :1], frames[..., :-1]], -1), alpha=_PRE_EMPHASIS)
        make_window = torch.hann_window if window_type == "povey" else torch.hamming_window
        window = make_window(frame_length, periodic=False, device=frames.device, dtype=torch.float32)
        spectrum = torch.fft.rfft(frames * (window.pow(_POVEY_EXPONENT) if window_type == "povey" else window), n_fft)
        # Up to the Nyquist frequency, whose bin Kaldi omits, and without vocal tract length warping.
        filters, _ = get_mel_banks(mel_bins, n_fft, sampling_rate, _MIN_FREQUENCY, 0, 0, 0, 1)
        energies = compute_power(spectrum)[..., :-1] @ filters.T.to(frames)
        return energies.clamp(min=torch.finfo(torch.float32).eps).log()


def compute_stft_fbank(waveform: Tensor, sampling_rate: int, stft: STFT, mel_bins: int) -> Tensor:
    """(batch, samples) to float32 (batch, frames, mel_bins), as in WeSep's 2024 models."""
    with torch.autocast(waveform.device.type, enabled=False):
        padded = F.pad(waveform.float(), (1, 0), "reflect")
        emphasized = padded[:, 1:] - _PRE_EMPHASIS * padded[:, :-1]
        window = torch.hamming_window(stft.n_fft, device=waveform.device, dtype=torch.float32)
        spectrum = torch.stft(emphasized, stft.n_fft, stft.hop_length, window=window, return_complex=True)
        filters = melscale_fbanks(stft.bins, _MIN_FREQUENCY, sampling_rate // 2, mel_bins, sampling_rate)
        return (compute_power(spectrum).mT @ filters.to(padded) + _STFT_POWER_FLOOR).log()


def compute_floored_fbank(waveform: Tensor, sampling_rate: int, stft: STFT, mel_bins: int) -> Tensor:
    """(batch, samples) to float32 (batch, frames, mel_bins). A floor 25 dB below each filter's mean masks noise."""
    with torch.autocast(waveform.device.type, enabled=False):
        power = compute_power(stft.transform(waveform))
        filters = melscale_fbanks(stft.bins, 50, 0.475 * sampling_rate, mel_bins, sampling_rate)
        energies = (power / (power.mean((1, 2), keepdim=True) + 1e-12)) @ filters.to(power)
        return (energies + 3e-3 * energies.mean(1, keepdim=True) + 2e-4).log()
