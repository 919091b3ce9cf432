"""CAM++ speaker encoders of 3D-Speaker, whose Python package is `speakerlab`."""

import os
from pathlib import Path
from typing import Any

from ..cues import SpeakerConfig, SpeakerEncoder
from ..cues.speaker.configuration import CAMPPLUS_DEPTHS, CAMPPLUS_MEL_REDUCTION
from ..errors import InputError
from . import run_conversion
from .config import SourceConfig
from .loading import list_checkpoints, load_state_dict, read_adjacent_config
from .mapping import KeyMapper

_CREDIT = (
    "Converted from a CAM++ speaker encoder trained with 3D-Speaker (https://github.com/modelscope/3D-Speaker; "
    "Wang et al., 2023). The weights keep the license of the original and of its training data."
)
# Training saves it beside classifier.ckpt and epoch_counter.ckpt.
_TRAINING_CHECKPOINT = "embedding_model.ckpt"
_SAMPLING_RATE = 16000


def convert(src: str | os.PathLike, out: str | os.PathLike) -> Path:
    """Write a `SpeakerEncoder` to `out` from `src`: a checkpoint or its directory. The tensors give the sizes."""
    return run_conversion(import_encoder, src, out)


def import_encoder(src: Path) -> SpeakerEncoder:
    checkpoint = _select_checkpoint(src) if src.is_dir() else src
    mapper = KeyMapper(load_state_dict(checkpoint))
    if not mapper.has_key("xvector.block1.tdnnd1.cam_layer"):
        raise InputError(f"{checkpoint.name!r} is not a CAM++ checkpoint, the only supported network of 3D-Speaker.")
    source_config = read_adjacent_config(checkpoint)
    if "model_args" in source_config.values or mapper.has_key("projection"):
        raise InputError(f"{checkpoint.name!r} is WeSpeaker's, whose filter bank differs. Convert it as `wespeaker`.")
    _check_front_end(source_config)
    fields = map_campplus(mapper.with_prefixes(target="backbone"))
    config = SpeakerConfig(features=["speaker_embedding"], front_end="povey", freeze_backbone=True, **fields)
    return mapper.build_model(SpeakerEncoder, config, _CREDIT)


def _select_checkpoint(directory: Path) -> Path:
    checkpoints = list_checkpoints(directory)
    checkpoints = [path for path in checkpoints if path.name == _TRAINING_CHECKPOINT] or checkpoints
    if not checkpoints:
        raise InputError(f"{str(directory)!r} has no checkpoint, such as {_TRAINING_CHECKPOINT} or a .bin or .pt file.")
    if len(checkpoints) > 1:
        raise InputError(
            f"{str(directory)!r} has {len(checkpoints)} checkpoints, such as {checkpoints[0]}. Name one file."
        )
    return checkpoints[0]


def _check_front_end(config: SourceConfig) -> None:
    """Check a training config, or FunASR's. Only the front end cannot be inferred from the tensors."""
    config.check_values(sample_rate=_SAMPLING_RATE)
    config.get_section("frontend_conf").check_values(fs=_SAMPLING_RATE)
    extractor = config.get_section("feature_extractor")
    extractor.check_values(obj="speakerlab.process.processor.FBank")
    extractor.get_section("args").check_values(mean_nor=True)


def map_campplus(mapper: KeyMapper) -> dict[str, Any]:
    """Map the keys that 3D-Speaker and WeSpeaker share to `CamPlusPlus`, and return its `SpeakerConfig` fields."""
    head, trunk = mapper.with_prefixes("head"), mapper.with_prefixes("xvector")
    head.rename_keys({"conv1": "stem.0", "bn1": "stem.1", "conv2": "reduction.0", "bn2": "reduction.1"})
    for index in range(2):
        stage = head.with_prefixes(f"layer{index + 1}", f"stages.{index}")
        stage.rename_key("0.shortcut", "shortcut")
        for conv_index in range(4):
            block_index, number = conv_index // 2, conv_index % 2 + 1
            stage.rename_key(f"{block_index}.conv{number}", f"convs.{conv_index}.0")
            stage.rename_key(f"{block_index}.bn{number}", f"convs.{conv_index}.1")
    trunk.rename_keys({"tdnn.linear": "subsampling.0", "tdnn.nonlinear.batchnorm": "subsampling.1"})
    for index, depth in enumerate(CAMPPLUS_DEPTHS):
        for layer_index in range(depth):
            source, target = f"block{index + 1}.tdnnd{layer_index + 1}", f"blocks.{index}.layers.{layer_index}"
            layer = trunk.with_prefixes(source, target)
            layer.rename_keys({"nonlinear1.batchnorm": "norm", "cam_layer.linear_local": "conv"})
            layer.rename_keys({"linear1": "bottleneck.0", "nonlinear2.batchnorm": "bottleneck.1"})
            layer.rename_keys({"cam_layer.linear1": "squeeze", "cam_layer.linear2": "excite"})
        transition = trunk.with_prefixes(f"transit{index + 1}", f"blocks.{index}")
        transition.rename_keys({"nonlinear.batchnorm": "norm", "linear": "projection"})
    trunk.rename_key("out_nonlinear.batchnorm", "norm")
    trunk.rename_keys({"dense.linear": "embedding.0", "dense.nonlinear.batchnorm": "embedding.1"})
    channels, flat_channels = trunk.get_tensor("tdnn.linear.weight").shape[:2]
    return {
        "backbone": "campplus",
        "backbone_width": channels,
        "mel_bins": flat_channels // len(head.get_tensor("conv1.weight")) * CAMPPLUS_MEL_REDUCTION,
        "embedding_size": len(trunk.get_tensor("dense.linear.weight")),
    }
