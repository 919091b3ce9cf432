"""Encode an enrollment and save it, for reuse as --enrollment."""

import argparse
from pathlib import Path

from ..arguments import add_model_arguments, load_pipeline, require_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("clips", nargs="+", metavar="FILE", help="clips of the speaker")
    parser.add_argument("-o", "--output", required=True, metavar="NAME.safetensors", help="the output file")
    parser.add_argument(
        "--enrollment-span", action="append", metavar="0:12-0:20", help="use only this span of one file"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    add_model_arguments(parser)


def run(options: argparse.Namespace) -> None:
    for clip in options.clips:
        require_file(clip, "enrollment")
    if options.enrollment_span and len(options.clips) > 1:
        raise ValueError("--enrollment-span requires exactly one file.")

    from hf_tse.utils.files import InputFiles

    extract = load_pipeline(options)
    InputFiles(options.clips, Path(extract.model.name_or_path, "model.safetensors")).check_output(options.output)
    if options.enrollment_span:
        voice = extract.enroll(mixture=options.clips[0], enrollment_span=options.enrollment_span)
    else:
        voice = extract.enroll(options.clips)
    voice.save(options.output, options.overwrite)
