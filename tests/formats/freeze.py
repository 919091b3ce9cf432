"""Write the files of a new format version: `python -m tests.formats.freeze`. Never rewrite a released version."""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import torch
import transformers
from safetensors.torch import load_file, save_file

import hf_tse
from hf_tse.cli import main
from hf_tse.data.loading import load_data
from hf_tse.data.samples import as_samples
from hf_tse.hub.validation import FORMAT_VERSION
from hf_tse.utils.files import write_directory_atomically
from tests import tiny

SAMPLING_RATE = 16000
SPEAKER = {"backbone_width": 8, "mel_bins": 16, "embedding_size": 4, "ecapa_pooled_width": 8, "usef_key_size": 64}
TDNN = SPEAKER | {"backbone": "tdnn", "tf_map_exponent": 0.5, "tf_map_sharpness": 20}
STFT = {"n_fft": 64, "hop_length": 16}
FULLBAND = STFT | {"hidden_size": 8, "num_blocks": 1, "num_patches": 4}


def make_injections(*rows):
    return [
        {"feature": feature, "site": site, "fusion": fusion, "attention_width": 4} for feature, site, fusion in rows
    ]


MODELS = {
    "bsrnn_as_imported": {
        "separator": "bsrnn",
        "features": ["usef", "tf_map", "contextual", "speaker_embedding"],
        "separator_config": STFT | {"hidden_size": 4, "lstm_size": 4, "num_blocks": 1, "band_bins": [9, 24]},
        "cue_configs": {"speaker": SPEAKER},
        "injections": make_injections(
            ("usef", "spectrum", "replace"), ("tf_map", "spectrum", "stack"), ("contextual", "bottleneck", "concat")
        ),
    },
    "fullband_causal": {
        "separator": "fullband",
        "features": ["speaker_embedding", "tf_map"],
        "causal": True,
        "separator_config": STFT | {"hidden_size": 8, "num_blocks": 1, "num_patches": 4},
        "cue_configs": {"speaker": SPEAKER | {"backbone": "tdnn", "tf_map_exponent": 0.5, "tf_map_sharpness": 20}},
        "injections": make_injections(("speaker_embedding", "block.0", "film")),
    },
    "fullband": {
        "separator": "fullband",
        "features": ["fbank", "tf_map"],
        "separator_config": STFT | {"hidden_size": 8, "num_blocks": 1, "num_patches": 4},
        "cue_configs": {"speaker": SPEAKER},
        "injections": make_injections(("fbank", "bottleneck", "add")),
    },
    "conv_tasnet_visual": {
        "separator": "conv_tasnet",
        "features": ["viseme"],
        "separator_config": {"num_filters": 8, "hidden_size": 8, "conv_size": 8, "blocks_per_repeat": 2},
        "cue_configs": {"visual": {"front_end_width": 1, "temporal_blocks": 1}},
    },
    "dpccn_text": {
        "separator": "dpccn",
        "features": ["keywords"],
        "separator_config": STFT | {"level_sizes": [4, 4], "blocks_per_repeat": 1, "pool_sizes": [4]},
        "cue_configs": {"text": {"audio_layers": 1}},
    },
    "nbc2_spatial": {
        "separator": "nbc2",
        "features": ["cdf", "sdf", "ipd", "delta_stft", "multiply_emb"],
        "separator_config": STFT | {"num_blocks": 1},
    },
    "tf_gridnet_resnet_spatial": {
        "separator": "tf_gridnet",
        "features": ["speaker_embedding", "init_state_emb"],
        "separator_config": STFT | {"hidden_size": 4, "lstm_size": 4},
        "cue_configs": {"speaker": SPEAKER | {"backbone": "resnet", "backbone_width": 1}},
    },
    # Every optional module of `fullband`, in two models: `revises_frames` is causal and beamforming is not.
    "fullband_passes_beamforming": {
        "separator": "fullband",
        "features": ["speaker_embedding", "tf_map", "cdf", "sdf"],
        "separator_config": FULLBAND | {"num_further_passes": 2, "num_beamforming_passes": 2},
        "cue_configs": {"speaker": TDNN | {"embedding_transform_width": 4}},
        "injections": make_injections(
            ("speaker_embedding", "block.0", "film"),
            ("tf_map", "input", "add"),
            *((feature, "detail", "add") for feature in ("tf_map", "cdf", "sdf")),
        ),
    },
    "fullband_revised_frames": {
        "separator": "fullband",
        "features": ["speaker_embedding", "tf_map"],
        "causal": True,
        "separator_config": FULLBAND | {"window_shape": "sine", "revises_frames": True},
        "cue_configs": {"speaker": TDNN},
        "injections": make_injections(("speaker_embedding", "bottleneck", "film"), ("tf_map", "detail", "add")),
    },
}
ENROLLED_MODEL = "fullband_revised_frames"
RECIPE = {
    "model": {
        "separator": "fullband",
        "features": ["speaker_embedding", "tf_map"],
        "separator_config": FULLBAND | {"patch_size": 4, "num_refinement_layers": 1},
        "cue_configs": {"speaker": TDNN},
    },
    "data": {"segment_seconds": 0.3, "enrollment_seconds": 0.3},
    "training": {
        "max_steps": 4,
        "save_steps": 2,
        "per_device_train_batch_size": 2,
        "muon": True,
        "report_to": "none",
        "disable_tqdm": True,
    },
}
TRAIN_COMMAND = ["train", "run/recipe.yaml", "--train_data", "dataset", "--output_dir", "run/output"]


def run_model(model_directory, sample):
    with torch.no_grad():
        inputs = hf_tse.TSEProcessor.from_pretrained(model_directory)(**sample)
        return hf_tse.TSEForExtraction.from_pretrained(model_directory)(**inputs).audio_values[0].numpy()


