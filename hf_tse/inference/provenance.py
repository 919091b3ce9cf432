"""Hashes everything that determines an output, so that a rerun skips only identical work."""

import hashlib
import json
import os
import secrets
from collections.abc import Mapping
from functools import lru_cache
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np

from ..media.audio import Audio
from ..media.samples import to_numpy
from ..media.writing import read_comment
from ..modeling_tse import TSEForExtraction
from ..processing_tse import TSEProcessor
from ..utils.files import as_path
from .enrollment import SpeakerLabel, Voice

_VOLATILE_CONFIG_KEYS = ("_name_or_path", "transformers_version", "architectures", "auto_map", "credits", "dtype")


def hash_model(model: TSEForExtraction, processor: TSEProcessor) -> bytes:
    """Hash the weights and both configurations, but not where or by which version they were saved."""
    configs = json.dumps([model.config.to_diff_dict(), processor.sampling_rate, processor.cues, str(model.dtype)])
    stable_configs = json.dumps(json.loads(configs, object_hook=_drop_volatile_keys), sort_keys=True)
    return ContentHasher().hash_value([stable_configs.encode(), model.state_dict()])


def _drop_volatile_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in _VOLATILE_CONFIG_KEYS}


def check_same_work(path: Path, comment: str) -> None:
    """Raise `FileExistsError` unless the existing output at `path` has the digest `comment` in its comment tag."""
    if read_comment(path) != comment:
        raise FileExistsError(
            f"{str(path)!r} exists, and is not known to come from this mixture with these cues, options and model. "
            "Name another directory, or give overwrite=True or --overwrite."
        )


class ContentHasher:
    """Computes SHA-256 digests of samples. A file counts by its contents, and its path does not count."""

    def __init__(self) -> None:
        # A file that many samples share is read once.
        self._hash_file = lru_cache(_hash_file)

    def hash_value(self, value: Any) -> bytes:
        """Return a random digest for a value that cannot be read twice, such as a pipe: it never matches."""
        match to_numpy(value):
            case bytes() | bytearray() | memoryview():
                return hashlib.sha256(value).digest()
            case str() | os.PathLike() if os.path.isfile(as_path(value)):  # noqa: PTH113
                return self._hash_file(as_path(value))
            case str() | os.PathLike() if os.path.exists(as_path(value)) and not as_path(value).is_dir():  # noqa: PTH110
                return secrets.token_bytes()
            case None | str() | os.PathLike() | Number() | SpeakerLabel():
                return self.hash_value(repr(value).encode())
            case np.ndarray() as array if not array.dtype.hasobject:
                return self.hash_value([repr((array.dtype, array.shape)).encode(), np.ascontiguousarray(array).data])
            case Mapping():
                return self.hash_value([[str(key).encode(), value[key]] for key in sorted(value, key=str)])
            case list() | tuple() | np.ndarray():
                return self.hash_value(b"list" + b"".join(map(self.hash_value, value)))
            case Voice():
                return self.hash_value([value.encoder, value.features, value.waveform])
            case Audio():
                return self.hash_value([value.sampling_rate, *map(self.hash_value, value.iter_blocks())])
            case _ if getattr(value, "seekable", bool)() and hasattr(value, "readinto"):
                position = value.tell()
                value.seek(0)
                digest = hashlib.file_digest(value, "sha256").digest()
                value.seek(position)
                return digest
        return secrets.token_bytes()


def _hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
