"""The base classes of cues, which are independent of separators: a config, a preparer and an encoder."""

import os
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, ClassVar, Self

import numpy as np
import torch
from huggingface_hub.dataclasses import strict
from torch import Tensor

from ..conditioning import STFT, Feature, FeatureSpec, Mixture
from ..core import BaseConfig, Component, Registry
from ..errors import check_names
from ..media.audio import Audio


@strict
class CueConfig(BaseConfig):
    """The fields that all cues have. `TSEConfig.compose` sets them.

    Args:
        features: Which of `feature_names` to compute. By default the first.
        sampling_rate, n_fft, hop_length, window_shape: The separator's rate and STFT.
        causal: Whether features must not depend on future samples of the mixture.

    Attributes:
        encodes_estimates: Whether the encoder implements `encode_estimate`.
        layers_added_to_pretrained: Layer-count fields that are 0 in a pretrained encoder. A model that is built from
            such an encoder resets them to their defaults, and trains those layers from scratch.
    """

    feature_names: ClassVar[tuple[str, ...]] = ()
    encodes_estimates: ClassVar[bool] = False
    layers_added_to_pretrained: ClassVar[tuple[str, ...]] = ()

    features: list[str] | None = None
    sampling_rate: int = 16000
    n_fft: int = 512
    hop_length: int = 128
    window_shape: str = "hann"
    causal: bool = False

    @property
    def grid(self) -> STFT:
        return STFT(self.n_fft, self.hop_length, window_shape=self.window_shape)

    @property
    def feature_specs(self) -> dict[str, FeatureSpec]:
        """The specs of the enabled features."""
        return {name: self.describe(name) for name in self.features or self.feature_names[:1]}

    @property
    def missing_layer_fields(self) -> list[str]:
        return [name for name in self.layers_added_to_pretrained if getattr(self, name) == 0]

    def describe(self, feature: str) -> FeatureSpec:
        """Return the spec of one of `feature_names`."""
        raise NotImplementedError

    def validate_features(self) -> None:
        check_names(self.features or (), self.feature_names, f"{self.get_component_name()} feature")


class CuePreparer:
    """Converts one sample's cue arguments to encoder inputs, in training and in inference.

    Attributes:
        arguments: The names that it accepts, as pipeline arguments and dataset columns.
        settings: The auxiliary `arguments`, which describe the recording and do not identify the target.
        frame_rates: Frames per second of each argument that is time-aligned with the mixture, starting at 0 s.
            Training crops it with the audio, and passes the cropped result of `load_frames`.
    """

    arguments: ClassVar[tuple[str, ...]] = ()
    settings: ClassVar[tuple[str, ...]] = ()
    frame_rates: ClassVar[Mapping[str, float]] = {}

    def __init__(self, config: CueConfig) -> None:
        self.config = config

    def __call__(self, given: Mapping[str, Any], mixture: Audio | None) -> dict[str, np.ndarray]:
        """Return arrays of any length along axis 0, keyed by the encoder's `input_names`; {} if the cue is absent.

        Args:
            given: The `arguments` that are present in this sample, and its `sampling_rate`, for bare arrays.
            mixture: The recording at its own rate, with all channels. None if the cue is encoded without one.
        """
        raise NotImplementedError

    @classmethod
    def get_target_arguments(cls) -> list[str]:
        """Return the `arguments` that identify the target."""
        return [name for name in cls.arguments if name not in cls.settings]

    @classmethod
    def load_frames(cls, value: Any) -> np.ndarray:
        """Return the value of an argument in `frame_rates` as (frames, ...). By default, a path is a .npy file."""
        return np.load(value, allow_pickle=False) if isinstance(value, str | os.PathLike) else np.asarray(value)

    def keeps_channels(self, prepared: Mapping[str, np.ndarray]) -> bool:
        """Return whether a sample with these `prepared` inputs needs the mixture's channels instead of its downmix."""
        return False


class CueEncoder(Component):
    """Computes a cue's features in two phases, `forward` and `relate`. It only receives samples that have the cue.

    Attributes:
        preparer_class: Produces its inputs.
        input_names: Its inputs. Each is passed as (batch, steps, ...), together with `<name>_lengths`.
        masks_padding: If False, the samples in one call have equal lengths.
    """

    config: CueConfig
    base_model_prefix = "encoder"

    preparer_class: ClassVar[type[CuePreparer]]
    input_names: ClassVar[tuple[str, ...]] = ()
    masks_padding: ClassVar[bool] = False

    @property
    def samples_per_step(self) -> float | None:
        """The step size of inputs that are time-aligned with the mixture and yield one feature frame per step.

        The pipeline encodes such inputs in chunks, so a frame may read at most `FeatureSpec.memory` steps on each side.
        """
        return None

    def forward(self, **inputs: Tensor) -> dict[str, Feature]:
        """Run the mixture-independent phase. Returns an entry for each feature that `inputs` allow."""
        raise NotImplementedError

    def relate(self, name: str, kept: Feature, mixture: Mixture) -> Feature:
        """Run the phase for each window of the mixture. `kept` is the entry `name` of `forward`, and may be padded."""
        return kept

    def encode_estimate(self, estimate: Tensor) -> dict[str, Feature]:
        """Like `forward`, with a separator's (batch, samples) output as the cue. See `config.encodes_estimates`."""
        raise NotImplementedError

    def resolve_arguments(self, arguments: Mapping[str, Any], mixture: Audio) -> dict[str, Any]:
        """Return additional arguments, such as a span, that spare the preparer from loading all of `mixture`."""
        return {}

    def build_transfer_template(self, trained: Self) -> Self:
        """Two encoders of one cue may differ in their features, and in `layers_added_to_pretrained`."""
        missing_fields = trained.config.missing_layer_fields
        if not missing_fields and self.config.features == trained.config.features:
            return self
        config = deepcopy(self.config)
        config.update({"features": trained.config.features} | dict.fromkeys(missing_fields, 0))
        with torch.device("meta"):
            return type(self)(config)


CUES: Registry[CueEncoder] = Registry("cue")
register_cue = CUES.register
