"""One model class for every combination of a separator and cues."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from .conditioning import SPECTRUM, Conditioner, Feature, Injector, Mixture, StreamingChunk, StreamingState
from .configuration_tse import TSEConfig
from .core import BaseModel
from .core.batching import get_lengths_name, group_indices, iter_uniform_groups
from .core.components import (
    Source,
    check_compatible,
    check_same_shapes,
    find_components,
    get_component,
    load_cue_sources,
    load_source,
)
from .cues import CUES, CueEncoder
from .errors import InputError, check_names
from .losses import compute_extraction_loss
from .separators import SEPARATORS


@dataclass
class TSEOutput(ModelOutput):
    """
    Attributes:
        loss: The weighted sum of `config.losses`, if `labels` were passed.
        audio_values: The estimate of the target, (batch, samples), zero beyond each sample's length.
    """

    loss: Tensor | None = None
    audio_values: Tensor | None = None


class TSEForExtraction(BaseModel):
    """Extracts the target that the cues identify. A sample's result does not depend on the rest of its batch.

    Example:
        >>> import numpy as np, hf_tse
        >>> model = hf_tse.TSEForExtraction.from_pretrained(hf_tse.bundled("voice"))
        >>> processor = hf_tse.TSEProcessor.from_config(model.config)
        >>> mixture, enrollment = np.random.default_rng(0).normal(0, 0.1, (2, 16000))
        >>> inputs = processor(mixture=mixture, enrollment=enrollment, sampling_rate=16000, return_tensors="pt")
        >>> model(**inputs).audio_values.shape
        torch.Size([1, 16000])
    """

    config: TSEConfig

    def __init__(self, config: TSEConfig) -> None:
        super().__init__(config)
        separator, specs, injections = config.separator, config.feature_specs, config.injection_list
        self.separator = SEPARATORS[separator.model_type](separator)
        self.cues = nn.ModuleDict({name: CUES[cue.model_type](cue) for name, cue in config.cues.items()})
        self.injectors = nn.ModuleDict()
        for injection in injections:
            site = separator.sites[injection.site]
            self.injectors[injection.key] = Injector(injection, specs[injection.feature], site, separator.causal)
        # Computed once, since a stream calls `forward` every few milliseconds.
        self._stft, self._feature_specs = separator.grid, specs
        self._cue_by_feature = {feature: name for name, cue in config.cues.items() for feature in cue.feature_specs}
        self._required_features = [injection.feature for injection in injections if injection.site == SPECTRUM]
        self.post_init()

    def forward(
        self,
        input_values: Tensor,
        input_lengths: Tensor | None = None,
        labels: Tensor | None = None,
        encoded_cues: Mapping[str, Feature] | None = None,
        start: int = 0,
        streaming_state: StreamingState | None = None,
        **cue_inputs: Tensor,
    ) -> TSEOutput:
        """
        Args:
            input_values: The mixtures, (batch, samples) or (batch, channels, samples).
            input_lengths: (batch,), if the mixtures are padded.
            labels: The targets, (batch, samples).
            encoded_cues: The result of `encode_cues`, instead of or in addition to `cue_inputs`.
            start: The position of the mixtures in their recordings, in samples, which aligns time-varying cues.
            streaming_state: Marks `input_values` as one chunk of a stream plus its context. `start` is then the
                position of the chunk, and `audio_values` holds the samples that the chunk completes.
            cue_inputs: The processor's cue tensors.
        """
        if input_values.ndim not in (2, 3):
            raise InputError(f"`input_values` must be (batch, [channels,] samples), got {tuple(input_values.shape)}.")
        waveform = input_values if input_values.ndim == 3 else input_values[:, None]
        batch_size, _, max_length = waveform.shape
        lengths = [max_length] * batch_size if input_lengths is None else input_lengths.tolist()
        features = {**(encoded_cues or {}), **(self.encode_cues(**cue_inputs) if cue_inputs else {})}
        self.check_cues(features, batch_size)

        if streaming_state is not None:
            audio = self.separate(StreamingChunk(Mixture(waveform, self._stft), streaming_state, start), features)
        elif min(lengths) == max_length:
            audio = self.separate(Mixture(waveform, self._stft, start), features)
        else:
            audio = torch.zeros(batch_size, max_length, device=waveform.device)
            for rows in group_indices(lengths):
                length, selected = lengths[rows[0]], {name: feature.select(rows) for name, feature in features.items()}
                audio[rows, :length] = self.separate(Mixture(waveform[rows, :, :length], self._stft, start), selected)
        if labels is None:
            return TSEOutput(audio_values=audio)
        if input_lengths is None:
            input_lengths = torch.tensor(lengths, device=waveform.device)
        loss = compute_extraction_loss(self.config.losses or {}, audio, labels, waveform[:, 0], input_lengths)
        return TSEOutput(loss=loss, audio_values=audio)

    def encode_cues(self, **cue_inputs: Tensor) -> dict[str, Feature]:
        """Run the mixture-independent phase of each encoder. The result can be reused for any number of mixtures."""
        names = [name for encoder in self._encoders for name in encoder.input_names]
        check_names(cue_inputs, [*names, *map(get_lengths_name, names)], "input for this model")
        groups: dict[str, list[tuple[list[int], Feature]]] = {}
        for encoder in self._encoders:
            for rows, inputs in iter_uniform_groups(cue_inputs, encoder.input_names, not encoder.masks_padding):
                for name, feature in encoder(**inputs).items():
                    groups.setdefault(name, []).append((rows, feature))
        batch_size = max(map(len, cue_inputs.values()), default=0)
        return {name: Feature.gather(features, batch_size) for name, features in groups.items()}

    def separate(self, mixture: Mixture, encoded_cues: Mapping[str, Feature]) -> Tensor:
        """Run the mixture-dependent phase and the separator. Returns float32 (batch, samples)."""
        gain = 1.0 if self.config.output_gain is None else self.config.output_gain
        return self.separator(mixture, self._build_conditioner(mixture, encoded_cues)).float() * gain

    def _build_conditioner(self, mixture: Mixture, encoded_cues: Mapping[str, Feature]) -> Conditioner:
        def enroll_estimate(estimate: Tensor) -> Conditioner:
            encoders = [encoder for encoder in self._encoders if encoder.config.encodes_estimates]
            encoded = {name: value for encoder in encoders for name, value in encoder.encode_estimate(estimate).items()}
            # The first pass's cache does not apply to the new cue.
            return self._build_conditioner(replace(mixture, carry=None), encoded)

        features = {}
        for name, encoded in encoded_cues.items():
            if rows := encoded.present_rows:
                encoder = cast(CueEncoder, self.cues[self._cue_by_feature[name]])
                feature = mixture.select(rows).compute_feature(partial(encoder.relate, name, encoded.select(rows)))
                features[name] = Feature.gather([(rows, feature)], len(mixture.waveform))
        return Conditioner(self.injectors.values(), features, mixture, enroll_estimate)  # type: ignore[arg-type]

    def check_cues(self, encoded_cues: Mapping[str, Feature], batch_size: int) -> None:
        """Raise `InputError` if a sample lacks a required feature, or has no feature that identifies the target."""
        check_names(encoded_cues, self._feature_specs, "feature for this model")
        rows_without_cue = set(range(batch_size))
        for name, feature in encoded_cues.items():
            if len(feature.values) != batch_size:
                raise InputError(f"There are {batch_size} mixtures, but {name!r} is for {len(feature.values)}.")
            if self._feature_specs[name].names_target:
                rows_without_cue.difference_update(feature.present_rows)
        for name in self._required_features:
            if name not in encoded_cues or encoded_cues[name].present is not None:
                cue = self._cue_by_feature[name]
                raise InputError(f"This model needs the {cue} cue for every sample: {name!r} is its input.")
        if rows_without_cue:
            raise InputError(f"No cue says whom to extract from sample {min(rows_without_cue)} of the batch.")

    @classmethod
    def from_parts(
        cls, separator: Source, cues: Source | Sequence[Source], features: Sequence[str] | None = None, **kwargs: Any
    ) -> Self:
        """Combine copies of a trained separator and trained cue encoders. The injections are new and need training.

        Args:
            separator, cues: Components, or full models that contain them, or the directories or Hub ids of either.
            features: By default, the features that the encoders were saved with.
            kwargs: `cue_configs`, `injections`, `losses` or `output_gain`, as in `TSEConfig.compose`.
        """
        sources = {"separator": load_source(separator)} | load_cue_sources(cues)
        separator_config, *cue_configs = (get_component(source, role).config for role, source in sources.items())
        return cls(TSEConfig.from_parts(separator_config, cue_configs, features, **kwargs)).load_parts(**sources).eval()

    def with_features(
        self,
        features: Sequence[str],
        cue_configs: Mapping[str, Mapping[str, Any]] | None = None,
        injections: Sequence[Mapping[str, Any]] = (),
        cues: Source | Sequence[Source] = (),
    ) -> Self:
        """Return a copy with additional `features`. It keeps all weights, and its output is unchanged until trained.

        Args:
            cue_configs, injections: For the new features, as in `TSEConfig.compose`.
            cues: Trained encoders for the new cues, as in `from_parts`.
        """
        sources = load_cue_sources(cues)
        encoder_configs = [get_component(source, role).config for role, source in sources.items()]
        model = type(self)(self.config.with_features(features, cue_configs, injections, encoder_configs))
        return model.to(self.device, self.dtype).load_parts(self, **sources).train(self.training)

    def load_parts(self, model: Source | None = None, **sources: Source) -> Self:
        """Load trained weights in place. If any are incompatible, nothing is changed.

        Args:
            model: A full model, possibly with other features. Injections that it lacks start as the identity.
            sources: The source of the `separator`, or of a cue by its name. These take precedence over `model`.
        """
        components = find_components(self)
        check_names(sources, components, "component of this model")
        full_model = None if model is None else load_source(model)
        models: dict[str, BaseModel] = {}
        if full_model is not None:
            models = {role: full_model for role in find_components(full_model) if role in components}
        models |= {role: load_source(source) for role, source in sources.items()}
        trained = {role: get_component(source, role) for role, source in models.items()}
        if full_model is not None:
            self._check_injectors_compatible(full_model)
        for role, component in trained.items():
            check_compatible(components[role], component)

        for role, component in trained.items():
            components[role].load_state_dict(component.state_dict(), strict=False)
            # Not `all_credits`: the source's other components may not be used.
            components[role].config.add_credits(
                [*(models[role].config.credits or ()), *(component.config.credits or ())]
            )
        if full_model is not None:
            self.config.output_gain = full_model.config.output_gain
            for key, injector in self.injectors.items():
                if key in full_model.injectors:
                    injector.load_state_dict(full_model.injectors[key].state_dict())
                else:
                    cast(Injector, injector).reset_to_identity()
        return self

    def _check_injectors_compatible(self, trained: BaseModel) -> None:
        if not isinstance(trained, TSEForExtraction):
            name = trained.config.get_component_name()
            raise InputError(f"`model` must be a full model, but it is the component {name!r}.")
        trained_injections = {injection.key: injection for injection in trained.config.injection_list}
        for injection in self.config.injection_list:
            if (trained_injection := trained_injections.get(injection.key, injection)) != injection:
                raise InputError(f"The trained model has {trained_injection}, but this one {injection}.")
            if injection.key not in trained_injections and injection.site == SPECTRUM:
                raise InputError(
                    f"{injection.feature!r} cannot be added to a trained model at {SPECTRUM!r}, which would change "
                    "the separator's first layer. Inject it at 'input'."
                )
        check_compatible(self.separator, trained.separator)
        for key, injector in self.injectors.items():
            if key in trained.injectors:
                check_same_shapes(injector, trained.injectors[key], "injection")

    @property
    def _encoders(self) -> list[CueEncoder]:
        return list(self.cues.values())  # type: ignore[arg-type]
