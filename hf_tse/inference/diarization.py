"""Decides who speaks when: clusters coarse window embeddings, and embeds finely where the speaker may change."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from numbers import Integral

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.ndimage import binary_dilation, median_filter

from ..errors import InputError
from ..media.audio import Audio
from ..media.spans import Span
from .analysis import (
    FRAME_RATE,
    Analysis,
    Centroid,
    ProgressCallback,
    Windows,
    fill_gaps,
    find_runs,
    is_bundled,
    split_into_windows,
)
from .speaker_model import SpeakerModel

_FINE_WINDOW_FRAMES = 40
_FINE_HOP_FRAMES = 15
_COARSE_WEIGHT = 0.3
# A window of this length has as much noise as speaker information in its embedding.
_HALF_RELIABILITY_FRAMES = 60
# Coarse windows with a lower margin (see `compute_margins`) are refined.
_MIN_CERTAIN_MARGIN = 0.75
_MIN_CERTAIN_SCORE = 0.7
_MIN_TURN_FRAMES = 11
_MAX_TURN_PAUSE_FRAMES = 25
_CHANGE_GUARD_FRAMES = 10
_MAX_ENROLLMENT_FRAMES = 1000

_MIN_CLUSTERED_FRAMES = 35
_MAX_CLUSTERED_WINDOWS = 2000
_MAX_INITIAL_CLUSTERS = 64
_MIN_SPEAKER_FRAMES = 120
_MIN_SPEAKER_WINDOWS = 3
_REASSIGNMENT_ITERATIONS = 4
# Two clusters are one speaker if their similarity exceeds `get_merge_similarity`, which is lowered by this much for
# each standard deviation that their separation lacks.
_WIDEBAND_MERGE_SIMILARITY, _NARROWBAND_MERGE_SIMILARITY = 0.53, 0.78
_BUNDLED_MERGE_SIMILARITY = 0.66
_CLEAR_SEPARATION, _MERGE_SLOPE = 4.5, 0.06
_MIN_DISTANCE = 0.1
_COARSE_PROGRESS_FRACTION = 0.5


@dataclass(eq=False)
class Diarization:
    """The speakers of a recording. Arrays are indexed by cluster; `indices_by_name` maps names to clusters.

    Attributes:
        windows: Disjoint windows that cover the speech, in time order.
        labels: The cluster of each window.
        given_spans: The speakers' spans from an RTTM file. They replace the decisions from embeddings.
    """

    analysis: Analysis
    windows: Windows
    labels: np.ndarray
    given_spans: Mapping[str, Sequence[Span]] | None = None

    @property
    def cluster_count(self) -> int:
        return len(self.centroids)

    @cached_property
    def centroids(self) -> list[Centroid]:
        return [self.windows[self.labels == label].compute_centroid() for label in np.unique(self.labels)]

    @cached_property
    def similarities(self) -> np.ndarray:
        """The (clusters, clusters) similarities of the centroids."""
        values = [first.compute_similarity(second) for first in self.centroids for second in self.centroids]
        return np.reshape(values, (self.cluster_count,) * 2)

    @cached_property
    def window_scores(self) -> np.ndarray:
        return score_windows(self.windows, self.windows, self.labels)

    @cached_property
    def scores(self) -> np.ndarray:
        """The (frames, clusters) values of `score_windows`, averaged over the windows that contain each frame."""
        return self.compute_frame_scores()

    def compute_frame_scores(self, on_progress: ProgressCallback | None = None) -> np.ndarray:
        sums = np.zeros((len(self.analysis.levels), self.cluster_count), np.float32)
        if not self.cluster_count:
            return sums
        weights = np.full((len(sums), 1), 1e-6, np.float32)
        for (start, end), scores in zip(self.windows.bounds, self.window_scores, strict=True):
            sums[start:end] += _COARSE_WEIGHT * scores
            weights[start:end] += _COARSE_WEIGHT
        fine = self.analysis.embed_windows(self._select_fine_windows(), on_progress)
        taper = np.hanning(_FINE_WINDOW_FRAMES + 8)[4:-4, None]
        for (start, end), scores in zip(fine.bounds, score_windows(fine, self.windows, self.labels), strict=True):
            sums[start:end] += taper * scores
            weights[start:end] += taper
        return sums / weights

    def _select_fine_windows(self) -> list[tuple[int, int]]:
        """Cover the coarse windows that are ambiguous, or that adjoin one of another speaker."""
        bounds, scores, labels = self.windows.bounds, self.window_scores, self.labels
        is_uncertain = scores[np.arange(len(labels)), labels] < _MIN_CERTAIN_SCORE
        for label in range(self.cluster_count):
            margins = compute_margins(scores[labels == label], self.similarities, [label])
            is_uncertain[labels == label] |= margins < _MIN_CERTAIN_MARGIN
        is_change = (labels[1:] != labels[:-1]) & (bounds[1:, 0] - bounds[:-1, 1] < _MAX_TURN_PAUSE_FRAMES)
        is_uncertain |= np.append(is_change, False) | np.append(False, is_change)
        mask = create_mask(bounds[is_uncertain], len(self.analysis.levels))
        fine_bounds = []
        for start, end in find_runs(binary_dilation(mask, iterations=_FINE_HOP_FRAMES) & self.analysis.is_speech):
            if (hop_count := round((end - start - _FINE_WINDOW_FRAMES) / _FINE_HOP_FRAMES)) > 0:
                starts = np.linspace(start, end - _FINE_WINDOW_FRAMES, hop_count + 1).round().astype(int)
                fine_bounds += [(first, first + _FINE_WINDOW_FRAMES) for first in starts]
        return fine_bounds

    @cached_property
    def activity(self) -> np.ndarray:
        """Whether each speaker is active in each frame, as (clusters, frames). Only given spans can overlap."""
        frame_count, is_speech = len(self.analysis.levels), self.analysis.is_speech
        if self.given_spans is not None:
            return _convert_to_activity(self.given_spans, frame_count)
        if not self.cluster_count:
            return np.zeros((0, frame_count), bool)
        labels = np.full(frame_count, -1)
        for start, end in find_runs(is_speech):
            labels[start:end] = median_filter(self.scores[start:end], _MIN_TURN_FRAMES, mode="nearest", axes=0).argmax(
                1
            )
        masks = [labels == label for label in range(self.cluster_count)]
        return np.array([fill_gaps(mask, _MAX_TURN_PAUSE_FRAMES) & (mask | ~is_speech) for mask in masks])

    @cached_property
    def indices_by_name(self) -> dict[str, int]:
        if self.given_spans is not None:
            return {name: index for index, name in enumerate(self.given_spans)}
        indices = sorted(np.flatnonzero(self.activity.any(1)), key=lambda index: self.activity[index].argmax())
        return {f"speaker_{number}": int(index) for number, index in enumerate(indices, 1)}

    @cached_property
    def spans_by_name(self) -> dict[str, list[Span]]:
        """Each speaker's (start, end) pairs in seconds, in order of first appearance."""
        if self.given_spans is not None:
            return {name: list(spans) for name, spans in self.given_spans.items()}
        return {name: self.convert_to_spans(self.activity[index]) for name, index in self.indices_by_name.items()}

    def convert_to_spans(self, mask: np.ndarray) -> list[Span]:
        seconds = self.analysis.audio.seconds
        return [(start, min(end, seconds)) for start, end in (find_runs(mask) / FRAME_RATE).tolist() if start < seconds]

    def select_enrollment_spans(self, name: str) -> list[Span]:
        """Return up to 20 s of the speech that is most certainly only that of `name`, in time order."""
        return self.select_clean_spans([self.indices_by_name[name]])

    def select_clean_spans(self, indices: Sequence[int]) -> list[Span]:
        is_own, is_other = self.activity[indices].any(0), np.delete(self.activity, indices, 0).any(0)
        is_clean = is_own & ~binary_dilation(is_other, iterations=_CHANGE_GUARD_FRAMES) & self.analysis.is_speech
        bounds = np.array(split_into_windows(is_clean if is_clean.sum() >= FRAME_RATE else is_own))
        lengths = bounds[:, 1] - bounds[:, 0]
        quality = np.minimum(lengths / FRAME_RATE, 1)
        if self.given_spans is None:
            quality *= [self.scores[start:end, indices].max(1).mean() for start, end in bounds]
        order = np.argsort(-quality, kind="stable")
        order = order[quality[order] >= min(quality.max(), quality.max() / 2)]
        selected = order[lengths[order].cumsum() <= _MAX_ENROLLMENT_FRAMES]
        return self.convert_to_spans(create_mask(bounds[selected], len(is_own)))


