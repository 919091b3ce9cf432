"""Arguments that several commands have in common, and their validation."""

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_tse import Report, TSEPipeline

DATA_SOURCE_HELP = "a directory with one subdirectory per speaker, a manifest, a prepared or saved dataset, or a Hub id"

# A copy of `hf_tse.pretrained.DEFAULT_MODEL`, which takes seconds to import.
_DEFAULT_MODEL = "voice"
_FILE_CUES = ("enrollment", "video", "lips")
_CUES = (*_FILE_CUES, "enrollment_span", "speaker", "direction", "keywords")
_AUXILIARY_ARGUMENTS = ("mic_positions", "face", "keywords_span", "channel")


def require_file(path: str, role: str) -> None:
    """Raise FileNotFoundError unless `path` exists. `role` names the argument in the message."""
    if not Path(os.path.expanduser(path)).exists():  # noqa: PTH111
        raise FileNotFoundError(f"The {role} {path!r} does not exist.")


def require_login() -> None:
    """Raise unless a Hub token is available, so that the failure precedes the work to be pushed."""
    from huggingface_hub import get_token

    if get_token() is None:
        raise ValueError("--push_to_hub needs you to be logged in: run `hf auth login`, or set HF_TOKEN.")


def add_model_argument(parser: argparse.ArgumentParser, bundled: str = _DEFAULT_MODEL) -> None:
    """Add `--model`. The default is stored separately so that a directory of the same name cannot shadow it."""
    parser.add_argument("--model", help=f"a directory, a Hub id or a bundled model (default: {bundled})")
    parser.set_defaults(default_model=bundled)


def add_model_arguments(parser: argparse.ArgumentParser, bundled: str = _DEFAULT_MODEL) -> None:
    """Add `--model`, `--device` and `--precision`."""
    add_model_argument(parser, bundled)
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    parser.add_argument(
        "--precision",
        default="float32",
        choices=("float32", "int8", "bf16", "fp16"),
        help="int8 is faster on a CPU, bf16 or fp16 on a GPU (default: %(default)s)",
    )


def add_speaker_model_argument(parser: argparse.ArgumentParser | argparse._ArgumentGroup) -> None:
    parser.add_argument(
        "--speaker-model",
        metavar="MODEL",
        help="determines who speaks when: a Hub id or a directory (default: CAM++, or offline the bundled encoder)",
    )


def add_analysis_arguments(parser: argparse.ArgumentParser, reads_rttm: bool = True) -> None:
    """Add `--num-speakers`, `--speaker-model` and, with `reads_rttm`, `--rttm` and `--no-assign`."""
    group = parser.add_argument_group("who speaks when")
    group.add_argument("--num-speakers", type=int, metavar="N", help="in the recording (default: estimated)")
    add_speaker_model_argument(group)
    if reads_rttm:
        group.add_argument("--rttm", metavar="IN.rttm", help="take the speakers' turns from this file")
        group.add_argument(
            "--assign",
            action=argparse.BooleanOptionalAction,
            help="use the separator only in overlaps (default: if the voice is the only cue of a non-causal model)",
        )


def add_extraction_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--remove", action="store_true", help="write everything except the speaker")
    add("--mono", action="store_true", help="write one channel (default: those of the recording)")
    add("--output-sampling-rate", type=int, metavar="HZ", help="default: that of the recording")
    add("--format", help="of the files in an output directory (default: wav)")
    add("--overwrite", action="store_true", help="replace existing outputs")
    add("--batch-size", type=int, default=1, metavar="N", help="samples that are processed together (default: 1)")
    add("--window-seconds", type=float, metavar="S", help="the maximum duration of one forward pass")
    add("--quiet", action="store_true", help="show no progress bar")


def read_extraction_options(options: argparse.Namespace) -> dict[str, Any]:
    """Return the pipeline arguments for `add_extraction_arguments` and `add_analysis_arguments`, except `format`."""
    if options.rttm is not None:
        require_file(options.rttm, "RTTM file")
    names = (
        "remove",
        "output_sampling_rate",
        "overwrite",
        "batch_size",
        "window_seconds",
        "num_speakers",
        "rttm",
        "assign",
    )
    switches = {"keep_channels": False if options.mono else None, "progress": False if options.quiet else None}
    return {name: getattr(options, name) for name in names} | switches


