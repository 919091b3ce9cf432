"""Small corpora with the directory layout of the real ones."""

import numpy as np
import soundfile

from hf_tse.cli import main
from hf_tse.media.reader import AudioReader
from tests.data.fixtures import RATE, make_indexed_words, make_white_noise

UTTERANCES = [f"{speaker}-7-000{index}" for speaker in (11, 22, 33) for index in range(3)]
MIXTURES = ["11-7-0000_22-7-0001", "22-7-0002_33-7-0000", "33-7-0001_11-7-0002"]
GAINS = (0.5, 1.5, 0.8)


def get_duration(utterance):
    return (0.6, 1.0, 1.4)[int(utterance[-1])]


def make_utterance(utterance):
    return np.round(make_white_noise(get_duration(utterance), UTTERANCES.index(utterance)) * 2**15) / 2**15


def write_audio(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.transpose(samples), RATE)
    return path


def read_audio(value):
    return AudioReader(value, "audio").read().samples.squeeze()


def run_prepare(*arguments):
    return main(["prepare", *map(str, arguments)])


def get_utterance_path(utterance, subset="test-clean"):
    return f"{subset}/{utterance[:2]}/7/{utterance}.flac"


def write_librispeech(root):
    aligned = []
    for utterance in UTTERANCES:
        text = make_indexed_words(get_duration(utterance))["text"]
        aligned += [f"{utterance} 1 {index / 5} 0.2 {word}" for index, word in enumerate(text.split())]
        for subset in ("test-clean", "dev-clean"):
            file = write_audio(root / get_utterance_path(utterance, subset), make_utterance(utterance))
            with file.with_name(f"{utterance[:4]}.trans.txt").open("a") as transcripts:
                print(utterance, text, file=transcripts)
    (root / "words.ctm").write_text("\n".join(aligned))
    return root


def write_list(directory, mixtures=MIXTURES, subset="test-clean"):
    suffixes = range(1, mixtures[0].count("_") + 2)
    lines = [",".join(["mixture_ID", *(f"source_{n}_path,source_{n}_gain" for n in suffixes), "noise_path,noise_gain"])]
    for mixture in mixtures:
        sources = (
            f"{get_utterance_path(item, subset)},{gain}" for item, gain in zip(mixture.split("_"), GAINS, strict=False)
        )
        lines.append(",".join([mixture, *sources, "tt/noise.wav,2"]))
    directory.mkdir(exist_ok=True)
    (directory / f"libri{len(suffixes)}mix_{subset}.csv").write_text("\n".join(lines))
    return directory


def make_sources(mixture, mode="min"):
    waveforms = [make_utterance(item) * gain for item, gain in zip(mixture.split("_"), GAINS, strict=False)]
    length = (min if mode == "min" else max)(map(len, waveforms))
    return np.array([np.pad(waveform, (0, max(length - len(waveform), 0)))[:length] for waveform in waveforms])


def write_tree(root):
    """As LibriMix generates it. Returns the directory of its one split."""
    split = root / "wav16k" / "min" / "test"
    for mixture in MIXTURES:
        sources = make_sources(mixture)
        for name, samples in zip(("s1", "s2", "mix_clean"), (*sources, sources.sum(0)), strict=True):
            write_audio(split / name / f"{mixture}.wav", samples)
    return split
