"""Draw the README's before-and-after picture with the default model. It needs the `plot` extra."""

import argparse
from pathlib import Path

from transformers import pipeline

from hf_tse.plots import before_and_after

ROOT = Path(__file__).parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=ROOT / "docs/before_and_after.jpg")
    output = parser.parse_args().output
    mixture = ROOT / "examples/mixture.flac"
    estimate = pipeline("target-speaker-extraction")(mixture, enrollment=ROOT / "examples/enrollment_a.flac")
    before_and_after(mixture, estimate).savefig(output, dpi=90)


if __name__ == "__main__":
    main()
