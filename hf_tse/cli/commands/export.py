"""Write a model that takes an enrollment as ONNX files, and verify them against torch."""

import argparse
from pathlib import Path

from ..arguments import add_model_argument, load_pipeline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", required=True, metavar="DIRECTORY", help="a new or empty directory")
    add_model_argument(parser)
    parser.add_argument(
        "--chunk-seconds", type=float, metavar="S", help="the duration of one streaming step (default: 0.016)"
    )
    parser.set_defaults(device="cpu", precision="float32")


def run(options: argparse.Namespace) -> None:
    model = load_pipeline(options).model

    from hf_tse.export import export_onnx
    from hf_tse.inference.chunking import get_streaming_error

    snrs = export_onnx(model, options.output, options.chunk_seconds)
    for path in sorted(Path(options.output).glob("*.onnx")):
        agreement = f", which agrees with torch to {snrs[path.name]:.0f} dB" if path.name in snrs else ""
        print(f"Wrote {path}{agreement}")
    if reason := get_streaming_error(model.config):
        print(f"This model has no stream: {reason}.")
    if other_cues := [name for name in model.config.cues if name != "speaker"]:
        print(f"The files take only the enrollment, without the model's other cues: {', '.join(other_cues)}.")
    if model.config.output_gain is None:
        print("The model has no `output_gain`, so the files fit a gain to the mixture, as the pipeline does.")
