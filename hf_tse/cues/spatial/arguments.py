"""Parses and validates the `direction` and `mic_positions` arguments."""

from typing import Any

import numpy as np
from scipy.spatial.distance import pdist

from ...errors import InputError
from ...media.samples import MAX_CHANNELS
from .tables import Column, read_numeric_table

# Beyond this, the plane wave model does not hold, and the positions are probably in another unit.
_MAX_APERTURE_METERS = 2

_TIME_UNITS = {"s": 1, "sec": 1, "seconds": 1, "ms": 1e-3}
_ANGLE_UNITS = {"deg": 1, "degrees": 1, "rad": 180 / np.pi, "radians": 180 / np.pi}
_LENGTH_UNITS = {"m": 1, "metres": 1, "meters": 1, "cm": 1e-2, "mm": 1e-3}
_TRACK_COLUMNS = (
    Column(("seconds", "time", "timestamp", "t"), _TIME_UNITS, optional=True),
    Column(("azimuth", "azi", "az"), _ANGLE_UNITS),
    Column(("elevation", "elev", "ele", "el"), _ANGLE_UNITS, optional=True),
)
_POSITION_COLUMNS = (
    Column(("x",), _LENGTH_UNITS),
    Column(("y",), _LENGTH_UNITS),
    Column(("z",), _LENGTH_UNITS, optional=True),
)


def read_direction(value: Any) -> np.ndarray | None:
    """Return rows of (seconds, azimuth, elevation) sorted by time, or None if `value` is empty.

    A fixed direction is one row. Where the direction is unknown, both angles are NaN.

    Example:
        >>> read_direction("-30, 10").tolist()
        [[0.0, 330.0, 10.0]]
    """
    table = read_numeric_table(value, _TRACK_COLUMNS, "`direction`")
    if np.isnan(table).all():
        return None
    if table.size <= 2 and table.shape != (2, 1):
        table = np.array([[0, *table.flat, 0][:3]], float)
    if table.ndim != 2 or table.shape[1] != 3:
        raise InputError(
            "`direction` must be an azimuth, (azimuth, elevation), or rows of (seconds, azimuth, elevation). "
            f"Got numbers of shape {table.shape}."
        )
    track = table[~np.isnan(table).all(1)]
    if len(invalid := track[np.isinf(track).any(1) | np.isnan(track[:, 0])]):
        raise InputError(f"`direction` has an infinite value, or no time, in the row {invalid[0].tolist()}.")
    track[:, 2] = np.where(np.isnan(track[:, 1]), np.nan, np.nan_to_num(track[:, 2]))
    if (elevations := track[abs(track[:, 2]) > 90, 2]).size:
        raise InputError(f"`direction` has an elevation of {elevations[0]:g}°. It must be from -90 to 90.")
    track[:, 1] %= 360
    return None if np.isnan(track[:, 1]).all() else _sort_track(track)


def _sort_track(track: np.ndarray) -> np.ndarray:
    track = track[track[:, 0].argsort(kind="stable")]
    steps = np.diff(np.nan_to_num(track, nan=-360), axis=0)
    if (times := track[1:][(steps[:, 0] == 0) & steps.any(1), 0]).size:
        raise InputError(f"`direction` has two directions at {times[0]:g} s. Give one speaker's, each with its time.")
    return track


def read_mic_positions(value: Any) -> np.ndarray | None:
    """Return (microphones, 3) in meters, or None if `value` is empty."""
    positions = read_numeric_table(value, _POSITION_COLUMNS, "`mic_positions`")
    if np.isnan(positions).all():
        return None
    if positions.ndim != 2 or positions.shape[1] != 3 or len(positions) > MAX_CHANNELS:
        raise InputError(
            f"`mic_positions` must be a row of (x, y, z) for each of up to {MAX_CHANNELS} microphones. "
            f"Got numbers of shape {positions.shape}."
        )
    if not np.isfinite(positions).all():
        raise InputError("`mic_positions` has an empty or infinite value.")
    distances = pdist(positions)
    if not distances.all():
        raise InputError("`mic_positions` has two microphones at the same position.")
    if distances.max(initial=0) > _MAX_APERTURE_METERS:
        raise InputError(
            f"`mic_positions` are up to {distances.max():.3g} m apart; the limit is {_MAX_APERTURE_METERS} m. "
            "Are they in meters?"
        )
    return positions
