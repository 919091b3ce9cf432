"""Cropping of a face's mouth from a video."""

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from ...errors import InputError
from ...media.mapped import collect_frames
from ...media.video import Video
from ...utils.progress import create_progress_bar
from .configuration import FRAME_RATE, LIP_SIZE, MAX_SECONDS
from .detection import Box, crop_box, detect_faces, resize_image
from .tracking import NEW_FACE_CONFIDENCE, Face, FaceTracker

LARGEST = "largest"
WHOLE = "whole"
MAX_FACES = 100
# In sides of the detector's box.
_MOUTH_OFFSET = 0.25
_MOUTH_SIDE = 0.7
_MIN_PRECHECK_SECONDS = 60
_PRECHECK_FRAMES = 100
_FRAMES_BETWEEN_CHECKS = 10 * FRAME_RATE
_MAX_LISTED_FACES = 6
_PROGRESS_TITLE = "Cropping the mouth"
_DETECTOR_LIMITS = "Faces are found from the front, and from about a tenth of the frame height."


def find_faces(video: Any) -> list[Face]:
    """Return the faces in `video`, in the order that `face=` indexes. Each has a `position` and visible `spans`."""
    return _track_faces(Video(video, MAX_SECONDS)).faces


def read_lips(video: Any, face: int | Sequence[int] | str | None = None) -> np.ndarray:
    """Return grayscale mouth crops at 25 frames a second, starting at the time that a player shows as 0:00.

    Args:
        video: A path, bytes, a file object or a `datasets` value.
        face: Required if there are several: an index, from 0 at the left; a list of indices of the same person; or
            `"largest"`, for the largest face in each frame. `"whole"` skips detection and takes the central half of
            a video that is already cropped to a face, as MuSE does with VoxCeleb2.

    Returns:
        (frames, 112, 112) uint8. A frame in which that face is not visible is all zeros.
    """
    rule = face if isinstance(face, str) and face in (LARGEST, WHOLE) else None
    indices = None if face is None or rule else _parse_face_indices(face)
    source = Video(video, MAX_SECONDS)
    if rule == WHOLE:
        return collect_frames(map(_crop_center, _iter_with_progress(source, _PROGRESS_TITLE)), LIP_SIZE)
    _precheck_key_frames(source)
    tracker = _track_faces(source, requires_single_face=face is None)
    boxes = np.zeros((tracker.frame_count, 3))
    for selected in _select_faces(tracker.faces, indices, source.name):
        candidate = selected.get_boxes(tracker.frame_count)
        boxes = np.where(candidate[:, 2:] > boxes[:, 2:], candidate, boxes)
    pairs = zip(_iter_with_progress(source, _PROGRESS_TITLE), boxes, strict=True)
    return collect_frames((_crop_mouth(image, Box(*box)) for image, box in pairs), LIP_SIZE)


def _parse_face_indices(face: Any) -> list[int]:
    """Indices arrive as text from a command line, and as floats from a table with missing values."""
    values = face.split(",") if isinstance(face, str) else np.ravel(face).tolist()
    indices = [int(value) if isinstance(value, str) and value.strip().isdecimal() else value for value in values]
    if not indices or not all(isinstance(index, Real) and index % 1 == 0 and not index < 0 for index in indices):
        raise InputError(f"`face` must be an index from 0, a list of them, {LARGEST!r} or {WHOLE!r}; got {face!r}.")
    return [int(index) for index in indices]


def _precheck_key_frames(video: Video) -> None:
    """Reject a long video without a face from its key frames, before all of it is decoded."""
    if video.seconds is None or video.seconds <= _MIN_PRECHECK_SECONDS:
        return
    frame_count = 0
    for image in video.iter_key_frames(_PRECHECK_FRAMES):
        if any(confidence >= NEW_FACE_CONFIDENCE for _, confidence in detect_faces(image)):
            return
        frame_count += 1
    # Too few key frames prove nothing.
    if frame_count >= _PRECHECK_FRAMES // 5:
        raise InputError(
            f"{video.name} shows no face in {frame_count} frames spread over its length. {_DETECTOR_LIMITS} "
            "If a face appears briefly, cut the video to that part."
        )


def _track_faces(video: Video, requires_single_face: bool = False) -> FaceTracker:
    tracker = FaceTracker()
    for image in _iter_with_progress(video, "Finding faces"):
        tracker.add_frame(image)
        if tracker.frame_count % _FRAMES_BETWEEN_CHECKS == 0:
            name = f"{video.name}, in its first {tracker.frame_count // FRAME_RATE} s,"
            _check_face_count(tracker.faces, requires_single_face, name)
    tracker.scan_frame()
    _check_face_count(tracker.faces, requires_single_face, video.name)
    return tracker


def _check_face_count(faces: list[Face], requires_single_face: bool, name: str) -> None:
    if requires_single_face and len(faces) > 1:
        raise InputError(
            f"{name} shows {len(faces)} faces: {_format_faces(faces)}. Select the target with `face=0` (`--face 0`) "
            f"for the leftmost, 1 for the next, and so on. If they are all the target, give `face={LARGEST!r}`."
        )
    if len(faces) > MAX_FACES:
        raise InputError(f"{name} shows more than {MAX_FACES} faces, which is the limit. Cut it to the target's part.")


def _select_faces(faces: list[Face], indices: list[int] | None, name: str) -> list[Face]:
    if not faces:
        raise InputError(f"{name} shows no face. {_DETECTOR_LIMITS} Give mouth crops as `lips`.")
    if indices is not None and max(indices) >= len(faces):
        raise InputError(f"{name} has no face {max(indices)}, only {_format_faces(faces)}.")
    return faces if indices is None else [faces[index] for index in indices]


def _format_faces(faces: list[Face]) -> str:
    labels = [f"{index}, {face}" for index, face in enumerate(faces[:_MAX_LISTED_FACES])]
    return "; ".join(labels + ["and more"] * (len(faces) > _MAX_LISTED_FACES))


def _iter_with_progress(video: Video, title: str) -> Iterable[np.ndarray]:
    total = None if video.seconds is None else round(video.seconds * FRAME_RATE)
    return create_progress_bar(iterable=video.iter_frames(FRAME_RATE), desc=title, total=total, unit="frame")


def _crop_mouth(image: np.ndarray, face: Box) -> np.ndarray:
    if not face.side:
        return np.zeros((LIP_SIZE, LIP_SIZE), np.uint8)
    return crop_box(image, Box(face.x, face.y + _MOUTH_OFFSET * face.side, _MOUTH_SIDE * face.side), LIP_SIZE)


def _crop_center(image: np.ndarray) -> np.ndarray:
    margin = LIP_SIZE // 2
    return resize_image(image, (2 * LIP_SIZE, 2 * LIP_SIZE))[margin:-margin, margin:-margin]
