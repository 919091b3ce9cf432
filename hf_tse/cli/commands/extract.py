"""Write one speaker's voice to a file, or the voices of many recordings to a directory."""

import argparse
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..arguments import (
    add_analysis_arguments,
    add_cue_arguments,
    add_extraction_arguments,
    add_model_arguments,
    check_output_directory,
    load_pipeline,
    parse_name_value,
    print_report,
    read_cues,
    read_extraction_options,
    require_file,
)

if TYPE_CHECKING:
    from hf_tse import TSEPipeline

# A copy of the list in `hf_tse.utils.manifests`, since importing the package takes seconds.
MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json")
# Digits, units and punctuation only, with a range separator. The speaker cue parses the times.
_SPANS = re.compile(r"(?=.*\d.*(?:[-–—,]|to).*\d)(?:[\d\s:.,;()–—>-]|to|h|min|m|sec|s)+")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("mixture", nargs="+", help="one or several recordings, a directory of them, or a CSV or JSONL manifest")
    add("-o", "--output", required=True, help="a file, whose suffix selects the format, or a directory")
    add("--plot", nargs="?", const=True, metavar="FILE.png", help="plot before and after (default: beside the output)")
    add(
        "--target",
        action="append",
        type=parse_name_value,
        metavar="NAME=FILE",
        help="a clip of one of several speakers, or a span such as NAME=0:11-0:14 (repeatable)",
    )
    add_extraction_arguments(parser)
    add_cue_arguments(parser)
    add_analysis_arguments(parser)
    add_model_arguments(parser)


def run(options: argparse.Namespace) -> int:
    first_input, output = Path(options.mixture[0]), Path(options.output)
    # Among several inputs, a missing file is reported and the others are processed.
    if len(options.mixture) == 1:
        require_file(options.mixture[0], "mixture")
    is_manifest = first_input.suffix.lower() in MANIFEST_SUFFIXES
    targets = _read_targets(options.target or [])
    arguments = read_cues(options, required=not (is_manifest or targets)) | read_extraction_options(options)

    is_batch = len(options.mixture) > 1 or first_input.is_dir() or is_manifest or targets
    if not (is_batch or output.is_dir() or options.output.endswith(("/", os.sep))):
        _extract_to_file(options, arguments)
        return 0
    if options.plot is not None:
        raise ValueError("--plot shows one voice. Give one recording, and a file as the output.")
    check_output_directory(options.output)
    inputs = options.mixture if len(options.mixture) > 1 else options.mixture[0]
    extract = _load_pipeline(options)
    report = extract.to_folder(inputs, output, targets=targets or None, format=options.format or "wav", **arguments)
    return print_report(report)


def _read_targets(pairs: list[tuple[str, str]]) -> dict[str, dict[str, list[str]]]:
    """Return the clips and spans of each name. A value is a clip if such a file exists."""
    targets: dict[str, dict[str, list[str]]] = {}
    for name, value in pairs:
        if not (is_span := bool(_SPANS.fullmatch(value)) and not Path(value).exists()):
            require_file(value, "enrollment")
        targets.setdefault(name, {}).setdefault("enrollment_span" if is_span else "enrollment", []).append(value)
    return targets


def _load_pipeline(options: argparse.Namespace) -> TSEPipeline:
    extract = load_pipeline(options)
    extract.is_default_model = options.model is None
    return extract


def _extract_to_file(options: argparse.Namespace, arguments: dict[str, Any]) -> None:
    [mixture], output = options.mixture, Path(options.output)
    if options.format and output.suffix.lower() != f".{options.format.lower().lstrip('.')}":
        raise ValueError(
            "The suffix of a single output selects its format. For a directory, end the name with a slash."
        )
    # The pipeline would raise for these too, but only after seconds of imports.
    if output.exists() and not options.overwrite:
        raise FileExistsError(f"{options.output!r} exists. Give --overwrite to replace it.")
    require_file(str(output.parent), "output directory")
    if options.plot is None:
        _load_pipeline(options).to_file(mixture, output, **arguments)
        return

    from hf_tse.media.audio import open_audio
    from hf_tse.plots import check_plot_output, plot_extraction
    from hf_tse.utils.files import InputFiles, as_path

    plot_path = as_path(output).with_suffix(".png") if options.plot is True else as_path(options.plot)
    input_files = InputFiles(mixture, arguments)
    input_files.check_output(output)
    input_files.check_output(plot_path)
    check_plot_output(plot_path, options.overwrite)
    extract = _load_pipeline(options)
    # Opened once for the extraction and the plot, since a pipe cannot be read twice.
    audio = open_audio(mixture, "mixture")
    written_path = extract.to_file(audio, output, **arguments)
    plot_extraction(extract.model.config, audio, arguments, written_path, plot_path, options.overwrite)
