"""Finds the target among the speakers of a recording, and chooses the enrollment that the separator receives."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from numbers import Integral
from typing import Any

import numpy as np

from ..cues.speaker.processing import MIN_ENROLLMENT_SECONDS
from ..errors import InputError
from ..media.audio import Audio
from ..media.rttm import read_rttm
from ..media.sources import get_path
from ..media.spans import Span, parse_spans
from ..processing_tse import Sample, TSEProcessor
from ..utils.progress import create_audio_progress_bar
from .assignment import Assignment, assign_enrollment, assign_speaker, match_bandwidth
from .chunking import get_streaming_error
from .cue_encoding import CueEncoding, EncodedCues
from .diarization import Diarization, diarize
from .enrollment import SPEAKER_CUE, SpeakerLabel
from .options import Options
from .results import Speaker
from .speaker_model import SAMPLING_RATE, SpeakerModel

_ENROLLMENT_ARGUMENTS = ("enrollment", "enrollment_span")
# Diarization systems pad the audio to a whole number of frames or windows.
_RTTM_TOLERANCE_SECONDS = 1


class TargetResolver:
    """Analyzes each recording of one call once, for all of its targets.

    Args:
        get_speaker_model: Is called only if a sample needs the speaker model, which may have to be downloaded.
    """

    def __init__(self, options: Options, get_speaker_model: Callable[[], SpeakerModel]) -> None:
        self._options, self.get_speaker_model = options, get_speaker_model
        # The targets of a recording are consecutive. A cached method would be a reference cycle that keeps the audio.
        self._diarize_once = lru_cache(1)(partial(_diarize_recording, options, get_speaker_model))

    def needs_analysis(self, encoding: CueEncoding, sample: Sample) -> bool:
        """Return whether the result for `sample` can depend on the speaker model."""
        options, names = self._options, sample.keys() & encoding.processor.target_arguments
        if isinstance(sample.get("enrollment"), SpeakerLabel):
            return True
        if names.isdisjoint(_ENROLLMENT_ARGUMENTS) or options.assign is False:
            return False
        if options.requests_assignment:
            return True
        # Another cue may identify the target better than the voice does, and a causal model must equal its stream.
        return names.issubset(_ENROLLMENT_ARGUMENTS) and get_streaming_error(encoding.model.config) is not None

    def resolve(self, encoding: CueEncoding, sample: Sample, recording: Audio) -> tuple[EncodedCues, Assignment | None]:
        """Return the separator's cues and the assignment, if any. `recording` has all channels."""
        mixture = recording.select_channel(sample.get("channel"))
        if isinstance(label := sample.get("enrollment"), SpeakerLabel):
            diarization = self.diarize(sample, recording)
            name = _find_name(label, list(diarization.spans_by_name))
            assignment = assign_speaker(diarization, name)
            clips = _crop_enrollment(mixture, assignment.enrollment_spans or diarization.spans_by_name[name])
            cues = encoding.encode_sample({**sample, "enrollment": clips}, mixture)
            return cues, None if self._options.assign is False else assignment
        cues = encoding.encode_sample(sample, mixture)
        # An array separates speakers by their positions, which assignment does not use.
        if cues.keeps_channels and mixture.channels > 1 and not self._options.requests_assignment:
            return cues, None
        # An enrollment file of format version 1 has no audio.
        if not self.needs_analysis(encoding, sample) or (waveform := cues[SPEAKER_CUE].enrollment) is None:
            return cues, None
        waveform = Audio(waveform[None], encoding.processor.sampling_rate).resample(SAMPLING_RATE).samples[0]
        spans = parse_spans(sample.get("enrollment_span", ()), "`enrollment_span`", mixture.seconds)
        diarization = self.diarize(sample, recording)
        assignment = assign_enrollment(diarization, waveform, spans)
        clips = _crop_enrollment(mixture, assignment.enrollment_spans)
        if not clips and (matched := match_bandwidth(waveform, diarization)) is not waveform:
            clips = [Audio(np.asarray(matched, np.float32)[None], SAMPLING_RATE)]
        # If these clips are silent, the given enrollment remains.
        with suppress(InputError):
            if clips:
                cues[SPEAKER_CUE] = encoding.encode_cue(SPEAKER_CUE, {"enrollment": clips}, None)
        return cues, assignment

    def find_speakers(self, encoding: CueEncoding, sample: Sample, recording: Audio) -> list[Speaker]:
        diarization, mixture = self.diarize(sample, recording), recording.select_channel(sample.get("channel"))
        spans_by_name = {name: diarization.select_enrollment_spans(name) for name in diarization.spans_by_name}
        clips, speakers = _crop_in_time_order(mixture, spans_by_name.values()), []
        for name, spans in diarization.spans_by_name.items():
            try:
                enrollment = encoding.enroll({"enrollment": [clips[span] for span in spans_by_name[name]]}, None)
            except InputError:
                enrollment = None
            speakers.append(Speaker(name, list(spans), enrollment, self.get_speaker_model().name))
        return speakers

    def diarize(self, sample: Sample, recording: Audio) -> Diarization:
        path = get_path(sample.get("mixture"))
        return self._diarize_once(recording, sample.get("channel"), path.name if path else None)


