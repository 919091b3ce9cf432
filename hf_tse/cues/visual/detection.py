"""Face detection and template matching in grayscale images."""

import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...errors import import_extra

# The detector needs about 75 pixels of face. Images are scaled to this longer side, but at most doubled.
_SCAN_SIDE = 1280
_MAX_ENLARGEMENT = 2
_TEMPLATE_SIDE = 32
_SEARCH_MARGIN = 8

# A detector is stateful, so each thread has its own.
_thread_state = threading.local()


class Box(NamedTuple):
    """A square's center and side, in pixels."""

    x: float
    y: float
    side: float

    def get_distance(self, other: Box) -> float:
        """Return the distance between the centers, in sides of the larger box."""
        return float(np.hypot(self.x - other.x, self.y - other.y)) / max(self.side, other.side)


def resize_image(image: np.ndarray, size: tuple[int, int], region: tuple[float, ...] | None = None) -> np.ndarray:
    pillow = import_extra("PIL.Image", "video")
    return np.asarray(pillow.fromarray(image).resize(size, pillow.Resampling.BILINEAR, region))


def _get_detector() -> Any:
    if not hasattr(_thread_state, "detector"):
        _thread_state.detector = import_extra("dlib", "video").get_frontal_face_detector()
    return _thread_state.detector


def detect_faces(image: np.ndarray) -> list[tuple[Box, float]]:
    """Return each face's box, from brow to chin, with the detector's positive confidence."""
    if image.min() == image.max():
        return []
    scale = min(_SCAN_SIDE / max(image.shape), _MAX_ENLARGEMENT)
    height, width = (max(round(side * scale), 1) for side in image.shape)
    rects, confidences, _ = _get_detector().run(resize_image(image, (width, height)), 0, 0.0)
    boxes = (Box(rect.dcenter().x / scale, rect.dcenter().y / scale, rect.width() / scale) for rect in rects)
    return list(zip(boxes, confidences, strict=True))


def crop_box(image: np.ndarray, box: Box, size: int) -> np.ndarray:
    """Crop `box` with subpixel accuracy and resize it to (size, size). The border of `image` is replicated."""
    left, top = box.x - box.side / 2, box.y - box.side / 2
    rows, columns = (np.arange(int(start) - 1, int(start + box.side) + 2) for start in (top, left))
    region = image.take(rows, 0, mode="clip").take(columns, 1, mode="clip")
    left, top = left - columns[0], top - rows[0]
    return resize_image(region, (size, size), (left, top, left + box.side, top + box.side))


def extract_template(image: np.ndarray, box: Box) -> np.ndarray:
    """Return a standardized thumbnail of `box`, for `match_template`."""
    return _standardize_pixels(crop_box(image, box, _TEMPLATE_SIDE).ravel())


def match_template(template: np.ndarray, image: np.ndarray, box: Box) -> tuple[Box, float]:
    """Return the box near `box` that best matches `template`, and their correlation."""
    size, step = _TEMPLATE_SIDE + 2 * _SEARCH_MARGIN, box.side / _TEMPLATE_SIDE
    windows = sliding_window_view(
        crop_box(image, box._replace(side=size * step), size), (_TEMPLATE_SIDE, _TEMPLATE_SIDE)
    )
    similarity = _standardize_pixels(windows.reshape(*windows.shape[:2], -1)) @ template
    row_shift, column_shift = np.array(np.unravel_index(similarity.argmax(), similarity.shape)) - _SEARCH_MARGIN
    return Box(box.x + column_shift * step, box.y + row_shift * step, box.side), float(similarity.max())


def compute_thumbnail(image: np.ndarray) -> np.ndarray:
    """Return a standardized thumbnail of `image`. The dot product of two thumbnails is their correlation."""
    stride = max(min(image.shape) // (4 * _TEMPLATE_SIDE), 1)
    return _standardize_pixels(resize_image(image[::stride, ::stride], (_TEMPLATE_SIDE, _TEMPLATE_SIDE)).ravel())


def _standardize_pixels(pixels: np.ndarray) -> np.ndarray:
    centered = pixels.astype(np.float32)
    centered -= centered.mean(-1, keepdims=True)
    centered /= np.sqrt(np.einsum("...i,...i", centered, centered))[..., None] + 1
    return centered
