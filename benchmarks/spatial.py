"""Measure the speed and accuracy of room simulation, or score a model with the correct and the wrong direction.

python benchmarks/spatial.py
python benchmarks/spatial.py --model DIR --data SPEECH
"""

import argparse
import json
import resource
import time

import numpy as np
import torch
import transformers
from pyroomacoustics.experimental import measure_rt60

from hf_tse.data.loading import load_data
from hf_tse.data.rooms import RoomSettings, sample_room, simulate_impulse_responses, spatialise
from hf_tse.data.samples import as_samples
from hf_tse.data.settings import DataSettings
from hf_tse.evaluation.metrics import compute_si_sdr_improvement

RATE = 16000


def measure_room_speed(room_count: int) -> None:
    sources = np.random.default_rng(0).standard_normal((3, 3 * RATE), np.float32)
    start = time.process_time()
    for count in range(1, room_count + 1):
        spatialise(sources, RoomSettings(), RATE, np.random.default_rng(count))
        if count in (10, 100, room_count):
            speed = 3 * count / (time.process_time() - start)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(f"first {count} rooms: {speed:.0f} s of mixture per CPU second, peak memory {peak:.0f} MB")


def measure_rt60_error(room_count: int) -> None:
    rng, errors = np.random.default_rng(0), []
    for _ in range(room_count):
        room = sample_room(1, RoomSettings(), rng)
        errors.append(
            measure_rt60(simulate_impulse_responses(room, RATE, rng)[0, 0], RATE, decay_db=30) / room.rt60_seconds - 1
        )
    low, median, high = np.percentile(errors, [5, 50, 95])
    print(f"measured RT60 against the setting: median {median:+.1%}, 90% of rooms from {low:+.1%} to {high:+.1%}")


def score_directions(model: str, data: str, mixtures: int, room: dict) -> None:
    extract = transformers.pipeline("target-speaker-extraction", model=model, assign=False)
    settings = DataSettings(room=room, validation_samples=2 * mixtures).for_validation()
    samples = as_samples(load_data(data), settings, RATE, seed=1234, cues=["direction", "mic_positions"])
    scores, angles = np.zeros((mixtures, 2, 2)), np.zeros(mixtures)
    for index in range(mixtures):
        pair = samples[2 * index], samples[2 * index + 1]
        mixture = pair[0]["mixture"]
        assert np.array_equal(mixture, pair[1]["mixture"])
        cues = [{name: sample[name] for name in ("direction", "mic_positions")} for sample in pair]
        estimates = [extract(mixture, sampling_rate=RATE, **cue)["audio"] for cue in cues]
        for target, wrong in np.ndindex(2, 2):
            estimate, reference = estimates[target ^ wrong], pair[target]["target"]
            scores[index, target, wrong] = compute_si_sdr_improvement(estimate, reference, mixture[0])
        # A linear array resolves only the angle to its axis.
        to_axis = np.arccos([np.cos(np.radians(sample["direction"])).prod() for sample in pair])
        angles[index] = np.degrees(np.ptp(to_axis))
    for name, mask in (("all", angles >= 0), ("under 15° apart", angles < 15), ("15° or more", angles >= 15)):
        if len(subset := scores[mask]) < 2:
            continue
        means, margins = subset.mean((0, 1)), 1.96 * subset.mean(1).std(0, ddof=1) / np.sqrt(len(subset))
        print(
            f"{name} ({len(subset)} mixtures): SI-SDRi {means[0]:.1f} ± {margins[0]:.1f} dB with the correct direction "
            f"({(subset[..., 0] > 1).mean():.0%} above 1 dB), {means[1]:.1f} ± {margins[1]:.1f} dB with the wrong one"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a direction-cued model for four microphones")
    parser.add_argument("--data", help="single-speaker rows that it was not trained on")
    parser.add_argument("--mixtures", type=int, default=150)
    parser.add_argument("--rooms", type=int, default=500, help="the index of rooms to simulate without --model")
    parser.add_argument("--room", type=json.loads, default={}, help="fields of RoomSettings, as JSON")
    options = parser.parse_args()
    if bool(options.model) != bool(options.data):
        parser.error("--model and --data go together")
    torch.set_num_threads(1)
    if options.model:
        score_directions(options.model, options.data, options.mixtures, options.room)
    else:
        measure_room_speed(options.rooms)
        measure_rt60_error(min(options.rooms, 300))
