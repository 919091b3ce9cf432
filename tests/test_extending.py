"""Runs the code of docs/extending.md. Fresh processes keep its components out of this process's registries."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import soundfile

import hf_tse
from hf_tse.cli import main
from tests.manual import read_page
from tests.tiny.voices import RATE, compute_snr_db

PAGE = read_page("docs/extending.md")
FROM_PREPARED = """
import hf_tse, transformers
from hf_tse.evaluation.scoring import evaluate

extract = transformers.pipeline("target-speaker-extraction", model="pitch-model")
score = evaluate(extract, hf_tse.load_data("prepared", "test", streaming=True))["si_sdri"]
arguments = hf_tse.TSETrainingArguments("more", max_steps=1, per_device_train_batch_size=2, save_strategy="no")
assert hf_tse.TSETrainer(extract.model, arguments, hf_tse.load_data("prepared")).train().training_loss < -10
print(score)
"""


def run_python(directory, *arguments):
    paths = [str(directory), str(Path(hf_tse.__file__).parents[1])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    process = subprocess.run(
        [sys.executable, *arguments], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def install_plugin(directory):
    """What pip would record of the page's pyproject.toml."""
    settings = tomllib.loads((directory / "pyproject.toml").read_text())
    project = settings["project"]
    # Among several modules, setuptools refuses to choose.
    assert settings["tool"]["setuptools"]["py-modules"] == list(project["entry-points"]["hf_tse"].values())
    record = directory / "my_parts-0.1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    entries = [f"{name} = {module}" for name, module in project["entry-points"]["hf_tse"].items()]
    (record / "entry_points.txt").write_text("\n".join(["[hf_tse]", *entries]))


def prepare_and_remove_sources(directory, voice):
    (source := directory / "source").mkdir()
    for name in ("mixture.wav", "pitch.txt"):
        shutil.copy(directory / name, source)
    soundfile.write(source / "low.wav", voice, RATE)
    rows = [f"mixture.wav,low.wav,pitch.txt,{split}," for split in ("train", "train", "test")]
    (source / "metadata.csv").write_text("\n".join(["mixture,target,pitch_file_name,split,enrollment", *rows]))
    assert main(["prepare", "manifest", str(source), str(directory / "prepared")]) == 0
    shutil.rmtree(source)


def test_plugin_components_train_save_and_extract(tmp_path):
    for name, code in re.findall(r"```(?:python|toml)\n# ([\w.]+).*?\n(.*?)```", PAGE, re.DOTALL):
        with (tmp_path / name).open("a", encoding="utf-8") as file:
            file.write(code)
    scores = re.findall(r"Hz: SNR (\S+) dB", run_python(tmp_path, "try_parts.py"))
    assert len(scores) == 2
    assert min(map(float, scores)) > 10

    install_plugin(tmp_path)
    low = 0.1 * np.sin(2 * np.pi * 110 * np.arange(4000) / RATE)
    (tmp_path / "pitch.txt").write_text("110\n")
    (command,) = re.findall(r"^hf-tse (.*)", PAGE, re.MULTILINE)
    run_python(tmp_path, "-m", "hf_tse", *shlex.split(command))
    assert compute_snr_db(soundfile.read(tmp_path / "voice.wav")[0], low) > 10

    prepare_and_remove_sources(tmp_path, low)
    assert float(run_python(tmp_path, "-c", FROM_PREPARED).split()[-1]) > 10
