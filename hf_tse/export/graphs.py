"""A model's two phases as functions of named tensors, the form that ONNX needs."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..conditioning import Feature, Mixture
from ..conditioning.alignment import AttentionAlignment
from ..inference.extraction import compute_running_gains, create_gain_state
from ..layers import StreamingCache
from ..modeling_tse import TSEForExtraction

SPEAKER_CUE = "speaker"

type Tensors = dict[str, Tensor]


def _list_attentions(model: TSEForExtraction) -> list[tuple[str, str, AttentionAlignment]]:
    """Return the key, feature name and attention module of each injection of an enrollment sequence."""
    features = model.config.cues[SPEAKER_CUE].feature_specs
    return [
        (injection.key, injection.feature, alignment)
        for injection in model.config.injection_list
        if injection.feature in features
        and isinstance(alignment := model.injectors[injection.key].alignment, AttentionAlignment)
    ]


def encode_enrollment(model: TSEForExtraction, inputs: Mapping[str, Tensor]) -> Tensors:
    """Encode `inputs["enrollment"]`, (1, samples), including the attention keys and values that every chunk reuses."""
    features = model.cues[SPEAKER_CUE](inputs["enrollment"])
    attentions = _list_attentions(model)
    attended = {feature for _, feature, _ in attentions}
    encoded = {name: feature.values for name, feature in features.items() if name not in attended}
    for key, feature, attention in attentions:
        keys, values = attention.project_keys_and_values(features[feature], model.dtype, None)
        encoded |= {f"{key}_keys": keys, f"{key}_values": values}
    return encoded


def unpack_enrollment(
    model: TSEForExtraction, encoded: Mapping[str, Tensor]
) -> tuple[dict[str, Feature], StreamingCache]:
    """Split the result of `encode_enrollment` into features and a cache with each attention's keys and values."""
    placeholder = torch.zeros(1, 1, 1)
    features = {name: Feature(encoded.get(name, placeholder)) for name in model.config.cues[SPEAKER_CUE].feature_specs}
    return features, {
        attention: (placeholder, [encoded[f"{key}_keys"], encoded[f"{key}_values"]])
        for key, _, attention in _list_attentions(model)
    }


def create_gain_tensors(sampling_rate: int) -> tuple[Tensor, Tensor]:
    recent_power, sums = map(torch.from_numpy, create_gain_state(sampling_rate))
    return recent_power, sums


def extract_target(model: TSEForExtraction, inputs: Mapping[str, Tensor]) -> Tensors:
    """Return the `audio` for all of `inputs["mixture"]`, (1, samples), with the gain that the pipeline would apply."""
    mixture, config = inputs["mixture"], model.config
    features, cache = unpack_enrollment(model, inputs)
    audio = model.separate(Mixture(mixture[:, None], config.separator.grid, carry=cache or None), features)
    if config.output_gain is None:
        gains, _ = compute_running_gains(
            torch, audio[0].double(), mixture[0].double(), create_gain_tensors(config.sampling_rate)
        )
        audio = audio * gains[-1:].float()
    return {"audio": audio}
