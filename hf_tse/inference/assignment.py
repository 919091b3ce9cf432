"""Chooses, frame by frame, between the intact mixture, the separator's estimate and silence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np
from scipy.ndimage import binary_dilation, convolve1d, distance_transform_edt
from scipy.signal import fftconvolve, firwin2

from ..media.audio import Audio
from ..media.spans import Span
from .analysis import (
    FRAME_LENGTH,
    FRAME_RATE,
    MIN_POWER,
    Analysis,
    Centroid,
    embed_clip,
    fill_gaps,
    is_bundled,
    split_into_windows,
)
from .diarization import Diarization, compute_margins, convert_to_mask, get_merge_similarity, reassign_windows
from .speaker_model import SAMPLING_RATE, SpeakerModel

# The gains of (mixture, estimate).
type Gains = tuple[float, float]

_MIXTURE, _ESTIMATE, _RESIDUAL, _SILENCE = (1.0, 0.0), (0.0, 1.0), (1.0, -1.0), (0.0, 0.0)

# Similarities are those of `Centroid`: about 1 for one voice in one session, and 0 for unrelated voices.
_ABSENT_SIMILARITY = 0.33
_PRESENT_SIMILARITY = 0.48
_BUNDLED_PRESENT_SIMILARITY = 0.7
_CERTAIN_SIMILARITY = 0.85
# Between an estimate and its residual.
_SEPARATED_SIMILARITY, _SAME_SOURCE_SIMILARITY = 0.7, 0.97
# Between the target and an estimate or its residual.
_ISOLATED_SIMILARITY = 0.65
_SPLIT_TARGET_SIMILARITY = 0.72
_RESIDUAL_MARGIN = 0.15
# A stranger who has no cluster is recognized only by a low score for the target.
_STRANGER_SCORE_RANGE = (0.4, 0.5)
_MIN_DOUBT_WIDTH = 0.1
_DOUBT_WIDTH_PER_VARIANCE = 3
_BUNDLED_DOUBT_WIDTH = 0.3
_BUNDLED_DISTINCT_SIMILARITY = 0.45
_RAMP_WIDTH = 0.05
_MIN_RELIABLE_FRAMES = 300
_UNRELIABLE_MARGIN = 0.15
_SILENCE_OFFSET = 0.05

_MAX_SHORT_SECONDS = 20
# More matching clusters suggest that the target is overlapped by several speakers in turn.
_MAX_TARGET_CLUSTERS = 2
_NEGLIGIBLE_ENERGY = 0.03
_ARTIFACT_ENERGY = 0.08
_REQUIRED_CONFIRMATIONS = 6
_CONTRADICTION_PENALTY = 4
_MIN_TRUSTED_FRAMES = 40
_MIN_VERIFIED_FRAMES = 100
_MIN_ABSENT_FRAMES = 150
_MAX_VERIFIED_FRAMES = 300
_FADE_FRAMES = 3
_SPAN_PADDING_FRAMES = 10
_MAX_SPAN_PAUSE_FRAMES = 25
_MIN_SPAN_FRAMES = 8
_ACTIVE_ENERGY = 0.1

_BAND_LOSS_DB = 25
_BAND_EDGE_DB = 10
# 500 Hz to 3 kHz, which every channel passes.
_REFERENCE_BINS = slice(10, 60)
_FILTER_TAPS = 321


class Presence(Enum):
    """The evidence from the mixture's embeddings that the target speaks in a cluster."""

    PRESENT = "present"
    ABSENT = "absent"
    UNKNOWN = "unknown"


_DEFAULT_GAINS = {Presence.PRESENT: _MIXTURE, Presence.ABSENT: _SILENCE, Presence.UNKNOWN: _ESTIMATE}


