"""Tiny models and synthetic samples.

Each separator has a module in `separators/` with its tiny `SETTINGS` and whether it `CAN_BE_CAUSAL`. Each cue has one
in `cues/` with its `SETTINGS` and `make_arguments(speaker, voices, rng)`, which returns that speaker's cue arguments.
"""

import functools
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from transformers import pipeline

import hf_tse
from tests.tiny.voices import RATE, synthesize_voice


def _import_modules(kind):
    names = sorted(path.stem for path in (Path(__file__).parent / kind).glob("*.py"))
    return {name: import_module(f"{__name__}.{kind}.{name}") for name in names}


SEPARATORS = _import_modules("separators")
CUES = _import_modules("cues")
CUE_OF_FEATURE = {feature: cue for cue in CUES for feature in hf_tse.CUES[cue].config_class.feature_names}


def add_identifying_feature(feature):
    """Return `[feature]`, plus a feature of the same cue if it cannot identify the target."""
    config_class = hf_tse.CUES[CUE_OF_FEATURE[feature]].config_class
    identifying = [name for name in config_class.feature_names if config_class().describe(name).names_target]
    return [feature] if feature in identifying else [feature, identifying[0]]


class Case:
    """A tiny model with its processor."""

    def __init__(self, separator, features, **settings):
        self.model = build_model(separator, features, **settings)
        self.processor = hf_tse.TSEProcessor.from_config(self.model.config)
        self.sample = functools.partial(make_sample, self.model.config.cue_names)

    @torch.no_grad()
    def run(self, *samples):
        return self.model(**self.processor(list(samples))).audio_values

    def pipeline(self, assign=False, **options):
        """Without assignment, the pipeline's output is comparable to that of `run`."""
        return pipeline(
            "target-speaker-extraction", model=self.model, processor=self.processor, assign=assign, **options
        )


def iter_pairs(causal=False):
    """Every separator with every feature that it can take, as test parameters."""
    for separator, module in SEPARATORS.items():
        if module.CAN_BE_CAUSAL or not causal:
            for feature in list_compatible_features(separator, causal):
                yield pytest.param((separator, feature), id=f"{separator}-{feature}")


@functools.cache
def list_compatible_features(separator, causal=False):
    usable = []
    for feature in CUE_OF_FEATURE:
        try:
            build_config(separator, add_identifying_feature(feature), causal)
        except hf_tse.InputError as error:
            # The only pairings that may be rejected.
            assert "at 'state'" in str(error) or (causal and "whole recording" in str(error))
        else:
            usable.append(feature)
    return usable


def build_config(separator, features, causal=False, **settings):
    cue_configs = {CUE_OF_FEATURE[feature]: CUES[CUE_OF_FEATURE[feature]].SETTINGS for feature in features}
    for cue, overrides in settings.pop("cue_configs", {}).items():
        cue_configs[cue] = cue_configs[cue] | overrides
    separator_config = SEPARATORS[separator].SETTINGS | {"causal": causal} | settings.pop("separator_config", {})
    return hf_tse.TSEConfig.compose(separator, features, separator_config, cue_configs, **settings)


def build_model(separator, features, seed=0, **settings):
    """In eval mode, with no weights left at zero, so that every cue has an effect."""
    torch.manual_seed(seed)
    instance = hf_tse.TSEForExtraction(build_config(separator, features, **settings)).eval()
    for parameter in instance.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.1)
    return instance


def make_sample(cues, seconds=0.3, speaker=0, seed=0, swap=False):
    """Speakers 0 and 1 mixed, with the named cues for `speaker`. A cue may replace the mixture, as an array does."""
    rng = np.random.default_rng(seed)
    voices = [synthesize_voice(index, seconds, rng) for index in (0, 1)][:: -1 if swap else 1]
    values = {"mixture": voices[0] + voices[1], "target": voices[speaker], "sampling_rate": RATE}
    for cue in cues:
        values |= CUES[cue].make_arguments(speaker, voices, rng)
    return values


def write_speech_directory(directory, speaker_count=3, clip_count=3):
    rng = np.random.default_rng(0)
    lines = ["file_name,speaker_id"]
    for speaker in range(speaker_count):
        for clip in range(clip_count):
            soundfile.write(
                directory / f"{speaker}-{clip}.flac", synthesize_voice(speaker, rng.uniform(0.6, 1.2), rng), RATE
            )
            lines.append(f"{speaker}-{clip}.flac,{speaker}")
    (directory / "metadata.csv").write_text("\n".join(lines))
    return directory
