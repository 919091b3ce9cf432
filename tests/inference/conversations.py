"""Synthetic conversations, in which each speaker is noise in one frequency band, and a speaker model for them."""

import numpy as np

from hf_tse.media.audio import Audio

RATE = 16000
BANDS = {"a": (300, 900), "b": (1200, 1900), "c": (2300, 3200)}
TURNS = [("b", 0.5, 5), ("a", 5.6, 10), ("b", 10, 14), ("c", 14.8, 19), ("a", 19.5, 24)]


class BandModel:
    """Embeds the amplitudes of 100 Hz bands, and counts the seconds that it receives."""

    name = "bands"

    def __init__(self):
        self.embedded_seconds = 0.0

    def embed(self, waveforms):
        self.embedded_seconds += waveforms.size / RATE
        spectra = np.abs(np.fft.rfft(waveforms.reshape(len(waveforms), -1, 160) * np.hanning(160))) ** 2
        embeddings = np.sqrt(spectra.mean(1)) + 1e-12
        return (embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)).astype(np.float32)


def create_voice(name, seconds, seed=0):
    length = round(seconds * RATE)
    frequencies, (low, high) = np.fft.rfftfreq(length, 1 / RATE), BANDS[name]
    spectrum = np.fft.rfft(np.random.default_rng([seed, low]).normal(size=length))
    samples = np.fft.irfft(spectrum * ((frequencies > low) & (frequencies < high)), length)
    return (0.05 * samples / samples.std()).astype(np.float32)


def create_conversation(turns=TURNS, seconds=25):
    """Return the mixture and each speaker's source."""
    sources = {name: np.zeros(round(seconds * RATE), np.float32) for name in BANDS}
    for seed, (name, start, end) in enumerate(turns, 1):
        voice = create_voice(name, end - start, seed)
        sources[name][round(start * RATE) :][: len(voice)] = voice
    noise = np.random.default_rng(0).normal(0, 1e-4, len(sources["a"])).astype(np.float32)
    return Audio((sum(sources.values()) + noise)[None], RATE), sources
