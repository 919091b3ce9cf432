"""Converts enrollment clips and spans to one waveform at the model's rate, with energy-based pause removal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np

from ...errors import InputError
from ...media.audio import Audio, open_audio, to_samples
from ...media.dc_offset import remove_dc_offset
from ...media.samples import is_clip_list
from ...media.sources import format_source_name
from ...media.spans import parse_spans
from ..base import CuePreparer

MIN_ENROLLMENT_SECONDS = 0.25
MAX_ENROLLMENT_SECONDS = 30
_MAX_UNTRIMMED_SECONDS = 5
_FRAME_SECONDS = 0.25
_FRAMES_PER_READ = 40
# A pause is this far below the quietest of the loudest frames. A single click does not fill that many frames.
_PAUSE_DB = 25
_NUM_LOUDEST_FRAMES = 4
_FADE_SECONDS = 0.005
# Two steps of 16-bit audio, so that dither counts as silence.
_MAX_SILENT_PEAK_TO_PEAK = 2 / 2**15


@dataclass(frozen=True)
class _Clip:
    """The range of `audio` from `start` to `end` seconds. `label` names it in errors."""

    audio: Audio
    start: float
    end: float
    label: str

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def read_frames(self, first: int = 0, count: float = np.inf) -> Audio:
        start = self.start + first * _FRAME_SECONDS
        return self.audio.crop(start, min(start + count * _FRAME_SECONDS, self.end)).to_mono()

    def detect_speech_frames(self) -> np.ndarray:
        """Return the indices of the frames that are not pauses. Raise `InputError` if the clip is silent."""
        powers: list[float] = []
        peak_to_peak, frame_length = 0.0, to_samples(_FRAME_SECONDS, self.audio.sampling_rate)
        for first in range(0, int(np.ceil(self.seconds / _FRAME_SECONDS)), _FRAMES_PER_READ):
            if len(samples := self.read_frames(first, _FRAMES_PER_READ).samples[0]):
                starts = range(0, len(samples), frame_length)[:_FRAMES_PER_READ]
                powers += [samples[start : start + frame_length].var() for start in starts]
                peak_to_peak = max(peak_to_peak, np.ptp(samples))
        if peak_to_peak <= _MAX_SILENT_PEAK_TO_PEAK:
            raise InputError(f"{self.label} is silent. Give a clip in which the target speaks.")
        speech_power = min(sorted(powers)[-_NUM_LOUDEST_FRAMES:])
        return np.flatnonzero(np.array(powers) > speech_power * 10 ** (-_PAUSE_DB / 10))


class EnrollmentPreparer(CuePreparer):
    """Concatenates all clips and spans. They are only trimmed if they are very long or mostly pauses."""

    arguments = ("enrollment", "enrollment_span")

    def __call__(self, given: Mapping[str, Any], mixture: Audio | None) -> dict[str, np.ndarray]:
        clips = _open_clips(given) + _open_spans(given, mixture)
        if not clips:
            return {}
        _check_duration(sum(clip.seconds for clip in clips))
        segments = _select_speech(clips)
        _check_duration(sum(segment.seconds for segment in segments))
        waveforms = [segment.resample(self.config.sampling_rate).samples[0] for segment in segments]
        return {"enrollment_values": np.concatenate(waveforms)}


def _check_duration(seconds: float) -> None:
    if round(seconds, 3) < MIN_ENROLLMENT_SECONDS:
        raise InputError(
            f"The enrollment is too short: {seconds:.2f} s. Give at least {MIN_ENROLLMENT_SECONDS} s of the "
            "target's voice; 5 s or more works best."
        )


def _open_clips(arguments: Mapping[str, Any]) -> list[_Clip]:
    sources, clips = arguments.get("enrollment", []), []
    for source in sources if is_clip_list(sources) else [sources]:
        if source is not None:
            audio = open_audio(source, "enrollment", arguments.get("sampling_rate"))
            clips.append(_Clip(audio, 0, audio.seconds, format_source_name(source, "enrollment")))
    return clips


def _open_spans(arguments: Mapping[str, Any], mixture: Audio | None) -> list[_Clip]:
    if "enrollment_span" not in arguments:
        return []
    if mixture is None:
        raise InputError("`enrollment_span` is a part of a whole `mixture`, and there is none. Give `enrollment`.")
    spans = parse_spans(arguments["enrollment_span"], "`enrollment_span`", mixture.seconds)
    return [_Clip(mixture, start, end, f"The enrollment from {start:g} to {end:g} s") for start, end in spans]


def _select_speech(clips: Sequence[_Clip]) -> list[Audio]:
    """Return mono segments: the entire clips if they are short enough, or else the first speech frames of each."""
    speech_frames = [clip.detect_speech_frames() for clip in clips]
    seconds = sum(clip.seconds for clip in clips)
    is_mostly_speech = sum(map(len, speech_frames)) * _FRAME_SECONDS >= seconds / 2
    if seconds <= _MAX_UNTRIMMED_SECONDS or (seconds <= MAX_ENROLLMENT_SECONDS and is_mostly_speech):
        return [_remove_offset(clip.read_frames()) for clip in clips]
    # Round-robin over the clips, so that each contributes equally.
    order = chain.from_iterable(zip_longest(*([index] * len(frames) for index, frames in enumerate(speech_frames))))
    max_frames = round(MAX_ENROLLMENT_SECONDS / _FRAME_SECONDS)
    selected = list(islice((index for index in order if index is not None), max_frames))
    segments = []
    for index, (clip, frames) in enumerate(zip(clips, speech_frames, strict=True)):
        frames = frames[: selected.count(index)]
        runs = np.split(frames, np.flatnonzero(np.diff(frames) > 1) + 1)
        segments += [_fade_edges(_remove_offset(clip.read_frames(run[0], len(run)))) for run in runs if len(run)]
    return segments


def _remove_offset(segment: Audio) -> Audio:
    return Audio(remove_dc_offset(segment.samples, segment.sampling_rate), segment.sampling_rate)


def _fade_edges(segment: Audio) -> Audio:
    distance = np.minimum(np.arange(segment.length), np.arange(segment.length)[::-1])
    gain = (distance / (_FADE_SECONDS * segment.sampling_rate)).clip(max=1).astype(np.float32)
    return Audio(segment.samples * gain, segment.sampling_rate)
