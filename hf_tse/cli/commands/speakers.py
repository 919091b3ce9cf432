"""List the speakers of a recording and the times at which they speak."""

import argparse
import sys
from pathlib import Path

from ..arguments import add_analysis_arguments, add_model_arguments, load_pipeline, require_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("mixture", help="the recording")
    add("--rttm", metavar="OUT.rttm", help="also write the turns to this file")
    add("--overwrite", action="store_true", help="replace the RTTM file if it exists")
    add("--channel", type=int, help="use only this channel, counted from 0")
    add("--quiet", action="store_true", help="show no progress bar")
    add_analysis_arguments(parser, reads_rttm=False)
    add_model_arguments(parser)


def run(options: argparse.Namespace) -> None:
    require_file(options.mixture, "mixture")

    from hf_tse.media.rttm import write_rttm
    from hf_tse.plots import format_time
    from hf_tse.utils.files import InputFiles, as_path, check_output_file

    if options.rttm is not None:
        InputFiles(options.mixture).check_output(rttm_path := as_path(options.rttm))
        if rttm_path.suffix.lower() != ".rttm":
            raise ValueError(f"Cannot write {options.rttm!r}: its name must end in .rttm.")
        check_output_file(rttm_path, options.overwrite)
    speakers = load_pipeline(options).find_speakers(
        options.mixture,
        num_speakers=options.num_speakers,
        channel=options.channel,
        progress=False if options.quiet else None,
    )
    if options.rttm is not None:
        spans_by_name = {speaker.name: speaker.spans for speaker in speakers}
        write_rttm(rttm_path, spans_by_name, Path(options.mixture).stem, overwrite=options.overwrite)
    for speaker in speakers:
        spans = ", ".join(f"{format_time(start)}-{format_time(end)}" for start, end in speaker.spans)
        print(f"{speaker.name}\t{speaker.seconds:.1f} s\t{spans}")
    if not speakers:
        print("No speech was found.", file=sys.stderr)
