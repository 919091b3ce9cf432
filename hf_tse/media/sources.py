"""The forms in which users give a file: a path, bytes, a file object, a `datasets` value or a Hub id."""

import io
import os
import re
import shutil
import sys
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import gettempdir
from typing import IO, Any

import av
from av.container import InputContainer

from ..errors import InputError
from ..utils.files import as_path, create_temporary_directory

VIDEO_SUFFIXES = (
    *(".mp4", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".m4v", ".wmv", ".flv", ".mts", ".m2ts", ".ts"),
    *(".3gp", ".3g2", ".ogv", ".vob", ".mxf", ".asf", ".f4v"),
)
MEDIA_SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".m4a", ".m4b", ".aac", ".ogg", ".oga", ".opus", ".spx", ".aif", ".aiff", ".aifc"),
    *(".caf", ".wma", ".amr", ".awb", ".3ga", ".au", ".sph", ".mka", ".weba", ".w64", ".rf64", ".bwf", ".mp2"),
    *(".ac3", ".eac3", ".dts", ".wv", ".ape", ".tta", *VIDEO_SUFFIXES),
)
HUB_ID = r"\w[\w.-]*/\w[\w.-]*"
CONTENT_KEYS = ("array", "audio", "bytes", "path")
_MAX_BUFFERED_BYTES = 2**24


def is_hub_id(name: str | os.PathLike) -> bool:
    """Return whether `name` has the form `owner/name` and no local directory `owner` exists."""
    return bool(re.fullmatch(HUB_ID, os.fspath(name))) and not Path(name).parent.is_dir()


def is_file(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | bytes | bytearray) or hasattr(source, "read")


def get_content(source: Any) -> Any:
    """Return the first non-empty `CONTENT_KEYS` entry of a mapping, or None. Other values are returned unchanged."""
    if not isinstance(source, Mapping):
        return source
    values = (source.get(key) for key in CONTENT_KEYS)
    return next((value for value in values if value is not None and not (isinstance(value, bytes) and not value)), None)


def get_path(source: Any) -> Path | None:
    """Return the path that `source` names, if any."""
    return None if (text := _get_path_text(source)) is None else as_path(text)


def format_source_name(source: Any, role: str) -> str:
    """Return the subject of an error message, such as "The mixture 'a.wav'"."""
    return f"The {role}" if (text := _get_path_text(source)) is None else f"The {role} {text!r}"


def _get_path_text(source: Any) -> str | None:
    if isinstance(source, Mapping):
        source = source.get("path")
    elif hasattr(source, "read"):
        source = getattr(source, "name", None)
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def to_soundfile_path(path: Path) -> str | bytes:
    """Return `path` as soundfile can open it.

    Windows needs text, since it decodes bytes in the ANSI code page. Elsewhere soundfile cannot encode text names that
    are not UTF-8. The path is absolute because libsndfile reads "-" as a standard stream.
    """
    return str(path.absolute()) if sys.platform == "win32" else os.fsencode(path.absolute())


class SourceFile:
    """The content of a path, bytes or a file object, which can be opened several times concurrently.

    Pipes and file objects are copied. A file object keeps its position.

    Attributes:
        name: The subject of error messages.
        path: The path, if `source` names a regular file.
        content: The bytes, or the path of the file or of its temporary copy.
    """

    def __init__(self, source: Any, name: str) -> None:
        self.name = name
        self.path: Path | None = None
        self.content: Path | bytes
        if isinstance(source, bytes | bytearray):
            self.content = bytes(source)
        elif isinstance(source, str | os.PathLike):
            self.content = as_path(source)
            if self.content.is_file():
                self.path = self.content
            else:
                with self.open() as pipe:
                    self.content = self._copy_file(pipe)
        elif isinstance(source, io.TextIOBase):
            raise InputError(f"{name} is a file opened as text. Open it with 'rb'.")
        elif getattr(source, "seekable", bool)():
            position = source.tell()
            source.seek(0)
            self.content = self._copy_file(source)
            source.seek(position)
        else:
            self.content = self._copy_file(source)

    def open(self) -> IO[bytes]:
        try:
            return io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content.open("rb")
        except FileNotFoundError:
            raise InputError(f"{self.name} does not exist.") from None
        except OSError as error:
            raise InputError(f"{self.name} cannot be read: {error.strerror}.") from None

    @contextmanager
    def open_container(self, media_type: str) -> Iterator[InputContainer]:
        """Open the file with FFmpeg. Its errors are raised as "cannot be read as `media_type`"."""
        # With a file object and no protocols, FFmpeg never interprets a name as a URL.
        options = {"protocol_whitelist": "none"}
        try:
            with self.open() as file, av.open(file, "r", container_options=options) as container:
                yield container
        except (av.FFmpegError, OSError) as error:
            cause = f"it is damaged, truncated or of another type ({error.strerror})"
            raise InputError(f"{self.name} cannot be read as {media_type}: {cause}.") from None

    def _copy_file(self, file: IO[bytes]) -> Path | bytes:
        buffer = bytearray()
        while len(buffer) < _MAX_BUFFERED_BYTES:
            if not (block := file.read(_MAX_BUFFERED_BYTES)):
                return bytes(buffer)
            buffer += block
        weakref.finalize(self, (stack := ExitStack()).close)
        path = stack.enter_context(create_temporary_directory(Path(gettempdir()))) / "copy"
        with path.open("wb") as copy:
            copy.write(buffer)
            shutil.copyfileobj(file, copy)
        return path


def store_file(path: str, role: str) -> dict[str, Any]:
    """Return a custom cue's file as a dataset value, with its base name only.

    The keys differ from those of an audio value, which preparers receive unchanged.
    """
    with SourceFile(path, format_source_name(path, role)).open() as file:
        return {"file_name": Path(path).name, "content": file.read()}


@contextmanager
def restore_stored_files(arguments: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield `arguments` with each `store_file` value replaced by the path of a temporary copy."""
    restored = dict(arguments)
    with ExitStack() as stack:
        for role, value in arguments.items():
            if isinstance(value, Mapping) and value.keys() == {"file_name", "content"}:
                # The name comes from a dataset and must not escape the temporary directory.
                if (name := Path(value["file_name"] or "").name) in ("", ".."):
                    raise InputError(f"The stored file of `{role}` has no usable name: {value['file_name']!r}.")
                directory = stack.enter_context(create_temporary_directory(Path(gettempdir())))
                (copy := directory / name).write_bytes(value["content"] or b"")
                restored[role] = str(copy)
        yield restored
