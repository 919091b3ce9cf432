"""Import another toolkit's checkpoint as a model directory."""

import argparse
from importlib import import_module

from ..arguments import require_file

# The module of `hf_tse.convert` for each toolkit.
_TOOLKITS = {
    "wesep": "wesep",
    "wespeaker": "wespeaker",
    "3d-speaker": "speakerlab",
    "muse": "muse",
    "dae-tse": "dae_tse",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", choices=_TOOLKITS, type=lambda kind: kind.lower().replace("_", "-"), help="the toolkit")
    parser.add_argument("src", metavar="SRC", help="its model directory, an archive of it, or a checkpoint file")
    parser.add_argument("out", metavar="OUT", help="a new or empty directory")


def run(options: argparse.Namespace) -> None:
    require_file(options.src, "checkpoint")

    import transformers

    transformers.logging.disable_progress_bar()
    import_module(f"hf_tse.convert.{_TOOLKITS[options.kind]}").convert(options.src, options.out)
    print(f"Wrote {options.out}")
