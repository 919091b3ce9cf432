"""DAE-TSE's release: `kce/`, its keyword encoder `AEDKWSASRPhone`, and `backbone/`, its BSRNN with that encoder.

Defaults are those of its constructors.
"""

import os
from pathlib import Path
from typing import Any

import torch

from ..conditioning import Injection
from ..cues import TextConfig, TextEncoder
from ..cues.text.tokenizer import PHONEMES
from ..errors import InputError
from ..modeling_tse import TSEForExtraction
from . import bsrnn, run_conversion
from .config import SourceConfig, read_config
from .loading import load_config_and_state, load_state_dict
from .mapping import KeyMapper

_CREDIT = (
    "Converted from a checkpoint of DAE-TSE (https://github.com/GnafiY/DAE-TSE; "
    "Li et al., 2026, arXiv:2602.07977), whose terms apply to the weights."
)


def _add_prefixes(source_prefix: str, target_prefix: str, keys: dict[str, str]) -> dict[str, str]:
    return {f"{source_prefix}.{source}": f"{target_prefix}.{target}" for source, target in keys.items()}


_FEED_FORWARD_KEYS = {"w1": "expand", "w2": "output"}
_ATTENTION_KEYS = {"q": "query", "k": "key", "v": "value"}
_INPUT_OUTPUT_KEYS = {
    "phn_emb.emb": "phoneme_embedding",
    "au_conv.0": "front_end.first",
    "au_conv.2": "front_end.second",
    "au_conv_trans": "front_end.projection",
    "asr_phn_criterion.linear_project": "phoneme_head",
    **_add_prefixes("keyword_input_projection", "keyword_input", _FEED_FORWARD_KEYS),
    **_add_prefixes("speech_input_projection", "audio_input", _FEED_FORWARD_KEYS),
}
_KEYWORD_LAYER_KEYS = {
    "input_norm": "attention_norm",
    "fnn_norm": "feed_forward_norm",
    **_add_prefixes("self_att", "attention", _ATTENTION_KEYS | {"linear_out": "output"}),
    **_add_prefixes("feed_forward", "feed_forward", _FEED_FORWARD_KEYS),
}
_AUDIO_LAYER_KEYS = {
    **_KEYWORD_LAYER_KEYS,
    "macaron_norm": "macaron_norm",
    "conv_norm": "convolution_norm",
    "conv_layer.pointwise_conv1": "convolution.expand",
    "conv_layer.depthwise_conv": "convolution.depthwise",
    "conv_layer.norm": "convolution.norm",
    "conv_layer.pointwise_conv2": "convolution.output",
    "cross_att.linear_out": "keyword_attention.output",
    **{f"cross_att.{source}.0": f"keyword_attention.{target}_norm" for source, target in _ATTENTION_KEYS.items()},
    **{f"cross_att.{source}.1": f"keyword_attention.{target}" for source, target in _ATTENTION_KEYS.items()},
    **_add_prefixes("macaron_layer", "macaron", _FEED_FORWARD_KEYS),
}


def convert(src: str | os.PathLike, out: str | os.PathLike) -> Path:
    """Write the full model, or the keyword encoder alone, which a recipe can name as `pretrained.text`.

    Args:
        src: For the full model, the release's directory or its `backbone` directory or checkpoint. For the encoder,
            its `kce` directory or checkpoint.
        out: A new or empty directory.
    """
    return run_conversion(_import_release, src, out)


def _import_release(src: Path) -> TextEncoder | TSEForExtraction:
    src = src.absolute()
    directory = src if src.is_dir() else src.parent
    if (directory / "model.yaml").is_file():
        return _import_encoder(src, directory)
    return _import_model(src / "backbone" if (src / "backbone").is_dir() else src)


def _import_encoder(src: Path, directory: Path) -> TextEncoder:
    checkpoints = [src] if src.is_file() else sorted(directory.glob("*.pt"))
    if len(checkpoints) != 1:
        raise InputError(f"{str(src)!r} has {len(checkpoints)} checkpoints (*.pt). Name one file.")
    mapper = KeyMapper(load_state_dict(checkpoints[0]))
    fields = _import_backbone(mapper.with_prefixes(target="backbone"), directory)
    # The adapter is trained with a separator, and is the identity until then.
    size = fields["hidden_size"]
    mapper.set_layer("adapter", torch.eye(size), torch.zeros(size))
    mapper.set_layer("norm", torch.ones(size), torch.zeros(size))
    return mapper.build_model(TextEncoder, TextConfig.from_fields(**fields, embedding_size=size), _CREDIT)