def diarize(
    mixture: Audio,
    speaker_model: SpeakerModel,
    num_speakers: int | None = None,
    spans_by_name: Mapping[str, Sequence[Span]] | None = None,
    on_progress: ProgressCallback | None = None,
) -> Diarization:
    """Find the speakers of `mixture`, which is decoded up to three times and never loaded entirely.

    Args:
        num_speakers: By default it is estimated. Fewer are returned if there is too little speech.
        spans_by_name: Replaces clustering. Spans are clipped to the recording, and speakers without any are dropped.
        on_progress: Receives increments in seconds that sum to the duration of `mixture`.
    """
    if num_speakers is not None:
        if isinstance(num_speakers, bool) or not isinstance(num_speakers, Integral) or num_speakers < 1:
            raise InputError(f"`num_speakers` must be a positive integer, got {num_speakers!r}.")
        if spans_by_name is not None:
            raise InputError("Give either `num_speakers` or `rttm`, which already determines the speakers.")
    reported = 0.0

    def report_progress(position: float) -> None:
        nonlocal reported
        if on_progress and (position := min(position, mixture.seconds)) > reported:
            on_progress(position - reported)
            reported = position

    analysis, fraction = Analysis.from_audio(mixture, speaker_model), _COARSE_PROGRESS_FRACTION
    if spans_by_name is not None:
        given_spans = _clip_spans(spans_by_name, mixture.seconds)
        diarization = Diarization(analysis, analysis.embed_windows([]), np.zeros(0, int), given_spans)
    else:
        bounds = split_into_windows(analysis.is_speech)
        windows = analysis.embed_windows(bounds, lambda seconds: report_progress(fraction * seconds))
        diarization = Diarization(
            analysis, windows, cluster_windows(windows, num_speakers, get_merge_similarity(analysis))
        )
        diarization.scores = diarization.compute_frame_scores(
            lambda seconds: report_progress(fraction * mixture.seconds + (1 - fraction) * seconds)
        )
    report_progress(mixture.seconds)
    return diarization


