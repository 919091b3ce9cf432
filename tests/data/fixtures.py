"""Synthetic signals and rows from which a crop's position can be recovered."""

import io

import datasets
import numpy as np
from scipy.io import wavfile

RATE = 16000

FRAME_LENGTH = RATE // 25
WORD_LENGTH = RATE // 5


def encode_wav(samples, rate=RATE):
    buffer = io.BytesIO()
    wavfile.write(buffer, rate, np.asarray(samples, np.float32).T)
    return buffer.getvalue()


def make_white_noise(seconds, seed):
    return np.random.default_rng(seed).normal(0, 0.05, round(seconds * RATE)).astype(np.float32)


def make_tone(frequency, seconds):
    return (0.1 * np.sin(2 * np.pi * frequency * np.arange(round(seconds * RATE)) / RATE)).astype(np.float32)


def measure_pitch(samples):
    return np.abs(np.fft.rfft(samples, RATE)).argmax()


def measure_rms_db(samples):
    return 10 * np.log10(np.square(samples).mean())


def find_offset(full, part):
    """Return the index in `full` at which `part` begins, at any gain. Negative if `part` begins with silence."""
    size = len(full) + len(part)
    lag = np.fft.irfft(np.fft.rfft(full, size) * np.fft.rfft(part, size).conj(), size).argmax()
    return int(lag if lag < len(full) else lag - size)


def make_indexed_lips(seconds):
    """Frame `n` has the gray level `n + 1`."""
    return np.broadcast_to(
        np.arange(1, round(seconds * 25) + 1, dtype=np.uint8)[:, None, None], (round(seconds * 25), 8, 8)
    )


def make_indexed_words(seconds, aligned=True, prefix="w"):
    """Word `n` is the `n`th fifth of a second."""
    count = round(seconds * 5)
    times = {"word_times": [[index / 5, (index + 1) / 5] for index in range(count)]} if aligned else {}
    return {"text": " ".join(f"{prefix}{index}" for index in range(count)), **times}


def make_dataset(rows):
    names = dict.fromkeys(name for row in rows for name in row)
    converted = [
        {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in row.items()}
        for row in rows
    ]
    return datasets.Dataset.from_dict({name: [row.get(name) for row in converted] for name in names})


def make_tone_rows(speakers=4, clips=3, seconds=1.0):
    """Clip `c` of speaker `s` is a tone of 500 (s + 1) + 50 c Hz."""
    return [
        {"audio": encode_wav(make_tone(500 * (speaker + 1) + 50 * clip, seconds)), "speaker_id": str(speaker)}
        for speaker in range(speakers)
        for clip in range(clips)
    ]


def make_premixed_row(index, speaker="a", seconds=2.0, **values):
    target = make_white_noise(seconds, index)
    mixture = target + make_white_noise(seconds, 1000 + index)
    return {
        "mixture_id": f"m{index}",
        "speaker_id": speaker,
        "mixture": encode_wav(mixture),
        "target": encode_wav(target),
        **values,
    }


def are_samples_equal(sample, other):
    return sample.keys() == other.keys() and all(np.array_equal(sample[name], other[name]) for name in sample)
