"""Preparation of mouth crops, `(frames, height, width)` uint8, from a video or from arrays."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import ceil
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ...errors import InputError
from ...media.audio import Audio
from ...media.mapped import collect_frames, copy_and_release
from ...media.samples import to_numpy
from ...media.sources import SourceFile, format_source_name, get_content, is_file
from ..base import CuePreparer
from .configuration import FRAME_RATE, MAX_GRAY_LEVEL, MAX_SECONDS, VisualConfig
from .cropping import read_lips

_MAX_SIDE = 512
_MIN_SIDE = 8
_BLOCK_FRAMES = 100


class LipsPreparer(CuePreparer):
    """The first frame is aligned with the start of the mixture. Crops with no face during it are an absent cue."""

    config: VisualConfig
    arguments = ("video", "lips", "face")
    settings = ("face",)

    def __call__(self, given: Mapping[str, Any], mixture: Audio | None) -> dict[str, np.ndarray]:
        lips = load_lips(given.get("lips"), self.config.lip_size)
        if "video" in given:
            if lips is not None:
                raise InputError("Give either `video` or `lips`, its precomputed mouth crops, not both.")
            lips = load_lips(read_lips(given["video"], given.get("face")), self.config.lip_size)
        # In a stream, frames without a face keep later frames aligned.
        if lips is not None and (mixture is None or _contains_face(lips[: ceil(mixture.seconds * FRAME_RATE)])):
            return {"lips_values": lips}
        if "video" in given:
            raise InputError("The video shows no face while the mixture lasts. Both must begin at the same moment.")
        return {}


def load_lips(source: Any, size: int | None = None) -> np.ndarray | None:
    """Load crops from an array, a tensor, nested lists, or a .npy path, bytes, file object or dataset value.

    Args:
        size: The side in pixels to which they are resized.

    Returns:
        (frames, height, width) uint8, or None if `source` is empty or all NaN.
    """
    lips = _to_array(source)
    if lips.size == 0 or (lips.dtype.kind == "f" and all(np.isnan(block).all() for block in _iter_blocks(lips))):
        return None
    if lips.dtype.kind not in "fiu" or lips.ndim != 3 or not min(lips.shape[1:]) >= _MIN_SIDE:
        raise InputError(
            f"`lips` must be gray mouth crops shaped (frames, height, width), at least {_MIN_SIDE} pixels a side; "
            f"got {lips.dtype} {lips.shape}."
        )
    if max(lips.shape[1:]) > _MAX_SIDE or len(lips) > MAX_SECONDS * FRAME_RATE:
        raise InputError(
            f"`lips` is {lips.shape}; the limits are {MAX_SECONDS * FRAME_RATE} frames and {_MAX_SIDE} pixels a side. "
            "Give uncropped frames as a `video` file."
        )
    if lips.dtype != np.uint8:
        _check_gray_levels(lips)
    if size is None or (lips.dtype == np.uint8 and lips.shape[1:] == (size, size)):
        return lips if lips.dtype == np.uint8 else lips.round().astype(np.uint8)
    return collect_frames((_resize_frames(block, size) for block in _iter_blocks(lips)), size)


def _to_array(source: Any) -> np.ndarray:
    content = get_content(source)
    if is_file(content):
        return _read_npy(SourceFile(content, format_source_name(source, "lips file")))
    try:
        return np.asanyarray([] if content is None else to_numpy(content))
    except ValueError:
        raise InputError("The frames of `lips` differ in size. Make a frame without a face all zeros.") from None


def _read_npy(file: SourceFile) -> np.ndarray:
    with file.open() as stream, suppress(ValueError, MemoryError):
        if file.path is not None:
            return np.lib.format.open_memmap(file.path, "r")
        return np.lib.format.read_array(stream, allow_pickle=False)
    raise InputError(
        f"{file.name} is not a complete .npy array of numbers; pickles are never loaded. Give a video file as `video`."
    )


def _contains_face(lips: np.ndarray) -> bool:
    return any(block.any() for block in _iter_blocks(lips))


def _iter_blocks(lips: np.ndarray) -> Iterator[np.ndarray]:
    lips = np.atleast_1d(lips)
    return (copy_and_release(lips[start : start + _BLOCK_FRAMES]) for start in range(0, len(lips), _BLOCK_FRAMES))


def _check_gray_levels(lips: np.ndarray) -> None:
    extremes = np.array([(block.min(), block.max()) for block in _iter_blocks(lips)])
    minimum, maximum = extremes.min(), extremes.max()
    if not (0 <= minimum <= maximum <= MAX_GRAY_LEVEL) or 0 < maximum <= 1:
        raise InputError(
            f"`lips` must be gray levels from 0 to {MAX_GRAY_LEVEL}, not scaled or standardized; "
            f"these range from {minimum:g} to {maximum:g}."
        )


def _resize_frames(block: np.ndarray, size: int) -> np.ndarray:
    frames = torch.from_numpy(np.array(block, np.float32))[:, None]
    return F.interpolate(frames, (size, size), mode="bilinear", antialias=True)[:, 0].round().byte().numpy()
