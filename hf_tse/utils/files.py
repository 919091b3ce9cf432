"""File listing, atomic writes, and the check that keeps outputs from replacing inputs."""

import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from numbers import Number
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock

from ..errors import InputError

_TEMPORARY_PREFIX = ".hf-tse-"
_LOCK_NAME = "lock"


def as_path(name: str | os.PathLike) -> Path:
    """Expand `~`. `Path.expanduser` would raise for a file named ~take1.wav."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def find_files(directory: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    """Yield the non-hidden files in a fixed order. Links are followed, since corpora are often built from them."""
    visited = set()
    for parent, directories, files in os.walk(directory.absolute(), onerror=_raise_unreadable, followlinks=True):
        visited.add(Path(parent).resolve())
        visible = (name for name in directories if not name.startswith((".", "__MACOSX", "lost+found")))
        directories[:] = sorted(name for name in visible if Path(parent, name).resolve() not in visited)
        yield from (Path(parent, name) for name in sorted(files) if name[0] != "." and name.lower().endswith(suffixes))


def _raise_unreadable(error: OSError) -> None:
    """`os.walk` would skip the directory silently."""
    raise InputError(f"The directory {error.filename!r} cannot be read: {error.strerror}.")


class InputFiles:
    """The files that a command reads, which no output may replace under any name or link.

    Args:
        sources: Paths, file objects, and lists or dicts of them at any depth. Other values are ignored.
        directories: Directories in which every existing file is an input.
    """

    def __init__(self, *sources: Any, directories: Iterable[str | os.PathLike] = ()) -> None:
        self._file_ids: set[tuple[int, int] | str] = set()
        self._directory_ids = {_get_file_id(as_path(directory)) for directory in directories}
        self.add(sources)

    def add(self, source: Any) -> None:
        if isinstance(source, str | os.PathLike):
            self._file_ids.add(_get_file_id(as_path(source)))
        elif isinstance(source, Mapping):
            self.add(list(source.values()))
        elif isinstance(source, list | tuple):
            for item in source:
                if not isinstance(item, Number):
                    self.add(item)
        elif hasattr(source, "read"):
            self.add(getattr(source, "name", None))

    def check_output(self, output: str | os.PathLike) -> None:
        """Raise `InputError` if writing `output` would replace an input."""
        path = as_path(output)
        parents = path.resolve().parents if self._directory_ids and path.exists() else ()
        if _get_file_id(path) in self._file_ids or any(_get_file_id(item) in self._directory_ids for item in parents):
            raise InputError(f"The output {str(path)!r} is one of the inputs, which are never replaced.")


def _get_file_id(path: Path) -> tuple[int, int] | str:
    """The device and inode, or the absolute path of a missing file, which a rerun would read once it is written."""
    try:
        status = path.stat()
    except OSError, ValueError:
        return os.path.abspath(path)  # noqa: PTH100
    return status.st_dev, status.st_ino


def check_output_file(path: Path, overwrite: bool) -> None:
    if path.exists() and not path.is_file():
        raise InputError(f"Cannot write {str(path)!r}: it is a directory or a device. Name a file.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{str(path)!r} exists. To replace it, give overwrite=True or --overwrite.")
    if not path.parent.is_dir():
        raise InputError(f"Cannot write {str(path)!r}: the directory {str(path.parent)!r} does not exist.")


def check_output_directory(directory: str | os.PathLike) -> None:
    """Raise `InputError` unless `directory` is missing or empty."""
    path = as_path(directory)
    if path.exists() and not (path.is_dir() and all(map(_is_temporary, path.iterdir()))):
        raise InputError(f"{str(path)!r} exists already. Name a new or empty directory.")


@contextmanager
def add_path_to_errors(path: Path) -> Iterator[None]:
    """Name `path` in an `OSError`, which would otherwise name a temporary file or nothing."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"Cannot write {str(path)!r}: {error.strerror}.") from None


@contextmanager
def write_file_atomically(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` if the block succeeds."""
    check_output_file(path, overwrite)
    destination = path.resolve()
    with add_path_to_errors(path), create_temporary_directory(destination.parent) as directory:
        temporary_path = directory / "partial"
        yield temporary_path
        _sync_file(temporary_path)
        check_output_file(path, overwrite)
        if destination.exists():
            temporary_path.chmod(destination.stat().st_mode)
        temporary_path.replace(destination)


@contextmanager
def write_directory_atomically(directory: str | os.PathLike) -> Iterator[Path]:
    """Yield a temporary directory that becomes the new or empty `directory` if the block succeeds."""
    check_output_directory(directory)
    with write_files_atomically(directory) as temporary_directory:
        yield temporary_directory
        check_output_directory(directory)


@contextmanager
def write_files_atomically(directory: str | os.PathLike) -> Iterator[Path]:
    """Yield a temporary directory whose files replace those in `directory` if the block succeeds."""
    directory = as_path(directory).resolve()
    remove_stale_temporary_directories(directory.parent)
    # An existing directory may be a mount point or a working directory, so it is not replaced.
    with create_temporary_directory(directory if directory.is_dir() else directory.parent) as source:
        yield source
        files = [file for file in source.rglob("*") if file.is_file()]
        for file in files:
            _sync_file(file)
        if not directory.is_dir():
            source.rename(directory)
            return
        # The files that identify a dataset or a model are moved last.
        for file in sorted(files, key=lambda file: (file.parent == source, file.name == "config.json")):
            destination = directory / file.relative_to(source)
            destination.parent.mkdir(parents=True, exist_ok=True)
            file.replace(destination)


@contextmanager
def create_temporary_directory(parent: Path) -> Iterator[Path]:
    """Yield an empty hidden directory under `parent`. If the process is killed, the next call there removes it."""
    parent.mkdir(parents=True, exist_ok=True)
    _remove_stale_once_per_second(parent.absolute(), int(time.monotonic()))
    with TemporaryDirectory(dir=parent, prefix=_TEMPORARY_PREFIX) as root, FileLock(Path(root, _LOCK_NAME)):
        (directory := Path(root, "contents")).mkdir()
        yield directory


def remove_stale_temporary_directories(parent: Path) -> None:
    """Remove the temporary directories of dead processes, whose locks the operating system has released."""
    for root in parent.glob(f"{_TEMPORARY_PREFIX}*"):
        # `filelock.Timeout` is an OSError. A directory without contents may not have been locked yet.
        with suppress(OSError):
            if not root.is_symlink() and any(path.name != _LOCK_NAME for path in root.iterdir()):
                with FileLock(root / _LOCK_NAME, timeout=0):
                    pass
                shutil.rmtree(root)


@lru_cache(maxsize=16)
def _remove_stale_once_per_second(parent: Path, second: int) -> None:
    """Listing `parent` for each of many outputs would take quadratic time."""
    remove_stale_temporary_directories(parent)


def _is_temporary(path: Path) -> bool:
    return path.name.startswith(_TEMPORARY_PREFIX)


def _sync_file(path: Path) -> None:
    """Without fsync, a power failure could keep the rename and lose the contents."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
