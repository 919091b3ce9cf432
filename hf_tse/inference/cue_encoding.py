"""Encodes the cues of a sample once for all of its chunks, and time-aligned cues segment by segment."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np
import torch

from ..conditioning import Feature
from ..cues import CueEncoder
from ..errors import InputError
from ..media.audio import Audio
from ..media.mapped import copy_and_release
from ..media.sources import restore_stored_files
from ..modeling_tse import TSEForExtraction
from ..pretrained import format_model_arguments
from ..processing_tse import Sample, TSEProcessor, filter_present_values
from .enrollment import SPEAKER_CUE, Voice, compute_fingerprint, find_bundled_model, load_encoded_enrollment

type Features = dict[str, Feature]

_SEGMENT_STEPS = 1000
_ENROLLMENT_INPUT = "enrollment_values"


@dataclass(frozen=True)
class EncodedCue:
    """One cue of one sample.

    Attributes:
        inputs: The encoder's inputs, without a batch axis.
        features: With a batch size of 1. If there are `segments`, those of the first segment.
        keeps_channels: Whether the model needs all channels of the mixture.
    """

    inputs: dict[str, np.ndarray]
    features: Features
    keeps_channels: bool = False
    segments: SegmentEncoder | None = None

    @property
    def enrollment(self) -> np.ndarray | None:
        """The joined clips and spans of a speaker cue, at the model's rate."""
        return self.inputs.get(_ENROLLMENT_INPUT)

    @property
    def hop(self) -> float | None:
        """Samples per step of the inputs, or None if the cue is not time-aligned."""
        return next((feature.hop for feature in self.features.values() if feature.hop), None)


class EncodedCues(dict[str, EncodedCue]):
    """The cues of one sample, by the names of the model's cue encoders."""

    @property
    def keeps_channels(self) -> bool:
        return any(cue.keeps_channels for cue in self.values())

    def get_features(self, start: float = 0, end: float = 1) -> Features:
        """Return the features for the samples from `start` to `end` of the mixture."""
        features: Features = {}
        for cue in self.values():
            features |= cue.features if cue.segments is None else cue.segments.encode_range(start, end)
        return features


class CueEncoding:
    """Runs the processor and the cue encoders for one call or stream, during which the weights must not change."""

    def __init__(self, model: TSEForExtraction, processor: TSEProcessor) -> None:
        self.model, self.processor = model, processor
        self.preparers = {preparer.config.get_component_name(): preparer for preparer in processor.preparers}

    @cached_property
    def fingerprint(self) -> str | None:
        return compute_fingerprint(self.model)

    def encode_sample(self, sample: Sample, mixture: Audio | None) -> EncodedCues:
        """Encode every cue of `sample`. `mixture` is None for a stream."""
        cues = EncodedCues({name: self.encode_cue(name, sample, mixture) for name in self.preparers})
        self.check_features(cues, sample)
        return cues

    def check_features(self, cues: EncodedCues, sample: Sample) -> None:
        """Raise if `cues` are empty or incomplete, before any audio reaches the model."""
        features, specs = cues.get_features(), self.model.config.feature_specs
        if not any(specs[name].names_target for name in features):
            self.processor.raise_missing_cue(sample)
        self.model.check_cues(features, 1)

    def encode_cue(self, name: str, sample: Sample, mixture: Audio | None) -> EncodedCue:
        if name == SPEAKER_CUE and (voice := load_encoded_enrollment(sample.get("enrollment"))):
            if "enrollment_span" in sample:
                raise InputError("An encoded enrollment cannot be joined with `enrollment_span`. Give one of them.")
            inputs = filter_present_values({_ENROLLMENT_INPUT: voice.waveform})
            return EncodedCue(inputs, self._get_voice_features(voice))
        encoder = cast(CueEncoder, self.model.cues[name])
        arguments = filter_present_values(sample, (*self.preparers[name].arguments, "sampling_rate"))
        with restore_stored_files(arguments) as arguments, torch.no_grad():
            if mixture is not None:
                arguments |= encoder.resolve_arguments(arguments, mixture)
            inputs = self.processor.prepare_cue(name, arguments, mixture)
        keeps_channels = self.processor.keeps_channels(inputs)
        if not inputs or encoder.samples_per_step is None:
            return EncodedCue(inputs, self._encode(inputs), keeps_channels)
        segments = SegmentEncoder(self._encode, inputs, encoder.samples_per_step, self._get_context_steps(name))
        if mixture is None:
            return EncodedCue(inputs, segments.encode_range(0, math.inf), keeps_channels)
        return EncodedCue(inputs, segments.encode_range(0, 1), keeps_channels, segments)

    def enroll(self, sample: Sample, mixture: Audio | None) -> Voice:
        if self.fingerprint is None or not (cue := self.encode_cue(SPEAKER_CUE, sample, mixture)).features:
            raise InputError("`enroll` needs an `enrollment`, or a `mixture` and an `enrollment_span`.")
        return Voice({name: feature.values for name, feature in cue.features.items()}, self.fingerprint, cue.enrollment)

    def extend_cue(self, name: str, old: EncodedCue, new: EncodedCue, position: float, processed: int) -> EncodedCue:
        """Append `new` to the time-aligned cue `old` of a stream.

        Args:
            position: The number of samples pushed. `new` starts there if `old` has ended earlier.
            processed: The number of samples that the model has processed, whose steps are dropped.
        """
        hop, context_steps = cast(float, new.hop), self._get_context_steps(name)
        new_start, prefix_length = math.floor(position / hop), 0
        if old.features:
            old_end = max(round(feature.start / hop) + feature.values.shape[1] for feature in old.features.values())
            new_start = max(new_start, old_end)
            # The new features depend on the preceding inputs, which are zero within a gap.
            gap, inputs = min(new_start - old_end, context_steps), {}
            for key, steps in new.inputs.items():
                history = old.inputs[key][max(len(old.inputs[key]) + gap - context_steps, 0) :]
                inputs[key] = np.concatenate([history, np.zeros((gap, *steps.shape[1:]), steps.dtype), steps])
                prefix_length = len(history) + gap
            new = replace(new, inputs=inputs, features=self._encode(inputs))
        first_step = min(math.floor(processed / hop), new_start)
        features = {
            key: _splice_features(old.features.get(key), _slice_steps(feature, prefix_length), first_step, new_start)
            for key, feature in new.features.items()
        }
        return self.trim_inputs(name, replace(new, features=features))

    def trim_inputs(self, name: str, cue: EncodedCue) -> EncodedCue:
        """Keep a copy of only the inputs that later steps depend on: the caller may reuse its array."""
        step_count = self._get_context_steps(name)
        inputs = {key: np.array(steps[max(len(steps) - step_count, 0) :]) for key, steps in cue.inputs.items()}
        return replace(cue, inputs=inputs)

    @torch.no_grad()
    def _encode(self, inputs: Mapping[str, np.ndarray]) -> Features:
        return self.model.encode_cues(**self.processor.collate([inputs]).to(self.model.device))

    def _get_context_steps(self, name: str) -> int:
        return max(spec.memory for spec in self.preparers[name].config.feature_specs.values())

    def _get_voice_features(self, voice: Voice) -> Features:
        if voice.encoder != self.fingerprint:
            name = find_bundled_model(voice)
            origin = f", the bundled {name}: use {format_model_arguments(name)}" if name else ""
            raise InputError(
                f"The enrollment was encoded by another model{origin}. To use this model, enroll the clips again."
            )
        return {name: Feature(values.to(self.model.device)) for name, values in voice.features.items()}


