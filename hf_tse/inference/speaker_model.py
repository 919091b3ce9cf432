"""The speaker embedding model that decides who speaks when: pretrained from the Hub, or else the bundled encoder."""

import hashlib
import os
from contextlib import suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import huggingface_hub
import numpy as np
import torch
import torch.nn.functional as F
from huggingface_hub.errors import HTTPError, LocalEntryNotFoundError
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval, fuse_linear_bn_eval
from torchaudio.functional import resample

from ..convert import speakerlab, wespeaker
from ..convert.loading import CONFIG_AND_CHECKPOINT_PATTERNS
from ..core.components import Source, get_component
from ..core.modeling import BaseModel
from ..cues import SpeakerEncoder
from ..cues.speaker.processing import MIN_ENROLLMENT_SECONDS
from ..errors import InputError
from ..kernels import parallel_map
from ..media.sources import is_hub_id
from ..pretrained import DEFAULT_MODEL, bundled, list_bundled_models
from ..utils.files import as_path
from ..utils.tables import read_json_object


class PinnedFile(NamedTuple):
    repo_id: str
    filename: str
    revision: str
    sha256: str


SAMPLING_RATE = 16000
# CAM++ from its authors, under Apache-2.0.
DEFAULT_CHECKPOINT = PinnedFile(
    "funasr/campplus",
    "campplus_cn_common.bin",
    "e4b6ede7ce16997aff4ae69fbca1f0175e2afede",
    "3388cf5fd3493c9ac9c69851d8e7a8badcfb4f3dc631020c4961371646d5ada8",
)
# Of the first request: for the default model, which has a fallback, and for a model that the caller named.
_DEFAULT_TIMEOUT_SECONDS = 3
_NAMED_TIMEOUT_SECONDS = 15
# The Xet client raises RuntimeError.
_DOWNLOAD_ERRORS = (OSError, HTTPError, RuntimeError)
_SNAPSHOT_PATTERNS = ["*.json", *CONFIG_AND_CHECKPOINT_PATTERNS]
# Filter banks have a power floor, which would make the embedding of a quiet recording depend on its level.
_INPUT_RMS = 0.05
_MIN_RMS = 1e-8
# Seconds of audio per forward pass. On a CPU, the activations of a larger batch do not fit in the cache.
_CPU_BATCH_SECONDS = 12
_GPU_BATCH_SECONDS = 240


class SpeakerModel:
    """Computes speaker embeddings with an inference-only copy of `encoder`.

    Attributes:
        name: The Hub id, path or bundled name of the weights.
        notice: A one-line message if this is the fallback for the default model, otherwise None.
        fingerprint: The SHA-256 of the weights and options that determine an embedding.
    """

    sampling_rate = SAMPLING_RATE

    def __init__(self, encoder: SpeakerEncoder, name: str, notice: str | None = None) -> None:
        if "speaker_embedding" not in encoder.enabled_features:
            raise InputError(f"The speaker model {name!r} does not have the feature `speaker_embedding`.")
        self.name = name
        self.notice = notice
        self.embedding_size: int = encoder.config.embedding_size
        self._encoder = deepcopy(encoder).float().eval().requires_grad_(False)
        # The other features, and the transform that is trained for a separator, are not computed.
        self._encoder.enabled_features = {"speaker_embedding"}
        self._encoder.maps, self._encoder.transform = nn.ModuleDict(), nn.Identity()
        self.fingerprint = _hash_encoder(self._encoder)
        _fold_batch_norms(self._encoder)

    @property
    def is_fallback(self) -> bool:
        return self.notice is not None

    def to(self, device: torch.device | str) -> SpeakerModel:
        self._encoder.to(device)
        return self

    @torch.inference_mode()
    def embed(self, waveforms: np.ndarray | Tensor) -> np.ndarray:
        """Map (count, samples) at 16 kHz to float32 (count, embedding_size) of unit norm, whatever their levels."""
        waveforms = waveforms if isinstance(waveforms, Tensor) else np.asarray(waveforms)
        if waveforms.ndim != 2:
            raise InputError(f"`waveforms` must have the shape (count, samples), got {tuple(waveforms.shape)}.")
        count, length = waveforms.shape
        if not count:
            return np.zeros((0, self.embedding_size), np.float32)
        is_on_cpu = self._encoder.device.type == "cpu"
        batch_size = max((_CPU_BATCH_SECONDS if is_on_cpu else _GPU_BATCH_SECONDS) * SAMPLING_RATE // max(length, 1), 1)
        batches = [waveforms[start : start + batch_size] for start in range(0, count, batch_size)]
        return np.concatenate(list((parallel_map if is_on_cpu else map)(self._embed_batch, batches)))

    def _embed_batch(self, batch: np.ndarray | Tensor) -> np.ndarray:
        waveforms = batch if isinstance(batch, Tensor) else torch.from_numpy(np.array(batch, np.float32))
        waveforms = waveforms.to(self._encoder.device, torch.float32)
        waveforms = waveforms - waveforms.mean(1, keepdim=True)
        waveforms = waveforms * (_INPUT_RMS / waveforms.square().mean(1, keepdim=True).sqrt().clamp(min=_MIN_RMS))
        waveforms = F.pad(waveforms, (0, max(round(MIN_ENROLLMENT_SECONDS * SAMPLING_RATE) - waveforms.shape[1], 0)))
        waveforms = resample(waveforms, SAMPLING_RATE, self._encoder.config.sampling_rate)
        return F.normalize(self._encoder(waveforms)["speaker_embedding"].values, dim=1).cpu().numpy()


def _hash_encoder(encoder: SpeakerEncoder) -> str:
    config = encoder.config
    fields = ("backbone", "front_end", "pooling", "sampling_rate", "n_fft", "hop_length")
    digest = hashlib.sha256(repr([getattr(config, field) for field in fields]).encode())
    for key, tensor in encoder.state_dict().items():
        digest.update(key.encode() + tensor.cpu().numpy().tobytes())
    return digest.hexdigest()


def _fold_batch_norms(model: nn.Module) -> None:
    """Fold the norm of each (convolution or linear layer, batch norm) pair into the layer's weights."""
    for module in list(model.modules()):
        if not isinstance(module, nn.Sequential):
            continue
        match list(module):
            case [nn.Conv2d() as conv, nn.BatchNorm2d() as norm]:
                module[0], module[1] = fuse_conv_bn_eval(conv, norm), nn.Identity()
            case [nn.Linear() as linear, nn.BatchNorm1d(affine=True) as norm]:
                module[0], module[1] = fuse_linear_bn_eval(linear, norm), nn.Identity()
    model.to(memory_format=torch.channels_last)


def load_speaker_model(
    source: SpeakerModel | Source | None = None, device: torch.device | str | None = None
) -> SpeakerModel:
    """Load a speaker model. Only the default has a fallback: any other `source` that cannot be loaded is an error.

    Args:
        source: The Hub id or directory of an hf_tse model with a speaker encoder, of 3D-Speaker's CAM++ or of a
            WeSpeaker model; a checkpoint of these; the name of a bundled model; or a loaded model. By default
            `DEFAULT_CHECKPOINT`, or the bundled encoder if that is neither cached nor available.
        device: By default, the model stays where it is loaded.
    """
    model = _load_source(source)
    return model if device is None else model.to(device)


def _load_source(source: SpeakerModel | Source | None) -> SpeakerModel:
    if isinstance(source, SpeakerModel):
        return source
    if source is None:
        return _load_default()
    if isinstance(source, BaseModel):
        return SpeakerModel(_get_encoder(source), source.name_or_path or type(source).__name__)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"`speaker_model` must be a Hub id, a directory or a model, got {type(source).__name__}.")
    name = os.fspath(source)
    if name in list_bundled_models() and not Path(name, "config.json").is_file():
        return SpeakerModel(_get_encoder(bundled(name)), name)
    if name and as_path(name).exists():
        return SpeakerModel(_import_encoder(as_path(name)), name)
    if not is_hub_id(name):
        choices = ", ".join(list_bundled_models())
        raise InputError(f"The speaker model {name!r} is not a directory, a Hub id or a bundled model ({choices}).")
    is_pinned, timeout = name == DEFAULT_CHECKPOINT.repo_id, _NAMED_TIMEOUT_SECONDS
    try:
        path = _download_pinned(DEFAULT_CHECKPOINT, timeout) if is_pinned else _download_snapshot(name, timeout)
    except _DOWNLOAD_ERRORS as error:
        raise InputError(f"The speaker model {name!r} cannot be downloaded: {' '.join(str(error).split())}") from None
    return SpeakerModel(_import_encoder(path), name)


