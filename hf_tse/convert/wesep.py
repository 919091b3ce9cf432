"""WeSep's BSRNN models, in the formats of REAL-TSE and the 2024 toolkit. Defaults are those of their constructors."""

import os
from pathlib import Path
from typing import Any

from ..conditioning import Injection
from ..configuration_tse import TSEConfig
from ..errors import InputError
from ..modeling_tse import TSEForExtraction
from . import bsrnn, run_conversion
from .bsrnn import FUSIONS, SEPARATOR_KEYS
from .config import SourceConfig
from .loading import load_config_and_state
from .mapping import KeyMapper
from .wespeaker import check_fbank, import_backbone

_CREDIT = (
    "Converted from a {name} checkpoint trained with WeSep (https://github.com/{repository}; "
    "Wang et al., 2024). The weights keep the license of the original and of its training data."
)
_TF_MAP = Injection("tf_map", "spectrum", "stack")

_REAL_TSE_FEATURES = ("usef", "tfmap", "context", "spkemb")
_REAL_TSE_ENCODER = {"model": "ECAPA_TDNN_GLOB_c512", "pretrained": True}
_REAL_TSE_ENCODER_ARGUMENTS = {"embed_dim": 192, "feat_dim": 80, "pooling_func": "ASTP"}

_KEYS_2024 = (
    *("spectral_feat", "spk_fuse_type", "multi_fuse", "use_spk_transform", "joint_training"),
    *("spk_model", "spk_args", "spk_emb_dim", "spk_model_freeze", "spk_feat", "feat_type"),
    # WeSep never reads `use_bidirectional`, and the others concern training.
    *("use_bidirectional", "multi_task", "spksInTrain", "spk_model_init"),
)
_CROSS_FUSIONS = {f"cross_{source}": target for source, target in FUSIONS.items() if target != "film"}


def convert(src: str | os.PathLike, out: str | os.PathLike) -> Path:
    """Write a model directory, with processor and card, whose output equals WeSep's.

    Args:
        src: A directory with `config.yaml` and `avg_model.pt`, a tar or zip archive of one, or a checkpoint of a run.
        out: A new or empty directory. Nothing is written if the model is rejected.
    """
    return run_conversion(_import_model, src, out)


def _import_model(src: Path) -> TSEForExtraction:
    root, state = load_config_and_state(src)
    name = root.get_section("model").get_choice("tse_model", ("TSE_BSRNN_SPK", "BSRNN", "BSRNN_Multi", "BSRNN_Feats"))
    mapper, model = KeyMapper(state), root.get_section("model_args").get_section("tse_model")
    if name == "TSE_BSRNN_SPK":
        config, repository = _import_real_tse(mapper, model, root), "REAL-TSE/wesep-real-tse"
    else:
        config, repository = _import_2024(mapper, model, root, name == "BSRNN_Feats"), "wenet-e2e/wesep"
    return mapper.build_model(TSEForExtraction, config, _CREDIT.format(name=name, repository=repository))


def _import_real_tse(mapper: KeyMapper, model: SourceConfig, root: SourceConfig) -> TSEConfig:
    """REAL-TSE ignores unknown keys in a feature's section, so they are not checked here either."""
    section = model.get_section("separator")
    section.check_keys(*SEPARATOR_KEYS, "causal", "nspk", "spec_dim")
    section.check_values(nspk=1)
    separator = bsrnn.convert_separator_config(section, root) | {"causal": section.get_flag("causal")}
    features = _get_enabled_features(model.get_section("speaker").get_section("features"))
    bsrnn.map_bsrnn(mapper.with_prefixes("sep_model"), separator, band_split="subband_norm.BN", mask="band_masker.mask")

    mapper = mapper.with_prefixes("spk_ft")
    speaker = _import_real_tse_encoder(mapper, model.get_section("speaker"), features, separator["sampling_rate"])
    injections = []
    if "usef" in features:
        speaker |= _import_usef(mapper.with_prefixes("usef", "cues.speaker.maps.usef"), features["usef"], separator)
        injections.append(Injection("usef", "spectrum", "replace"))
    if "tfmap" in features:
        features["tfmap"].check_values(type="spec")
        injections.append(_TF_MAP)
    if "context" in features:
        injections.append(_import_real_tse_context(mapper, features["context"], separator))
    if "spkemb" in features:
        fusion = FUSIONS[features["spkemb"].get_choice("fusion", FUSIONS, "multiply")]
        injections.append(Injection("speaker_embedding", "bottleneck", fusion))
        bsrnn.map_fusion(mapper, "spkemb.fusionLayer", injections[-1])
    return bsrnn.compose_config(separator, injections, speaker=speaker)


