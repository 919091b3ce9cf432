"""Checks of container headers. FFmpeg and libsndfile decode a truncated file without an error."""

import os
from typing import IO, Literal

import av
from av.container import InputContainer

from ..errors import InputError
from .sources import SourceFile

# A writer to a pipe cannot fill in the size afterwards, and leaves the largest possible value.
_UNKNOWN_SIZE = 0x7F000000
# Some writers include the header in the declared size.
_SIZE_TOLERANCE = 64
_BYTE_ORDERS: dict[bytes, Literal["little", "big"]] = {b"RIFF": "little", b"RIFX": "big", b"FORM": "big"}
_MAX_OGG_PAGE_SIZE = 65307
_OGG_HEADER_SIZE = 27
_OGG_FIRST_PAGE = b"OggS\0\2"
_ID3_HEADER_SIZE = 10
# ID3v1 and APE tags follow the audio.
_MAX_MP3_TRAILER_SIZE = 512
# The containers that declare their duration rather than estimate it, with its tolerance in seconds.
_DURATION_TOLERANCES = {"flac": 0.001, "mp3": 0.05, "mov": 0.1, "matroska": 0.5}


def check_file_size(source: SourceFile) -> None:
    """Reject an empty file, and a WAV, AIFF or Ogg file that is shorter than its headers declare."""
    with source.open() as file:
        header, size = file.read(28), file.seek(0, os.SEEK_END)
        declared_size = 0
        if header[:4] in _BYTE_ORDERS:
            value = int.from_bytes(header[4:8], _BYTE_ORDERS[header[:4]])
            declared_size = 0 if value >= _UNKNOWN_SIZE else value - _SIZE_TOLERANCE
        elif header[:4] == b"RF64":
            declared_size = int.from_bytes(header[20:], "little", signed=True)
        elif header[:4] == b"OggS":
            offset = file.seek(max(size - _MAX_OGG_PAGE_SIZE, 0))
            preceding, marker, remainder = file.read().rpartition(b"OggS")
            page = (marker + remainder).ljust(_OGG_HEADER_SIZE, b"\0")
            segment_count = page[_OGG_HEADER_SIZE - 1]
            page_size = _OGG_HEADER_SIZE + segment_count + sum(page[_OGG_HEADER_SIZE:][:segment_count])
            declared_size = offset + len(preceding) + page_size
    if not size:
        raise InputError(f"{source.name} is empty: it has no samples.")
    if declared_size > size:
        raise InputError(f"{source.name} is truncated: it is shorter than its header says.")


def get_min_duration(container: InputContainer, stream: av.AudioStream) -> float:
    """Return the time in seconds that the file's packets must reach, or 0 if the header does not declare it."""
    name = container.format.name.split(",")[0]
    # MP3 declares its duration in the header that also gives the encoder delay.
    if name not in _DURATION_TOLERANCES or (name == "mp3" and not stream.start_time):
        return 0
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base) - _DURATION_TOLERANCES[name]
    return (container.duration or 0) / av.time_base - _DURATION_TOLERANCES[name]


def ends_with_flac_frame(source: SourceFile, packet: av.Packet) -> bool:
    """Return whether `packet` ends the file and passes FLAC's CRC-16.

    A stream copy (`ffmpeg -t 2 -c copy`) keeps the original's declared length, but ends on a frame boundary.
    """
    content, checksum = bytes(packet), 0
    for byte in content:
        checksum ^= byte << 8
        for _ in range(8):
            checksum = (checksum << 1) ^ (0x18005 if checksum & 0x8000 else 0)
    with source.open() as file:
        file.seek(-len(content), os.SEEK_END)
        return checksum == 0 and file.read() == content


def is_single_ogg_stream(file: IO[bytes]) -> bool:
    """Return whether an Ogg file is neither chained nor multiplexed."""
    file.seek(1)
    overlap = b""
    while block := file.read(2**20):
        if _OGG_FIRST_PAGE in overlap + block:
            return False
        overlap = block[-len(_OGG_FIRST_PAGE) :]
    return True


def has_exact_mp3_length(file: IO[bytes]) -> bool:
    """Return whether an MP3 file has a Xing header whose byte count matches the file's size."""
    header, start = file.read(_ID3_HEADER_SIZE), 0
    if header[:3] == b"ID3":
        start = _ID3_HEADER_SIZE + sum(byte << 7 * index for index, byte in enumerate(reversed(header[6:])))
    file.seek(start)
    # The tag is followed by three 32-bit fields: flags, the frame count and the byte count.
    fields = file.read(64).replace(b"Info", b"Xing").partition(b"Xing")[2]
    if int.from_bytes(fields[:4]) & 3 != 3:
        return False
    return 0 <= file.seek(0, os.SEEK_END) - start - int.from_bytes(fields[8:12]) <= _MAX_MP3_TRAILER_SIZE
