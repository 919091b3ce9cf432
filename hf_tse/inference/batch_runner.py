"""Batches the chunks of several jobs, and keeps the failure of one job from stopping the others."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..conditioning import Feature
from ..configuration_tse import TSEConfig
from ..core.batching import group_indices
from ..errors import InputError
from ..media.audio import Audio
from ..media.sources import get_path
from ..media.writing import AudioWriter, SampleBuffer, check_output_format, get_output_format
from ..processing_tse import Sample, TSEProcessor
from ..utils.files import check_output_file
from ..utils.manifests import resolve_audio_span
from ..utils.progress import create_audio_progress_bar
from .assignment import Assignment
from .chunking import Chunk, get_streaming_error
from .extraction import BlockProcessor
from .inputs import InputRow
from .options import Options
from .rendering import Renderer
from .results import Result, join_blocks
from .targeting import convert_speaker_argument

type ModelInputs = dict[str, Any]
# The inputs are None if the assignment alone determines the chunk's estimate.
type PreparedChunk = tuple[Chunk, ModelInputs | None]


@dataclass(eq=False)
class Job:
    """The extraction of one target from one recording.

    Attributes:
        sample: The merged cues of the call, the row and the target.
        open_recording: Returns the mixture with all channels. It is cached across the targets of a row.
        output_path, overwrite, comment: For `AudioWriter`. Without a path, `result` holds the audio.
        signals: The outputs of `block_processor.merge`. Rendering needs their final gain, so it is a second pass.
        block_processor, assignment, renderer: Set by `TSEPipeline.preprocess`.
    """

    sample: dict[str, Any]
    name: str
    open_recording: Callable[[], Audio]
    output_path: Path | None = None
    overwrite: bool = False
    comment: str | None = None
    block_processor: BlockProcessor = field(init=False, repr=False)
    assignment: Assignment | None = field(init=False, repr=False)
    renderer: Renderer = field(init=False, repr=False)
    signals: SampleBuffer = field(init=False, repr=False)
    result: Any = None
    error: InputError | OSError | None = None

    @property
    def error_message(self) -> str:
        cause = self.error.strerror if isinstance(self.error, OSError) and self.error.strerror else str(self.error)
        return cause if repr(self.name) in cause else f"{self.name}: {cause}"

    @contextmanager
    def capture_errors(self) -> Iterator[None]:
        try:
            yield
        except (InputError, OSError) as error:
            self.error = error

    def open_output(self, mixture: Audio, options: Options) -> None:
        """Raise now if the output cannot be written, before any long computation."""
        if self.output_path is not None:
            rate, channels = options.output_sampling_rate, mixture.channels if options.keep_channels else 1
            check_output_format(self.output_path, int(rate or mixture.sampling_rate), channels)
            check_output_file(self.output_path, self.overwrite)
        self.signals = SampleBuffer(2, self.output_path)

    def create_renderer(self, config: TSEConfig, mixture: Audio, is_array: bool, options: Options) -> Renderer:
        """`is_array` is whether the model receives all channels, and estimates the target in the first."""
        if (keep_channels := options.keep_channels) is None:
            max_channels = 1 if is_array or not self.output_path else get_output_format(self.output_path).max_channels
            keep_channels = mixture.channels <= max_channels
        weights = np.eye(1, mixture.channels, dtype=np.float32) if is_array else mixture.downmix_weights
        output_rate = int(options.output_sampling_rate or mixture.sampling_rate)
        is_streaming = self.assignment is None and get_streaming_error(config) is None
        return Renderer(
            mixture, weights, config.sampling_rate, output_rate, keep_channels, options.remove, is_streaming
        )

    def render_output(self, options: Options) -> Result | Path:
        renderer, gains = self.renderer, self.block_processor.output_gains
        rate, channels = renderer.output_rate, renderer.channels

        def iter_blocks() -> Iterator[np.ndarray]:
            for block in renderer.render(block * gains for block in self.signals.iter_blocks()):
                bar.update(block.shape[1] / rate)
                yield block

        with create_audio_progress_bar(options.progress, "Rendering", renderer.length / rate) as bar:
            if self.output_path is None:
                samples = join_blocks(iter_blocks(), channels, renderer.length)
                return Result(audio=samples if options.keep_channels else samples[0], sampling_rate=rate)
            with closing(AudioWriter(self.output_path, rate, self.overwrite, self.comment, channels)) as writer:
                for block in iter_blocks():
                    writer.append(block)
                return writer.finish()

    def close(self) -> None:
        if hasattr(self, "signals"):
            self.signals.close()


def create_jobs(
    row: InputRow, index: int, call_cues: Sample, targets: Mapping[Any, Sample], processor: TSEProcessor
) -> Iterator[Job]:
    """Yield a job for each target. A target's cues override the row's, which override the call's."""
    sample = {**call_cues, **row.sample}

    @cache
    def open_recording() -> Audio:
        audio = row.audio or processor.open_mixture(sample | {"channel": None})
        span = (0, audio.seconds) if row.audio_span is None else resolve_audio_span(row.audio_span, audio.seconds)
        return audio if span == (0, audio.seconds) else audio.crop(*span)

    name = str(get_path(sample.get("mixture")) or f"Sample {sample.get('mixture_id', index)}")
    for target, target_cues in targets.items():
        cues = processor.merge_cues(
            call_cues, *(convert_speaker_argument(item, processor) for item in (row.sample, target_cues))
        )
        yield Job(cues, name if target is None else f"{name} ({target})", open_recording)


def iter_batches(chunks: Mapping[Job, Iterator[PreparedChunk]]) -> Iterator[dict[Job, PreparedChunk]]:
    """Take the next chunk of each unfinished job in turn, and yield the groups that can share a forward pass."""
    while True:
        items = []
        for job in chunks:
            with job.capture_errors():
                if job.error is None and (item := next(chunks[job], None)):
                    items.append((job, item))
        if not items:
            return
        # Padding would change the result, and a streaming cache belongs to one job.
        keys = (
            job if chunk.streaming_state or inputs is None else (chunk.waveform.shape, chunk.start)
            for job, (chunk, inputs) in items
        )
        for indices in group_indices(keys):
            yield dict(items[index] for index in indices)


def collate_chunks(chunks: Sequence[ModelInputs]) -> ModelInputs:
    """Concatenate one group of `iter_batches`. The chunks may have different cues."""
    if len(chunks) == 1:
        return chunks[0]
    features: dict[str, list[tuple[list[int], Feature]]] = {}
    for index, chunk in enumerate(chunks):
        for name, feature in chunk["encoded_cues"].items():
            features.setdefault(name, []).append(([index], feature))
    return chunks[0] | {
        "input_values": torch.cat([chunk["input_values"] for chunk in chunks]),
        "encoded_cues": {name: Feature.gather(rows, len(chunks)) for name, rows in features.items()},
    }
