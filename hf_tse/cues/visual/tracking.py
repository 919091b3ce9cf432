"""Face tracking, and grouping of tracks into faces."""

from collections import deque
from dataclasses import dataclass, field
from itertools import product

import numpy as np
from scipy.ndimage import gaussian_filter1d

from .configuration import FRAME_RATE
from .detection import Box, compute_thumbnail, detect_faces, extract_template, match_template

NEW_FACE_CONFIDENCE = 0.3
_FRAMES_BETWEEN_SCANS = 10
_MAX_UNDETECTED_FRAMES = 2 * FRAME_RATE
_SMOOTHING_FRAMES = 2
# The detector's boxes jump by a tenth of their side, so each corrects the tracked box only partly.
_DETECTION_WEIGHT = 0.2
# Distances, in sides of a face.
_MAX_DETECTION_DISTANCE = 0.5
_MAX_REENTRY_DISTANCE = 1.5
# Correlations, and changes in them.
_MIN_TRACKING_SIMILARITY = 0.7
_MAX_SIMILARITY_DROP = 0.15
_MIN_IDENTITY_SIMILARITY = 0.8
_MIN_SHOT_CHANGE = 0.2
_MAX_TEMPLATES = 32
_TEMPLATE_SCALES = (0.85, 1, 1.18)


@dataclass
class _Track:
    """A continuous appearance of a face. `template` is from the frame in which it was last detected."""

    start: int
    boxes: list[Box]
    template: np.ndarray
    detected_at: int
    detection_count: int = 1
    similarity: float = 1.0

    @property
    def end(self) -> int:
        return self.start + len(self.boxes)

    def extend(self, image: np.ndarray) -> bool:
        """Append the box that matches in the next `image`, and return whether there is one."""
        box, similarity = match_template(self.template, image, self.boxes[-1])
        if similarity < max(_MIN_TRACKING_SIMILARITY, self.similarity - _MAX_SIMILARITY_DROP):
            return False
        self.boxes.append(box)
        self.similarity = similarity
        return True

    def correct_box(self, detected: Box, image: np.ndarray) -> None:
        self.detection_count += 1
        tracked, weight = np.array(self.boxes[-1]), max(1 / self.detection_count, _DETECTION_WEIGHT)
        self.boxes[-1] = Box(*tracked + weight * (np.array(detected) - tracked))
        self.template, self.detected_at, self.similarity = extract_template(image, self.boxes[-1]), self.end - 1, 1.0


@dataclass
class Face:
    """One face's appearances in a video."""

    _image_width: int
    _tracks: list[_Track] = field(default_factory=list)
    _templates: deque[np.ndarray] = field(default_factory=lambda: deque(maxlen=_MAX_TEMPLATES))
    _shot_index: int = 0

    @property
    def position(self) -> float:
        """The median horizontal position, from 0 at the left edge to 1 at the right."""
        return float(np.median([box.x for track in self._tracks for box in track.boxes])) / self._image_width

    @property
    def spans(self) -> list[tuple[float, float]]:
        """The (start, end) times in seconds during which the face is visible."""
        is_visible = self.get_boxes(self._tracks[-1].end)[:, 2] > 0
        edges = np.flatnonzero(np.diff(is_visible, prepend=False, append=False)) / FRAME_RATE
        return [(start, end) for start, end in edges.reshape(-1, 2).tolist()]

    def get_boxes(self, frame_count: int) -> np.ndarray:
        """Return smoothed (x, y, side) rows shaped (frame_count, 3). The side is 0 where the face is not visible."""
        boxes = np.zeros((frame_count, 3))
        for track in self._tracks:
            boxes[track.start : track.end] = gaussian_filter1d(track.boxes, _SMOOTHING_FRAMES, 0, mode="nearest")
        return boxes

    def _get_distance(self, box: Box) -> float:
        return self._tracks[-1].boxes[-1].get_distance(box)

    def __repr__(self) -> str:
        return f"the face {self.position:.0%} from the left, first seen at {self.spans[0][0]:.1f} s"