@dataclass(eq=False)
class Verifier:
    """Checks the decision for one cluster against the separator, since the embedding of overlap shows only one voice.

    Attributes:
        target: The target's centroid.
        is_trusted: Whether `presence` comes from a comparison with the recording's other speakers. It then takes
            clear evidence to override it, and verification ends after several confirmations.
    """

    speaker_model: SpeakerModel
    target: Centroid
    presence: Presence
    is_trusted: bool
    confirmation_count: int = 0

    @property
    def is_finished(self) -> bool:
        return self.is_trusted and self.confirmation_count >= _REQUIRED_CONFIRMATIONS

    def verify_speech(self, mixture: np.ndarray, estimate: np.ndarray) -> Gains:
        """Return the gains for 16 kHz speech of the cluster, from the voices in `estimate` and in the residual."""
        gains = self._select_gains(mixture, estimate)
        self.confirmation_count += 1 if gains == _DEFAULT_GAINS[self.presence] else -_CONTRADICTION_PENALTY
        return gains

    def _select_gains(self, mixture: np.ndarray, estimate: np.ndarray) -> Gains:
        default, residual = _DEFAULT_GAINS[self.presence], mixture - estimate
        kept, removed = (_compute_energy(signal) / _compute_energy(mixture) for signal in (estimate, residual))
        if min(kept, removed) < _NEGLIGIBLE_ENERGY:
            return default
        centroids = [embed_clip(self.speaker_model, signal) for signal in (estimate, residual)]
        estimate_score, residual_score = map(self.target.compute_similarity, centroids)
        similarity = Centroid.compute_similarity(*centroids)
        if self.is_trusted:
            is_target_isolated = estimate_score > _ISOLATED_SIMILARITY and residual_score < _PRESENT_SIMILARITY
            return _ESTIMATE if similarity < _SEPARATED_SIMILARITY and is_target_isolated else default
        # If both outputs have the same voice, the separator has split one source, or has failed to split two.
        is_artifact = self.presence is Presence.PRESENT and removed < _ARTIFACT_ENERGY
        if similarity > (_SEPARATED_SIMILARITY if is_artifact else _SAME_SOURCE_SIMILARITY):
            return default
        if is_bundled(self.speaker_model):
            return _ESTIMATE
        if self.presence is Presence.ABSENT and max(estimate_score, residual_score) < _ABSENT_SIMILARITY:
            return _SILENCE
        if self.presence is Presence.PRESENT and min(estimate_score, residual_score) > _SPLIT_TARGET_SIMILARITY:
            return _MIXTURE
        return _RESIDUAL if residual_score > max(estimate_score + _RESIDUAL_MARGIN, _PRESENT_SIMILARITY) else _ESTIMATE


@dataclass(eq=False)
class Assignment:
    """The decisions for one target in one recording.

    Attributes:
        gains: The (frames, 2) gains of the mixture and of the estimate, before verification and fades.
        enrollment_spans: The target's own speech, to enroll the separator from. Empty if none is certain.
        groups: For each frame, the index in `verifiers` that may override its gains, or -1.
    """

    diarization: Diarization
    gains: np.ndarray
    enrollment_spans: list[Span]
    groups: np.ndarray
    verifiers: Sequence[Verifier] = ()

    def __post_init__(self) -> None:
        self._is_active = self.gains[:, 0] > 0.5

    @property
    def target_spans(self) -> list[Span]:
        """The times at which the output contains speech. They are final once `apply` has received every chunk."""
        is_speech = self.diarization.analysis.is_speech
        is_active = fill_gaps(self._is_active & is_speech, _MAX_SPAN_PAUSE_FRAMES)
        spans = self.diarization.convert_to_spans(is_active)
        return [(start, end) for start, end in spans if round((end - start) * FRAME_RATE) >= _MIN_SPAN_FRAMES]

    def needs_separator(self, start: float, end: float) -> bool:
        """Return whether the output from `start` to `end` seconds depends on the estimate."""
        frames = self._get_frames(start, end)
        return bool(self.gains[frames, 1].any() or self._list_open_groups(frames))

    def apply(
        self,
        mixture: np.ndarray,
        estimate: np.ndarray | None,
        start: float,
        sampling_rate: int = SAMPLING_RATE,
        fits_gain: bool = False,
    ) -> np.ndarray:
        """Return the output for one chunk.

        Args:
            mixture, estimate: (samples,). `estimate` may be None if `needs_separator` is False for the chunk.
            start: The position of the chunk in seconds.
            fits_gain: Whether the level of `estimate` is arbitrary, and has to be fitted to `mixture`.
        """
        frames = self._get_frames(start, start + len(mixture) / sampling_rate)
        gains = self.gains[frames].copy()
        positions = (start + np.arange(len(mixture)) / sampling_rate) * FRAME_RATE - frames.start
        indices = positions.astype(int).clip(0, len(gains) - 1)
        if estimate is None:
            estimate = np.zeros_like(mixture)
        elif fits_gain:
            estimate = estimate * _fit_gain(mixture, estimate, indices)
        groups, is_speech = self.groups[frames], self.diarization.analysis.is_speech[frames]
        for group in self._list_open_groups(frames):
            is_selected = (groups == group) & is_speech
            if is_selected.sum() >= (_MIN_TRUSTED_FRAMES if self.verifiers[group].is_trusted else _MIN_VERIFIED_FRAMES):
                samples = (is_selected & (is_selected.cumsum() <= _MAX_VERIFIED_FRAMES))[indices]
                signals = Audio(np.stack([mixture[samples], estimate[samples]]), sampling_rate).resample(SAMPLING_RATE)
                gains[groups == group] = self.verifiers[group].verify_speech(*signals.samples)
        # Sums of integer weights keep gains of 0 and 1 exact.
        gains = convolve1d(gains.astype(np.float64), np.ones(_FADE_FRAMES), 0, mode="nearest") / _FADE_FRAMES
        mixture_gain, estimate_gain = (np.interp(positions, np.arange(len(gains)) + 0.5, gain) for gain in gains.T)
        output = (mixture_gain * mixture + estimate_gain * estimate).astype(np.float32)
        self._record_activity(frames.start, indices, mixture, output)
        return output

    def _list_open_groups(self, frames: slice) -> list[int]:
        return [
            group for group in np.unique(self.groups[frames]) if group >= 0 and not self.verifiers[group].is_finished
        ]

    def _get_frames(self, start: float, end: float) -> slice:
        """Include the frames that the fades depend on."""
        first = min(max(int(start * FRAME_RATE) - _FADE_FRAMES, 0), len(self.gains) - 1)
        return slice(first, int(end * FRAME_RATE) + _FADE_FRAMES + 1)

    def _record_activity(self, first: int, indices: np.ndarray, mixture: np.ndarray, output: np.ndarray) -> None:
        if len(indices):
            kept, total = (
                convolve1d(np.bincount(indices - indices[0], np.square(signal, dtype=np.float64)), np.ones(9))
                for signal in (output, mixture)
            )
            self._is_active[first + indices[0] : first + indices[-1] + 1] = kept > _ACTIVE_ENERGY * total