def check_output_directory(output: str) -> None:
    from hf_tse.media.writing import FORMATS

    if Path(output).suffix[1:].lower() in FORMATS and not Path(output).is_dir():
        raise ValueError(f"Several voices do not fit in the file {output!r}. Name a directory.")


def print_report(report: Report) -> int:
    """Print the counts of `report`, and return the exit status."""
    counts = f"{len(report.written)} written, {len(report.skipped)} already there, {len(report.failed)} failed."
    print(counts, file=sys.stderr)
    return 1 if report.failed else 0


def load_pipeline(options: argparse.Namespace) -> TSEPipeline:
    """Load the pipeline that `options.model`, `options.device` and `options.precision` select."""
    import torch
    import transformers

    import hf_tse
    from hf_tse.core.components import load_source
    from hf_tse.core.locating import locate_model

    transformers.logging.disable_progress_bar()
    try:
        torch.empty(0, device=options.device)
    except RuntimeError, AssertionError:
        raise ValueError(f"The device {options.device!r} is not available.") from None
    source = hf_tse.bundled(options.default_model) if options.model is None else locate_model(options.model)
    # Given a name, `transformers.pipeline` would wrap a loading error in the tracebacks of all its attempts.
    model = load_source(source)
    if not isinstance(model, hf_tse.TSEForExtraction):
        raise ValueError(f"{options.model!r} is a {type(model).__name__}, not a full extraction model.")
    processor = hf_tse.TSEProcessor.from_pretrained(source)
    return transformers.pipeline(
        "target-speaker-extraction",
        model=model,
        processor=processor,
        device=options.device,
        precision=options.precision,
        speaker_model=getattr(options, "speaker_model", None),
    )


def parse_name_value(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name or not value:
        raise argparse.ArgumentTypeError(f"expected NAME=FILE, got {text!r}")
    return name, value


def add_cue_arguments(parser: argparse.ArgumentParser, streaming: bool = False) -> None:
    """Add the cue arguments. `streaming` omits those that need the entire mixture."""
    add = parser.add_argument_group(
        "cues", "The target speaker. A model accepts the cues that it was trained with."
    ).add_argument
    add(
        "--enrollment", action="append", metavar="FILE", help="a clip of the target (repeatable), or a saved enrollment"
    )
    if not streaming:
        add(
            "--enrollment-span",
            action="append",
            metavar="0:12-0:20",
            help="a time range in which only the target speaks",
        )
        add("--speaker", metavar="N", help="the Nth person to speak, or a name that `hf-tse speakers` or --rttm gives")
        add("--keywords", metavar="WORDS", help="a few words that the target says")
        add("--keywords-span", metavar="0:12-0:20", help="the time range in which to search for them")
    add("--direction", metavar="AZIMUTH[,ELEVATION]", help="in degrees, or a file of seconds, azimuth and elevation")
    add("--mic-positions", metavar="X,Y,Z;...", help="in meters, or a file of them")
    add("--video", metavar="FILE", help="a video of the target's face")
    add("--face", metavar="N", help="the index of the face, if there are several: 0 is the leftmost")
    add("--lips", metavar="FILE", help="precomputed mouth crops, as .npy")
    add("--cue", action="append", type=parse_name_value, metavar="NAME=FILE", help="a cue that another package adds")
    parser.add_argument("--channel", type=int, help="use only this channel, counted from 0")


def read_cues(options: argparse.Namespace, required: bool = True) -> dict[str, Any]:
    """Return the cue arguments as unparsed strings, which each cue's preparer parses. Cue files must exist."""
    cues = {
        name: value for name in (*_CUES, *_AUXILIARY_ARGUMENTS) if (value := getattr(options, name, None)) is not None
    }
    for name, value in getattr(options, "cue", None) or ():
        if (name := name.replace("-", "_")) in cues:
            raise ValueError(f"The cue {name!r} is given twice.")
        cues[name] = value
    for name in _FILE_CUES:
        paths = cues.get(name, [])
        for path in [paths] if isinstance(paths, str) else paths:
            require_file(path, name)
    if required and not cues.keys() - set(_AUXILIARY_ARGUMENTS):
        raise ValueError(
            "No cue says whom to extract. Give --enrollment FILE, --speaker N, or another cue that --help lists."
        )
    return cues