def _import_model(src: Path) -> TSEForExtraction:
    root, state = load_config_and_state(src)
    root.get_section("model").get_choice("tse_model", ["DAE-BSRNN"])
    model, mapper = root.get_section("model_args").get_section("tse_model"), KeyMapper(state)
    # DAE-TSE never reads the last two.
    model.check_keys(*bsrnn.SEPARATOR_KEYS, "cue_emb_dim", "cue_fuse", "asr_encoder", "multi_task", "spk_optim_head")
    separator = bsrnn.convert_separator_config(model, root) | bsrnn.NORM_FIELDS_2024
    if separator["sampling_rate"] != 16000:
        raise root.get_section("dataset_args").make_error("resample_rate", "the keyword encoder requires 16000 Hz")
    bsrnn.map_bsrnn(mapper, separator)

    fusion = model.get_section("cue_fuse")
    fusion.check_values(fuse_type="FiLM")
    blocks = [f"block.{index}" for index in range(separator["num_blocks"])]
    sites = blocks if fusion.get_flag("multi_fuse", True) else ["bottleneck"]
    injections = [Injection("keywords", site, "film") for site in sites]
    for index, injection in enumerate(injections):
        bsrnn.map_fusion(mapper, f"separator.fuse_layers.{index}", injection)

    text = _import_cue(mapper.with_prefixes("asr_encoder", "cues.text"), model.get_section("asr_encoder"), src)
    return mapper.build_model(TSEForExtraction, bsrnn.compose_config(separator, injections, text=text), _CREDIT)


def _import_cue(mapper: KeyMapper, encoder: SourceConfig, src: Path) -> dict[str, Any]:
    encoder.check_values(model_name="TCASREncoder")
    fields = _import_backbone(mapper.with_prefixes("tcasr_encoder", "backbone"), _find_encoder_directory(encoder, src))
    # The adapter's linear layers have no activation between them, so they are merged.
    weight = torch.eye(fields["hidden_size"], dtype=torch.float64)
    bias = weight.new_zeros(len(weight))
    for index in range(encoder.get_section("fnn").get_size("num_layer")):
        layer = mapper.get_tensor(f"fnn.{index}.weight").double()
        if layer.shape[1:] != bias.shape:
            raise InputError(f"The checkpoint does not match its config: `fnn.{index}` is {tuple(layer.shape)}.")
        weight, bias = layer @ weight, layer @ bias + mapper.get_tensor(f"fnn.{index}.bias")
    mapper.set_layer("adapter", weight, bias)
    mapper.ignore_keys("spk_proj")
    return fields | {"embedding_size": len(weight), "normalize_embedding": False}


def _find_encoder_directory(encoder: SourceConfig, src: Path) -> Path:
    """The config has a path on its author's machine, so only that directory's name is used."""
    configured_name = Path(str(encoder.values.get("checkpoint_path", ""))).parent.name
    for parent in [src, *src.parents[:3]]:
        for name in filter(None, (configured_name, "kce")):
            if (parent / name / "model.yaml").is_file():
                return parent / name
    raise InputError(f"The keyword encoder's config is missing: put the release's `kce` directory beside {str(src)!r}.")


