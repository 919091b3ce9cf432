import numpy as np

RATE = 16000


def synthesize_voice(speaker, seconds, rng):
    """A harmonic tone with vibrato and tremolo, at a pitch that depends on `speaker`."""
    time = np.arange(round(seconds * RATE)) / RATE
    pitch = (110 + 87 * speaker) * (1 + 0.03 * np.sin(2 * np.pi * (3 * time + rng.random())))
    phase = 2 * np.pi * np.cumsum(pitch) / RATE
    harmonics = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 9))
    envelope = 0.06 + 0.04 * np.sin(2 * np.pi * (4 * time + rng.random()))
    return (envelope * harmonics + rng.normal(0, 1e-3, len(time))).astype(np.float32)


def compute_snr_db(estimate, reference):
    estimate, reference = np.asarray(estimate, np.float64), np.asarray(reference, np.float64)
    return 10 * np.log10(np.square(reference).sum() / (np.square(estimate - reference).sum() + 1e-30))
