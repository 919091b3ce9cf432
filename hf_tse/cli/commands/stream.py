"""Filter raw PCM from standard input to standard output with a causal model."""

import argparse
import os
import sys
from typing import TYPE_CHECKING

from ..arguments import add_cue_arguments, add_model_arguments, load_pipeline, read_cues

if TYPE_CHECKING:
    from hf_tse.inference import Stream

_SAMPLE_TYPES = {"s16le": "<i2", "s32le": "<i4", "f32le": "<f4"}
_MAX_READ_BYTES = 2**16
_FILE_SIGNATURES = (b"RIFF", b"RF64", b"fLaC", b"OggS")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--sampling-rate", "--rate", type=int, metavar="HZ", help="of input and output (default: the model's)")
    add(
        "--channels", type=int, default=1, metavar="N", help="interleaved in the input; the output is mono (default: 1)"
    )
    add("--format", choices=_SAMPLE_TYPES, default="s16le", help="of input and output (default: s16le)")
    add_cue_arguments(parser, streaming=True)
    add_model_arguments(parser, bundled="voice-streaming")


def run(options: argparse.Namespace) -> None:
    cues = read_cues(options)
    if options.channels < 1:
        raise ValueError(f"--channels must be positive, got {options.channels}.")
    if sys.stdin.isatty() or sys.stdout.isatty():
        raise ValueError("Standard input and output carry raw audio: connect both to pipes or files.")
    stream = load_pipeline(options).stream(sampling_rate=options.sampling_rate, **cues)
    try:
        _filter_pcm(stream, _SAMPLE_TYPES[options.format], options.channels)
    except BrokenPipeError:
        # The reader has closed the pipe. Python would raise again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _filter_pcm(stream: Stream, sample_type: str, channels: int) -> None:
    import numpy as np

    from hf_tse.media.writing import PCMWriter

    write = PCMWriter(sys.stdout.buffer, sample_type).write
    frame_bytes, pending, is_first = np.dtype(sample_type).itemsize * channels, b"", True
    while received := sys.stdin.buffer.read1(_MAX_READ_BYTES):  # type: ignore[union-attr]
        if is_first and received.startswith(_FILE_SIGNATURES):
            raise ValueError("The input is an audio file, not raw PCM. Use `hf-tse extract`, or decode it first.")
        pending, is_first = pending + received, False
        complete_bytes = len(pending) - len(pending) % frame_bytes
        write(stream.push(np.frombuffer(pending[:complete_bytes], sample_type).reshape(-1, channels).T))
        pending = pending[complete_bytes:]
    write(stream.flush())
    if pending:
        raise ValueError("The input ends within a sample. Are --format and --channels correct?")
