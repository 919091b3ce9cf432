"""Measure time, memory and quality on long recordings. SPEECH is a directory of 16 kHz clips with a metadata.csv.

python benchmarks/long_recordings.py cost SPEECH --seconds 360 3600     # `hf-tse extract`
python benchmarks/long_recordings.py cost SPEECH --seconds 40 80 --untrained bsrnn speaker_embedding
python benchmarks/long_recordings.py stream SPEECH --seconds 3600 --piece-ms 100 --untrained fullband tf_map
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile

RATE = 16000
TURNS_BETWEEN_PAUSES = 6
# A separate process, because a child's peak memory starts from its parent's.
SAVE_UNTRAINED = """
import json, sys, hf_tse
directory, fields, separator, *features = sys.argv[1:]
config = hf_tse.TSEConfig.compose(separator, features, json.loads(fields))
hf_tse.TSEForExtraction(config).save_pretrained(directory)
hf_tse.TSEProcessor.from_config(config).save_pretrained(directory)
"""


class Conversation:
    """The target over changing interferers at 0 dB, utterance by utterance. In every sixth turn it is silent."""

    def __init__(self, directory: Path, speaker: str | None) -> None:
        with (directory / "metadata.csv").open(newline="") as file:
            rows = list(csv.DictReader(file))
        speaker = speaker or rows[0]["speaker_id"]
        self.targets, self.interferers = [], []
        for row in rows:
            samples = soundfile.read(directory / row["file_name"], dtype="float32")[0]
            (self.targets if row["speaker_id"] == speaker else self.interferers).append(
                samples * (0.04 / samples.std())
            )
        self.enrollment = self.targets.pop(int(np.argmin([abs(len(clip) - 8 * RATE) for clip in self.targets])))

    def iter_turns(self, seconds: float):
        """Yield (mixture, target) pairs, deterministically."""
        rng, remaining, turn = np.random.default_rng(0), round(seconds * RATE), 0
        while remaining:
            target, interferer = (pool[rng.integers(len(pool))] for pool in (self.targets, self.interferers))
            length, turn = min(len(target), len(interferer), remaining), turn + 1
            target = target[:length] * bool(turn % TURNS_BETWEEN_PAUSES)
            remaining -= length
            yield target + interferer[:length], target


def format_scores(turns, estimates):
    """Report the mean SI-SDRi where the target speaks, and the output's relative energy where it does not."""
    from hf_tse.evaluation.metrics import compute_si_sdr_improvement

    improvements, output_energy, mixture_energy = [], 0.0, 0.0
    for (mixture, target), estimate in zip(turns, estimates, strict=True):
        if target.any():
            improvements.append(compute_si_sdr_improvement(estimate, target, mixture))
        else:
            output_energy += estimate @ estimate
            mixture_energy += mixture @ mixture
    return f"SI-SDRi {np.mean(improvements):.2f} dB, {10 * np.log10(output_energy / mixture_energy):.1f} dB in pauses"


def load_pipeline(model):
    from transformers import pipeline

    import hf_tse

    return pipeline(
        "target-speaker-extraction", model=model if Path(model).exists() else hf_tse.bundled(model), assign=False
    )


def measure_command(conversation, options, directory):
    soundfile.write(directory / "enrollment.flac", conversation.enrollment, RATE)
    for seconds in [1, *options.seconds]:
        with soundfile.SoundFile(directory / "mixture.flac", "w", RATE, 1) as file:
            for mixture, _ in conversation.iter_turns(seconds):
                file.write(mixture)
        command = ["extract", "mixture.flac", "--no-assign", "--enrollment", "enrollment.flac", "-o", f"{seconds}.flac"]
        child = subprocess.Popen([sys.executable, "-m", "hf_tse", *command, "--model", options.model], cwd=directory)
        _, status, usage = os.wait4(child.pid, 0)
        assert not status
        print(f"{seconds} s: {usage.ru_utime + usage.ru_stime:.1f} s of CPU, peak {usage.ru_maxrss * 1024e-6:.0f} MB")
    if options.untrained:
        return
    extract = load_pipeline(options.model)
    enrollment = extract.enroll(directory / "enrollment.flac")
    for seconds in options.seconds:
        with soundfile.SoundFile(directory / f"{seconds}.flac") as file:
            segments = (file.read(len(mixture), "float32") for mixture, _ in conversation.iter_turns(seconds))
            print(f"{seconds} s in one file: {format_scores(conversation.iter_turns(seconds), segments)}")
        clips = (mixture for mixture, _ in conversation.iter_turns(seconds))
        segments = (result["audio"] for result in extract(clips, enrollment=enrollment, sampling_rate=RATE))
        print(f"{seconds} s in clips:    {format_scores(conversation.iter_turns(seconds), segments)}")


def measure_stream(conversation, options, directory):
    import resource

    extract, size = load_pipeline(options.model), options.piece_ms * RATE // 1000
    cues = {"enrollment": extract.enroll(conversation.enrollment, sampling_rate=RATE)}
    rates = (8000, 16000, 44100, 48000)
    print({rate: f"{extract.stream(**cues, sampling_rate=rate).latency * 1000:.0f} ms" for rate in rates})
    stream = extract.stream(**cues)
    waveform = np.concatenate([mixture for mixture, _ in conversation.iter_turns(10)])
    chunks = np.split(waveform, range(size, len(waveform), size))
    streamed = np.concatenate([*map(stream.push, chunks), stream.flush()])
    offline = extract(waveform, sampling_rate=RATE, **cues)["audio"]
    print(f"Against offline: {10 * np.log10(np.square(offline).sum() / np.square(streamed - offline).sum()):.0f} dB")
    for first, last in pairwise(np.linspace(0, options.seconds[0] * RATE // size, 7, dtype=int)):
        start = time.process_time()
        for index in range(first, last):
            stream.push(chunks[index % len(chunks)])
        cost = (time.process_time() - start) / (last - first)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(f"To {last * size / RATE:.0f} s: {cost * 1000:.2f} ms of CPU per chunk, peak {peak * 1024e-6:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["cost", "stream"])
    parser.add_argument("speech", type=Path)
    parser.add_argument("--speaker", help="the target (default: the first)")
    parser.add_argument("--seconds", type=int, nargs="+", default=[360, 3600])
    parser.add_argument("--piece-ms", type=int, default=16)
    parser.add_argument("--model", default="voice")
    parser.add_argument("--untrained", nargs="+", metavar="NAME", help="a separator and features, instead of --model")
    parser.add_argument("--settings", type=json.loads, default={}, help="that separator's config, as JSON")
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        if options.untrained:
            options.model = str(Path(directory, "model"))
            fields = json.dumps({"causal": options.mode == "stream"} | options.settings)
            subprocess.run(
                [sys.executable, "-c", SAVE_UNTRAINED, options.model, fields, *options.untrained], check=True
            )
        elif Path(options.model).exists():
            options.model = str(Path(options.model).resolve())
        measure = measure_command if options.mode == "cost" else measure_stream
        measure(Conversation(options.speech, options.speaker), options, Path(directory))


if __name__ == "__main__":
    main()
