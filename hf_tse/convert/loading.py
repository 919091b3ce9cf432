"""Finds and loads a YAML config and a checkpoint in a directory or an archive, without running any of their code."""

import pickle
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any

import safetensors.torch
import torch
from torch import Tensor

from ..errors import InputError
from ..utils.files import create_temporary_directory
from .config import SourceConfig, read_config

_CONFIG_NAME = "config.yaml"
_CONFIG_SUFFIXES = (".yaml", ".yml")
_AVERAGED_CHECKPOINTS = ("avg_model.pt", "avg_best_model.pt", "avg_model")
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
CONFIG_AND_CHECKPOINT_PATTERNS = [f"*{suffix}" for suffix in (*_CONFIG_SUFFIXES, *_CHECKPOINT_SUFFIXES, "avg_model")]
_WRAPPER_KEYS = ("models", "state_dict", "model", "model_state_dict")
_MAX_UNPACKED_BYTES = 4 << 30


def load_state_dict(path: Path) -> dict[str, Tensor]:
    """Return a checkpoint's tensors, without the wrappers and key prefixes of a trainer or `DataParallel`."""
    if not path.is_file():
        raise InputError(f"The checkpoint {str(path)!r} is not a file.")
    state = _read_checkpoint(path)
    while isinstance(state, Mapping) and (wrapper := next((key for key in _WRAPPER_KEYS if key in state), None)):
        state = state[wrapper]
        # WeSep saves a list, with the extractor before any discriminator.
        state = state[0] if isinstance(state, list | tuple) and state else state
    if not (isinstance(state, Mapping) and state and all(isinstance(value, Tensor) for value in state.values())):
        raise InputError(f"The checkpoint {path.name!r} does not contain a state dict.")
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", str(key)): tensor.detach() for key, tensor in state.items()}


