"""Decoding of video to grayscale frames, with the orientation and timeline that a player shows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from ..errors import InputError
from .decoding import get_time_origin, select_stream
from .sources import SourceFile, format_source_name, get_content, is_file

MAX_SIDE = 4096
MAX_FRAME_RATE = 1000
# Containers round time stamps to the millisecond, which must not affect the choice of frame.
_TIME_STAMP_TOLERANCE = 0.002
_DURATION_TOLERANCE = 1.0
_DEFAULT_FRAME_RATE = 25


class Video:
    """The default video stream of a file. Its time zero is that of the audio that `AudioDecoder` returns.

    Attributes:
        name: The subject of error messages.
        seconds: The duration that the header declares, if any.
    """

    def __init__(self, source: Any, max_seconds: float) -> None:
        """`source` is a path, bytes, a file object or a `datasets` value."""
        # A value that `datasets` has decoded keeps a reference to its file.
        source = getattr(source, "_hf_encoded", source)
        self.name, source = format_source_name(source, "video"), get_content(source)
        if not is_file(source):
            raise InputError(
                f"{self.name} must be a path, bytes or a binary file object, not {type(source).__name__}. "
                "Give an array of mouth crops as `lips`."
            )
        self._file = SourceFile(source, self.name)
        self._max_seconds = max_seconds
        self._reformatter = VideoReformatter()
        with self._open_stream() as (container, stream):
            self._check_size(stream.codec_context.width, stream.codec_context.height)
            self.seconds = None if container.duration is None else container.duration / av.time_base
            self._check_length(self.seconds or 0)
            audio_stream = select_stream(container.streams.audio)
            audio_frame = None if audio_stream is None else next(container.decode(audio_stream), None)
            self._origin = None if audio_frame is None else get_time_origin(container, audio_stream, audio_frame)

    def iter_frames(self, rate: int) -> Iterator[np.ndarray]:
        """Yield the nearest (height, width) frame for each multiple of 1 / `rate` seconds; black before the first."""
        with self._open_stream() as (container, stream):
            index = 0
            blank = None
            for frame, start, end in self._iter_timed_frames(container, stream, 1 / rate):
                self._check_length(end)
                image = self._to_grayscale(frame, stream) if index / rate < end else None
                while image is not None and index / rate < end:
                    blank = np.zeros_like(image) if blank is None else blank
                    yield image if index / rate >= start else blank
                    index += 1
            if not index:
                raise InputError(f"{self.name} has no frame after time zero.")

    def iter_key_frames(self, count: int) -> Iterator[np.ndarray]:
        """Yield at most `count` key frames, spread over the duration. No other frame is decoded."""
        with self._open_stream() as (container, stream):
            previous = None
            for seconds in np.linspace(0, self.seconds or 0, count):
                try:
                    container.seek((container.start_time or 0) + round(seconds * av.time_base))
                except av.FFmpegError:
                    return
                frame = next(container.decode(stream), None)
                if frame is not None and frame.pts != previous:
                    previous = frame.pts
                    yield self._to_grayscale(frame, stream)

    @contextmanager
    def _open_stream(self) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        with self._file.open_container("video") as container:
            if (stream := select_stream(container.streams.video)) is None:
                raise InputError(f"{self.name} has no video stream.")
            if stream.codec_context is None:
                raise InputError(f"{self.name} has a truncated header, or is in a codec that FFmpeg cannot decode.")
            yield container, stream

    def _iter_timed_frames(
        self, container: InputContainer, stream: av.VideoStream, interval: float
    ) -> Iterator[tuple[av.VideoFrame, float, float]]:
        """Yield each frame with the times between which it is the nearest, starting at most `interval` / 2 early."""
        step = float(1 / (stream.guessed_rate or _DEFAULT_FRAME_RATE))
        origin, previous, previous_time, start, count = self._origin, None, 0.0, 0.0, 0
        for count, frame in enumerate(self._decode_frames(container, stream), 1):
            stamp = _get_time_stamp(frame, stream, step)
            stamp = (origin or 0) + previous_time + step * (count > 1) if stamp is None else stamp
            origin = stamp if origin is None else origin
            time = stamp - origin
            if previous is None:
                start, first_time = time - interval / 2, time
            elif time < previous_time - _DURATION_TOLERANCE:
                raise InputError(f"{self.name} has time stamps that jump back at {previous_time:.1f} s. Re-encode it.")
            else:
                boundary = time - min(time - previous_time, interval) / 2 + _TIME_STAMP_TOLERANCE
                yield previous, start, boundary
                start = boundary
            if count > MAX_FRAME_RATE * (time - first_time + 1):
                raise InputError(f"{self.name} has more than {MAX_FRAME_RATE} frames a second, which is the limit.")
            previous, previous_time = frame, time
        if previous is None or count == 1:
            raise InputError(f"{self.name} has fewer than two frames. Lip movement needs a video, not a still image.")
        length = float(previous.duration * previous.time_base) if previous.duration and previous.time_base else step
        yield previous, start, previous_time + length - _TIME_STAMP_TOLERANCE

    def _decode_frames(self, container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
        stream.codec_context.thread_type = "AUTO"
        last_end = None
        for packet in container.demux():
            if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                last_end = max(last_end or 0, float((stamp + (packet.duration or 0)) * packet.time_base))
            if packet.stream is stream:
                yield from stream.decode(packet)
        if last_end is not None and last_end < (self.seconds or 0) - _DURATION_TOLERANCE:
            raise InputError(f"{self.name} is truncated: it ends after {last_end:.1f} of {self.seconds:.1f} s.")

    def _to_grayscale(self, frame: av.VideoFrame, stream: av.VideoStream) -> np.ndarray:
        self._check_size(frame.width, frame.height)
        aspect_ratio = stream.sample_aspect_ratio or 1
        width = min(max(round(frame.width * aspect_ratio), 1), MAX_SIDE)
        return _apply_display_matrix(self._reformatter.reformat(frame, width, frame.height, "gray").to_ndarray(), frame)

    def _check_size(self, width: int, height: int) -> None:
        if max(width, height) > MAX_SIDE:
            raise InputError(f"{self.name} is {width}×{height} pixels; the limit is {MAX_SIDE} a side. Scale it down.")

    def _check_length(self, seconds: float) -> None:
        if seconds > self._max_seconds:
            raise InputError(f"{self.name} is longer than the limit of {self._max_seconds / 3600:g} hours. Split it.")


def _get_time_stamp(frame: av.VideoFrame, stream: av.VideoStream, step: float) -> float | None:
    """Return the presentation time. AVI stores only decoding times, from which FFmpeg guesses out of order."""
    if stream.container.format.name != "avi":
        return frame.time
    if frame.dts is None or stream.time_base is None:
        return None
    return float(frame.dts * stream.time_base) - stream.codec_context.reorder_depth * step


def _apply_display_matrix(image: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """Rotate and mirror `image`. The rotation angle alone would confuse a mirror with a 180° rotation."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return image
    (x_to_x, x_to_y), (y_to_x, y_to_y) = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2]
    x_sign, y_sign = x_to_x, y_to_y
    if abs(x_to_y) > abs(x_to_x):
        image, x_sign, y_sign = image.T, y_to_x, x_to_y
    return np.ascontiguousarray(image[:: -1 if y_sign < 0 else 1, :: -1 if x_sign < 0 else 1])
