"""Checkpoints with random weights that are seeded by their keys, and the source toolkit's output for them.

Each directory of `cases/` has the toolkit's config, and in `reference.npz` its tensors' names and shapes and its output
for `make_signals()`. `campplus` has no config, and the outputs of two toolkits for `make_long_signal()`.
"""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import torch

from tests.tiny.voices import synthesize_voice

CASES = Path(__file__).parent / "cases"


def make_signals():
    rng = np.random.default_rng(0)
    return synthesize_voice(0, 0.128, rng) + synthesize_voice(1, 0.128, rng), synthesize_voice(0, 0.3, rng)


def make_long_signal():
    """Longer than one of CAM++'s segments of 2 s, and different in the second."""
    rng = np.random.default_rng(0)
    return np.concatenate([synthesize_voice(0, 2, rng), synthesize_voice(2, 0.73, rng)])


def sample_tensor(name, shape):
    # Some modules have a second name.
    name = name.replace("context.encoder", "encoder").replace("spkemb.encoder", "encoder")
    noise = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    if name.endswith(("running_var", "gamma")) or (name.endswith("weight") and len(shape) == 1):
        return torch.tensor(1 + 0.3 * noise).float()
    is_offset = len(shape) < 2 or name.endswith("beta")
    return torch.tensor(noise * (0.1 if is_offset else np.sqrt(3 / np.prod(shape[1:])))).float()


def make_state_dict(case):
    shapes = json.loads(np.load(CASES / case / "reference.npz")["shapes"].item())
    return {name: sample_tensor(name, shape) for name, shape in shapes.items()}


def load_expected(case, name="output"):
    return np.load(CASES / case / "reference.npz")[name]


def write_checkpoint(case, directory):
    directory.mkdir(parents=True)
    shutil.copyfile(CASES / case / "config.yaml", directory / "config.yaml")
    torch.save(
        make_state_dict(case) if case.startswith("wespeaker") else {"models": [make_state_dict(case)]},
        directory / "avg_model.pt",
    )
    return directory