def _get_enabled_features(features: SourceConfig) -> dict[str, SourceConfig]:
    sections = {name: features.get_section(name) for name in features.values}
    enabled = {name: section for name, section in sections.items() if section.get_flag("enabled")}
    for name, section in enabled.items():
        if name not in _REAL_TSE_FEATURES:
            raise section.make_error("enabled", f"only {', '.join(_REAL_TSE_FEATURES)} can be converted")
    if not enabled:
        raise InputError(f"None of `{features.prefix}*` is enabled, so the model has no cue.")
    return enabled


def _import_real_tse_encoder(
    mapper: KeyMapper, speaker: SourceConfig, features: dict[str, SourceConfig], sampling_rate: int
) -> dict[str, Any]:
    """Map the speaker encoder, which a feature either shares or configures for itself, and return its config fields."""
    users = [name for name in ("context", "spkemb") if name in features]
    owners = [name for name in users if features[name].get_flag("speaker_model")]
    if not users:
        return {}
    if owners and len(users) > 1:
        raise features[owners[0]].make_error("speaker_model", "`context` and `spkemb` must share one speaker encoder")
    model = (features[owners[0]] if owners else speaker).get_section("speaker_model")
    encoder = model.get_section("speaker_encoder")
    if owners:
        # REAL-TSE still builds the shared encoder, but never runs it.
        mapper.ignore_keys("encoder")
    else:
        arguments = _REAL_TSE_ENCODER_ARGUMENTS | encoder.get_section("spk_args").values
        encoder = SourceConfig(_REAL_TSE_ENCODER | encoder.values | {"spk_args": arguments}, encoder.prefix)
        for name in users:
            mapper.ignore_alias(f"{name}.encoder", "encoder")
    mapper = mapper.with_prefixes(*owners).with_prefixes("encoder.spk_model", "cues.speaker")
    fields = import_backbone(mapper, encoder, "model", "spk_args")
    check_fbank(model.get_section("fbank"), fields["mel_bins"], sampling_rate)
    if "context" in users and fields["backbone"] != "ecapa_tdnn":
        raise encoder.make_error("model", "`context` needs ECAPA-TDNN's frame-level output")
    return fields | {"freeze_backbone": encoder.get_flag("freeze", encoder.get_flag("pretrained"))}


def _import_real_tse_context(mapper: KeyMapper, context: SourceConfig, separator: dict[str, Any]) -> Injection:
    # WeSep's FiLM takes one vector, not one per frame.
    fusion = FUSIONS[context.get_choice("fusion", [name for name in FUSIONS if name != "FiLM"], "multiply")]
    attention_size = context.get_size("atten_dim", separator["hidden_size"])
    injection = Injection("contextual", "bottleneck", fusion, attention_size, context.get_size("num_heads", 2))
    attention = mapper.with_prefixes("context.attenFuse", f"injectors.{injection.key}.alignment")
    bsrnn.stack_layers(attention, [f"Linear.{band}" for band in range(len(separator["band_bins"]))], "adapt_sequence")
    if attention_size != separator["hidden_size"]:
        attention.rename_key("Linear_mix", "adapt_hidden")
    bsrnn.map_attention(attention, "multihead_attn")
    bsrnn.map_fusion(mapper, "context.fusionLayer", injection)
    return injection


