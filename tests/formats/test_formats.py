"""Files that released versions wrote still open, and give the results that those versions gave."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from hf_tse.cli import main
from hf_tse.hub.validation import FORMAT_VERSION
from tests.formats import freeze
from tests.tiny.voices import compute_snr_db

ROOT = Path(__file__).parent
VERSIONS = [f"version_{index + 1}" for index in range(FORMAT_VERSION)]
MODELS = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("version_*/models/*"))
# Version 0.1.0 inverted the covariance in float32, so its own output is only 55 dB from the exact filter's.
MIN_SNR_DB = {"version_1/models/fullband_passes_beamforming": 50}


def test_every_version_has_saved_models():
    assert {model.partition("/")[0] for model in MODELS} == set(VERSIONS)


@pytest.mark.parametrize("model", MODELS)
def test_saved_model_gives_expected_output(model):
    output = freeze.run_model(ROOT / model, freeze.read_sample(ROOT / model))
    assert compute_snr_db(output, np.load(ROOT / model / "expected.npy")) > MIN_SNR_DB.get(model, 60)


@pytest.mark.parametrize("version", VERSIONS)
def test_saved_enrollment_gives_expected_output(version):
    output = freeze.run_with_saved_enrollment(ROOT / version)
    assert compute_snr_db(output, np.load(ROOT / version / "enrollment/expected.npy")) > 60


@pytest.mark.parametrize("version", VERSIONS)
def test_prepared_dataset_gives_expected_samples(version, tmp_path):
    values = freeze.read_dataset(shutil.copytree(ROOT / version / "dataset", tmp_path / "dataset"))
    expected = np.load(ROOT / version / "dataset_expected.npz")
    assert values.keys() == set(expected)
    for name, value in values.items():
        assert value == expected[name] if name.endswith("keywords") else compute_snr_db(value, expected[name]) > 80, (
            name
        )


@pytest.mark.parametrize("version", VERSIONS)
def test_interrupted_run_resumes_to_expected_weights(version, tmp_path, monkeypatch):
    for name in ("dataset", "run"):
        shutil.copytree(ROOT / version / name, tmp_path / name)
    output = tmp_path / "run/output"
    freeze.set_train_data_path(output, (tmp_path / "dataset").resolve())
    monkeypatch.chdir(tmp_path)
    assert main(freeze.TRAIN_COMMAND) == 0
    assert json.loads((output / "checkpoint-4/trainer_state.json").read_text())["global_step"] == 4
    # Muon orthogonalizes in bfloat16, whose rounding differs between CPUs.
    update = freeze.compute_weight_update(output / "checkpoint-2", output)
    assert compute_snr_db(update, np.load(tmp_path / "run/expected_update.npy")) > 20
