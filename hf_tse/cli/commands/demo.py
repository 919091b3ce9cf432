"""Serve a web page that extracts a voice from an uploaded or recorded mixture."""

import argparse

from ..arguments import add_model_arguments, add_speaker_model_argument, load_pipeline

_SERVER_OPTIONS = ("host", "port", "share", "max_upload_mb", "max_minutes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", help="the address to listen on; 0.0.0.0 accepts other machines (default: 127.0.0.1)")
    add("--port", type=int, help="(default: the first free port from 7860)")
    add("--open", action="store_true", help="open the page in a browser")
    add("--share", action="store_true", help="also create a public link, through Gradio's servers")
    add("--max-upload-mb", type=float, metavar="MB", help="the maximum file size (default: 200)")
    add("--max-minutes", type=float, metavar="MINUTES", help="the maximum duration of a recording (default: 90)")
    add_model_arguments(parser)
    add_speaker_model_argument(parser)


def run(options: argparse.Namespace) -> None:
    from hf_tse.demo import serve

    server_options = {name: value for name in _SERVER_OPTIONS if (value := getattr(options, name)) is not None}
    serve(load_pipeline(options), options.open, **server_options)