def _import_usef(mapper: KeyMapper, usef: SourceConfig, separator: dict[str, Any]) -> dict[str, Any]:
    usef.check_values(spec_dim=2, enc_dim=separator["n_fft"] // 2 + 1)
    causal, kernel_frames = usef.get_flag("causal", separator["causal"]), usef.get_size("t_ksize", 3)
    if separator["causal"] and not causal:
        raise usef.make_error("causal", "the separator is causal")
    if kernel_frames % 2 == 0:
        raise usef.make_error("t_ksize", "it must be odd")
    mapper.rename_keys({"usef_con2v.0": "norm", "usef_con2v.1": "conv"})
    attention = mapper.with_prefixes("usef_att", "attention")
    projections = {
        target: (f"attn_conv_{letter}", f"attn_norm_{letter}.act", f"attn_norm_{letter}")
        for target, letter in (("query", "Q"), ("key", "K"), ("value", "V"))
    }
    projections["output"] = ("attn_concat_proj.0", "attn_concat_proj.1", "attn_concat_proj.2")
    for target, (linear, activation, norm) in projections.items():
        attention.rename_keys({linear: f"{target}.linear", activation: f"{target}.activation"})
        # From (..., channels, 1, bins) to (..., bins, 1, channels).
        weight, bias = (attention.get_tensor(f"{norm}.{name}").transpose(-1, -3) for name in ("gamma", "beta"))
        attention.set_layer(f"{target}.norm", weight, bias)
    return {
        "causal": causal,
        "usef_width": usef.get_size("emb_dim", separator["hidden_size"] // 2),
        "usef_heads": usef.get_size("n_head", 4),
        "usef_key_size": usef.get_size("approx_qk_dim", 512),
        "usef_kernel_frames": kernel_frames,
        "usef_looks_ahead": True,
    }


def _import_2024(mapper: KeyMapper, model: SourceConfig, root: SourceConfig, is_feats: bool) -> TSEConfig:
    """`is_feats` selects `BSRNN_Feats`, which has more cues and other defaults than `BSRNN` and `BSRNN_Multi`."""
    model.check_keys(*SEPARATOR_KEYS, *_KEYS_2024)
    separator = bsrnn.convert_separator_config(model, root) | bsrnn.NORM_FIELDS_2024
    has_tf_map = model.get_choice("spectral_feat", [False, None, "tfmap_spec"] if is_feats else [False], False)
    fuse_types = [*FUSIONS, *_CROSS_FUSIONS, False, None] if is_feats else FUSIONS
    fuse_type = model.get_choice("spk_fuse_type", fuse_types, "concat")
    if not (has_tf_map or fuse_type):
        raise model.make_error("spk_fuse_type", "the model would have no cue")
    multi_fuse = model.get_flag("multi_fuse", not is_feats)

    # One list contains the fusion layers and the blocks, in the order in which they run.
    indices = range(separator["num_blocks"])
    block_indices = [2 * index + 1 if multi_fuse else index + 1 for index in indices] if fuse_type else indices
    bsrnn.map_bsrnn(mapper, separator, block_indices)

    injections, speaker = [], {}
    if fuse_type:
        speaker = _import_2024_encoder(mapper, model, root, separator["sampling_rate"])
        if fuse_type in _CROSS_FUSIONS:
            injections = [_import_2024_context(mapper, model, separator, speaker)]
        else:
            sites = [f"block.{index}" for index in indices] if multi_fuse else ["bottleneck"]
            injections = [Injection("speaker_embedding", site, FUSIONS[fuse_type]) for site in sites]
        for index, injection in enumerate(injections):
            bsrnn.map_fusion(mapper, f"separator.separation.{2 * index}", injection)
        if model.get_flag("use_spk_transform", not is_feats):
            speaker["embedding_transform_width"] = _map_embedding_transform(mapper)
    return bsrnn.compose_config(separator, [_TF_MAP, *injections] if has_tf_map else injections, speaker=speaker)


def _import_2024_encoder(mapper: KeyMapper, model: SourceConfig, root: SourceConfig, rate: int) -> dict[str, Any]:
    if not model.get_flag("joint_training", True):
        raise model.make_error("joint_training", "the model takes precomputed embeddings and has no speaker encoder")
    fields = import_backbone(mapper.with_prefixes("spk_model", "cues.speaker"), model, "spk_model", "spk_args")
    if model.get_flag("spk_feat"):
        check_fbank(root.get_section("dataset_args").get_section("fbank_args"), fields["mel_bins"], rate)
    else:
        model.check_values(feat_type="consistent", sr=rate)
        fields["front_end"] = "stft"
        # These constants are recomputed.
        mapper.ignore_keys("preEmphasis.flipped_filter", "spk_encoder.spectrogram.window", "spk_encoder.mel_scale.fb")
    if model.get_flag("multi_task"):
        mapper.ignore_keys("pred_linear")
    return fields | {"freeze_backbone": model.get_flag("spk_model_freeze")}


def _import_2024_context(
    mapper: KeyMapper, model: SourceConfig, separator: dict[str, Any], speaker: dict[str, Any]
) -> Injection:
    model.check_values(multi_fuse=False, use_spk_transform=False)
    if speaker["backbone"] != "ecapa_tdnn":
        raise model.make_error("spk_model", "cross-attention needs ECAPA-TDNN's frame-level output")
    fusion = _CROSS_FUSIONS[model.values["spk_fuse_type"]]
    injection = Injection("contextual", "bottleneck", fusion, separator["hidden_size"])
    attention = mapper.with_prefixes("separator.attenFuse", f"injectors.{injection.key}.alignment")
    # The source shares one key projection among all bands.
    bsrnn.stack_layers(attention, ["0"] * len(separator["band_bins"]), "adapt_sequence")
    bsrnn.map_attention(attention, "1.multihead_attn")
    return injection


def _map_embedding_transform(mapper: KeyMapper) -> int:
    """Merge its first two linear layers, which have no activation between them, and return the hidden size."""
    layers = mapper.with_prefixes("spk_transform.transforms", "cues.speaker.transform")
    first, second = (layers.get_tensor(f"{index}.weight").flatten(1).double() for index in (0, 1))
    layers.set_layer("0", second @ first, second @ layers.get_tensor("0.bias").double() + layers.get_tensor("1.bias"))
    layers.rename_key("3", "2")
    return len(second)
