"""WeSpeaker's ECAPA-TDNN, ResNet and CAM++ speaker encoders, alone or inside a WeSep model."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..cues import SpeakerConfig, SpeakerEncoder
from . import run_conversion
from .config import SourceConfig
from .loading import load_config_and_state, read_configs
from .mapping import KeyMapper
from .speakerlab import map_campplus

_CREDIT = (
    "Converted from a speaker encoder trained with WeSpeaker (https://github.com/wenet-e2e/wespeaker; "
    "Wang et al., 2023). The weights keep the license of the original and of its training data."
)
_BATCH_NORM_EPS = 1e-5
_POOLINGS = {"ASTP": "attentive", "TSTP": "statistics"}
_ECAPA_MODELS = {
    f"ECAPA_TDNN{infix}_c{size}": {
        "backbone": "ecapa_tdnn",
        "backbone_width": size,
        "ecapa_global_context": bool(infix),
    }
    for infix in ("", "_GLOB")
    for size in (512, 1024)
}
_RESNET_DEPTHS = {
    18: [2, 2, 2, 2],
    34: [3, 4, 6, 3],
    50: [3, 4, 6, 3],
    101: [3, 4, 23, 3],
    152: [3, 8, 36, 3],
    221: [6, 16, 48, 3],
    293: [10, 20, 64, 3],
}
_MODELS: dict[str, dict[str, Any]] = _ECAPA_MODELS | {
    f"ResNet{layer_count}": {"backbone": "resnet", "resnet_depths": depths, "resnet_bottleneck": layer_count >= 50}
    for layer_count, depths in _RESNET_DEPTHS.items()
}
_CAMPPLUS = "CAMPPlus"


def convert(src: str | os.PathLike, out: str | os.PathLike) -> Path:
    """Write a `SpeakerEncoder` to `out` from `src`: a model's directory, an archive of it, or one checkpoint."""
    return run_conversion(import_encoder, src, out)


def is_wespeaker_source(src: Path) -> bool:
    """Return whether `src` has a config with WeSpeaker's `model_args`, or is an archive, as WeSpeaker releases."""
    configs = read_configs(src)
    return configs is None or any("model_args" in config.values for config in configs)


def import_encoder(src: Path) -> SpeakerEncoder:
    root, state = load_config_and_state(src)
    dataset = root.get_section("dataset_args")
    dataset.check_values(frontend="fbank", cmvn=True)
    dataset.get_section("cmvn_args").check_values(norm_mean=True, norm_var=False)
    mapper = KeyMapper(state)
    fields = import_backbone(mapper, root, "model", "model_args")
    rate = dataset.get_size("resample_rate", 16000)
    check_fbank(dataset.get_section("fbank_args"), fields["mel_bins"], rate)
    # The classifier of the training speakers.
    mapper.ignore_keys("projection")
    config = SpeakerConfig(features=["speaker_embedding"], sampling_rate=rate, freeze_backbone=True, **fields)
    return mapper.build_model(SpeakerEncoder, config, _CREDIT)


def check_fbank(fbank: SourceConfig, mel_bins: int, sampling_rate: int) -> None:
    """Reject Kaldi filter bank options that `SpeakerEncoder` does not implement. Dither only affects training."""
    expected = {"frame_length": 25, "frame_shift": 10, "norm_mean": True, "norm_var": False}
    fbank.check_keys("dither", "num_mel_bins", "sample_rate", *expected)
    fbank.check_values(num_mel_bins=mel_bins, sample_rate=sampling_rate, **expected)


