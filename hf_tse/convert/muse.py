"""The pretrained lip front end that MuSE and WeSep use: `visual_frontend.pt`."""

import os
from pathlib import Path

from ..cues.visual import VisualConfig, VisualEncoder
from ..errors import InputError
from . import run_conversion
from .loading import load_state_dict
from .mapping import KeyMapper

_CHECKPOINT_NAME = "visual_frontend.pt"
_CREDIT = (
    "Its lip front end is converted from the one that MuSE (https://github.com/zexupan/MuSE; Pan et al., 2021) "
    "takes from deep_avsr (https://github.com/lordmartian/deep_avsr), after Afouras et al."
)
_STAGE_COUNT = 4
_STAGE_KEYS = {
    "conv1a": "first.0",
    "bn1a": "first.1",
    "conv2a": "first.3",
    "outbna": "first_norm",
    "conv1b": "second.0",
    "bn1b": "second.1",
    "conv2b": "second.3",
    "outbnb": "second_norm",
}


def convert(src: str | os.PathLike, out: str | os.PathLike) -> Path:
    """Write a `VisualEncoder` without temporal blocks, for which the checkpoint has no weights.

    Args:
        src: The checkpoint, or a directory that contains it as `visual_frontend.pt`.
        out: A new or empty directory.
    """
    return run_conversion(_import_encoder, src, out)


def _import_encoder(src: Path) -> VisualEncoder:
    path = src / _CHECKPOINT_NAME if src.is_dir() else src
    mapper = KeyMapper(load_state_dict(path)).with_prefixes(target="front_end")
    if not mapper.has_key("frontend3D") or (stem := mapper.get_tensor("frontend3D.0.weight")).ndim != 5:
        raise InputError(f"The checkpoint {path.name!r} is not MuSE's lip front end, {_CHECKPOINT_NAME}.")
    mapper.set_tensor("stem.weight", stem)
    mapper.rename_key("frontend3D.1", "stem_norm")
    # The first stage saves a shortcut that it never runs.
    mapper.ignore_keys("resnet.layer1.downsample")
    for index in range(_STAGE_COUNT):
        stage = mapper.with_prefixes(f"resnet.layer{index + 1}", f"stages.{index}")
        stage.rename_keys(_STAGE_KEYS | ({"downsample": "shortcut"} if index else {}))
    config = VisualConfig(front_end_width=len(stem), temporal_blocks=0, freeze_front_end=True)
    return mapper.build_model(VisualEncoder, config, _CREDIT)
