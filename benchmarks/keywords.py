"""Train a very small keyword-cued model on one CPU core, and score it with the correct and the wrong keywords.

    python benchmarks/keywords.py TRAIN_DATA EVAL_DATA OUT

Both datasets have single-speaker rows with `text`, of different speakers. A stage whose result is in OUT is skipped.
"""

import argparse
import time
from collections.abc import Callable
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from transformers import pipeline

import hf_tse
from hf_tse.data.loading import load_data
from hf_tse.data.samples import as_samples
from hf_tse.data.settings import DataSettings
from hf_tse.evaluation.metrics import compute_si_sdr_improvement
from hf_tse.media.audio import Audio
from hf_tse.media.reader import AudioReader
from hf_tse.training.recipe import Recipe
from hf_tse.training.run import run_recipe

SECONDS, RATE = 4, 16000
DATA = {"segment_seconds": SECONDS, "samples_per_epoch": 10**5}
ENCODER = {
    "phonemes": list(dict.fromkeys(phoneme.rstrip("012") for phoneme in hf_tse.TextConfig().phonemes)),
    "hidden_size": 128,
    "feed_forward_size": 256,
    "attention_heads": 2,
    "keyword_layers": 1,
    "audio_layers": 2,
    "conv_kernel_size": 7,
    "pooling": "spotted",
    "embedding_size": 64,
    "window_seconds": SECONDS,
    "speaker_loss_weight": 8,
}
SEPARATOR = {"hidden_size": 128, "num_blocks": 6, "num_patches": 16, "patch_size": 16, "num_refinement_layers": 1}
TRAINING = {
    "bf16": True,
    "muon": True,
    "learning_rate": 5e-3,
    "adam_beta2": 0.98,
    "warmup_steps": 15,
    "logging_steps": 50,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def select_short_utterances(source: str, output: Path) -> None:
    rows = load_data(source)
    is_short = [bool(row["text"]) and AudioReader(row["audio"], "audio").seconds <= SECONDS for row in rows]
    rows.select(np.flatnonzero(is_short)).save_to_disk(output)


def pretrain_encoder(options: argparse.Namespace, output: Path) -> None:
    training = TRAINING | {"max_steps": options.encoder_steps, "output_dir": str(output)}
    training["per_device_train_batch_size"] = options.batch_size
    pretrained = {"speech_encoder": options.speech_encoder}
    run_recipe(Recipe("keywords", ENCODER, pretrained, DATA, training, train_data=str(options.out / "train")))


def train_model(options: argparse.Namespace, output: Path) -> None:
    model = {
        "separator": "fullband",
        "separator_config": SEPARATOR,
        "features": ["keywords"],
        "cue_configs": {"text": {"freeze_backbone": True}},
        "injections": [{"feature": "keywords", "site": site} for site in ("bottleneck", "block.*")],
        "losses": {"snr": 1},
    }
    training = TRAINING | {"max_steps": options.steps, "data_seed": 1, "output_dir": str(output)}
    training["per_device_train_batch_size"] = options.batch_size
    pretrained = {"text": str(options.out / "encoder")}
    run_recipe(Recipe("extraction", model, pretrained, DATA, training, train_data=str(options.out / "train")))


def score_keywords(extract: hf_tse.TSEPipeline, samples: list[dict]) -> None:
    estimates = [extract(row["mixture"], keywords=row["keywords"], sampling_rate=RATE)["audio"] for row in samples]
    # Each mixture occurs twice in a row, so a sample's neighbor has the other speaker's keywords.
    correct, wrong = scores = np.zeros((2, len(samples)))
    for swap, index in np.ndindex(scores.shape):
        target, mixture = samples[index]["target"], samples[index]["mixture"]
        scores[swap, index] = compute_si_sdr_improvement(estimates[index ^ swap], target, mixture)
    for name, values in (("correct", correct), ("wrong", wrong)):
        print(f"{name} keywords: {values.mean():.2f} dB SI-SDRi, {(values > 1).mean():.1%} above 1 dB")
    gaps = (correct - wrong).reshape(-1, 2).mean(1)
    error = gaps.std(ddof=1) / len(gaps) ** 0.5
    print(f"gap {gaps.mean():.2f} dB, standard error {error:.2f}; correct is better in {(correct > wrong).mean():.1%}")


def score_search(extract: hf_tse.TSEPipeline, samples: list[dict]) -> None:
    """Search five concatenated mixtures for the keywords of each."""
    hits = []
    for group in batched(range(0, min(len(samples) // 10 * 10, 80), 2), 5, strict=True):
        mixture = Audio(np.concatenate([samples[index]["mixture"] for index in group])[None], RATE)
        for index in group:
            start, _ = extract.model.cues.text.resolve_arguments(samples[index], mixture)["keywords_span"]
            # The same utterance may occur in another mixture too.
            has_text = [samples[index]["text"] in (samples[i]["text"], samples[i + 1]["text"]) for i in group]
            hits.append(any(abs(start - position * SECONDS) <= SECONDS / 2 for position in np.flatnonzero(has_text)))
    print(f"the search in five concatenated mixtures selected the correct one in {sum(hits)} of {len(hits)}")


def run_stage(stage: Callable[..., None], source: object, output: Path) -> None:
    if not output.exists():
        start = time.process_time()
        stage(source, output)
        print(f"{stage.__name__}: {time.process_time() - start:.0f} s of CPU time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train_data")
    parser.add_argument("eval_data")
    parser.add_argument("out", type=Path)
    parser.add_argument("--speech-encoder", default="openai/whisper-tiny")
    parser.add_argument("--encoder-steps", type=int, default=560)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--samples", type=int, default=DataSettings.validation_samples, help="to score")
    options = parser.parse_args()
    torch.set_num_threads(1)
    run_stage(select_short_utterances, options.train_data, options.out / "train")
    run_stage(select_short_utterances, options.eval_data, options.out / "eval")
    run_stage(pretrain_encoder, options, options.out / "encoder")
    run_stage(train_model, options, options.out / "model")

    extract = pipeline("target-speaker-extraction", model=str(options.out / "model"))
    settings = DataSettings(validation_samples=options.samples).for_validation()
    samples = list(as_samples(load_data(options.out / "eval"), settings, RATE, cues=["keywords"]))
    score_keywords(extract, samples)
    score_search(extract, samples)


if __name__ == "__main__":
    main()
