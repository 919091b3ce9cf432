"""Block-wise audio decoding of any container, on the timeline that a player shows."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from ..errors import InputError
from .headers import check_file_size, ends_with_flac_frame, get_min_duration
from .samples import check_format, check_samples
from .sources import SourceFile

BLOCK_SAMPLES = 2**16
MAX_GAP_SECONDS = 3600
# Containers and codecs whose last frame FFmpeg does not trim to the declared length.
_UNTRIMMED_FORMATS = {("mov,mp4,m4a,3gp,3g2,mj2", "aac"), ("ogg", "vorbis")}
_MAX_FRAME_SAMPLES = 2048
# MP3 files have tags at their end and, where several were concatenated, between frames.
_PACKETS_PER_TAG = 1000
_MAX_TRAILING_TAGS = 2
# Smaller differences between a time stamp and the sample count are jitter. They add up until they exceed this.
_MIN_GAP_SECONDS = 0.05
# Ogg stores a time stamp only for each page, and FFmpeg's estimates for its packets can be off by a frame.
_MIN_OGG_GAP_SECONDS = 0.25
# Time stamps that go back further than this mark concatenated files.
_MIN_RESET_SECONDS = 0.25


def select_stream(streams: Iterable[Any]) -> Any:
    """Return the stream that a player selects: the first flagged as default, else the first. Cover art is skipped."""
    candidates = (stream for stream in streams if not stream.disposition & Disposition.attached_pic)
    return max(candidates, key=lambda stream: bool(stream.disposition & Disposition.default), default=None)


def get_time_origin(container: InputContainer, stream: av.AudioStream, first_frame: av.AudioFrame) -> float:
    """Return the time stamp, in seconds, that a player shows as 0:00: the earliest start of any audio or video stream.

    The start of `stream` is that of its `first_frame`, since its own `start_time` may include the encoder delay.
    """
    starts = [
        max(float(other.start_time * other.time_base), 0)
        for other in chain(container.streams.audio, container.streams.video)
        if other is not stream and other.start_time is not None and other.time_base
        if not other.disposition & Disposition.attached_pic
    ]
    return min([first_frame.time or 0, *starts])


class AudioDecoder:
    """Decodes the default audio stream of a path, bytes or a file object. Several iterations may run concurrently.

    Attributes:
        name: The subject of error messages.
    """

    def __init__(self, source: Any, name: str) -> None:
        self.name = name
        self.file = SourceFile(source, name)

    def iter_blocks(self) -> Iterator[tuple[np.ndarray, int]]:
        """Yield float32 (channels, samples) blocks with their sampling rate. Damage raises when it is reached."""
        check_file_size(self.file)
        with self.file.open_container("audio") as container:
            stream = self._select_stream(container)
            frames = self._iter_frames(stream, self._iter_packets(container, stream))
            first = self._decode_first_frame(frames)
            origin = get_time_origin(container, stream, first)
            blocks = _convert_frames(self._fill_gaps(chain([first], frames), origin, container.format.name), first)
            if (container.format.name, stream.codec_context.name) in _UNTRIMMED_FORMATS and stream.duration:
                delay = round(((first.time or 0) - origin) * first.rate)
                blocks = _trim_to_length(blocks, delay + round(stream.duration * stream.time_base * first.rate))
            for block in blocks:
                check_samples(block, self.name)
                yield block, first.rate

    def check_packets(self) -> None:
        """Reject an empty, truncated or unreadable file. Only the first frame is decoded."""
        check_file_size(self.file)
        with self.file.open_container("audio") as container:
            stream = self._select_stream(container)
            packets = self._iter_packets(container, stream)
            self._decode_first_frame(self._iter_frames(stream, packets))
            for _ in packets:
                pass

    def _select_stream(self, container: InputContainer) -> Any:
        if (stream := select_stream(container.streams.audio)) is None:
            raise InputError(f"{self.name} has no sound: it is a silent video, truncated, or not audio at all.")
        if stream.codec_context is None:
            raise InputError(f"{self.name} has a truncated header, or is in a codec that FFmpeg cannot decode.")
        return stream

    def _iter_packets(self, container: InputContainer, stream: av.AudioStream) -> Iterator[av.Packet]:
        min_duration, end, last_packet = get_min_duration(container, stream), 0.0, None
        # A duration that is declared only for the container may be that of another stream.
        packets: Iterator[Any] = container.demux(stream) if stream.duration else container.demux()
        for packet in packets:
            if packet.pts is not None:
                end = max(end, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
            if packet.stream is stream:
                last_packet = packet if packet.size else last_packet
                yield packet
        if end < min_duration and not (
            container.format.name == "flac" and last_packet and ends_with_flac_frame(self.file, last_packet)
        ):
            raise InputError(f"{self.name} is truncated: it ends after {end:.1f} of about {min_duration:.1f} s.")

    def _iter_frames(self, stream: av.AudioStream, packets: Iterable[av.Packet]) -> Iterator[av.AudioFrame]:
        tag_count = 0
        for index, packet in enumerate(packets):
            try:
                yield from stream.decode(packet)
            except av.InvalidDataError:
                tag_count += 1
                if stream.container.format.name != "mp3" or tag_count > _MAX_TRAILING_TAGS + index // _PACKETS_PER_TAG:
                    raise

    def _decode_first_frame(self, frames: Iterator[av.AudioFrame]) -> av.AudioFrame:
        if (first := next(frames, None)) is None:
            raise InputError(f"{self.name} is empty: it has no samples.")
        check_format(first.layout.nb_channels, first.rate, self.name)
        return first

    def _fill_gaps(
        self, frames: Iterable[av.AudioFrame], origin: float, format_name: str
    ) -> Iterator[av.AudioFrame | float]:
        """Yield `frames`, and before each late one the seconds of silence that keep it at its time stamp."""
        position, tolerance = origin, 0.0
        min_gap = _MIN_OGG_GAP_SECONDS if format_name == "ogg" else _MIN_GAP_SECONDS
        for frame in frames:
            gap = 0.0 if frame.time is None else frame.time - position
            if gap > MAX_GAP_SECONDS:
                raise InputError(
                    f"{self.name} has a gap of {gap:.0f} s in its time stamps after {position - origin:.1f} s; "
                    f"the limit is {MAX_GAP_SECONDS} s."
                )
            if gap > _MIN_GAP_SECONDS and format_name == "flac":
                raise InputError(f"{self.name} is damaged: frames are missing after {position - origin:.1f} s.")
            if gap > tolerance:
                yield gap
            if gap > tolerance or gap < -_MIN_RESET_SECONDS:
                position += gap
            yield frame
            position, tolerance = position + frame.samples / frame.rate, min_gap


def _convert_frames(frames: Iterable[Any], reference: av.AudioFrame) -> Iterator[np.ndarray]:
    """Yield float32 blocks with the rate and layout of `reference`. Concatenated files may change either midway.

    Each item of `frames` is an `AudioFrame`, or a float: a duration of silence in seconds.
    """

    def get_format(frame: Any) -> tuple | None:
        return None if isinstance(frame, float) else (frame.rate, frame.layout.name, frame.format.name)

    channels = reference.layout.nb_channels
    for frame_format, group in groupby(frames, get_format):
        if frame_format is None:
            for remaining in range(round(sum(group) * reference.rate), 0, -BLOCK_SAMPLES):
                yield np.zeros((channels, min(remaining, BLOCK_SAMPLES)), np.float32)
            continue
        converter = av.AudioResampler("flt", reference.layout, reference.rate, frame_size=BLOCK_SAMPLES)
        for block in chain.from_iterable(map(converter.resample, chain(group, [None]))):
            yield block.to_ndarray().reshape(-1, channels).T.copy()


def _trim_to_length(blocks: Iterable[np.ndarray], length: int) -> Iterator[np.ndarray]:
    """Trim or pad `blocks` to `length` samples, unless they differ from it by more than a frame."""
    excess: list[np.ndarray] = []
    for block in blocks:
        remaining = max(length, 0)
        length -= block.shape[1]
        if remaining:
            yield block[:, :remaining]
        if length < 0:
            excess.append(block[:, remaining:])
        if length < -_MAX_FRAME_SAMPLES:
            yield from excess
            excess = []
    if 0 < length < _MAX_FRAME_SAMPLES:
        yield np.zeros((len(block), length), np.float32)
