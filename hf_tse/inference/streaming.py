"""Streaming extraction with a causal model."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import InputError, check_names
from ..media.audio import Audio
from ..media.resampling import Resampler, get_resampling_latency
from ..media.samples import check_format, to_waveform
from ..pretrained import suggest_bundled_model
from ..processing_tse import Sample, filter_present_values
from .chunking import Chunk, StreamChunker, get_streaming_error
from .cue_encoding import CueEncoding, EncodedCue, EncodedCues
from .extraction import BlockProcessor

_BLOCK_NAME = "The pushed audio"


class Stream:
    """The result of `TSEPipeline.stream`. The joined outputs of `push` and `flush` align with the pushed audio.

    Args:
        run_model: Returns the estimate for a chunk, shaped (samples,).

    Attributes:
        sampling_rate: Of the input and the output.
    """

    _block_processor: BlockProcessor | None
    _channels: int | None

    def __init__(
        self, encoding: CueEncoding, sample: Sample, run_model: Callable[[Chunk, EncodedCues], np.ndarray]
    ) -> None:
        self._encoding, self._config, self._sample, self._run_model = encoding, encoding.model.config, sample, run_model
        if reason := get_streaming_error(self._config):
            suggestion = suggest_bundled_model(lambda config: config["separator_config"].get("causal"))
            raise InputError(f"This model cannot stream: {reason}. Train one with `causal: true`.{suggestion}")
        if "mixture" in sample:
            raise InputError("A stream takes no `mixture`: give its audio to `push`.")
        sampling_rate = sample.get("sampling_rate", self._config.sampling_rate)
        check_format(1, sampling_rate, "The stream")
        self.sampling_rate = int(sampling_rate)
        cues = encoding.encode_sample(sample, None)
        self._initial_cues = EncodedCues({name: encoding.trim_inputs(name, cue) for name, cue in cues.items()})
        self._cues = self._initial_cues
        self.reset()

    @cached_property
    def latency(self) -> float:
        """The maximum seconds by which the output lags the input, excluding computation."""
        rates = self.sampling_rate, self._config.sampling_rate
        return self._chunker.latency / rates[1] + get_resampling_latency(*rates) + get_resampling_latency(*rates[::-1])

    def push(self, samples: Any) -> np.ndarray:
        """Add `samples`, shaped (samples,) or (channels, samples), and return the output samples that are ready."""
        audio = Audio(to_waveform(samples, _BLOCK_NAME, self._channels), self.sampling_rate)
        if not audio.samples.size:
            return np.zeros(0, np.float32)
        if self._channels not in (None, audio.channels):
            raise InputError(f"{_BLOCK_NAME} has {audio.channels} channels, but earlier blocks had {self._channels}.")
        mixture = self._encoding.processor.open_mixture({"mixture": audio, "channel": self._sample.get("channel")})
        if self._block_processor is None:
            keeps_channels = self._initial_cues.keeps_channels
            self._block_processor = BlockProcessor.from_stream(self._config, mixture, keeps_channels, self._chunker)
            self._channels = audio.channels
        try:
            return self._process(mixture, is_last=False)
        except InputError:
            # Only some layers have updated their state.
            self.reset()
            raise

    def flush(self) -> np.ndarray:
        """Return the remaining output, and `reset` the stream."""
        try:
            return self._process(None, is_last=True)
        finally:
            self.reset()

    def reset(self) -> None:
        """Discard all audio and restart at time zero. Time-aligned cues revert to the initial ones; others remain."""
        self._chunker = StreamChunker(self._config)
        self._block_processor = self._channels = None
        self._output_resampler = Resampler(self._config.sampling_rate, self.sampling_rate, is_streaming=True)
        self._cues = EncodedCues(
            {name: self._initial_cues[name] if cue.hop else cue for name, cue in self._cues.items()}
        )

    def update(self, *, sampling_rate: int | None = None, **cues: Any) -> None:
        """Replace cues from now on, or remove them with None. If this raises, the stream is unchanged.

        A time-aligned cue, such as `lips`, is appended to the earlier frames, or starts now if those have ended.

        Args:
            sampling_rate: Of an `enrollment` array, if it differs from the stream's.
        """
        processor = self._encoding.processor
        processor.check_argument_names(cues)
        check_names(cues, processor.cue_arguments, "cue")
        sample = processor.merge_cues({name: value for name, value in self._sample.items() if name not in cues}, cues)
        arguments = sample | filter_present_values({"sampling_rate": sampling_rate})
        updated = EncodedCues(self._cues)
        for name, preparer in self._encoding.preparers.items():
            if cues.keys() & preparer.arguments:
                is_removed = not filter_present_values(cues, preparer.arguments)
                updated[name] = self._update_cue(name, arguments, is_removed)
        self._encoding.check_features(updated, sample)
        self._sample, self._cues = sample, updated

    def _update_cue(self, name: str, sample: Sample, is_removed: bool) -> EncodedCue:
        old, new = self._cues[name], self._encoding.encode_cue(name, sample, None)
        if not new.hop:
            # An update with zero frames leaves a time-aligned cue as it is.
            return old if old.hop and not is_removed else new
        input_length = 0 if self._block_processor is None else self._block_processor.input_length
        position = input_length * self._config.sampling_rate / self.sampling_rate
        return self._encoding.extend_cue(name, old, new, position, self._chunker.start)

    def _process(self, mixture: Audio | None, is_last: bool) -> np.ndarray:
        outputs = [np.zeros(0, np.float32)]
        if self._block_processor is not None:
            for chunk in self._block_processor.split(mixture, is_last):
                estimate = self._block_processor.merge(chunk, self._run_model(chunk, self._cues))[1:]
                outputs.append(self._output_resampler(estimate, chunk.is_last, self._block_processor.input_length)[0])
        return np.concatenate(outputs)
