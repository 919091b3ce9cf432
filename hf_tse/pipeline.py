"""`pipeline("target-speaker-extraction")`.

A recording passes `preprocess` (decode, find the target, encode the cues, chunk, processor), `_forward` (model) and
`postprocess` (assign, overlap-add, render, encode). The stages run chunk by chunk, so memory does not grow with the
recording.
"""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import batched
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import torch

from .errors import InputError, check_names
from .hub.mixins import HubPipeline
from .inference import Report, Result, Speaker, Stream, Voice
from .inference.batch_runner import Job, ModelInputs, PreparedChunk, collate_chunks, create_jobs, iter_batches
from .inference.chunking import Chunk, get_window_length
from .inference.cue_encoding import CueEncoding, EncodedCues
from .inference.directory_writer import DirectoryWriter
from .inference.enrollment import SpeakerLabel, find_bundled_model, load_encoded_enrollment
from .inference.extraction import BlockProcessor
from .inference.inputs import InputRow, is_batch_input, iter_rows, parse_targets
from .inference.options import OPTION_NAMES, Options
from .inference.precision import convert_precision
from .inference.provenance import ContentHasher, hash_model
from .inference.speaker_model import SpeakerModel, load_speaker_model
from .inference.targeting import TargetResolver, check_speaker_support, convert_speaker_argument
from .media.audio import Audio
from .media.writing import check_output_format
from .modeling_tse import TSEForExtraction, TSEOutput
from .pretrained import bundled
from .processing_tse import Sample, TSEProcessor, filter_present_values
from .utils.files import InputFiles, as_path, check_output_file
from .utils.progress import create_audio_progress_bar

TASK = "target-speaker-extraction"

logger = logging.getLogger(__name__)


@dataclass
class _Call:
    """The arguments of one call. `get_encoding` caches per call, since weights may change between calls."""

    cues: dict[str, Any]
    options: Options
    get_encoding: Callable[[TSEPipeline], CueEncoding]
    resolver: TargetResolver


