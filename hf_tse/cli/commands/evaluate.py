"""Score a model on a dataset, or on recordings with RTTM files, and print the scores as JSON."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from ..arguments import DATA_SOURCE_HELP, add_model_arguments, add_speaker_model_argument, load_pipeline, require_file

# `all` omits `wer`, which downloads a model.
_METRICS = ("sdr", "stoi", "pesq")
_DATASET_OPTIONS = ("split", "streaming", "metrics", "asr_model", "asr_language", "cues", "cue_subsets", "report")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", help=f"{DATA_SOURCE_HELP}; with --rttm, a recording or a directory of them")
    parser.add_argument("--split", help="the split to score (default: test, or all of undivided data)")
    parser.add_argument("--streaming", action="store_true", help="read the data as it is needed")
    parser.add_argument("--max_samples", type=int, metavar="N", help="score only the first N")
    parser.add_argument(
        "--metrics",
        nargs="+",
        type=str.lower,
        choices=(*_METRICS, "all", "wer"),
        default=[],
        help='in addition to SI-SDR(i); all omits wer; they need: pip install "hf_tse[metrics]"',
    )
    parser.add_argument("--asr_model", help="for wer: a Hub id or a directory (default: openai/whisper-small)")
    parser.add_argument("--asr_language", help="for wer: the language of the speech, such as en (default: detected)")
    parser.add_argument("--rttm", help="score against the speaker turns in this RTTM file, or directory of them")
    parser.add_argument("--collar", type=float, metavar="SECONDS", help="for --rttm: a turn's margin (default: 0.25)")
    parser.add_argument("--cues", nargs="+", metavar="CUE", help="use only these, such as enrollment or direction")
    parser.add_argument("--cue_subsets", action="store_true", help="also score every subset of each sample's cues")
    parser.add_argument("-o", "--output", metavar="FILE.csv", help="a file for each sample's scores")
    parser.add_argument("--report", metavar="FILE.html", help="a page of the scores, with the worst cases' audio")
    parser.add_argument("--overwrite", action="store_true", help="replace the output and the report if they exist")
    parser.add_argument(
        "--assign",
        action=argparse.BooleanOptionalAction,
        help="determine who speaks when, as `extract` does (default: with --rttm, but not on a dataset)",
    )
    add_speaker_model_argument(parser)
    add_model_arguments(parser)


def run(options: argparse.Namespace) -> None:
    outputs = [name for name in (options.output, options.report) if name]
    for name in outputs:
        if Path(name).exists() and not options.overwrite:
            raise FileExistsError(f"{name!r} exists. Give --overwrite to replace it.")
    if options.rttm is None and options.collar is not None:
        raise ValueError("--collar only applies to --rttm.")
    if options.rttm is None and options.speaker_model is not None and not options.assign:
        raise ValueError("On a dataset, --speaker-model needs --assign.")
    if options.rttm is not None:
        if name := next((name for name in _DATASET_OPTIONS if getattr(options, name)), None):
            raise ValueError(f"--{name} applies to datasets, and cannot be combined with --rttm.")
        require_file(options.data, "recording")
        require_file(options.rttm, "RTTM file")
    is_main_process = _init_distributed(options)
    summary = _evaluate_dataset(options, outputs) if options.rttm is None else _evaluate_conversations(options)
    if is_main_process:
        print(json.dumps(summary, indent=2))


def _evaluate_conversations(options: argparse.Namespace) -> dict[str, Any]:
    from hf_tse.evaluation.conversations import DEFAULT_COLLAR_SECONDS, evaluate_conversations

    return evaluate_conversations(
        load_pipeline(options),
        options.data,
        options.rttm,
        collar_seconds=DEFAULT_COLLAR_SECONDS if options.collar is None else options.collar,
        results=options.output,
        overwrite=options.overwrite,
        max_samples=options.max_samples,
        assign=options.assign,
    )


def _evaluate_dataset(options: argparse.Namespace, outputs: list[str]) -> dict[str, Any]:
    from hf_tse.data.loading import load_data
    from hf_tse.evaluation.scoring import evaluate

    _protect_inputs(options.data, outputs)
    data = load_data(options.data, options.split, streaming=options.streaming, default_split="test")
    names = (options.model or options.default_model, options.data)
    return evaluate(
        load_pipeline(options),
        data,
        metrics=[name for choice in options.metrics for name in (_METRICS if choice == "all" else [choice])],
        cues=options.cues,
        cue_subsets=options.cue_subsets,
        results=options.output,
        overwrite=options.overwrite,
        max_samples=options.max_samples,
        report=options.report,
        # Base names only, since a report may be published.
        title="Evaluation of " + " on ".join(Path(name).resolve().name for name in names),
        asr_model=options.asr_model,
        asr_language=options.asr_language,
        assign=bool(options.assign),
    )


def _protect_inputs(data: str, outputs: list[str]) -> None:
    """Reject an output that is a manifest of any split of `data`, or a file that such a manifest names."""
    from hf_tse.data.splits import find_splits
    from hf_tse.utils.files import InputFiles, as_path
    from hf_tse.utils.manifests import is_manifest, list_manifest_inputs

    if not outputs or not as_path(data).exists():
        return
    paths = [path for split_paths in find_splits(as_path(data)).parts.values() for path in split_paths]
    inputs = InputFiles(paths, [list(list_manifest_inputs(path)) for path in paths if is_manifest(path)])
    for output in outputs:
        inputs.check_output(output)


def _init_distributed(options: argparse.Namespace) -> bool:
    """Under `accelerate launch`, join the process group and select the local device. Return whether this is rank 0."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return True

    import torch
    from accelerate import PartialState

    state = PartialState(cpu=options.device == "cpu" or not torch.accelerator.is_available())
    options.device = str(state.device)
    return state.is_main_process