def _diarize_recording(
    options: Options,
    get_speaker_model: Callable[[], SpeakerModel],
    recording: Audio,
    channel: int | None,
    name: str | None,
) -> Diarization:
    mixture = recording.select_channel(channel)
    spans_by_name = None if options.rttm is None else _read_turns(options.rttm, name, mixture.seconds)
    speaker_model = get_speaker_model()
    with create_audio_progress_bar(options.progress, "Analyzing", mixture.seconds) as bar:
        return diarize(mixture, speaker_model, options.num_speakers, spans_by_name, bar.update)


def _read_turns(path: Any, recording_name: str | None, seconds: float) -> dict[str, list[Span]]:
    spans_by_name = {}
    for name, spans in read_rttm(path, recording_name).items():
        if (last_start := spans[-1][0]) > seconds + _RTTM_TOLERANCE_SECONDS:
            raise InputError(
                f"`rttm` has a turn of {name!r} at {last_start:g} s, outside the recording, which lasts {seconds:g} s."
            )
        if clipped := [(start, min(end, seconds)) for start, end in spans if start < seconds]:
            spans_by_name[name] = clipped
    return spans_by_name


def _crop_enrollment(mixture: Audio, spans: Sequence[Span]) -> list[Audio]:
    """Return the mono audio of `spans`, with their surroundings if they are too short to be encoded."""
    margin = MIN_ENROLLMENT_SECONDS * (sum(end - start for start, end in spans) < 2 * MIN_ENROLLMENT_SECONDS)
    return [mixture.crop(max(start - margin, 0), end + margin).to_mono(mixture) for start, end in spans]


def _crop_in_time_order(mixture: Audio, span_lists: Iterable[Iterable[Span]]) -> dict[Span, Audio]:
    """A long file is decoded only once for crops in time order."""
    return {span: mixture.crop(*span).to_mono(mixture) for span in sorted({s for spans in span_lists for s in spans})}


def _find_name(label: SpeakerLabel, names: list[str]) -> str:
    if label.value in names:
        return str(label.value)
    if str(label.value).isdecimal() and 1 <= int(label.value) <= len(names):
        return names[int(label.value) - 1]
    found = f"Found {len(names)}, counted from 1: {', '.join(names)}" if names else "No speech was found"
    raise InputError(f"The recording has no speaker {label.value!r}. {found}.")


def check_speaker_support(processor: TSEProcessor) -> None:
    if "enrollment" not in processor.cue_arguments:
        raise InputError("Selecting a speaker of the recording needs a model that takes an `enrollment`.")


def convert_speaker_argument(sample: Mapping[str, Any], processor: TSEProcessor) -> dict[str, Any]:
    """Turn `speaker` into an `enrollment`, so that it overrides, and is overridden by, the other forms of that cue."""
    sample = dict(sample)
    if (speaker := sample.pop("speaker", None)) is None:
        return sample
    check_speaker_support(processor)
    if any(sample.get(name) is not None for name in _ENROLLMENT_ARGUMENTS):
        raise InputError("Give either `speaker` or an enrollment, not both.")
    if not isinstance(speaker, str) and (not isinstance(speaker, Integral) or isinstance(speaker, bool) or speaker < 1):
        raise InputError(f"`speaker` must be a speaker's name, or a number counted from 1. Got {speaker!r}.")
    return sample | {"enrollment": SpeakerLabel(speaker if isinstance(speaker, str) else int(speaker))}