class TSEPipeline(HubPipeline):
    """Extracts the speaker that the cues identify, at the mixture's sampling rate and length and at the same level.

    The constructor and every extraction method take cues, `speaker` (a number counted from 1, or a name from
    `find_speakers`), `sampling_rate`, `channel` and the fields of `hf_tse.inference.options.Options`, such as `remove`.

    Args:
        speaker_model: The Hub id or directory of the model that determines who speaks when. The default is downloaded
            when it is first needed; without a network, the bundled encoder is used.
        precision: "float32", "int8" on a CPU, or "bf16" or "fp16" on a GPU.
        is_default_model: Whether the caller named no model. A sample whose enrollment was encoded by another bundled
            model is then extracted by that model.

    Example:
        >>> import hf_tse
        >>> from transformers import pipeline
        >>> extract = pipeline("target-speaker-extraction")
        >>> extract("examples/mixture.flac", enrollment="examples/enrollment_a.flac")["sampling_rate"]
        16000
    """

    _load_processor = True
    _load_tokenizer = _load_feature_extractor = _load_image_processor = _load_video_processor = False

    model: TSEForExtraction
    processor: TSEProcessor

    def __init__(
        self,
        *args: Any,
        speaker_model: Any = None,
        precision: str = "float32",
        is_default_model: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.precision, self.is_default_model = precision, is_default_model
        # A model in training mode would update its batch statistics.
        self.model.eval()
        self._converted_model = None if precision == "float32" else convert_precision(self.model, precision)
        self._bundled_pipelines: dict[str, TSEPipeline] = {}
        # The outermost frames of a chunk extend beyond it, and so must its time-aligned cues.
        self._cue_margin = 2 * self.model.config.separator.grid.n_fft
        if speaker_model is not None:
            self.speaker_model = load_speaker_model(speaker_model).to(self.device)

    @cached_property
    def speaker_model(self) -> SpeakerModel:
        if (speaker_model := load_speaker_model()).notice:
            logger.warning("%s", speaker_model.notice)
        return speaker_model.to(self.device)

    def preprocess(self, job: Job, call: _Call) -> Iterator[PreparedChunk]:
        """Analyze the mixture and encode the cues. The returned iterator decodes the mixture chunk by chunk."""
        config, recording = self.model.config, job.open_recording()
        mixture = self.processor.open_mixture(job.sample | {"mixture": recording})
        job.open_output(mixture, call.options)
        cues, job.assignment = call.resolver.resolve(call.get_encoding(self), job.sample, recording)
        window_length = get_window_length(config, call.options.window_seconds)
        job.block_processor = BlockProcessor.from_recording(
            config, mixture, cues.keeps_channels, window_length, job.assignment
        )
        job.renderer = job.create_renderer(config, mixture, cues.keeps_channels, call.options)
        return (
            (chunk, self._prepare_chunk(chunk, cues) if job.block_processor.needs_estimate(chunk) else None)
            for chunk in job.block_processor.split(mixture, is_last=True)
        )

    def _prepare_chunk(self, chunk: Chunk, cues: EncodedCues) -> ModelInputs:
        inputs = self.processor(mixture=Audio(chunk.waveform, self.processor.sampling_rate), with_cues=False)
        end = chunk.start + chunk.waveform.shape[1]
        return {
            "input_values": inputs["input_values"].to(self.device),
            "encoded_cues": cues.get_features(chunk.start - self._cue_margin, end + self._cue_margin),
            "start": chunk.start,
            "streaming_state": chunk.streaming_state,
        }

    def _forward(self, model_inputs: ModelInputs) -> TSEOutput:
        """Run the model on a batch of chunks. Its `audio_values` are (batch, samples)."""
        model = self._converted_model or self.model
        try:
            return model(**model_inputs)
        except RuntimeError as error:
            # The CPU allocator has no exception type.
            if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
                raise InputError("The model ran out of memory. Reduce `window_seconds` or `batch_size`.") from None
            raise

    def postprocess(self, job: Job, call: _Call) -> Result | Path:
        """Render the output of a job whose chunks have all been merged."""
        output, spans = job.render_output(call.options), job.assignment and job.assignment.target_spans
        if spans == []:
            logger.warning("%s: the target speaker was not found in the recording.", job.name)
        if isinstance(output, Result):
            output.update(target_spans=spans, speaker_model=job.assignment and call.resolver.get_speaker_model().name)
        return output

    def _run_batch(self, jobs: list[Job], call: _Call) -> None:
        """Run the three stages until each job has a `result` or an `error`."""
        with ExitStack() as stack:
            chunks = {}
            for job in jobs:
                with stack.enter_context(closing(job)).capture_errors():
                    chunks[job] = self.preprocess(job, call)
            seconds = sum(job.open_recording().seconds for job in chunks)
            with create_audio_progress_bar(call.options.progress if chunks else False, "Extracting", seconds) as bar:
                for batch in iter_batches(chunks):
                    for job, estimate in self._forward_batch({job: inputs for job, (_, inputs) in batch.items()}):
                        with job.capture_errors():
                            job.signals.append(block := job.block_processor.merge(batch[job][0], estimate))
                            bar.update(min(block.shape[1] / self.processor.sampling_rate, seconds - bar.n))
            for job in chunks:
                if job.error is None:
                    with job.capture_errors():
                        job.result = self.postprocess(job, call)

    def _forward_batch(self, batch: Mapping[Job, Any]) -> Iterable[tuple[Job, np.ndarray | None]]:
        """Return each job with its estimate. If the model rejects the batch, retry each job to isolate the error."""
        [first_job, *other_jobs] = batch
        if batch[first_job] is None:
            return [(first_job, None)]
        with suppress(InputError) if other_jobs else first_job.capture_errors():
            return zip(batch, self.forward(collate_chunks([*batch.values()])).audio_values.numpy(), strict=True)
        return [item for job in batch if other_jobs for item in self._forward_batch({job: batch[job]})]

    def get_inference_context(self) -> Any:
        return torch.inference_mode

    def __call__(
        self, inputs: Any = None, *, targets: Any = None, on_error: Literal["report", "raise"] = "report", **cues: Any
    ) -> Any:
        """Extract from one recording, or from each of many.

        Args:
            inputs: A recording, a dict of `mixture` and its cues, or a list, dataset or other iterable of either.
            targets: Several speakers to extract: a list or a dict of enrollments, or of dicts of cues.
            on_error: With "report", an invalid sample among many is logged, and its result has `error` and no audio.
            cues: Apply to every sample that lacks its own.

        Returns:
            A `Result`, which is a dict with `audio` and `sampling_rate`, or with `targets` a list or a dict of those.
            A list of inputs gives a list of results, and another iterable gives an iterator.
        """
        check_names([on_error], ("report", "raise"), "`on_error`")
        is_batch, target_cues = is_batch_input(inputs), parse_targets(targets)
        call = self._parse_call(cues, inputs)
        # Encoding the enrollment now also keeps the call's `sampling_rate` for it where a sample has another.
        if is_batch or (isinstance(inputs, Mapping) and "sampling_rate" in call.cues):
            self._encode_shared_enrollment(call)
        jobs = self._run_jobs(self._iter_jobs(inputs, target_cues, call), call)
        results: Iterator[Any] = (_get_result(job, is_batch and on_error == "report") for job in jobs)
        if targets is not None:
            results = map(list, batched(results, len(targets), strict=True))
        if isinstance(targets, Mapping):
            results = (dict(zip(targets, group, strict=True)) for group in results)
        if not is_batch:
            return next(results)
        return list(results) if isinstance(inputs, list | tuple) else results

    def to_file(self, mixture: Any, output: str | os.PathLike, *, overwrite: bool = False, **cues: Any) -> Path:
        """Write the target to `output`, atomically and in constant memory. The suffix selects the format."""
        if is_batch_input(mixture) or "targets" in cues:
            raise InputError("`to_file` writes one target. Use `to_folder` for several recordings or targets.")
        path = as_path(output)
        InputFiles(mixture, cues, self._preprocess_params, self._forward_params).check_output(path)
        check_output_format(path)
        check_output_file(path, overwrite)
        call = self._parse_call(cues)
        if isinstance(mixture, Mapping) and "sampling_rate" in call.cues:
            self._encode_shared_enrollment(call)
        [job] = self._iter_jobs(mixture, parse_targets(None), call)
        job.output_path, job.overwrite = path, overwrite
        return _get_result(next(self._run_jobs([job], call)), report_errors=False)

    def to_folder(
        self,
        inputs: Any,
        folder: str | os.PathLike,
        *,
        targets: Any = None,
        format: str = "wav",
        overwrite: bool = False,
        **cues: Any,
    ) -> Report:
        """Write a file for each recording and target. Failures are reported, and do not stop the other samples.

        Args:
            inputs: A directory, a CSV or JSONL manifest, or any `inputs` of `__call__`. A row may name its `output`.
            format: The suffix of the outputs that have none.
            overwrite: Without it, an existing output is skipped if identical work produced it, and otherwise fails.
        """
        target_cues, call = parse_targets(targets), self._parse_call(cues)
        writer = DirectoryWriter(folder, format, overwrite, self.processor, call.cues, call.options)
        inputs = writer.list_inputs(inputs, targets is not None)
        call.options.check_inputs(inputs)
        return writer.write(inputs, target_cues, self._create_job_hasher(call), partial(self._run_jobs, call=call))

    def find_speakers(self, mixture: Any, **options: Any) -> list[Speaker]:
        """Return the speakers of a recording in order of first appearance. Takes `num_speakers` or `rttm`."""
        row, call = self._open_without_cues(mixture, options)
        return call.resolver.find_speakers(call.get_encoding(self), call.cues | row.sample, cast(Audio, row.audio))

    def separate(self, mixture: Any, **options: Any) -> dict[str, Result]:
        """Extract every speaker of a recording, by the names that `find_speakers` gives."""
        row, call = self._open_without_cues(mixture, options)
        target_cues = self._list_speakers(row, call)
        jobs = self._run_jobs(self._iter_jobs(row, target_cues, call), call)
        return {name: _get_result(job, report_errors=False) for name, job in zip(target_cues, jobs, strict=True)}

    def separate_to_directory(
        self,
        mixture: Any,
        directory: str | os.PathLike,
        *,
        format: str = "wav",
        overwrite: bool = False,
        **options: Any,
    ) -> Report:
        """Write each result of `separate` to a file, in constant memory. The arguments are those of `to_folder`."""
        row, call = self._open_without_cues(mixture, options)
        writer = DirectoryWriter(directory, format, overwrite, self.processor, call.cues, call.options)
        target_cues = self._list_speakers(row, call)
        return writer.write(row, target_cues, self._create_job_hasher(call), partial(self._run_jobs, call=call))

    def enroll(self, enrollment: Any = None, **sample: Any) -> Voice:
        """Encode `enrollment`, or the `enrollment_span` of a `mixture`, for reuse as `enrollment`."""
        sample = filter_present_values(sample | {"enrollment": enrollment})
        self.processor.check_cue_names(sample)
        mixture = self.processor.open_mixture(sample) if "mixture" in sample else None
        return CueEncoding(self.model, self.processor).enroll(sample, mixture)

    def stream(self, **cues: Any) -> Stream:
        """Start streaming with a causal model. `sampling_rate` is that of the pushed audio, by default the model's."""

        def run_model(chunk: Chunk, cues: EncodedCues) -> np.ndarray:
            # `Pipeline.forward` would traverse and copy every input and output, which counts at 10 ms per chunk.
            with torch.inference_mode():
                return cast(torch.Tensor, self._forward(self._prepare_chunk(chunk, cues)).audio_values)[0].cpu().numpy()

        call = self._parse_call(cues)
        call.options.check_streaming(call.cues)
        return Stream(call.get_encoding(self), call.cues, run_model)

    def _sanitize_parameters(self, **cues: Any) -> tuple[dict, dict, dict]:
        options = {name: cues.pop(name) for name in OPTION_NAMES if name in cues}
        return cues, filter_present_values(options), {}

    def _parse_call(self, arguments: Sample, inputs: Any = None) -> _Call:
        """Combine the arguments of a call with those of the constructor, and validate them."""
        cues, call_options, _ = self._sanitize_parameters(**arguments)
        layers = (convert_speaker_argument(layer, self.processor) for layer in (self._preprocess_params, cues))
        cues = self.processor.merge_cues(*layers)
        self.processor.check_argument_names(cues)
        options = Options(**{"batch_size": self._batch_size or 1} | self._forward_params | call_options)
        options.check_inputs(inputs)
        get_window_length(self.model.config, options.window_seconds)
        get_encoding = cache(lambda pipeline: CueEncoding(pipeline.model, pipeline.processor))
        return _Call(cues, options, get_encoding, TargetResolver(options, lambda: self.speaker_model))

    def _open_without_cues(self, mixture: Any, options: Sample) -> tuple[InputRow, _Call]:
        """Open a recording whose speakers are to be found. The constructor's cues do not apply."""
        if is_batch_input(mixture):
            raise InputError("Speakers are found in one recording at a time, but `mixture` is a collection.")
        check_names(options, ["sampling_rate", "channel", *OPTION_NAMES], "argument")
        [row], call = iter_rows(mixture, self.processor), self._parse_call(options)
        call.cues = filter_present_values(call.cues, ["sampling_rate", "channel"])
        row.sample = filter_present_values(row.sample, ["mixture", "mixture_id", "sampling_rate", "channel"])
        return replace(row, audio=self.processor.open_mixture(call.cues | row.sample | {"channel": None})), call

    def _list_speakers(self, row: InputRow, call: _Call) -> dict[str, Sample]:
        """Return the cues that select each speaker of `row`."""
        check_speaker_support(self.processor)
        if not (names := call.resolver.diarize(call.cues | row.sample, cast(Audio, row.audio)).spans_by_name):
            logger.warning("No speech was found in the recording.")
        return {name: {"speaker": name} for name in names}

    def _encode_shared_enrollment(self, call: _Call) -> None:
        if not isinstance(call.cues.get("enrollment"), SpeakerLabel | None) and "enrollment_span" not in call.cues:
            call.cues["enrollment"] = call.get_encoding(self._select_pipeline(call.cues, call)).enroll(call.cues, None)

    def _iter_jobs(self, inputs: Any, target_cues: Mapping[Any, Sample], call: _Call) -> Iterator[Job]:
        """An unknown argument or a missing cue is an error in the call, so it raises whatever `on_error` is."""
        for index, row in enumerate(iter_rows(inputs, self.processor)):
            for job in create_jobs(row, index, call.cues, target_cues, self.processor):
                self.processor.check_cue_names(job.sample)
                yield job

    def _run_jobs(self, jobs: Iterable[Job], call: _Call) -> Iterator[Job]:
        """Yield the finished jobs in order."""
        for batch in batched(jobs, call.options.batch_size, strict=False):
            groups: dict[TSEPipeline, list[Job]] = {}
            for job in batch:
                if job.error is None:
                    with job.capture_errors():
                        groups.setdefault(self._select_pipeline(job.sample, call), []).append(job)
            for pipeline, group in groups.items():
                pipeline._run_batch(group, call)
            yield from batch

    def _select_pipeline(self, sample: Sample, call: _Call) -> TSEPipeline:
        """Return this pipeline or, if no model was named, that of the bundled model that encoded the enrollment."""
        voice = load_encoded_enrollment(sample.get("enrollment")) if self.is_default_model else None
        if not voice or voice.encoder == call.get_encoding(self).fingerprint or not (name := find_bundled_model(voice)):
            return self
        if name not in self._bundled_pipelines:
            self._bundled_pipelines[name] = TSEPipeline(
                TSEForExtraction.from_pretrained(bundled(name), dtype=self.model.dtype),
                processor=TSEProcessor.from_pretrained(bundled(name)),
                device=self.device,
                precision=self.precision,
            )
        return self._bundled_pipelines[name]

    def _create_job_hasher(self, call: _Call) -> Callable[[Job, InputRow], str]:
        """Encode the call's enrollment, and return a function that identifies the work of a job."""
        hasher, hash_pipeline = ContentHasher(), cache(lambda pipeline: hash_model(pipeline.model, pipeline.processor))
        # The clips are hashed instead of their features, whose rounding depends on the device and the thread count.
        clips_digest = hasher.hash_value([call.cues.get("enrollment"), call.cues.get("sampling_rate")])
        self._encode_shared_enrollment(call)

        def hash_job(job: Job, row: InputRow) -> str:
            pipeline = self._select_pipeline(job.sample, call)
            sample = {name: value for name, value in job.sample.items() if name not in ("mixture_id", "speaker_id")}
            if "enrollment" in sample and sample["enrollment"] is call.cues.get("enrollment"):
                sample["enrollment"] = clips_digest
            window_length = get_window_length(pipeline.model.config, call.options.window_seconds)
            options = [self.precision.encode(), window_length, call.options.get_output_values()]
            if call.resolver.needs_analysis(call.get_encoding(pipeline), job.sample):
                options += [self.speaker_model.fingerprint.encode(), call.options.get_analysis_values()]
            return f"hf_tse {hasher.hash_value([hash_pipeline(pipeline), options, sample, row.audio_span]).hex()}"

        return hash_job


def _get_result(job: Job, report_errors: bool) -> Any:
    if job.error is None:
        return job.result
    if not report_errors:
        raise job.error
    logger.warning("%s", job.error_message)
    return Result(audio=None, sampling_rate=None, error=job.error_message)
