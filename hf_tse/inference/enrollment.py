"""Encoded enrollments and their file format."""

import hashlib
import json
import os
import re
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..errors import InputError
from ..media.samples import is_clip_list
from ..media.sources import format_source_name, get_content
from ..modeling_tse import TSEForExtraction
from ..pretrained import bundled, list_bundled_models
from ..utils.files import as_path, write_file_atomically

SPEAKER_CUE = "speaker"
_SUFFIX = ".safetensors"
_FORMAT_NAME, _FORMAT_VERSION = "hf_tse voice", 2
# Version 2 added this tensor.
_WAVEFORM_KEY = "waveform"


@dataclass(frozen=True)
class SpeakerLabel:
    """The `speaker` argument, as an enrollment: a speaker's name, or a number counted from 1."""

    value: int | str


@dataclass(frozen=True, eq=False)
class Voice:
    """The result of `TSEPipeline.enroll`. Pass it, or the path of its file, as `enrollment` to the same model.

    Attributes:
        features: The values of each speaker feature, with a batch size of 1.
        encoder: The fingerprint of the speaker encoder that computed them.
        waveform: The encoder's input, which assignment needs. None in a file of format version 1.
    """

    features: dict[str, Tensor] = field(repr=False)
    encoder: str
    waveform: np.ndarray | None = field(default=None, repr=False)

    def save(self, path: str | os.PathLike, overwrite: bool = False) -> None:
        path = as_path(path)
        if path.suffix.lower() != _SUFFIX:
            raise InputError(f"Cannot write {str(path)!r}: the name of an encoded enrollment must end in {_SUFFIX}.")
        tensors = {
            name: values.cpu().clone(memory_format=torch.contiguous_format) for name, values in self.features.items()
        }
        if self.waveform is not None:
            tensors[_WAVEFORM_KEY] = torch.tensor(self.waveform)
        metadata = {"format": f"{_FORMAT_NAME} {_FORMAT_VERSION}", "encoder": self.encoder}
        with write_file_atomically(path, overwrite) as temporary_path:
            temporary_path.write_bytes(save(tensors, metadata))

    @classmethod
    def load(cls, path: str | os.PathLike) -> Self:
        name = format_source_name(path, "enrollment")
        try:
            with safe_open(as_path(path), "pt") as file:
                metadata = file.metadata() or {}
                if not (match := re.fullmatch(f"{_FORMAT_NAME} (.+)", metadata.get("format", ""))):
                    raise InputError(f"{name} is not a file that `enroll` wrote.")
                if match[1] not in map(str, range(1, _FORMAT_VERSION + 1)):
                    raise InputError(
                        f"{name} has format version {match[1]}, but this hf_tse reads up to {_FORMAT_VERSION}. "
                        "Upgrade hf_tse, or enroll the clips again."
                    )
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        except FileNotFoundError:
            raise InputError(f"{name} does not exist.") from None
        except (SafetensorError, OSError) as error:
            raise InputError(f"{name} cannot be read: {error}") from None
        waveform = tensors.pop(_WAVEFORM_KEY, None)
        if waveform is not None and not (waveform.ndim == 1 and len(waveform) and waveform.isfinite().all()):
            raise InputError(f"{name} is damaged: its `{_WAVEFORM_KEY}` is not a finite mono signal.")
        return cls(tensors, metadata.get("encoder", ""), None if waveform is None else waveform.float().numpy())


def load_encoded_enrollment(enrollment: Any) -> Voice | None:
    """Return the `Voice` that `enrollment` is or names, or None if it is audio."""
    sources = [get_content(source) for source in (enrollment if is_clip_list(enrollment) else [enrollment])]
    if not any(map(_is_encoded, sources)):
        return None
    if len(sources) > 1:
        raise InputError(
            "An encoded enrollment cannot be joined with other enrollments. Enroll all the clips together."
        )
    return sources[0] if isinstance(sources[0], Voice) else Voice.load(sources[0])


def _is_encoded(source: Any) -> bool:
    is_path = isinstance(source, str | os.PathLike)
    return os.fspath(source).lower().endswith(_SUFFIX) if is_path else isinstance(source, Voice)


def compute_fingerprint(model: TSEForExtraction) -> str | None:
    """Hash the speaker encoder, if any. Half precision and config fields at their defaults do not affect the hash."""
    if SPEAKER_CUE not in model.cues:
        return None
    config = model.config.cues[SPEAKER_CUE]
    defaults, values = type(config)().get_field_values(), config.get_field_values()
    changed = {name: value for name, value in values.items() if json.dumps(value) != json.dumps(defaults[name])}
    digest = hashlib.sha256(json.dumps(changed, sort_keys=True).encode())
    for _, weights in sorted(model.cues[SPEAKER_CUE].state_dict().items()):
        digest.update(weights.to("cpu", torch.bfloat16).contiguous().view(torch.int16).numpy().tobytes())
    return digest.hexdigest()


def find_bundled_model(voice: Voice) -> str | None:
    """Return the name of the first bundled model whose speaker encoder computed `voice`."""
    return next((name for name in list_bundled_models() if _load_fingerprint(bundled(name)) == voice.encoder), None)


@cache
def _load_fingerprint(model_directory: str) -> str | None:
    return compute_fingerprint(TSEForExtraction.from_pretrained(model_directory))
