"""Atomic writing of audio files in the format that their suffix names, and of raw PCM streams."""

import errno
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from tempfile import SpooledTemporaryFile, TemporaryFile, gettempdir
from typing import IO

import av
import numpy as np
import soundfile

from ..errors import InputError
from ..utils.files import add_path_to_errors, check_output_file, write_file_atomically
from .decoding import BLOCK_SAMPLES, AudioDecoder
from .samples import MAX_CHANNELS
from .sources import SourceFile, to_soundfile_path

logger = logging.getLogger(__name__)

_MAX_PEAK = 1 - 2**-15
# Lossy codecs overshoot, so their output is decoded and measured unless it has 12 dB of headroom.
_LOSSY_TARGET_PEAK = 10 ** (-0.25 / 20)
_MAX_UNVERIFIED_PEAK = 0.25
_ID3V1_SIZE = 128
_OPUS_RATE = 48000
_MAX_VORBIS_RATE = 192000
_LOSSY_BITS_PER_SAMPLE = 4
_MAX_BIT_RATE_PER_CHANNEL = 160000
_MAX_BUFFERED_BYTES = 2**24
# PyAV has no Vorbis encoder, and its MP3 encoder misstates its delay or fails. libsndfile writes these.
_SOUNDFILE_SUBTYPES = {"vorbis": "VORBIS", "mp3": "MPEG_LAYER_III"}


@dataclass(frozen=True)
class _Format:
    container: str
    codec: str
    sample_type: str = "fltp"
    is_lossy: bool = True
    # Lossy codecs treat further channels as surround sound, and filter one of them as a subwoofer's.
    max_channels: int = 2
    options: dict[str, str] = field(default_factory=dict)


FORMATS = {
    "wav": _Format("wav", "pcm_f32le", "flt", False, MAX_CHANNELS, {"rf64": "auto"}),
    "flac": _Format("flac", "flac", "s32", False, 8),
    "aiff": _Format("aiff", "pcm_s24be", "s32", False, MAX_CHANNELS),
    "aif": _Format("aiff", "pcm_s24be", "s32", False, MAX_CHANNELS),
    "mp3": _Format("mp3", "mp3"),
    "m4a": _Format("ipod", "aac"),
    "mp4": _Format("mp4", "aac"),
    "ogg": _Format("ogg", "vorbis"),
    "opus": _Format("opus", "libopus", "flt"),
    "webm": _Format("webm", "libopus", "flt"),
}


def get_output_format(path: Path) -> _Format:
    if (output_format := FORMATS.get(path.suffix[1:].lower())) is None:
        raise InputError(f"Cannot write {str(path)!r}: its name must end in .{', .'.join(FORMATS)}.")
    return output_format


def check_output_format(path: Path, sampling_rate: int | None = None, channels: int = 1) -> None:
    """Reject a `path` whose suffix names no known format, or one that lacks `sampling_rate` or `channels`."""
    if channels > (output_format := get_output_format(path)).max_channels:
        raise InputError(
            f"Cannot write {str(path)!r}: that format takes at most {output_format.max_channels} channels, "
            f"and the output has {channels}. Name it .wav."
        )
    if sampling_rate is None or output_format.codec == "libopus":
        return
    if sampling_rate not in (av.Codec(output_format.codec, "w").audio_rates or [sampling_rate]) or (
        output_format.codec == "vorbis" and sampling_rate > _MAX_VORBIS_RATE
    ):
        raise InputError(f"Cannot write {str(path)!r}: that format has no {sampling_rate} Hz. Name it .wav or .flac.")


def read_comment(path: Path) -> str | None:
    """Return the comment tag that `AudioWriter` writes, or None if it is missing or the file is unreadable."""
    with suppress(InputError), SourceFile(path, "The file").open_container("audio") as container:
        tags = chain(container.metadata.items(), *(stream.metadata.items() for stream in container.streams.audio))
        # FFmpeg appends the language of an ID3 comment to its key.
        return next((value for key, value in tags if key.lower() in ("comment", "comment-eng")), None)
    return None


class SampleBuffer:
    """Stores float32 (channels, samples) blocks in a temporary file.

    Args:
        path: The output that the samples are for. The file is then beside it, since /tmp may be in memory.
    """

    def __init__(self, channels: int, path: Path | None = None) -> None:
        self._channels, self._path = channels, path or Path(gettempdir())
        with add_path_to_errors(self._path):
            self._file: IO[bytes] = (
                TemporaryFile(dir=path.parent, buffering=0)  # noqa: SIM115
                if path
                else SpooledTemporaryFile(_MAX_BUFFERED_BYTES)  # noqa: SIM115
            )

    def append(self, block: np.ndarray) -> None:
        remaining = memoryview(block.astype(np.float32, copy=False).T.tobytes())
        with add_path_to_errors(self._path):
            while remaining:
                remaining = remaining[self._file.write(remaining) :]

    def iter_blocks(self) -> Iterator[np.ndarray]:
        self._file.seek(0)
        while content := self._file.read(4 * self._channels * BLOCK_SAMPLES):
            yield np.frombuffer(content, np.float32).reshape(-1, self._channels).T

    def close(self) -> None:
        self._file.close()


