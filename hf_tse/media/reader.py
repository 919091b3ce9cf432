"""Random access to audio, for training crops. The samples and errors are those of `load_audio`."""

import io
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import soundfile

from ..errors import InputError
from .audio import Audio, resolve_audio, scan_audio, to_samples
from .decoding import AudioDecoder
from .headers import check_file_size, has_exact_mp3_length, is_single_ogg_stream
from .samples import check_format, check_samples
from .sources import SourceFile, format_source_name, get_content, to_soundfile_path
from .spans import Span

FULL_RANGE: Span = (0.0, 1.0)

_LOSSLESS_SUBTYPES = ("PCM_", "FLOAT", "DOUBLE", "ULAW", "ALAW")
# MP3 frames take data from earlier ones, and decode to silence right after a seek.
_MP3_PREROLL_SAMPLES = 2**14
_SILENT_RMS = 1e-4
_COMPARED_SECONDS = 2
_MIN_COPY_CORRELATION = 0.999


@dataclass(frozen=True)
class CropRange:
    """The time range of a source that a sample contains. Time-aligned cues are cropped to it.

    Attributes:
        start, end: Seconds in the source.
        speed: The speed perturbation factor.
        delay: The onset in the sample, in seconds.
    """

    start: float
    end: float
    is_full_length: bool
    speed: float = 1.0
    delay: float = 0.0


