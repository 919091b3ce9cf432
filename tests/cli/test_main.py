import subprocess
import sysconfig
import tomllib
from pathlib import Path

import pytest

from hf_tse.cli import parse_arguments
from hf_tse.pretrained import DEFAULT_MODEL

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]


@pytest.mark.parametrize(
    ("flag", "expected"), [("--help", "usage: hf-tse"), ("--version", f"hf-tse {PROJECT['version']}\n")]
)
def test_installed_command_answers_without_importing_the_package(flag, expected, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    command = [Path(sysconfig.get_path("scripts"), "hf-tse"), flag]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout.startswith(expected)
    assert "argparse" in imported and not imported & {"hf_tse", "numpy", "torch", "transformers"}


def test_default_model_matches_package():
    assert parse_arguments(["export", "-o", "out"]).default_model == DEFAULT_MODEL


def test_option_accepts_underscores_and_negative_values():
    options = parse_arguments(["extract", "in.wav", "-o", "out.wav", "--batch_size", "2", "--direction", "-30,10"])
    assert (options.batch_size, options.direction) == (2, "-30,10")