class AudioWriter:
    """Writes (channels, samples) blocks. They are buffered, because the attenuation depends on all of them."""

    def __init__(
        self, path: Path, sampling_rate: int, overwrite: bool = False, comment: str | None = None, channels: int = 1
    ) -> None:
        check_output_format(path, sampling_rate, channels)
        check_output_file(path, overwrite)
        self._path, self._sampling_rate, self._channels, self._overwrite = path, sampling_rate, channels, overwrite
        self._comment, self._peak, self._buffer = comment, 0.0, SampleBuffer(channels, path)

    def append(self, block: np.ndarray) -> None:
        self._peak = max(self._peak, float(np.abs(block).max(initial=0)))
        self._buffer.append(block)

    def finish(self) -> Path:
        """Write the file. If it would decode above full scale, attenuate it and log a warning."""
        output_format, peak = get_output_format(self._path), self._peak
        encode = _encode_with_soundfile if output_format.codec in _SOUNDFILE_SUBTYPES else _encode_with_av
        attenuation = _MAX_PEAK / peak if peak > 1 else 1.0
        with closing(self), write_file_atomically(self._path, self._overwrite) as temporary_path:
            while True:
                blocks = (block.T * np.float32(attenuation) for block in self._buffer.iter_blocks())
                encode(temporary_path, blocks, self._sampling_rate, self._channels, output_format, self._comment)
                if not output_format.is_lossy or peak * attenuation <= _MAX_UNVERIFIED_PEAK:
                    break
                decoded = AudioDecoder(temporary_path, f"The output {str(self._path)!r}").iter_blocks()
                if (decoded_peak := max(float(np.abs(block).max(initial=0)) for block, _ in decoded)) <= _MAX_PEAK:
                    break
                attenuation *= _LOSSY_TARGET_PEAK / decoded_peak
        if attenuation < 1:
            logger.warning(
                "%r is attenuated by %.1f dB to avoid clipping.", str(self._path), -20 * np.log10(attenuation)
            )
        return self._path

    def close(self) -> None:
        self._buffer.close()


class PCMWriter:
    """Writes raw samples as they arrive. A stream cannot be attenuated in advance, so integers clip, with a warning."""

    def __init__(self, file: IO[bytes], sample_type: str) -> None:
        self._file, self._dtype, self._has_clipped = file, np.dtype(sample_type), False

    def write(self, samples: np.ndarray) -> None:
        if np.issubdtype(self._dtype, np.signedinteger):
            if not self._has_clipped and np.abs(samples).max(initial=0) > 1:
                self._has_clipped = True
                logger.warning("The output exceeds full scale and is clipped. Lower the input level, or use f32le.")
            limits = np.iinfo(self._dtype)
            samples = (samples.astype(np.float64) * -limits.min).round().clip(limits.min, limits.max)
        self._file.write(samples.astype(self._dtype).tobytes())
        self._file.flush()


def _encode_with_av(
    path: Path,
    blocks: Iterable[np.ndarray],
    sampling_rate: int,
    channels: int,
    output_format: _Format,
    comment: str | None,
) -> None:
    """`blocks` are (samples, channels)."""
    # The input's speaker positions are unknown here.
    layout = {1: "mono", 2: "stereo"}.get(channels, f"{channels} channels")
    options, codec_options = output_format.options | {"fflags": "+bitexact"}, {}
    if output_format.codec == "aac":
        # By default, MP4 rounds its duration to milliseconds.
        options["movie_timescale"] = str(sampling_rate)
        # At these bit rates, the default coder takes twice as long and is no more accurate.
        codec_options["aac_coder"] = "fast"
    with av.open(f"file:{path}", "w", output_format.container, container_options=options) as container:
        if comment:
            container.metadata["comment"] = comment
        # Opus is always decoded at 48 kHz.
        rate = _OPUS_RATE if output_format.codec == "libopus" else sampling_rate
        stream = container.add_stream(
            output_format.codec, rate, codec_options, layout=layout, format=output_format.sample_type
        )
        assert isinstance(stream, av.AudioStream)
        if output_format.is_lossy:
            stream.codec_context.bit_rate = channels * min(
                _LOSSY_BITS_PER_SAMPLE * sampling_rate, _MAX_BIT_RATE_PER_CHANNEL
            )
        for frame in chain(_to_frames(blocks, sampling_rate, layout), [None]):
            container.mux(stream.encode(frame))


def _to_frames(blocks: Iterable[np.ndarray], sampling_rate: int, layout: str) -> Iterator[av.AudioFrame]:
    start = 0
    for block in blocks:
        frame = av.AudioFrame.from_ndarray(block.reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = sampling_rate, start
        start += len(block)
        yield frame


def _encode_with_soundfile(
    path: Path,
    blocks: Iterable[np.ndarray],
    sampling_rate: int,
    channels: int,
    output_format: _Format,
    comment: str | None,
) -> None:
    """libsndfile does not report every failed write, so the result is read back."""
    length, subtype = 0, _SOUNDFILE_SUBTYPES[output_format.codec]
    with suppress(soundfile.SoundFileError):
        with soundfile.SoundFile(
            to_soundfile_path(path), "w", sampling_rate, channels, subtype, format=output_format.container
        ) as file:
            if comment:
                file.comment = comment
            for block in blocks:
                file.write(block)
                length += len(block)
        if comment and output_format.codec == "mp3":
            _remove_id3v1_tag(path)
        if soundfile.info(to_soundfile_path(path)).frames == length:
            return
    raise OSError(errno.EIO, "the file was written incompletely")


def _remove_id3v1_tag(path: Path) -> None:
    """The tag duplicates the ID3v2 comment, and makes FFmpeg misjudge the length of a short MP3 file."""
    with path.open("rb+") as file:
        start = file.seek(-_ID3V1_SIZE, os.SEEK_END)
        if file.read(3) == b"TAG":
            file.truncate(start)
