"""Reads the manual's snippets and runs them unchanged, except for model sizes and step counts.

Set `HF_TSE_MANUAL_REVISION` to a released git revision to run its manual, recipes and examples against this code.
"""

import atexit
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import tarfile
import tempfile
from itertools import takewhile
from pathlib import Path

from hf_tse.cli import main
from tests import tiny

REPOSITORY = Path(__file__).parents[1]
_QUICK_OPTIONS = {
    "train": "--max_steps 1 --per_device_train_batch_size 2 --dataloader_num_workers 0 --report_to none "
    "--segment_seconds 0.32 --enrollment_seconds 0.32",
    "evaluate": "--max_samples 2",
}


def _unpack_revision(revision):
    directory = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, directory)
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(["git", "archive", revision], cwd=REPOSITORY))) as tar:
        tar.extractall(directory)
    return Path(directory)


ROOT = _unpack_revision(revision) if (revision := os.getenv("HF_TSE_MANUAL_REVISION")) else REPOSITORY


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def read_code_blocks(page, language, section=None):
    """`language` is a regular expression, and `section` the start of a second-level heading."""
    text = read_page(page)
    if section:
        (text,) = [body for body in re.split("^## ", text, flags=re.MULTILINE) if body.startswith(section)]
    return [code for tag, code in re.findall(r"```(\w*)\n(.*?)```", text, re.DOTALL) if re.fullmatch(language, tag)]


def read_commands(page, section=None, program="hf-tse|-m hf_tse"):
    """Return the arguments of each call of `program`, also within a pipe or under `accelerate launch`."""
    script = "".join(read_code_blocks(page, "sh|bash|", section)).replace("\\\n", " ")
    return [
        list(takewhile(lambda token: token not in ("|", "<", ">", "&&"), shlex.split(line, comments=True)))
        for line in re.findall(rf"(?:{program}) (.*)", script)
    ]


def run_command(command, *extra_arguments):
    assert main([*command, *_QUICK_OPTIONS.get(command[0], "").split(), *map(str, extra_arguments)]) == 0, command


def run_commands(page):
    for command in read_commands(page):
        run_command(command)


def run_python(page, block_count=None, **namespace):
    """Run the first `block_count` Python blocks of `page`, and return their variables."""
    exec("\n".join(read_code_blocks(page, "python")[:block_count]), namespace)
    return namespace


def make_tiny_flags(separator, cue):
    """Return the `hf-tse train` options that shrink a recipe's model."""
    configs = {"separator_config": tiny.SEPARATORS[separator].SETTINGS, f"cue_configs.{cue}": tiny.CUES[cue].SETTINGS}
    return [
        f"--model.{section}.{name}={json.dumps(value)}"
        for section, fields in configs.items()
        for name, value in fields.items()
    ]


def make_clone(directory):
    """Copy the files that snippets name by relative path."""
    for name in ("examples", "recipes"):
        shutil.copytree(ROOT / name, directory / name)


def add_own_speech(speech_directory):
    """Create `my-speech` in the working directory, with the layout of docs/training.md."""
    for clip in speech_directory.glob("*.flac"):
        for split in ("train", "test"):
            (directory := Path("my-speech", split, clip.stem.partition("-")[0])).mkdir(parents=True, exist_ok=True)
            shutil.copy(clip, directory)
