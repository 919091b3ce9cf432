"""Memory-mapped arrays of video frames."""

import mmap
from collections.abc import Iterable
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np

_MAX_BUFFERED_BYTES = 2**24


def collect_frames(blocks: Iterable[np.ndarray], size: int) -> np.ndarray:
    """Join uint8 frames, or blocks of them, into (frames, size, size). A large result maps a temporary file."""
    with SpooledTemporaryFile(_MAX_BUFFERED_BYTES) as file:
        for block in blocks:
            file.write(block.tobytes())
        file.flush()
        shape = (file.tell() // size**2, size, size)
        if file.tell() > _MAX_BUFFERED_BYTES:
            return np.memmap(file, np.uint8, "r+", shape=shape)
        file.seek(0)
        return np.frombuffer(bytearray(file.read()), np.uint8).reshape(shape)


def copy_and_release(view: np.ndarray) -> np.ndarray:
    """Return a copy of `view`. If it belongs to a mapped file, release that file's resident pages."""
    copy = np.array(view, order="C")
    # A copy-on-write map would lose its changes.
    if isinstance(view, np.memmap) and view.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        owner: Any = view
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, mmap.mmap):
            owner.madvise(mmap.MADV_DONTNEED)
    return copy