def _compute_energy(signal: np.ndarray) -> float:
    return float(np.square(signal, dtype=np.float64).sum()) + MIN_POWER


def _fit_gain(mixture: np.ndarray, estimate: np.ndarray, indices: np.ndarray) -> float:
    """Return the least-squares gain. Frames are weighted by the estimate's power, so that leakage does not raise it."""
    values = estimate.astype(np.float64)
    weighted = np.bincount(indices, values**2)[indices] * values
    return float(weighted @ mixture / denominator) if (denominator := weighted @ values) > 0 else 1.0


def assign_speaker(diarization: Diarization, name: str) -> Assignment:
    """Select the speaker `name` of `diarization`."""
    index = diarization.indices_by_name[name]
    if diarization.given_spans is not None:
        return _assign_given_spans(diarization, index)
    return _assign_clusters(diarization, [index], diarization.centroids[index])


def assign_enrollment(diarization: Diarization, waveform: np.ndarray, spans: Sequence[Span] = ()) -> Assignment:
    """Select the speaker of an enrollment.

    Args:
        waveform: The mono enrollment at 16 kHz.
        spans: The parts of the recording that it was taken from, if any.
    """
    assignment = _find_enrolled_speaker(diarization, waveform, spans)
    if is_bundled(diarization.analysis.speaker_model) and diarization.given_spans is None:
        # The given enrollment is more certainly the target's than a bundled encoder's cluster is.
        return replace(assignment, enrollment_spans=[])
    return assignment


def _find_enrolled_speaker(diarization: Diarization, waveform: np.ndarray, spans: Sequence[Span]) -> Assignment:
    analysis, frame_count = diarization.analysis, len(diarization.analysis.levels)
    in_spans = convert_to_mask(spans, frame_count)
    if diarization.given_spans is not None:
        return _assign_given_spans(diarization, _match_given_speaker(diarization, waveform, in_spans))
    if not diarization.cluster_count:
        return _assign_uniformly(diarization, _ESTIMATE)
    is_enrolled = diarization.windows.compute_coverage(in_spans) >= 0.5
    if is_enrolled.any():
        return _assign_enrolled_windows(diarization, is_enrolled)
    target = _embed_enrollment(diarization, waveform)
    scores = np.array([target.compute_similarity(centroid) for centroid in diarization.centroids])
    best = int(scores.argmax())
    # A cluster matches if the enrollment is about as near to it as to the best one.
    is_match = scores >= scores[best] * (1 + diarization.similarities[best].clip(max=1)) / 2
    is_match[best] = True
    is_distinct = not is_match.all() and is_match.sum() <= _MAX_TARGET_CLUSTERS
    present_similarity = _BUNDLED_PRESENT_SIMILARITY if is_bundled(analysis.speaker_model) else _PRESENT_SIMILARITY
    min_score = present_similarity if is_distinct else _CERTAIN_SIMILARITY
    if analysis.audio.seconds > _MAX_SHORT_SECONDS and scores[best] >= min_score:
        return _assign_clusters(diarization, np.flatnonzero(is_match).tolist(), diarization.centroids[best])
    # The target may be absent or overlapped throughout, so none of the recording's speech can stand for it.
    groups = _find_frame_clusters(diarization)
    if is_bundled(analysis.speaker_model) and analysis.audio.seconds <= _MAX_SHORT_SECONDS:
        # Its clusters of a few windows are unreliable, so the recording is judged as a whole.
        scores = np.array([target.compute_similarity(diarization.windows.compute_centroid())])
        groups, is_match = np.zeros_like(groups), np.array([diarization.cluster_count == 1])
    frame_counts = np.bincount(groups, analysis.is_speech, len(scores))
    verifiers = []
    for score, matches, speech_frames in zip(scores, is_match, frame_counts, strict=True):
        presence = Presence.UNKNOWN
        if matches and score >= present_similarity:
            presence = Presence.PRESENT
        elif score < _ABSENT_SIMILARITY and speech_frames >= _MIN_ABSENT_FRAMES:
            presence = Presence.ABSENT
        verifiers.append(Verifier(analysis.speaker_model, target, presence, is_trusted=False))
    return Assignment(diarization, np.full((frame_count, 2), _ESTIMATE, np.float32), [], groups, verifiers)


