"""Validation and conversion of sample arrays."""

from numbers import Real
from typing import Any

import numpy as np
import torch

from ..errors import InputError

MAX_CHANNELS = 32
SAMPLING_RATES = range(4000, 384001)


def check_format(channels: int, sampling_rate: Any, name: str) -> None:
    if sampling_rate is None:
        raise InputError(f"{name} is an array with no sampling rate. Give `sampling_rate`.")
    if not isinstance(sampling_rate, Real) or sampling_rate % 1 or int(float(sampling_rate)) not in SAMPLING_RATES:
        limits = f"{SAMPLING_RATES[0]} to {SAMPLING_RATES[-1]} Hz"
        raise InputError(f"{name} has a sampling rate of {sampling_rate!r}. It must be an integer from {limits}.")
    if channels > MAX_CHANNELS:
        raise InputError(f"{name} has {channels} channels; the limit is {MAX_CHANNELS}.")


def check_samples(samples: np.ndarray, name: str) -> None:
    if not np.isfinite(samples).all():
        raise InputError(f"{name} has samples that are NaN or infinite.")


def to_numpy(value: Any) -> Any:
    """Convert a tensor on any device to an array, with floats as float32. Other values are returned unchanged."""
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.is_floating_point() else value).numpy(force=True)


def is_clip_list(value: Any) -> bool:
    """Return whether `value` is a list of clips. A list of numbers is a single clip."""
    return isinstance(value, list | tuple) and not (value and isinstance(value[0], Real))


def to_waveform(array: Any, name: str, channels: int | None = None) -> np.ndarray:
    """Convert an array, a tensor or nested lists to float32 (channels, samples), with integers scaled to ±1.

    Args:
        array: (samples,), (channels, samples), or (samples, channels) with more than `MAX_CHANNELS` samples.
        name: The subject of error messages.
        channels: The expected channel count, if known. It identifies a shorter (samples, channels) array.
    """
    array = to_numpy(array)
    try:
        samples = np.atleast_2d(array) if np.ndim(array) else np.array(None)
    except ValueError:
        samples = np.array(None)
    if samples.dtype.kind not in "fiu" or samples.ndim != 2:
        raise InputError(f"{name} must be a file or numbers shaped (samples,) or (channels, samples).")
    row_count, column_count = samples.shape
    if min(samples.shape) > MAX_CHANNELS:
        raise InputError(
            f"{name} has shape {samples.shape}: {min(samples.shape)} channels; the limit is {MAX_CHANNELS}."
        )
    if row_count > MAX_CHANNELS or (np.ndim(array) == 2 and row_count != channels == column_count):
        samples = np.ascontiguousarray(samples.T)
    if samples.dtype.kind == "f":
        check_samples(samples := samples.astype(np.float32, copy=False), name)
        return samples
    if samples.dtype.itemsize == 8:
        # No audio format has 64-bit integers: these come from Python lists of 16-bit samples.
        if not np.array_equal(samples, narrowed := samples.astype(np.int16)):
            raise InputError(f"{name} is 64-bit integers, whose full scale is unknown. Give int16, int32 or floats.")
        samples = narrowed
    scaled = samples.astype(np.float32)
    scaled *= 2.0 ** (1 - 8 * samples.dtype.itemsize)
    scaled -= samples.dtype.kind == "u"
    return scaled