def _import_backbone(mapper: KeyMapper, directory: Path) -> dict[str, Any]:
    """Map the keyword encoder, and return its `TextConfig` fields. `directory` has model.yaml and data.yaml."""
    if not (directory / "data.yaml").is_file():
        raise InputError(f"{str(directory)!r} has no data.yaml, which defines the keyword encoder's filter bank.")
    model = read_config(directory / "model.yaml")
    fields = _convert_backbone_config(model)
    _check_fbank(read_config(directory / "data.yaml"), fields["mel_bins"])

    mapper.rename_keys(_INPUT_OUTPUT_KEYS)
    for index in range(fields["keyword_layers"]):
        mapper.with_prefixes(f"keyword_transformer.{index}", f"keyword_layers.{index}").rename_keys(_KEYWORD_LAYER_KEYS)
    for index in range(fields["audio_layers"]):
        mapper.with_prefixes(f"speech_transformer.{index}", f"audio_layers.{index}").rename_keys(_AUDIO_LAYER_KEYS)
    layer_weights = _compute_layer_weights(mapper, model.get_section("sv_net_config"), fields["audio_layers"])
    mapper.set_tensor("layer_weights", layer_weights)
    feed_forward_size = len(mapper.get_tensor("keyword_transformer.0.feed_forward.w1.bias"))
    return fields | {"feed_forward_size": feed_forward_size, "freeze_backbone": True}


def _convert_backbone_config(model: SourceConfig) -> dict[str, Any]:
    audio, keywords = model.get_section("audio_net_config"), model.get_section("kw_net_config")
    audio_layer, keyword_layer = audio.get_section("transformer_config"), keywords.get_section("transformer_config")
    hidden_size, head_count = (
        audio_layer.get_size("size"),
        audio_layer.get_section("self_att_config").get_size("n_head"),
    )
    audio_layer.check_values(self_att="MultiHeadAtt", cross_att="MultiHeadCrossAtt")
    keyword_layer.check_values(self_att="MultiHeadAtt", size=hidden_size)
    keyword_layer.get_section("self_att_config").check_values(n_head=head_count)
    cross_attention = audio_layer.get_section("corss_att_config")  # The source's spelling.
    cross_attention.check_values(norm="LayerNorm")
    convolution = audio_layer.get_section("conv_config")
    convolution.check_keys("channels", "kernel_size", "norm", "causal", "bias")
    convolution.check_values(norm="batch_norm", causal=False, bias=True)
    # The last token, for unknown words, is optional.
    token_count = keywords.get_choice("num_phn_token", [len(PHONEMES) - 1, len(PHONEMES)])
    return {
        "phonemes": list(PHONEMES[:token_count]),
        "hidden_size": hidden_size,
        "attention_heads": head_count,
        "keyword_layers": model.get_size("num_kw_block", 3),
        "audio_layers": model.get_size("num_audio_block", 8),
        "cross_attention_heads": cross_attention.get_size("n_head"),
        "conv_kernel_size": convolution.get_size("kernel_size", 15),
        "mel_bins": audio.get_size("num_mel_bins", 80),
    }


def _check_fbank(data: SourceConfig, mel_bins: int) -> None:
    speech = data.get_section("sph_config" if "sph_config" in data.values else "speech_config")
    fbank = speech.get_section("feats_config")
    expected = {"frame_length": 25, "frame_shift": 10, "dither": 0, "sample_frequency": 16000, "window_type": "povey"}
    fbank.check_keys("num_mel_bins", *expected)
    fbank.get_choice("num_mel_bins", [mel_bins])
    fbank.check_values(**expected)


def _compute_layer_weights(mapper: KeyMapper, speaker_head: SourceConfig, layer_count: int) -> torch.Tensor:
    """Express the source's pooling over layers as one weight per layer."""
    layer_weights = torch.zeros(layer_count)
    if not speaker_head.values:
        return layer_weights.index_fill(0, torch.tensor(layer_count - 2), 1)
    mapper.ignore_keys("sv_ce_crit.linear_project")
    pooling = speaker_head.get_section("pooling_conf")
    indices = pooling.values.get("layer_indices")
    if not (isinstance(indices, list) and indices and all(i in range(-layer_count, layer_count) for i in indices)):
        raise pooling.make_error("layer_indices", f"it must list some of the {layer_count} layers")
    if pooling.get_choice("type", ["mean", "learnable_weights"]) == "mean":
        weights = torch.full((len(indices),), 1 / len(indices))
    elif len(weights := mapper.get_tensor("sv_ce_crit.weight").float()) != len(indices):
        raise pooling.make_error("layer_indices", f"the checkpoint has weights for {len(weights)} layers")
    elif pooling.get_flag("use_softmax"):
        weights = weights.softmax(0)
    return layer_weights.index_add(0, torch.tensor(indices).long() % layer_count, weights)