def _embed_enrollment(diarization: Diarization, waveform: np.ndarray) -> Centroid:
    waveform, model = match_bandwidth(waveform, diarization), diarization.analysis.speaker_model
    is_speech = Analysis.from_audio(Audio(waveform[None], SAMPLING_RATE), model).is_speech
    return embed_clip(model, waveform[is_speech.repeat(FRAME_LENGTH)[: len(waveform)]] if is_speech.any() else waveform)


def _assign_enrolled_windows(diarization: Diarization, is_enrolled: np.ndarray) -> Assignment:
    """The windows of an enrollment span start a cluster, unless they resemble the rest of the one that they are in."""
    windows, labels = diarization.windows, diarization.labels
    index = int(np.bincount(labels[is_enrolled], windows.lengths[is_enrolled]).argmax())
    rest, enrolled = windows[(labels == index) & ~is_enrolled], windows[is_enrolled].compute_centroid()
    if len(rest) and enrolled.compute_similarity(rest.compute_centroid()) < get_merge_similarity(diarization.analysis):
        labels = np.unique(np.where(is_enrolled, -1, labels), return_inverse=True)[1]
        diarization, index = (
            Diarization(diarization.analysis, windows, reassign_windows(windows, labels, is_enrolled)),
            0,
        )
    return _assign_clusters(diarization, [index], diarization.centroids[index])


def _assign_clusters(diarization: Diarization, indices: list[int], target: Centroid) -> Assignment:
    """Decide each frame by its margin between the clusters `indices`, which are the target, and the others."""
    scores, similarities, labels = diarization.scores, diarization.similarities, diarization.labels
    margins = compute_margins(scores, similarities, indices) - 0.5
    # The noisier the margins of this recording are, the more is left to the separator.
    window_margins = compute_margins(diarization.window_scores, similarities, indices)
    variance = np.average((window_margins.clip(0, 1) - np.isin(labels, indices)) ** 2, 0, diarization.windows.weights)
    width = max(_MIN_DOUBT_WIDTH, _DOUBT_WIDTH_PER_VARIANCE * variance)
    target_scores, (low, high) = scores[:, indices].max(1), _STRANGER_SCORE_RANGE
    mixture_gain = _compute_ramp(np.minimum(margins - width, target_scores - high))
    total_gain = _compute_ramp(margins + width - _SILENCE_OFFSET)
    if is_bundled(diarization.analysis.speaker_model):
        # Its clusters often join or split speakers, so it silences only clear cases and never bypasses the separator.
        mixture_gain, total_gain = 0 * mixture_gain, _compute_ramp(margins + max(width, _BUNDLED_DOUBT_WIDTH))
    elif len(indices) < diarization.cluster_count:
        total_gain = np.minimum(total_gain, _compute_ramp(target_scores - low))
    nearest = _find_nearest_speech(diarization.analysis.is_speech)
    gains = np.stack([mixture_gain, total_gain - mixture_gain], 1)[nearest]
    clusters = _find_frame_clusters(diarization)
    is_small = diarization.windows.lengths[np.isin(labels, indices)].sum() < _MIN_RELIABLE_FRAMES
    if is_small or is_bundled(diarization.analysis.speaker_model):
        # With little speech or a weak encoder, a similar cluster may be the rest of the target's.
        min_similarity = get_merge_similarity(diarization.analysis) - _UNRELIABLE_MARGIN
        min_similarity = (
            _BUNDLED_DISTINCT_SIMILARITY if is_bundled(diarization.analysis.speaker_model) else min_similarity
        )
        gains[(similarities[indices].max(0) > min_similarity)[clusters] & ~gains.any(1)] = _ESTIMATE
    is_certain = np.where(np.isin(clusters, indices), gains[:, 0] == 1, ~gains.any(1))
    verifiers = [
        Verifier(
            diarization.analysis.speaker_model, target, Presence.PRESENT if index in indices else Presence.ABSENT, True
        )
        for index in range(diarization.cluster_count)
    ]
    has_speech = diarization.activity[indices].any()
    spans = diarization.select_clean_spans(indices) if has_speech else []
    return Assignment(diarization, gains, spans, np.where(is_certain, clusters, -1), verifiers)


