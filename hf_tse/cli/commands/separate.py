"""Write each speaker of a recording to a separate file. No enrollment is needed."""

import argparse

from ..arguments import (
    add_analysis_arguments,
    add_extraction_arguments,
    add_model_arguments,
    check_output_directory,
    load_pipeline,
    print_report,
    read_extraction_options,
    require_file,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("mixture", help="the recording")
    add("-o", "--output", required=True, metavar="DIRECTORY", help="receives a file for each speaker")
    add("--channel", type=int, help="use only this channel, counted from 0")
    add_extraction_arguments(parser)
    add_analysis_arguments(parser)
    add_model_arguments(parser)


def run(options: argparse.Namespace) -> int:
    require_file(options.mixture, "mixture")
    arguments = read_extraction_options(options)
    check_output_directory(options.output)
    report = load_pipeline(options).separate_to_directory(
        options.mixture, options.output, format=options.format or "wav", channel=options.channel, **arguments
    )
    for path in sorted(report.written + report.skipped):
        print(path)
    return print_report(report)