def _read_checkpoint(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:
        # torch's message advises loading the file unsafely, so it is not passed on.
        if isinstance(error, pickle.UnpicklingError) and (match := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(
                f"The checkpoint {path.name!r} is a pickle that would run code ({match[1]}). Only weights are loaded."
            ) from None
        raise InputError(f"The checkpoint {path.name!r} is truncated, damaged, or not a file of weights.") from None


def load_config_and_state(src: Path) -> tuple[SourceConfig, dict[str, Tensor]]:
    """Load a model from `src`: a directory, an archive of one, its config file or one of its checkpoints."""
    if src.is_dir():
        config, checkpoint = (src / name for name in _select_files(_list_files(src), src))
    elif src.suffix in _CONFIG_SUFFIXES:
        config, checkpoint = src, src.parent / _select_checkpoint(_list_files(src.parent), PurePath(src.name), src)
    elif _is_checkpoint(src):
        config, checkpoint = _find_config(src.absolute()), src
    else:
        return _load_archive(src)
    return read_config(config), load_state_dict(checkpoint)


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoints in `directory` and up to two levels below it."""
    return sorted(
        path
        for glob in ("*", "*/*", "*/*/*")
        for path in directory.glob(glob)
        if path.is_file() and _is_checkpoint(path)
    )


def read_adjacent_config(checkpoint: Path) -> SourceConfig:
    """Return the config of a checkpoint that need not have one, or an empty config."""
    candidates = [checkpoint.with_suffix(suffix) for suffix in _CONFIG_SUFFIXES] + [checkpoint.parent / _CONFIG_NAME]
    # A training run keeps its config beside `models/`.
    candidates += [path.parent / _CONFIG_NAME for path in checkpoint.absolute().parents[:2] if path.name == "models"]
    return next((read_config(path) for path in candidates if path.is_file()), SourceConfig({}))


def read_configs(src: Path) -> list[SourceConfig] | None:
    """Return the configs in or beside `src`, or None if it is an archive."""
    if src.is_dir():
        return [read_config(src / path) for path in _list_files(src) if _is_config(path)]
    if _is_config(src):
        return [read_config(src)]
    return [read_adjacent_config(src)] if _is_checkpoint(src) else None


def _list_files(directory: Path) -> list[PurePath]:
    return [path.relative_to(directory) for glob in ("*", "*/*") for path in directory.glob(glob) if path.is_file()]


def _is_checkpoint(path: PurePath) -> bool:
    return not _is_metadata(path) and (path.name in _AVERAGED_CHECKPOINTS or path.suffix in _CHECKPOINT_SUFFIXES)


def _is_config(path: PurePath) -> bool:
    return not _is_metadata(path) and path.suffix in _CONFIG_SUFFIXES


def _is_metadata(path: PurePath) -> bool:
    """macOS adds a `._` file for each file in an archive."""
    return path.name.startswith("._")


def _find_config(checkpoint: Path) -> Path:
    """Return the YAML file named like `checkpoint`, else config.yaml beside or above it, else the only YAML file."""
    siblings = list(filter(_is_config, checkpoint.parent.iterdir()))
    candidates = [path for path in siblings if path.stem == checkpoint.stem]
    candidates += [directory / _CONFIG_NAME for directory in checkpoint.parents[:2]]
    for path in candidates + (siblings if len(siblings) == 1 else []):
        if path.is_file():
            return path
    raise InputError(
        f"{str(checkpoint)!r} needs its config: {checkpoint.stem}.yaml beside it, or {_CONFIG_NAME} beside it or in "
        "the parent directory."
    )


def _select_files(paths: Iterable[PurePath], src: Path) -> tuple[PurePath, PurePath]:
    """Return the config and the checkpoint among `paths`, the relative paths of the files in `src`."""
    paths = sorted(paths)
    configs = list(filter(_is_config, paths))
    stems = {path.with_suffix("") for path in paths if _is_checkpoint(path)}
    # WeSpeaker's archives name both files after the model.
    named_like_checkpoint = [path for path in configs if path.with_suffix("") in stems]
    configs = [path for path in configs if path.name == _CONFIG_NAME] or named_like_checkpoint or configs
    configs = [path for path in configs if len(path.parts) == 1] or configs
    if not configs:
        raise InputError(f"{str(src)!r} has no YAML config, such as {_CONFIG_NAME}.")
    if len(configs) > 1:
        names = ", ".join(path.as_posix() for path in configs)
        raise InputError(f"{str(src)!r} has several configs: {names}. Name one of these files (after unpacking).")
    return configs[0], _select_checkpoint(paths, configs[0], src)


def _select_checkpoint(paths: Iterable[PurePath], config: PurePath, src: Path) -> PurePath:
    """Prefer the checkpoint named like `config`, then an averaged one. It must be beside `config` or in `models/`."""
    root = config.parent
    checkpoints = sorted(path for path in paths if path.parent in (root, root / "models") and _is_checkpoint(path))
    averaged = [path for path in checkpoints if path.name in _AVERAGED_CHECKPOINTS]
    averaged = [path for path in averaged if path == root / _AVERAGED_CHECKPOINTS[0]] or averaged
    checkpoints = [path for path in checkpoints if path.stem == config.stem] or averaged or checkpoints
    if not checkpoints:
        raise InputError(f"{str(src)!r} has no checkpoint, such as {_AVERAGED_CHECKPOINTS[0]}.")
    if len(checkpoints) > 1:
        raise InputError(f"{str(src)!r} has {len(checkpoints)} checkpoints, such as {checkpoints[0]}. Name one file.")
    return checkpoints[0]


def _load_archive(src: Path) -> tuple[SourceConfig, dict[str, Tensor]]:
    with create_temporary_directory(Path(tempfile.gettempdir())) as directory:
        try:
            config, checkpoint = _unpack_archive(src, directory)
        except tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError:
            raise InputError(f"{str(src)!r} is truncated, damaged, or not a tar or zip archive.") from None
        return read_config(config), load_state_dict(checkpoint)


def _unpack_archive(src: Path, directory: Path) -> list[Path]:
    # Tar is tested first, because an uncompressed tar of a checkpoint also passes for a zip.
    if tarfile.is_tarfile(src):
        with tarfile.open(src) as tar:
            members: dict[PurePath, Any] = {PurePosixPath(member.name): member for member in tar if member.isfile()}
            selected = [members[path] for path in _select_files(members, src)]
            return [_copy_member(tar.extractfile(item), item.name, item.size, directory) for item in selected]  # type: ignore[arg-type]
    with zipfile.ZipFile(src) as archive:
        members = {PurePosixPath(member.filename): member for member in archive.infolist() if not member.is_dir()}
        selected = [members[path] for path in _select_files(members, src)]
        return [_copy_member(archive.open(item), item.filename, item.file_size, directory) for item in selected]


def _copy_member(member: IO[bytes], name: str, size: int, directory: Path) -> Path:
    """Only the base name is used, so no member can be written outside `directory`."""
    if size > _MAX_UNPACKED_BYTES:
        raise InputError(f"{name!r} would unpack to more than {_MAX_UNPACKED_BYTES >> 30} GB. Unpack it yourself.")
    path = directory / PurePosixPath(name.replace("\\", "/")).name
    with member, path.open("wb") as file:
        shutil.copyfileobj(member, file)
    return path
