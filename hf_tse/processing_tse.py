"""Converts files, arrays and text to the model's input tensors."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy as np
from transformers import BatchFeature
from transformers.utils import PROCESSOR_NAME

from .configuration_tse import TSEConfig
from .core.batching import get_lengths_name, pad_and_stack
from .cues import CUES, CuePreparer
from .errors import InputError, check_names
from .hub.mixins import HubProcessor
from .media.audio import Audio, load_audio, open_audio
from .media.dc_offset import remove_dc_offset
from .media.sources import restore_stored_files
from .pretrained import suggest_bundled_model

Sample = Mapping[str, Any]
"""A `mixture`, its cues by name, and optionally `target`, `sampling_rate` and `channel`."""

_NON_CUE_ARGUMENTS = ("mixture", "target", "sampling_rate", "channel", "mixture_id", "speaker_id")


def filter_present_values(sample: Sample, names: Iterable[str] | None = None) -> dict[str, Any]:
    """Return the entries of `sample`, or only `names`, whose value is not None or NaN (an empty table field)."""
    items = sample.items() if names is None else ((name, sample.get(name)) for name in names)
    return {
        name: value for name, value in items if not (value is None or (isinstance(value, float) and math.isnan(value)))
    }


class TSEProcessor(HubProcessor):
    """Prepares samples for `TSEForExtraction`, in training and in inference.

    Args:
        sampling_rate: The model's rate, to which all audio is resampled.
        cues: The config of each cue, as a dict.
    """

    def __init__(self, sampling_rate: int = 16000, cues: Sequence[Mapping[str, Any]] = ()) -> None:
        super().__init__()
        self.sampling_rate = sampling_rate
        self.cues = [dict(cue) for cue in cues]
        self.preparers: list[CuePreparer] = []
        for cue in self.cues:
            encoder_class = CUES[cue["model_type"]]
            self.preparers.append(encoder_class.preparer_class(encoder_class.config_class.from_dict(dict(cue))))

    @classmethod
    def from_config(cls, config: TSEConfig) -> Self:
        return cls(config.sampling_rate, [cue.to_diff_dict() for cue in config.cues.values()])

    @classmethod
    def get_processor_dict(cls, pretrained_model_name_or_path: str | os.PathLike, **kwargs: Any) -> Any:
        processor_dict, kwargs = super().get_processor_dict(pretrained_model_name_or_path, **kwargs)
        # transformers treats a missing file as an empty one.
        if not processor_dict.get("cues"):
            raise InputError(
                f"The {PROCESSOR_NAME} of {str(pretrained_model_name_or_path)!r} is missing or lists no `cues`. "
                "Restore it, or write it with `TSEProcessor.from_config(model.config).save_pretrained(directory)`."
            )
        return processor_dict, kwargs

    @property
    def model_input_names(self) -> list[str]:
        return ["input_values", *(name for cue in self.cues for name in CUES[cue["model_type"]].input_names)]

    @property
    def cue_arguments(self) -> list[str]:
        """The names of all cue arguments, including auxiliary ones such as `mic_positions`."""
        return [name for preparer in self.preparers for name in preparer.arguments]

    @property
    def target_arguments(self) -> list[str]:
        """The names of the cue arguments that identify the target."""
        return [name for preparer in self.preparers for name in preparer.get_target_arguments()]

    def __call__(
        self,
        samples: Sample | Sequence[Sample] | None = None,
        return_tensors: str | None = "pt",
        with_cues: bool = True,
        **arguments: Any,
    ) -> BatchFeature:
        """Prepare one sample, passed as keyword arguments, or a batch. Each sample may have any subset of the cues.

        Audio is a path, bytes, a file object, `{"array": ..., "sampling_rate": ...}`, or an array of shape (samples,)
        or (channels, samples) together with `sampling_rate`.

        Args:
            samples: A dict or a list of dicts. Their entries take precedence over `arguments`.
            with_cues: False if the cues are already encoded. Each `mixture` is then an `Audio` at the model's rate,
                and its channels are kept.
        """
        if samples is None or isinstance(samples, Mapping):
            samples = [samples or {}]
        elif not isinstance(samples, list | tuple) or not all(isinstance(sample, Mapping) for sample in samples):
            raise InputError("Give one sample as keyword arguments (`mixture=...`), or a batch as a list of dicts.")
        if with_cues:
            prepared = [self.prepare_sample(self.merge_cues(arguments, sample)) for sample in samples]
        else:
            prepared = [{"input_values": {**arguments, **sample}["mixture"].samples} for sample in samples]
        return self.collate(prepared, return_tensors)

    def prepare_sample(self, sample: Sample) -> dict[str, np.ndarray]:
        """Return the unpadded model inputs of one sample."""
        mixture = self.load_mixture(sample)
        inputs = self.prepare_cues(sample, mixture)
        keeps_channels = self.keeps_channels(inputs)
        inputs["input_values"] = self._prepare_audio(mixture if keeps_channels else mixture.to_mono())
        if sample.get("target") is not None:
            target = load_audio(sample["target"], "target", sample.get("sampling_rate"))
            if target.channels > 1:
                # Match the model's reference signal: the selected channel, an array's first channel, or the downmix.
                target = target.select_channel(sample.get("channel"))
                target = target.select_channel(0) if keeps_channels else target.to_mono(reference=mixture)
            inputs["labels"] = self._prepare_audio(target)[0]
            if len(inputs["labels"]) != inputs["input_values"].shape[-1]:
                raise InputError(f"The target lasts {target.seconds:.4f} s, but the mixture {mixture.seconds:.4f} s.")
        return inputs

    def _prepare_audio(self, audio: Audio) -> np.ndarray:
        samples = remove_dc_offset(audio.samples, audio.sampling_rate)
        return Audio(samples, audio.sampling_rate).resample(self.sampling_rate).samples

    @staticmethod
    def open_mixture(sample: Sample, lazy: bool = True) -> Audio:
        """Open the mixture at its own rate and select its `channel`, if any. With `lazy`, a long file stays on disk."""
        if sample.get("mixture") is None:
            raise InputError("No `mixture` was given: the recording to extract a voice from.")
        read = open_audio if lazy else load_audio
        return read(sample["mixture"], "mixture", sample.get("sampling_rate")).select_channel(sample.get("channel"))

    def load_mixture(self, sample: Sample) -> Audio:
        return self.open_mixture(sample, lazy=False)

    def prepare_cues(self, sample: Sample, mixture: Audio | None) -> dict[str, np.ndarray]:
        """Return the inputs of `TSEForExtraction.encode_cues` for one sample. A cue that is None is absent."""
        self.check_cue_names(sample)
        inputs: dict[str, np.ndarray] = {}
        for preparer in self.preparers:
            inputs |= self.prepare_cue(preparer.config.get_component_name(), sample, mixture)
        self.check_prepared_cues(sample, inputs)
        return inputs

    def prepare_cue(self, cue_name: str, sample: Sample, mixture: Audio | None) -> dict[str, np.ndarray]:
        """Return the encoder inputs of one cue, or an empty dict if it is absent. Argument names are not checked."""
        (preparer,) = (preparer for preparer in self.preparers if preparer.config.get_component_name() == cue_name)
        with restore_stored_files(filter_present_values(sample, (*preparer.arguments, "sampling_rate"))) as arguments:
            return preparer(arguments, mixture)

    def keeps_channels(self, prepared: Mapping[str, np.ndarray]) -> bool:
        """Return whether the `prepared` cues need the mixture's channels instead of its downmix."""
        return any(preparer.keeps_channels(prepared) for preparer in self.preparers)

    def merge_cues(self, *layers: Sample) -> dict[str, Any]:
        """Merge samples; later ones take precedence. A cue replaces all earlier forms of it, as `lips` does `video`."""
        merged: dict[str, Any] = {}
        for layer in map(filter_present_values, layers):
            for preparer in self.preparers:
                if not layer.keys().isdisjoint(names := preparer.get_target_arguments()):
                    merged = {name: value for name, value in merged.items() if name not in names}
            merged |= layer
        return merged

    def collate(self, prepared: Sequence[Mapping[str, np.ndarray]], return_tensors: str | None = "pt") -> BatchFeature:
        """Pad results of `prepare_sample` or `prepare_cues` into one batch."""
        if not prepared:
            raise InputError("The batch has no samples.")
        batch = {}
        for name in dict.fromkeys(name for sample in prepared for name in sample):
            arrays = [sample.get(name) for sample in prepared]
            batch[name] = pad_and_stack(arrays)
            if name != "labels":
                axis = -1 if name == "input_values" else 0
                lengths = [0 if array is None else array.shape[axis] for array in arrays]
                batch[get_lengths_name(name)] = np.array(lengths)
            elif any(array is None for array in arrays):
                raise InputError("Either every sample of a batch has a `target`, or none.")
        if "input_values" in batch and batch["input_values"].shape[1] == 1:
            batch["input_values"] = batch["input_values"][:, 0]
        return BatchFeature(batch, tensor_type=return_tensors)

    def check_argument_names(self, sample: Sample) -> None:
        """Raise `InputError` for an unknown argument, or for a cue that this model has no encoder for."""
        known = [*_NON_CUE_ARGUMENTS, *self.cue_arguments]
        unknown = [name for name in filter_present_values(sample) if name not in known]
        cue_by_argument = {name: cue for cue, encoder in CUES.items() for name in encoder.preparer_class.arguments}
        if name := next((name for name in unknown if name in cue_by_argument), None):
            suggestion = suggest_bundled_model(lambda config: cue_by_argument[name] in config["cue_names"])
            accepted = _format_alternatives(self.target_arguments)
            raise InputError(f"This model cannot use `{name}`. It takes {accepted}.{suggestion}")
        check_names(unknown, known, "argument")

    def check_cue_names(self, sample: Sample) -> None:
        """Run `check_argument_names`, and raise `InputError` if no argument identifies the target."""
        self.check_argument_names(sample)
        if not filter_present_values(sample, self.target_arguments):
            self.raise_missing_cue(sample)

    def check_prepared_cues(self, sample: Sample, prepared: Mapping[str, np.ndarray]) -> None:
        """Raise `InputError` if every cue of `sample` turned out to be empty."""
        if not prepared:
            self.raise_missing_cue(sample)

    def raise_missing_cue(self, sample: Sample) -> NoReturn:
        if names := filter_present_values(sample, self.target_arguments):
            raise InputError(f"No cue says whom to extract: what was given as {_format_alternatives(names)} is empty.")
        raise InputError(f"No cue says whom to extract. Give {_format_alternatives(self.target_arguments)}.")


def _format_alternatives(names: Iterable[str]) -> str:
    return " or ".join(f"`{name}`" for name in names)
