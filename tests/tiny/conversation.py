"""A conversation of synthetic speakers, and a speaker model that tells them apart by their spectra."""

import numpy as np

from hf_tse.inference.speaker_model import SpeakerModel
from tests.tiny.voices import RATE, synthesize_voice

TURNS = {"speaker_1": [(0.5, 4), (9, 12)], "speaker_2": [(4.7, 8.3), (12.7, 16)]}
SECONDS = 16.5
RTTM = "".join(
    f"SPEAKER call 1 {start} {end - start} <NA> <NA> {name} <NA> <NA>\n"
    for name, spans in zip(("ann", "bob/b"), TURNS.values(), strict=True)
    for start, end in spans
)


class SpectralSpeakerModel(SpeakerModel):
    notice, is_fallback, embedding_size = None, False, 64

    def __init__(self, name="spectral"):
        self.name = self.fingerprint = name

    def to(self, device):
        return self

    def embed(self, waveforms):
        frames = np.asarray(waveforms)[:, : waveforms.shape[1] // 512 * 512].reshape(len(waveforms), -1, 512)
        powers = np.square(abs(np.fft.rfft(frames * np.hanning(512))[..., :64])).mean(1) + 1e-20
        return (powers / np.linalg.norm(powers, axis=1, keepdims=True)).astype(np.float32)


def make_sources():
    """Return each speaker's signal, as (speakers, samples)."""
    rng, sources = np.random.default_rng(0), np.zeros((len(TURNS), round(SECONDS * RATE)), np.float32)
    for index, spans in enumerate(TURNS.values()):
        for start, end in spans:
            sources[index, round(start * RATE) : round(end * RATE)] = synthesize_voice(2 * index, end - start, rng)
    return sources


def make_enrollment(index):
    return {"array": synthesize_voice(2 * index, 4, np.random.default_rng(1)), "sampling_rate": RATE}