def import_backbone(mapper: KeyMapper, config: SourceConfig, name_key: str, arguments_key: str) -> dict[str, Any]:
    """Map a WeSpeaker network to the `SpeakerEncoder` that `mapper` targets, and return its `SpeakerConfig` fields.

    `name_key` and `arguments_key` are the keys in `config` of the network's name and constructor arguments.
    """
    name, arguments = config.get_choice(name_key, [*_MODELS, _CAMPPLUS]), config.get_section(arguments_key)
    mapper = mapper.with_prefixes(target="backbone")
    if name == _CAMPPLUS:
        # The other arguments are sizes, which the tensors give.
        arguments.check_values(pooling_func="TSTP", config_str="batchnorm-relu")
        return map_campplus(mapper)
    fields = dict(_MODELS[name])
    is_ecapa = fields["backbone"] == "ecapa_tdnn"
    arguments.check_keys("feat_dim", "embed_dim", "pooling_func", "emb_bn" if is_ecapa else "two_emb_layer")
    pooling = arguments.get_choice("pooling_func", _POOLINGS, "ASTP" if is_ecapa else "TSTP")
    fields |= {"mel_bins": arguments.get_size("feat_dim"), "embedding_size": arguments.get_size("embed_dim")}
    if is_ecapa:
        _map_ecapa(mapper, arguments.get_flag("emb_bn"))
    else:
        fields["resnet_second_embedding"] = arguments.get_flag("two_emb_layer")
        _map_resnet(mapper, fields["resnet_depths"], fields["resnet_bottleneck"], fields["resnet_second_embedding"])
    if pooling == "ASTP":
        mapper.rename_keys({"pool.linear1": "pooling.hidden", "pool.linear2": "pooling.score"})
    return fields | {"pooling": _POOLINGS[pooling]}


def _map_ecapa(mapper: KeyMapper, has_embedding_norm: bool) -> None:
    mapper.rename_keys({"layer1.conv": "stem.conv", "layer1.bn": "stem.norm", "conv": "aggregate", "bn": "norm"})
    for index in range(3):
        block = mapper.with_prefixes(f"layer{index + 2}.se_res2block", f"blocks.{index}")
        block.rename_keys({"0.conv": "enter.conv", "0.bn": "enter.norm", "2.conv": "leave.conv", "2.bn": "leave.norm"})
        block.rename_keys({"3.linear1": "squeeze", "3.linear2": "excite"})
        for scale in range(7):
            block.rename_keys({f"1.convs.{scale}": f"chain.{scale}.conv", f"1.bns.{scale}": f"chain.{scale}.norm"})
    weight, bias = mapper.get_tensor("linear.weight"), mapper.get_tensor("linear.bias")
    if has_embedding_norm:
        norm_scale, norm_shift = _get_norm_affine(mapper, "bn2")
        gain = mapper.get_tensor("bn2.weight")
        weight = (gain * norm_scale)[:, None] * weight
        bias = gain * (norm_scale * bias + norm_shift) + mapper.get_tensor("bn2.bias")
    mapper.set_layer("embedding", weight, bias)


def _map_resnet(mapper: KeyMapper, depths: list[int], has_bottleneck: bool, has_second_embedding: bool) -> None:
    mapper.rename_keys({"conv1": "stem.0", "bn1": "stem.1", "seg_1": "embedding"})
    for stage, depth in enumerate(depths):
        for index in range(depth):
            block = mapper.with_prefixes(f"layer{stage + 1}.{index}", f"stages.{stage}.{index}")
            for layer, target in enumerate(("first", "second", "third")[: 3 if has_bottleneck else 2], 1):
                block.rename_keys({f"conv{layer}": f"{target}.0", f"bn{layer}": f"{target}.1"})
            if index == 0 and (stage or has_bottleneck):
                block.rename_key("shortcut", "shortcut")
    if has_second_embedding:
        scale, shift = _get_norm_affine(mapper, "seg_bn_1")
        weight = mapper.get_tensor("seg_2.weight").float()
        mapper.set_layer("second_embedding", weight * scale, weight @ shift + mapper.get_tensor("seg_2.bias"))


def _get_norm_affine(mapper: KeyMapper, norm: str) -> tuple[Tensor, Tensor]:
    """Return the scale and shift of a batch norm's statistics, to fold into the adjacent linear layer."""
    mapper.ignore_keys(f"{norm}.num_batches_tracked")
    scale = torch.rsqrt(mapper.get_tensor(f"{norm}.running_var").float() + _BATCH_NORM_EPS)
    return scale, -mapper.get_tensor(f"{norm}.running_mean") * scale