def _compute_ramp(values: np.ndarray) -> np.ndarray:
    return (0.5 + values / _RAMP_WIDTH).clip(0, 1).astype(np.float32)


def _find_nearest_speech(is_speech: np.ndarray) -> np.ndarray:
    """Return the index of the nearest speech frame, whose decision a pause inherits."""
    return distance_transform_edt(~is_speech, return_distances=False, return_indices=True)[0]


def _find_frame_clusters(diarization: Diarization) -> np.ndarray:
    return diarization.activity.argmax(0).astype(np.int16)[_find_nearest_speech(diarization.analysis.is_speech)]


def _assign_uniformly(diarization: Diarization, gains: Gains) -> Assignment:
    frame_count = len(diarization.analysis.levels)
    return Assignment(diarization, np.full((frame_count, 2), gains, np.float32), [], np.full(frame_count, -1, np.int16))


def _assign_given_spans(diarization: Diarization, index: int | None) -> Assignment:
    """Use the separator only in overlap. Turns are padded where nobody else speaks, since labels cut word edges."""
    assignment = _assign_uniformly(diarization, _SILENCE)
    if index is None:
        return assignment
    is_own, is_other = diarization.activity[index], np.delete(diarization.activity, index, 0).any(0)
    assignment.gains[binary_dilation(is_own, iterations=_SPAN_PADDING_FRAMES, mask=~is_other) & ~is_other] = _MIXTURE
    assignment.gains[is_own & is_other] = _ESTIMATE
    return Assignment(diarization, assignment.gains, diarization.select_clean_spans([index]), assignment.groups)


def _match_given_speaker(diarization: Diarization, waveform: np.ndarray, in_spans: np.ndarray) -> int | None:
    """Return the speaker who talks most in the enrollment's spans, or else who sounds most like `waveform`."""
    if (overlaps := (diarization.activity & in_spans).sum(1)).any():
        return int(overlaps.argmax())
    target, analysis, scores = _embed_enrollment(diarization, waveform), diarization.analysis, []
    for index in range(len(overlaps)):
        mask = convert_to_mask(diarization.select_clean_spans([index]), len(in_spans))
        scores.append(target.compute_similarity(analysis.embed_windows(split_into_windows(mask)).compute_centroid()))
    return int(np.argmax(scores)) if max(scores, default=0) >= _ABSENT_SIMILARITY else None


def match_bandwidth(waveform: np.ndarray, diarization: Diarization) -> np.ndarray:
    """Remove the bands that the recording lacks from a 16 kHz enrollment, or else return `waveform` itself."""
    analysis = diarization.analysis
    spectrum = Analysis.from_audio(Audio(waveform[None], SAMPLING_RATE), analysis.speaker_model).spectrum
    response = 10 * np.log10((analysis.spectrum + MIN_POWER) / (spectrum + MIN_POWER))
    response -= np.median(response[_REFERENCE_BINS])
    # Voices differ too, so only a large loss in most of the upper octave is attributed to the channel.
    if not analysis.is_speech.any() or np.median(response[len(response) // 2 :]) > -_BAND_LOSS_DB:
        return waveform
    # The gain only falls beyond the band edges, since the enrollment itself may lack the outermost bins.
    low, high = _REFERENCE_BINS.start, _REFERENCE_BINS.stop
    response[low:high] = 0
    response[:low] = np.minimum.accumulate(response[:low][::-1])[::-1]
    response[high:] = np.minimum.accumulate(response[high:])
    response[response > -_BAND_EDGE_DB] = 0
    taps = firwin2(_FILTER_TAPS, np.linspace(0, 1, len(response)), 10 ** (response.clip(max=0) / 20), window="blackman")
    return fftconvolve(waveform, taps, "same").astype(np.float32)