class SegmentEncoder:
    """Encodes a time-aligned cue, such as lips, in constant memory. In time order, each segment is encoded once.

    Args:
        encode: Maps inputs to features with a batch size of 1.
        hop: Samples per step of `inputs`.
        context_steps: The steps on each side that a feature depends on.
    """

    def __init__(
        self,
        encode: Callable[[dict[str, np.ndarray]], Features],
        inputs: Mapping[str, np.ndarray],
        hop: float,
        context_steps: int,
    ) -> None:
        self._encode, self._inputs, self._hop, self._context_steps = encode, inputs, hop, context_steps
        self._step_count = max(map(len, inputs.values()))
        self._cache: dict[int, Features] = {}

    def encode_range(self, start: float, end: float) -> Features:
        """Return the features of the segments that cover the samples from `start` to `end`.

        Their position depends only on `start`, so that the features of a batch can be stacked.
        """
        first_step = max(math.floor(start / self._hop), 0) // _SEGMENT_STEPS * _SEGMENT_STEPS
        steps = range(first_step, math.ceil(min(end / self._hop, self._step_count)), _SEGMENT_STEPS)
        if not steps:
            # After the end of the cue: one masked step.
            return {
                name: Feature(
                    feature.values[:, :1], _get_mask(feature)[:, :1] & False, self._hop, first_step * self._hop
                )
                for segment in self._cache.values()
                for name, feature in segment.items()
            }
        self._cache = {step: self._cache.get(step) or self._encode_segment(step) for step in steps}
        features = {}
        for name in self._cache[first_step]:
            segments = [segment[name] for segment in self._cache.values()]
            values = torch.cat([segment.values for segment in segments], 1)
            mask = torch.cat([_get_mask(segment) for segment in segments], 1)
            features[name] = Feature(values, mask, self._hop, first_step * self._hop)
        return features

    def _encode_segment(self, first_step: int) -> Features:
        offset = min(self._context_steps, first_step)
        steps = slice(first_step - offset, first_step + _SEGMENT_STEPS + self._context_steps)
        features = self._encode({key: copy_and_release(array[steps]) for key, array in self._inputs.items()})
        return {name: _slice_steps(feature, offset, offset + _SEGMENT_STEPS) for name, feature in features.items()}


def _slice_steps(feature: Feature, start: int, end: int | None = None) -> Feature:
    return Feature(feature.values[:, start:end], _get_mask(feature)[:, start:end], feature.hop)


def _get_mask(feature: Feature) -> torch.Tensor:
    values = feature.values
    return values.new_ones(values.shape[:2], dtype=torch.bool) if feature.mask is None else feature.mask


def _splice_features(old: Feature | None, new: Feature, first_step: int, new_start: int) -> Feature:
    """Return the steps from `first_step` on, with `new` at step `new_start` and any gap before it masked."""
    hop = cast(float, new.hop)
    values = new.values.new_zeros(1, new_start - first_step + new.values.shape[1], new.values.shape[2])
    mask = torch.zeros(values.shape[:2], dtype=torch.bool, device=values.device)
    segments = [(new_start - first_step, new)]
    if old is not None:
        segments.append((0, _slice_steps(old, first_step - round(old.start / hop))))
    for offset, segment in segments:
        steps = slice(offset, offset + segment.values.shape[1])
        values[:, steps], mask[:, steps] = segment.values, _get_mask(segment)
    return Feature(values, mask, hop, first_step * hop)