def _load_default() -> SpeakerModel:
    try:
        path = _download_pinned(DEFAULT_CHECKPOINT, _DEFAULT_TIMEOUT_SECONDS)
    except _DOWNLOAD_ERRORS:
        notice = (
            f"The speaker model {DEFAULT_CHECKPOINT.repo_id} is not cached and cannot be downloaded, so the less "
            f"accurate encoder of the bundled {DEFAULT_MODEL!r} identifies speakers."
        )
        return SpeakerModel(_get_encoder(bundled(DEFAULT_MODEL)), DEFAULT_MODEL, notice)
    return SpeakerModel(speakerlab.import_encoder(path), DEFAULT_CHECKPOINT.repo_id)


def _download_pinned(file: PinnedFile, timeout: float) -> Path:
    """Return the verified file. A cached one needs no request."""
    location: dict[str, Any] = {"repo_id": file.repo_id, "filename": file.filename, "revision": file.revision}
    if not isinstance(path := huggingface_hub.try_to_load_from_cache(**location), str):
        # Unlike the download, this request is not retried, so it fails quickly without a network.
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(**location), timeout=timeout)
        path = huggingface_hub.hf_hub_download(**location)
    with Path(path).open("rb") as stream:
        if (sha256 := hashlib.file_digest(stream, "sha256").hexdigest()) != file.sha256:
            raise InputError(
                f"{path!r} has the SHA-256 {sha256}, expected {file.sha256}. "
                f"Delete it with `hf cache rm model/{file.repo_id}`, and it is downloaded again."
            )
    return Path(path)


def _download_snapshot(repo_id: str, timeout: float) -> Path:
    """Download only configs and weights. If the Hub does not answer, return the cached snapshot."""
    download = partial(huggingface_hub.snapshot_download, repo_id, allow_patterns=_SNAPSHOT_PATTERNS)
    try:
        # The download's own first request has no timeout.
        huggingface_hub.HfApi().model_info(repo_id, timeout=timeout)
    except _DOWNLOAD_ERRORS:
        with suppress(LocalEntryNotFoundError):
            return Path(download(local_files_only=True))
        raise
    return Path(download())


def _import_encoder(path: Path) -> SpeakerEncoder:
    """Load an hf_tse directory, or convert another toolkit's files in memory."""
    if (config := path / "config.json").is_file() and str(read_json_object(config).get("model_type")).startswith("tse"):
        return _get_encoder(path)
    return (wespeaker if wespeaker.is_wespeaker_source(path) else speakerlab).import_encoder(path)


def _get_encoder(source: Source) -> SpeakerEncoder:
    return cast(SpeakerEncoder, get_component(source, "speaker"))