def _clip_spans(spans_by_name: Mapping[str, Sequence[Span]], seconds: float) -> dict[str, list[Span]]:
    clipped = {
        name: [(start, min(end, seconds)) for start, end in spans if start < min(end, seconds)]
        for name, spans in spans_by_name.items()
    }
    if spans_by_name and not any(clipped.values()):
        raise InputError(f"No turn of `rttm` lies within the recording, which lasts {seconds:g} s.")
    return {name: spans for name, spans in clipped.items() if spans}


def _convert_to_activity(spans_by_name: Mapping[str, Sequence[Span]], frame_count: int) -> np.ndarray:
    masks = [convert_to_mask(spans, frame_count) for spans in spans_by_name.values()]
    return np.array(masks, bool).reshape(-1, frame_count)


def convert_to_mask(spans: Iterable[Span], frame_count: int) -> np.ndarray:
    """Return whether each frame intersects one of `spans`."""
    frames = np.reshape(list(spans), (-1, 2)) * FRAME_RATE
    starts = np.floor(frames[:, 0] + 1e-6).clip(max=frame_count - 1)
    return create_mask(
        np.stack([starts, np.maximum(np.ceil(frames[:, 1] - 1e-6), starts + 1)], 1).astype(int), frame_count
    )


def create_mask(bounds: np.ndarray, frame_count: int) -> np.ndarray:
    mask = np.zeros(frame_count, bool)
    for start, end in bounds:
        mask[start:end] = True
    return mask


def score_windows(queries: Windows, windows: Windows, labels: np.ndarray) -> np.ndarray:
    """Return the (queries, clusters) similarities to the clusters of `windows`: about 1 for the query's own speaker.

    Windows that overlap a query are left out of its centroids, unless they are most of their cluster.
    """
    if not len(queries):
        return np.zeros((0, len(np.unique(labels))), np.float32)
    membership = (labels[:, None] == np.unique(labels)) * windows.weights[:, None]
    sums, totals = queries.embeddings @ (windows.embeddings.T @ membership), membership.sum(0)
    scores = sums / totals
    first = np.searchsorted(windows.bounds[:, 1], queries.bounds[:, 0], "right")
    last = np.searchsorted(windows.bounds[:, 0], queries.bounds[:, 1], "left")
    remaining = np.tile(totals, (len(queries), 1))
    for offset in range((last - first).max()):
        indices = np.minimum(first + offset, len(windows) - 1)
        overlap = membership[indices] * (first + offset < last)[:, None]
        sums -= overlap * (queries.embeddings * windows.embeddings[indices]).sum(1, keepdims=True)
        remaining -= overlap
    np.divide(sums, remaining, out=scores, where=remaining > totals / 4)
    consistencies = np.array([windows[labels == label].compute_centroid().consistency for label in np.unique(labels)])
    reliability = 2 * queries.lengths / (queries.lengths + _HALF_RELIABILITY_FRAMES)
    return (scores / np.sqrt(reliability[:, None] * consistencies * consistencies.mean())).astype(np.float32)


