"""Small datasets and runs for the training and evaluation tests."""

import json
from pathlib import Path

import datasets
import numpy as np
import soundfile
import torch
from safetensors.torch import load_file

import hf_tse
import hf_tse.cli
from hf_tse.training.checkpoints import LOCK_NAME
from tests import tiny

RECIPES = Path(__file__).parents[2] / "recipes"
QUIET = {"report_to": "none", "disable_tqdm": True}


def make_samples(count, cues=("speaker",), seconds=0.3):
    """Return `count` samples that alternate between the two speakers of each mixture."""
    return [
        tiny.make_sample(cues, seconds, speaker=index % 2, seed=index // 2)
        | {"mixture_id": f"m{index // 2}", "speaker_id": f"s{index % 2}"}
        for index in range(count)
    ]


def build_dataset(rows, directory):
    """Store the audio in files under `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    columns = {name: [] for row in rows for name in row if name != "sampling_rate"}
    for index, row in enumerate(rows):
        for name, values in columns.items():
            value = row.get(name)
            if name in ("mixture", "target", "enrollment") and value is not None:
                soundfile.write(path := directory / f"{index}-{name}.wav", value.T, tiny.RATE, "FLOAT")
                value = str(path)
            values.append(value.tolist() if isinstance(value, np.ndarray) else value)
    return datasets.Dataset.from_dict(columns)


def save_rows(rows, directory):
    build_dataset(rows, directory.with_name(f"{directory.name}-audio")).save_to_disk(directory)
    return directory


def build_model_section(features=("speaker_embedding", "tf_map"), separator="fullband", **extra):
    cues = {tiny.CUE_OF_FEATURE[feature] for feature in features}
    return {
        "separator": separator,
        "features": list(features),
        "separator_config": tiny.SEPARATORS[separator].SETTINGS,
        "cue_configs": {cue: dict(tiny.CUES[cue].SETTINGS) for cue in cues},
        **extra,
    }


def write_recipe(path, train_data, model=None, data=None, training=None, **extra):
    recipe = {
        "model": build_model_section() if model is None else model,
        "train_data": str(train_data),
        "data": {"segment_seconds": 0.3, "enrollment_seconds": 0.3} | (data or {}),
        "training": QUIET | {"max_steps": 2, "per_device_train_batch_size": 2} | (training or {}),
    }
    # JSON is YAML.
    path.write_text(json.dumps(recipe | extra))
    return path


def run_train(recipe, output_dir, *options):
    return hf_tse.cli.main(["train", str(recipe), "--output_dir", str(output_dir), *map(str, options)])


def build_trainer(model, output_dir, data, eval_data=None, **settings):
    defaults = {"max_steps": 2, "per_device_train_batch_size": 2, "save_strategy": "no"}
    args = hf_tse.TSETrainingArguments(str(output_dir), **QUIET | defaults | settings)
    return hf_tse.TSETrainer(model, args, data, eval_data)


def get_weights(source):
    if isinstance(source, Path):
        return load_file(source / "model.safetensors")
    return {name: tensor.clone() for name, tensor in source.state_dict().items()}


def find_changed_weights(before, after):
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != LOCK_NAME}