def read_sample(model_directory):
    arrays = np.load(model_directory / "sample.npz")
    return {name: array if array.ndim else array.item() for name, array in arrays.items()}


def load_pipeline(version_directory):
    return transformers.pipeline("target-speaker-extraction", model=str(version_directory / "models" / ENROLLED_MODEL))


def run_with_saved_enrollment(version_directory):
    mixture = read_sample(version_directory / "models" / ENROLLED_MODEL)["mixture"].astype(np.float32)
    enrollment = version_directory / "enrollment/enrollment.safetensors"
    return load_pipeline(version_directory)(mixture, enrollment=enrollment, sampling_rate=SAMPLING_RATE)["audio"]


def read_dataset(dataset_directory):
    """Return every value of every sample by `split/mixture_id/speaker_id/name`, with the audio decimated."""
    settings, values = hf_tse.DataSettings(**RECIPE["data"]), {}
    for split in ("train", "validation"):
        dataset = load_data(str(dataset_directory), split=split)
        samples = as_samples(dataset, settings, sampling_rate=SAMPLING_RATE, cues=["enrollment", "keywords"])
        for sample in (samples[index] for index in range(len(samples))):
            prefix = f"{split}/{sample['mixture_id']}/{sample['speaker_id']}"
            # Sampling gives an enrollment a random gain.
            sample["enrollment"] = sample["enrollment"] / np.abs(sample["enrollment"]).max()
            values |= {f"{prefix}/{name}": sample[name][..., ::50] for name in ("mixture", "target", "enrollment")}
            values[f"{prefix}/keywords"] = np.array(sample["keywords"])
    return values


def compute_weight_update(checkpoint_directory, model_directory):
    """Return the final weights minus the checkpoint's, as one vector."""
    before, after = (load_file(path / "model.safetensors") for path in (checkpoint_directory, model_directory))
    return np.concatenate([(after[name] - before[name]).ravel() for name in sorted(before) if before[name].ndim])


def randomize(tensor):
    """Replace constant initial values, so that swapping two tensors changes the output."""
    if not tensor.is_floating_point():
        return tensor
    return (
        tensor * torch.empty_like(tensor).uniform_(0.8, 1.2) if tensor.any() else torch.randn_like(tensor) / 10
    ).half()


def write_model(directory, options):
    model = tiny.build_model(**options)
    state = {name: randomize(tensor) for name, tensor in model.state_dict().items()}
    model.save_pretrained(directory)
    save_file(state, directory / "model.safetensors", {"format": "pt"})
    (directory / "README.md").unlink()
    sample = tiny.make_sample(model.config.cue_names, seconds=0.12)
    del sample["target"]
    if sample["mixture"].ndim == 2:
        # Without sensor noise the array's covariance is nearly singular, and rounding dominates a beamformer's output.
        sample["mixture"] += np.random.default_rng(0).normal(0, 0.01, sample["mixture"].shape)
    for name in {"mixture", "enrollment"} & sample.keys():
        sample[name] = sample[name][..., :4800].astype(np.float16)
    np.savez_compressed(directory / "sample.npz", **sample)
    np.save(directory / "expected.npy", run_model(directory, read_sample(directory)))


def write_enrollment(version_directory):
    clip = read_sample(version_directory / "models" / ENROLLED_MODEL)["enrollment"].astype(np.float32)
    (directory := version_directory / "enrollment").mkdir()
    load_pipeline(version_directory).enroll(clip, sampling_rate=SAMPLING_RATE).save(
        directory / "enrollment.safetensors"
    )
    np.save(directory / "expected.npy", run_with_saved_enrollment(version_directory))


def write_dataset(version_directory):
    with tempfile.TemporaryDirectory() as temporary_directory, contextlib.chdir(temporary_directory):
        rows = []
        for index, split in enumerate(["train"] * 4 + ["validation"]):
            sample = tiny.make_sample(["speaker"], 0.3, index % 2, seed=index // 2)
            row = {"split": split, "mixture_id": f"m{index // 2}", "speaker_id": ["007", "Zoë"][index % 2]}
            for name in ("mixture", "target", "enrollment"):
                row[name] = f"{name}{index}.flac"
                soundfile.write(row[name], sample[name][:4800], SAMPLING_RATE)
            rows.append(row | {"keywords": f"row {index}"})
        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        assert main(["prepare", "manifest", "rows.jsonl", str(version_directory / "dataset")]) == 0
    np.savez_compressed(version_directory / "dataset_expected.npz", **read_dataset(version_directory / "dataset"))


def write_interrupted_run(version_directory):
    """Train to the end, record the result, and keep only what existed after the first checkpoint."""
    (run_directory := version_directory / "run").mkdir()
    (run_directory / "recipe.yaml").write_text(json.dumps(RECIPE, indent=2) + "\n")
    with contextlib.chdir(version_directory):
        assert main(TRAIN_COMMAND) == 0
    output = run_directory / "output"
    np.save(run_directory / "expected_update.npy", compute_weight_update(output / "checkpoint-2", output))
    for path in set(output.iterdir()) - {output / "checkpoint-2", output / "_run.json"}:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    set_train_data_path(output, "dataset")


def set_train_data_path(output_directory, path):
    """`_run.json` has the dataset's absolute path, which differs between checkouts."""
    record_path = output_directory / "_run.json"
    record_path.write_text(json.dumps(json.loads(record_path.read_text()) | {"train_data": str(path)}, indent=2))


if __name__ == "__main__":
    with write_directory_atomically(Path(__file__).parent / f"version_{FORMAT_VERSION}") as version_directory:
        for name, options in MODELS.items():
            write_model(version_directory / "models" / name, options)
        write_enrollment(version_directory)
        write_dataset(version_directory)
        write_interrupted_run(version_directory)
