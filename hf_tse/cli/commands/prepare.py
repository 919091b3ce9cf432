"""Turn a corpus, or your own recordings, into a dataset to train or evaluate on."""

import argparse
import sys
import warnings
from collections.abc import Callable
from typing import Any

from ..arguments import require_file, require_login

_CORPORA = {
    "librimix": ("Libri2Mix or Libri3Mix", "a generated tree; or LibriSpeech, with --lists"),
    "librispeech": ("LibriSpeech, for dynamic mixing", "LibriSpeech, or one of its subsets"),
    "spatial": ("four-microphone reverberant mixtures", "LibriSpeech"),
    "voxceleb2mix": ("VoxCeleb2-mix, with videos", "the parent directory of VoxCeleb2's dev and test"),
    "wesep": ("WeSep's lists", "a directory with samples.jsonl or wav.scp, or one such subdirectory for each split"),
    "kaldi": ("Kaldi's lists", "a directory with wav.scp and utt2spk, or one such subdirectory for each split"),
    "manifest": ("your own data", "a CSV or JSONL file, or a directory with metadata.csv or speaker subdirectories"),
}
_WRITER_OPTIONS = ("splits", "keywords", "crop_lips", "skip_bad_rows", "seed")
_COMMAND_OPTIONS = ("run", "corpus", "out", "push_to_hub", "public")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="corpus", required=True, metavar="CORPUS")
    parsers = {}
    for name, (summary, source) in _CORPORA.items():
        parsers[name] = subparsers.add_parser(name, help=summary, description=f"Prepare {summary}.", allow_abbrev=False)
        parsers[name].add_argument("source", metavar="SOURCE", help=source)
        parsers[name].add_argument("out", metavar="OUT", help="a new or empty directory")

    add = parsers["librimix"].add_argument
    add("--lists", metavar="PATH", help="LibriMix's metadata/Libri2Mix or metadata/Libri3Mix, or one list in it")
    add("--mode", choices=("min", "max"), help="truncate the sources to the shortest, or pad them (default: min)")
    add("--noisy", action="store_true", help="take a tree's mix_both")
    add("--wham", metavar="DIR", help="with --lists: add the noise from this wham_noise directory")
    add(
        "--enrollment_lists",
        nargs="+",
        type=_create_split_parser(str),
        metavar="SPLIT=FILE",
        help="map_mixture2enrollment files",
    )
    add("--transcripts", metavar="DIR", help="LibriSpeech, to give a tree's rows their text")
    add = parsers["spatial"].add_argument
    add("--noise", metavar="DIR", help="noise recordings")
    add(
        "--mixtures",
        nargs="+",
        type=_create_split_parser(int),
        metavar="SPLIT=N",
        help="default: train=20000 dev=5000 test=3000",
    )
    parsers["voxceleb2mix"].add_argument(
        "--lists", required=True, metavar="FILE", help="MuSE's mixture_data_list_2mix.csv"
    )
    for name in ("librimix", "librispeech", "kaldi"):
        parsers[name].add_argument("--word_times", metavar="FILE", help="word alignments, as CTM")
    for name in ("librimix", "manifest"):
        parsers[name].add_argument("--keywords", type=int, metavar="N", help="give each row N words of its transcript")
    for name in ("voxceleb2mix", "manifest"):
        parsers[name].add_argument("--crop_lips", action="store_true", help="store mouth crops in place of the videos")
    for name in ("librimix", "spatial", "wesep", "manifest"):
        parsers[name].add_argument("--seed", type=int, default=0, help="of the random choices (default: 0)")
    for add in (subparser.add_argument for subparser in parsers.values()):
        add("--splits", nargs="+", metavar="NAME", help="only these (default: all)")
        add("--skip_bad_rows", action="store_true", help="list them in bad_rows.txt and continue")
        add("--push_to_hub", metavar="ID", help="also upload it; a new Hub dataset is private")
        add("--public", action="store_true", help="make a new Hub dataset public")


def run(options: argparse.Namespace) -> None:
    require_file(options.source, "source")

    from huggingface_hub.utils import validate_repo_id

    if options.push_to_hub is not None:
        validate_repo_id(options.push_to_hub)
        require_login()

    from hf_tse.data import corpora
    from hf_tse.utils.files import InputFiles, check_output_directory

    values = {
        name: value for name, value in vars(options).items() if value is not None and name not in _COMMAND_OPTIONS
    }
    writer_options = {name: values.pop(name) for name in _WRITER_OPTIONS if name in values}
    reader_options = {name: dict(value) if isinstance(value, list) else value for name, value in values.items()}
    InputFiles([value for name, value in reader_options.items() if name != "mode"]).check_output(options.out)
    check_output_directory(options.out)
    if options.corpus in ("librimix", "spatial", "wesep"):
        reader_options["seed"] = options.seed
    if options.corpus == "librimix":
        reader_options["needs_text"] = "keywords" in writer_options
    with warnings.catch_warnings(action="default", category=UserWarning):
        warnings.showwarning = lambda message, *_, **__: print(f"hf-tse: warning: {message}", file=sys.stderr)
        corpus = getattr(corpora, options.corpus)(**reader_options)
        counts = corpora.write_corpus(corpus, options.out, **writer_options)
    for split, split_counts in counts.items():
        cues = "".join(f", {count} with {cue}" for cue, count in split_counts.items() if cue != "rows")
        print(f"{split}: {split_counts['rows']} rows{cues}")
    if options.push_to_hub is not None:
        print(corpora.push_corpus(options.out, options.push_to_hub, private=not options.public))


def _create_split_parser(value_type: type) -> Callable[[str], tuple[str, Any]]:
    def parse_split_value(text: str) -> tuple[str, Any]:
        split, separator, value = text.partition("=")
        if not separator:
            raise argparse.ArgumentTypeError(f"{text!r} lacks its split: write it as test={text}")
        return split, value_type(value)

    return parse_split_value