def compute_margins(scores: np.ndarray, similarities: np.ndarray, indices: Sequence[int]) -> np.ndarray:
    """Return the position of each row of `scores` between the nearest other cluster (0) and the clusters `indices` (1).

    The scale is the distance between the two centroids, so it depends neither on the encoder nor on the channel.
    """
    others = np.setdiff1d(np.arange(len(similarities)), indices)
    margins = [
        ((scores[:, [index]] - scores[:, others]) / (1 - similarities[index, others]).clip(_MIN_DISTANCE)).min(
            1, initial=1
        )
        for index in indices
    ]
    return 0.5 + np.max(margins, 0) / 2


def get_merge_similarity(analysis: Analysis) -> float:
    """Return the similarity above which two clusters of a recording are taken for one speaker."""
    if analysis.is_narrowband:
        return _NARROWBAND_MERGE_SIMILARITY
    return _BUNDLED_MERGE_SIMILARITY if is_bundled(analysis.speaker_model) else _WIDEBAND_MERGE_SIMILARITY


def cluster_windows(windows: Windows, num_speakers: int | None, merge_similarity: float) -> np.ndarray:
    """Return a label for each window: Ward's linkage gives too many clusters, which are then merged."""
    indices = np.flatnonzero(windows.lengths >= _MIN_CLUSTERED_FRAMES)
    if len(indices) < max(num_speakers or 0, 2):
        indices = np.arange(len(windows))
    if len(indices) < 2 or num_speakers == 1:
        return np.zeros(len(windows), int)
    indices = indices[:: -(-len(indices) // _MAX_CLUSTERED_WINDOWS)]
    subset = windows[indices]
    count = max(min(len(subset) // 4, _MAX_INITIAL_CLUSTERS), num_speakers or 2)
    labels = fcluster(linkage(subset.embeddings, "ward"), count, "maxclust") - 1
    labels = _merge_clusters(subset, labels, num_speakers, merge_similarity)
    all_labels = score_windows(windows, subset, labels).argmax(1)
    all_labels[indices] = labels
    return reassign_windows(windows, all_labels)


def reassign_windows(windows: Windows, labels: np.ndarray, is_fixed: np.ndarray | None = None) -> np.ndarray:
    """Move windows to their best clusters, as in k-means. No cluster becomes empty."""
    for _ in range(_REASSIGNMENT_ITERATIONS):
        best = score_windows(windows, windows, labels).argmax(1)
        best = best if is_fixed is None else np.where(is_fixed, labels, best)
        if len(np.unique(best)) <= labels.max() or (best == labels).all():
            break
        labels = best
    return labels


def _merge_clusters(windows: Windows, labels: np.ndarray, num_speakers: int | None, similarity: float) -> np.ndarray:
    while (count := labels.max() + 1) > (num_speakers or 1):
        labels = reassign_windows(windows, labels)
        centroids = [windows[labels == label].compute_centroid() for label in range(count)]
        scores = score_windows(windows, windows, labels)
        sizes = np.minimum(
            np.bincount(labels, windows.lengths) / _MIN_SPEAKER_FRAMES, np.bincount(labels) / _MIN_SPEAKER_WINDOWS
        )
        excess = {}
        for first, second in combinations(range(count), 2):
            differences = scores[:, first] - scores[:, second]
            separation = _compute_separation(differences[labels == first], differences[labels == second])
            threshold = similarity - _MERGE_SLOPE * max(_CLEAR_SEPARATION - separation, 0)
            excess[first, second] = centroids[first].compute_similarity(centroids[second]) - threshold
        pair = max(excess, key=excess.__getitem__)
        if excess[pair] < 0 and sizes.min() < 1:
            pair = max((pair for pair in excess if sizes.argmin() in pair), key=excess.__getitem__)
        elif excess[pair] < 0 and num_speakers is None:
            break
        labels = np.unique(np.where(labels == pair[1], pair[0], labels), return_inverse=True)[1]
    return labels


def _compute_separation(first: np.ndarray, second: np.ndarray) -> float:
    """Return the distance between the means of two samples in pooled standard deviations (d')."""
    variance = (first.var() * len(first) + second.var() * len(second)) / max(len(first) + len(second) - 2, 1)
    return float((first.mean() - second.mean()) / np.sqrt(variance + 1e-3))
