"""Measure the visual cue on videos of GRID's first speaker.

python benchmarks/visual.py cost VIDEO          # CPU time and memory of cropping and encoding
python benchmarks/visual.py learn DIRECTORY     # train a small model on same-speaker mixtures, and score it
"""

import argparse
import io
import time
import tracemalloc
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
import torch
from transformers import pipeline

import hf_tse
from hf_tse.evaluation.metrics import compute_si_sdr_improvement
from hf_tse.media.audio import load_audio

RATE, HOP, FRAMES, SEGMENT_FRAMES, BATCH_SIZE = 16000, 640, 75, 40, 8


def loop_video(path, seconds, width, height):
    with av.open(path) as source:
        frames = [frame.reformat(width, height, "yuv420p") for frame in source.decode(video=0)]
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        stream = output.add_stream("libx264", 25, {"preset": "ultrafast"}, width=width, height=height)
        for index, frame in enumerate(islice(cycle(frames), 25 * seconds)):
            frame.pts, frame.time_base = index, 1 / stream.average_rate
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file


def measure_cost(options):
    lips = torch.from_numpy(hf_tse.read_lips(options.source))[None]
    for size in ((360, 288), (1920, 1080)):
        video, start = loop_video(options.source, options.seconds, *size), time.process_time()
        hf_tse.read_lips(video)
        print(f"cropping {size}: {(time.process_time() - start) / options.seconds:.2f} CPU s per second")
    encoder = hf_tse.VisualEncoder(hf_tse.VisualConfig()).eval()
    start = time.process_time()
    with torch.no_grad():
        encoder(lips)
    print(f"encoding: {(time.process_time() - start) * 25 / lips.shape[1]:.2f} CPU s per second")
    for seconds in options.memory_seconds:
        video = loop_video(options.source, seconds, 180, 144)
        tracemalloc.start()
        hf_tse.read_lips(video)
        print(f"cropping {seconds} s: Python and NumPy peak at {tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB")
        tracemalloc.stop()


def load_clips(paths, processor):
    """Yield (speech, lips) for each video in which the face is visible most of the time."""
    for path in paths:
        lips = processor.prepare_cues({"video": path}, None)["lips_values"]
        speech = load_audio(path).to_mono().resample(RATE, FRAMES * HOP).samples[0]
        if lips.any((1, 2)).sum() >= 60:
            yield speech / speech.std() * 0.05, np.pad(lips, ((0, FRAMES - len(lips)), (0, 0), (0, 0)))


class SameSpeakerMixtures(torch.utils.data.Dataset):
    def __init__(self, clips, length):
        self.clips, self.length = clips, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        rng = np.random.default_rng(index)
        (speech, lips), (other, _) = (self.clips[clip] for clip in rng.choice(len(self.clips), 2, replace=False))
        start, other_start = rng.integers(5, 26, 2)
        target = speech[start * HOP :][: SEGMENT_FRAMES * HOP]
        other = other[other_start * HOP :][: SEGMENT_FRAMES * HOP] * np.float32(10 ** (rng.uniform(-5, 5) / 20))
        shifted = np.roll(lips[start:][:SEGMENT_FRAMES], rng.integers(-2, 3, 2), (1, 2))
        return {"mixture": target + other, "target": target, "lips": shifted, "sampling_rate": RATE}


def score_model(extract, clips):
    scores = {}
    for index in range(2 * len(clips)):
        *pair, third = (clips[clip] for clip in np.random.default_rng([1, index]).choice(len(clips), 3, False))
        mixture = pair[0][0] + pair[1][0]
        for (target, lips), (_, other_lips) in (pair, pair[::-1]):
            cues = {
                "correct": lips,
                "200 ms late": np.roll(lips, 5, 0),
                "third clip's": third[1],
                "interferer's": other_lips,
            }
            for name, cue in cues.items():
                estimate = extract(mixture, lips=cue, sampling_rate=RATE)["audio"]
                scores.setdefault(name, []).append(compute_si_sdr_improvement(estimate, target, mixture))
    for name, improvements in scores.items():
        accuracy = np.mean(np.greater(improvements, 1))
        print(f"{name} lips: mean SI-SDRi {np.mean(improvements):.2f} dB, {accuracy:.1%} over 1 dB")


def train_and_score(options):
    separator, visual = {"hidden_size": 192, "num_blocks": 6}, {"lip_size": 48, "front_end_width": 8}
    config = hf_tse.TSEConfig.compose("fullband", ["viseme"], separator, {"visual": visual}, losses={"snr": 1})
    processor = hf_tse.TSEProcessor.from_config(config)
    paths = sorted(Path(options.source).glob("*.mp[4g]"))
    np.random.default_rng(0).shuffle(paths)
    clips = list(load_clips(paths[: options.videos], processor))
    held_out = max(options.videos // 8, 3)
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    model = hf_tse.TSEForExtraction(config)
    with TemporaryDirectory() as directory:
        training = {"bf16": True, "muon": True, "learning_rate": 3e-3, "warmup_steps": 50, "save_strategy": "no"}
        args = hf_tse.TSETrainingArguments(
            directory, max_steps=options.steps, per_device_train_batch_size=BATCH_SIZE, **training
        )
        trainer = hf_tse.TSETrainer(model, args, SameSpeakerMixtures(clips[:-held_out], options.steps * BATCH_SIZE))
        start = time.process_time()
        trainer.train()
        print(f"trained on {len(clips) - held_out} clips in {time.process_time() - start:.0f} CPU s")
        trainer.save_model()
        score_model(pipeline("target-speaker-extraction", model=directory), clips[-held_out:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["cost", "learn"])
    parser.add_argument("source")
    parser.add_argument("--videos", type=int, default=400)
    parser.add_argument("--steps", type=int, default=1700)
    parser.add_argument("--seconds", type=int, default=6, help="the duration for timing the cropping")
    parser.add_argument("--memory-seconds", type=int, nargs="+", default=[60, 240], help="durations for its memory")
    arguments = parser.parse_args()
    {"cost": measure_cost, "learn": train_and_score}[arguments.measure](arguments)