class FaceTracker:
    """Tracks faces through consecutive frames. The detector scans some, and template matching covers the others.

    There is no face recognition. A new track joins a known face if it starts near that face's last position in the
    same shot, or matches its templates.
    """

    def __init__(self) -> None:
        self.frame_count = 0
        self._faces: list[Face] = []
        self._visible: list[Face] = []
        self._unscanned: list[np.ndarray] = []
        self._thumbnail: np.ndarray | None = None
        self._change = 0.0
        self._shot_index = 0

    @property
    def faces(self) -> list[Face]:
        """The faces, from left to right."""
        return sorted(self._faces, key=lambda face: face.position)

    def add_frame(self, image: np.ndarray) -> None:
        self._count_shots(image)
        self.frame_count += 1
        self._unscanned.append(image)
        visible_count = len(self._visible)
        self._visible = [face for face in self._visible if self._extend_track(face, image)]
        if self.frame_count == 1 or len(self._visible) < visible_count or len(self._unscanned) == _FRAMES_BETWEEN_SCANS:
            self.scan_frame()

    def scan_frame(self) -> None:
        """Run the detector on the latest frame. Call this once more after the last frame."""
        if not self._unscanned:
            return
        image = self._unscanned.pop()
        for box, confidence in detect_faces(image):
            if nearby := [face for face in self._visible if face._get_distance(box) < _MAX_DETECTION_DISTANCE]:
                nearby[0]._tracks[-1].correct_box(box, image)
            elif confidence >= NEW_FACE_CONFIDENCE:
                self._begin_track(box, image)
        self._unscanned = []

    def _count_shots(self, image: np.ndarray) -> None:
        """Count shot changes. Motion changes the image too, but builds up over several frames."""
        thumbnail = compute_thumbnail(image)
        change = 1.0 if self._thumbnail is None else 1 - float(thumbnail @ self._thumbnail)
        self._shot_index += change > _MIN_SHOT_CHANGE + 2 * self._change
        self._thumbnail, self._change = thumbnail, change

    def _extend_track(self, face: Face, image: np.ndarray) -> bool:
        track = face._tracks[-1]
        if self.frame_count - track.detected_at <= _MAX_UNDETECTED_FRAMES and track.extend(image):
            face._shot_index = self._shot_index
            return True
        face._templates.append(track.template)
        return False

    def _begin_track(self, box: Box, image: np.ndarray) -> None:
        face, index = self._identify_face(box, image), self.frame_count - 1
        track = _Track(index, [box], extract_template(image, box), detected_at=index)
        # The face appeared at some time since the last scan, so it is tracked backward.
        absent_frames = index - (face._tracks[-1].end if face._tracks else 0)
        for earlier in self._unscanned[::-1][:absent_frames]:
            if not track.extend(earlier):
                break
        track.boxes.reverse()
        track.start, track.similarity = self.frame_count - len(track.boxes), 1.0
        face._tracks.append(track)
        face._templates.append(track.template)
        face._shot_index = self._shot_index
        self._visible.append(face)

    def _identify_face(self, box: Box, image: np.ndarray) -> Face:
        absent = [face for face in self._faces if face._tracks[-1].end < self.frame_count]
        absent.sort(key=lambda face: face._get_distance(box))
        for face in absent:
            if face._shot_index == self._shot_index and face._get_distance(box) < _MAX_REENTRY_DISTANCE:
                return face
        scaled = [box._replace(side=box.side * scale) for scale in _TEMPLATE_SCALES]
        for face in absent:
            pairs = product(reversed(face._templates), scaled)
            if any(match_template(template, image, area)[1] >= _MIN_IDENTITY_SIMILARITY for template, area in pairs):
                return face
        self._faces.append(Face(image.shape[1]))
        return self._faces[-1]