class AudioReader:
    """Reads ranges of any source that `load_audio` accepts.

    Where libsndfile is known to agree with `AudioDecoder`, it seeks in the file; any other file is decoded in full.
    When seeking, Opus is decoded at the rate in its header instead of 48 kHz.

    Attributes:
        name: The subject of error messages.
    """

    def __init__(self, source: Any, role: str, sampling_rate: int | None = None) -> None:
        self.name = format_source_name(source, role)
        self._source = _resolve_source(source, role, sampling_rate)
        self._file = _open_seekable(self._source.file) if isinstance(self._source, AudioDecoder) else None
        if self._file is None:
            self._audio = self._decode_source()
            self.length, self.sampling_rate = self._audio.length, self._audio.sampling_rate
        else:
            self.length, self.sampling_rate = self._file.frames, self._file.samplerate

    @property
    def seconds(self) -> float:
        return self.length / self.sampling_rate

    @property
    def is_seekable(self) -> bool:
        return self._file is not None

    def read(self, start: int = 0, count: int | None = None) -> Audio:
        """Read at most `count` samples from index `start`, by default to the end."""
        count = min(self.length - start, self.length if count is None else count)
        if self._file is not None:
            with suppress(soundfile.SoundFileError):
                preroll = min(start, _MP3_PREROLL_SAMPLES) if self._file.format == "MP3" else 0
                self._file.seek(start - preroll)
                samples = self._file.read(preroll + count, dtype="float32", always_2d=True)[preroll:].T
                if samples.shape[1] >= count:
                    check_samples(samples, self.name)
                    return Audio(samples, self.sampling_rate)
            # libsndfile gives up on some valid lossy files. The decoder decides whether this one is damaged.
            self._audio, self._file = self._decode_source().resample(self.sampling_rate, self.length), None
        return self._audio.crop(start / self.sampling_rate, (start + count) / self.sampling_rate)

    def read_span(self, start_seconds: float, end_seconds: float) -> Audio:
        start, end = (to_samples(seconds, self.sampling_rate) for seconds in (start_seconds, end_seconds))
        return self.read(start, end - start)

    def sample_crop(
        self,
        seconds: float | None,
        rng: np.random.Generator,
        fraction_range: Span = FULL_RANGE,
        required_span: Span | None = None,
        step_seconds: float = 0,
    ) -> tuple[Audio, CropRange]:
        """Read at most `seconds` from a random position, avoiding silence if possible.

        Args:
            fraction_range: The fractions of the length between which the crop lies.
            required_span: Seconds that the crop must contain, even if that makes it longer.
            step_seconds: The crop starts at a multiple of this.
        """
        rate = self.sampling_rate
        first, last = (int(fraction * self.length) for fraction in fraction_range)
        count = last - first if seconds is None else min(max(to_samples(seconds, rate), 1), last - first)
        step = max(to_samples(step_seconds, rate), 1)
        min_start, max_start = first, last - count
        if required_span is not None:
            span_start, span_end = (min(max(to_samples(time, rate), first), last) for time in required_span)
            count = max(count, span_end - span_start // step * step)
            min_start, max_start = max(first, span_end - count), min(last - count, span_start)
        min_step = min(-(-min_start // step), max_start // step)
        start = step * int(rng.integers(min_step, max_start // step + 1))
        # If no step lies between `min_start` and `max_start`, the crop grows to reach the end of the span.
        count += max(min_start - start, 0) if required_span is not None else 0
        audio = self.read(start, count)
        if required_span is None and count < last - first and np.square(audio.samples).mean() <= _SILENT_RMS**2:
            amplitude = np.abs(self.read(first, last - first).samples).max(0)
            center = first + int(rng.choice(np.flatnonzero(amplitude >= amplitude.max() / 4)))
            start = min(max(center - count // 2, first), max_start) // step * step
            audio = self.read(start, count)
        return audio, CropRange(start / rate, (start + audio.length) / rate, count == self.length)

    def _decode_source(self) -> Audio:
        return self._source if isinstance(self._source, Audio) else scan_audio(self._source, np.inf)


def check_audio(source: Any, role: str, sampling_rate: int | None = None) -> None:
    """Raise `InputError` if `source` is missing, empty, truncated or unreadable, without decoding all of it."""
    source = _resolve_source(source, role, sampling_rate)
    if isinstance(source, AudioDecoder) and _open_seekable(source.file) is None:
        source.check_packets()


def resample_to_mono(audio: Audio, sampling_rate: int, speed: float = 1.0) -> np.ndarray:
    """Return mono samples at `sampling_rate`, shaped (length,) and played `speed` times as fast."""
    return Audio(audio.samples, round(audio.sampling_rate * speed)).to_mono().resample(sampling_rate).samples[0]


def get_file(source: Any) -> str | bytes | None:
    """Return the path or the bytes of a dataset value, or None if it contains an array."""
    content = get_content(source)
    return os.fspath(content) if isinstance(content, str | bytes | os.PathLike) else None


def is_same_file(first: Any, second: Any) -> bool:
    first, second = get_file(first), get_file(second)
    if isinstance(first, str) and isinstance(second, str):
        return os.path.abspath(first) == os.path.abspath(second)  # noqa: PTH100
    return first is not None and first == second


def is_same_utterance(first: AudioReader, second: AudioReader) -> bool:
    """Return whether both begin with the same signal, as two mixtures' targets do at different gains and lengths."""
    if first.sampling_rate != second.sampling_rate:
        return False
    count = min(first.length, second.length, _COMPARED_SECONDS * first.sampling_rate)
    left, right = (reader.read(0, count).samples[0] for reader in (first, second))
    return bool(abs(left @ right) > _MIN_COPY_CORRELATION * np.linalg.norm(left) * np.linalg.norm(right))


def _resolve_source(source: Any, role: str, sampling_rate: int | None) -> Audio | AudioDecoder:
    if source is None:
        raise InputError(f"The {role} is missing: its value is empty.")
    return resolve_audio(source, role, sampling_rate)


class _SoundFile(soundfile.SoundFile):
    def seekable(self) -> bool:
        """`seek` still works. If this were True, soundfile would seek after each read, which in FLAC is a search."""
        return False


def _open_seekable(source: SourceFile) -> soundfile.SoundFile | None:
    """Open `source` with libsndfile, or return None if its length or samples could differ from the decoder's."""
    check_file_size(source)
    content = source.content
    with suppress(soundfile.SoundFileError, TypeError):
        file = _SoundFile(io.BytesIO(content) if isinstance(content, bytes) else to_soundfile_path(content))
        # A file that was written to a pipe declares no length, or the largest possible one.
        if 0 < file.frames < 2**62 and _matches_decoder(file, source):
            check_format(file.channels, file.samplerate, source.name)
            return file
    return None


def _matches_decoder(file: soundfile.SoundFile, source: SourceFile) -> bool:
    if file.format == "FLAC":
        # In a truncated file or a stream copy, the declared range is missing and seeking raises.
        return file.seek(file.frames - 1) == file.frames - 1 and file.seek(0) == 0
    if file.format in ("OGG", "MP3"):
        with source.open() as raw_file:
            # libsndfile leaves surround Ogg in Vorbis channel order, and reads only the first of chained streams.
            is_exact = is_single_ogg_stream if file.format == "OGG" else has_exact_mp3_length
            return file.channels <= 2 and is_exact(raw_file)
    return file.subtype.startswith(_LOSSLESS_SUBTYPES)
