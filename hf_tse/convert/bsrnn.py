"""The config and weights of WeSep's BSRNN and fusion layers, which both WeSep formats and DAE-TSE use."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..conditioning import Injection
from ..configuration_tse import TSEConfig
from ..errors import InputError
from ..separators import BSRNNConfig
from .config import SourceConfig
from .mapping import KeyMapper

FUSIONS = {"additive": "add", "concat": "concat", "multiply": "multiply", "FiLM": "film"}
SEPARATOR_KEYS = ("sr", "win", "stride", "feature_dim", "num_repeat")
NORM_FIELDS_2024: dict[str, Any] = {"block_norm_eps": torch.finfo(torch.float32).eps}
_PARAMETERS = ("weight", "bias")


def convert_separator_config(separator: SourceConfig, root: SourceConfig) -> dict[str, Any]:
    """Return the `BSRNNConfig` fields for the section `separator` of the config `root`."""
    n_fft, hop_length = separator.get_size("win", 512), separator.get_size("stride", 128)
    hidden_size = separator.get_size("feature_dim", 128)
    if n_fft % 2:
        raise separator.make_error("win", "it must be even")
    if hop_length > n_fft // 2:
        raise separator.make_error("stride", "it must be at most half of `win`")
    # `sr` only determines the bands. The audio has the dataset's rate.
    band_rate = separator.get_size("sr", 16000)
    band_bins = BSRNNConfig.default_bands(band_rate, n_fft // 2 + 1)
    if min(band_bins) < 1:
        raise separator.make_error("sr", f"with a `win` of {n_fft}, WeSep's bands exceed the spectrum")
    return {
        "sampling_rate": root.get_section("dataset_args").get_size("resample_rate", band_rate),
        "n_fft": n_fft,
        "hop_length": hop_length,
        # WeSep never pads the end. With a short hop the default STFT does not either, and lets other cues be added.
        "pads_end": hop_length <= n_fft // 4,
        "hidden_size": hidden_size,
        "lstm_size": 2 * hidden_size,
        "num_blocks": separator.get_size("num_repeat", 6),
        "band_bins": list(band_bins),
    }


def compose_config(separator: dict[str, Any], injections: list[Injection], **cues: dict[str, Any]) -> TSEConfig:
    """`separator` and each of `cues` are the fields of that component's config."""
    features = [injection.feature for injection in injections]
    if "speaker" in cues:
        cues["speaker"] = cues["speaker"] | {"pads_end": separator["pads_end"]}
    # Training with SI-SNR leaves the output gain arbitrary.
    return TSEConfig.compose(
        "bsrnn", features, separator, cues, injections=list(map(vars, injections)), output_gain=None
    )


def map_bsrnn(
    mapper: KeyMapper,
    separator: dict[str, Any],
    block_indices: Iterable[int] | None = None,
    band_split: str = "BN",
    mask: str = "mask",
) -> None:
    """Map a BSRNN to the target module `separator`.

    Args:
        separator: The result of `convert_separator_config`.
        block_indices: The indices of the blocks in the source's list `separator.separation`. By default 0, 1, ...
        band_split, mask: The source keys of the lists of band norms and of mask estimators.
    """
    mapper, bands = mapper.with_prefixes(target="separator"), range(len(separator["band_bins"]))
    for band in bands:
        mapper.rename_key(f"{band_split}.{band}.0", f"band_split.norms.{band}")
        mapper.rename_key(f"{band_split}.{band}.1", f"band_split.projections.{band}")
        mapper.rename_key(f"{mask}.{band}.5", f"mask.outputs.{band}")
    for index, source_index in enumerate(block_indices or range(separator["num_blocks"])):
        for source, target in (("band_rnn", "over_time"), ("band_comm", "over_bands")):
            layer = mapper.with_prefixes(f"separator.separation.{source_index}.{source}", f"blocks.{index}.{target}")
            layer.rename_keys({"norm": "norm", "rnn": "lstm", "proj": "projection"})
    for index, target in ((0, "norm"), (1, "first"), (3, "second")):
        stack_layers(mapper, [f"{mask}.{band}.{index}" for band in bands], f"mask.{target}")


def map_fusion(mapper: KeyMapper, source: str, injection: Injection) -> None:
    """Map the `SpeakerFuseLayer` at `source` to the injector of `injection`."""
    mapper = mapper.with_prefixes(source, f"injectors.{injection.key}.fusion")
    if injection.fusion != "film":
        mapper.rename_key("fc.linear", "projection")
        return
    for name in _PARAMETERS:
        scale_and_shift = _stack_tensors(mapper, [f"fc.gamma_fcs.0.{name}", f"fc.beta_fcs.0.{name}"])
        mapper.set_tensor(f"projection.{name}", scale_and_shift.flatten(0, 1))


def map_attention(mapper: KeyMapper, source: str) -> None:
    """Map the `torch.nn.MultiheadAttention` at `source` to the attention alignment that `mapper` targets."""
    for name in _PARAMETERS:
        tensors = mapper.get_tensor(f"{source}.in_proj_{name}").tensor_split(3)
        for target, tensor in zip(("query", "key", "value"), tensors, strict=True):
            mapper.set_tensor(f"{target}.{name}", tensor)
    mapper.rename_key(f"{source}.out_proj", "output")


def stack_layers(mapper: KeyMapper, sources: Sequence[str], target: str) -> None:
    """Stack one layer per band into a layer with a leading band axis."""
    for name in _PARAMETERS:
        mapper.set_tensor(f"{target}.{name}", _stack_tensors(mapper, [f"{source}.{name}" for source in sources]))


def _stack_tensors(mapper: KeyMapper, keys: Sequence[str]) -> Tensor:
    tensors = [mapper.get_tensor(key) for key in keys]
    for key, tensor in zip(keys, tensors, strict=True):
        if tensor.shape != tensors[0].shape:
            raise InputError(f"The checkpoint's tensors {keys[0]!r} and {key!r} must have the same shape.")
    return torch.stack(tensors)
