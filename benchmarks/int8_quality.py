"""Score `int8` against `float32` on a small BSRNN that is trained to separate a few fixed speakers."""

import argparse
import csv
import time
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import numpy as np
import soundfile
import torch
from transformers import pipeline

import hf_tse
from hf_tse.conditioning import Feature
from hf_tse.evaluation.metrics import compute_si_sdr_improvement
from hf_tse.kernels import quantization

RATE = 16000
SPEAKER_COUNT = 4
ENROLLMENT_SECONDS = 6
BATCH_SIZE = 4
LEARNING_RATE = 5e-3
SEPARATOR = {
    "hop_length": 256,
    "hidden_size": 32,
    "lstm_size": 64,
    "num_blocks": 2,
    "band_bins": [4] * 6 + [8] * 3 + [16, 32, 64, 97],
}
VARIANTS = {
    "float32": ("float32", False),
    "int8": ("int8", quantization.HAS_BF16),
    "int8 without bf16": ("int8", False),
}


def read_speakers(directory: Path) -> list[np.ndarray]:
    """Return the concatenated speech of each of the speakers with the most clips."""
    clips = defaultdict(list)
    with (directory / "metadata.csv").open(encoding="utf-8") as table:
        for row in csv.DictReader(table):
            clips[row["speaker_id"]].append(directory / row["file_name"])
    selected = sorted(clips.values(), key=len, reverse=True)[:SPEAKER_COUNT]
    return [np.concatenate([soundfile.read(clip, dtype="float32")[0] for clip in paths]) for paths in selected]


def sample_mixture(
    speakers: list[np.ndarray], seconds: int, rng: np.random.Generator
) -> tuple[int, np.ndarray, np.ndarray]:
    """Return the target's speaker index, the target, and its mixture with another speaker."""
    pair, length = rng.choice(len(speakers), 2, replace=False), seconds * RATE
    target, interferer = (speakers[index][rng.integers(len(speakers[index]) - length) :][:length] for index in pair)
    return pair[0], target, target + interferer


def train_model(speakers: list[np.ndarray], enrollments: list[np.ndarray], seconds: float) -> hf_tse.TSEForExtraction:
    torch.manual_seed(0)
    untrained = hf_tse.BSRNN(hf_tse.BSRNNConfig(**SEPARATOR))
    model = hf_tse.TSEForExtraction.from_parts(untrained, hf_tse.bundled("voice"), ["speaker_embedding"])
    with torch.no_grad():
        encoded = model.encode_cues(enrollment_values=torch.from_numpy(np.stack(enrollments)))["speaker_embedding"]
    optimizer = torch.optim.AdamW([*model.separator.parameters(), *model.injectors.parameters()], fused=True)
    rng, end, step_count = np.random.default_rng(0), time.process_time() + seconds, 0
    while (remaining := (end - time.process_time()) / seconds) > 0:
        step_count += 1
        batch = zip(*(sample_mixture(speakers, 1, rng) for _ in range(BATCH_SIZE)), strict=True)
        indices, targets, mixtures = (torch.from_numpy(np.stack(column)) for column in batch)
        cues = {"speaker_embedding": Feature(encoded.values[indices])}
        model(mixtures, labels=targets, encoded_cues=cues).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(step_count / 50, 2 * remaining, 1)
        optimizer.step()
        optimizer.zero_grad()
    print(f"trained for {step_count} steps")
    return model


def score_precisions(directory: Path, speakers: list[np.ndarray], enrollments: list[np.ndarray], samples: int) -> None:
    rng = np.random.default_rng(1)
    mixtures = [sample_mixture(speakers, 4, rng) for _ in range(samples)]
    scores = {}
    for name, (precision, has_bf16) in VARIANTS.items():
        # Quantize the small model's linear layers too, as in a large model.
        with patch.multiple(quantization, _MIN_WEIGHT_COUNT=0, HAS_BF16=has_bf16):
            extract = pipeline(
                "target-speaker-extraction", model=str(directory), device="cpu", precision=precision, assign=False
            )
        encoded = [extract.enroll(enrollment, sampling_rate=RATE) for enrollment in enrollments]
        scores[name] = np.array(
            [
                compute_si_sdr_improvement(
                    extract(mixture, enrollment=encoded[index], sampling_rate=RATE)["audio"], target, mixture
                )
                for index, target, mixture in mixtures
            ]
        )
        change = np.abs(scores[name] - scores["float32"]).max()
        print(f"{name}: mean SI-SDRi {scores[name].mean():.3f} dB, and largest change in a mixture {change:.3f} dB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path, help="a directory of 16 kHz clips, with a metadata.csv")
    parser.add_argument("model", type=Path, help="the model's directory; an existing model is reused")
    parser.add_argument("--cpu-seconds", type=float, default=180, help="of training")
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--held-out-seconds", type=int, default=60, help="of each speaker, for scoring")
    options = parser.parse_args()
    speakers = [0.05 * speech / speech.std() for speech in read_speakers(options.speech)]
    held_out, training = zip(*(np.split(speech, [options.held_out_seconds * RATE]) for speech in speakers), strict=True)
    enrollments = [speech[: ENROLLMENT_SECONDS * RATE] for speech in training]
    if not options.model.exists():
        train_model(list(training), enrollments, options.cpu_seconds).save_pretrained(options.model)
    score_precisions(options.model, list(held_out), enrollments, options.samples)


if __name__ == "__main__":
    main()
