import shutil
from functools import partial

import numpy as np
import pytest
from transformers import AutoProcessor, pipeline

import hf_tse
from tests import tiny
from tests.tiny.voices import RATE, compute_snr_db, synthesize_voice


def build_processor(*features):
    return hf_tse.TSEProcessor.from_config(tiny.build_config("fullband", features))


@pytest.mark.parametrize(
    ("gains", "cues"),
    [
        ([[0, 1], [1, 0.5]], {"enrollment_span": (0, 0.3)}),
        ([[0.3, 1], [1, 0.5]], {"enrollment_span": (0, 0.3), "channel": 1}),
        ([[1, 0.2, 0.5, 0.1], [1, 0.5, 0.3, 1]], {"direction": 30}),
    ],
)
def test_labels_match_reference_signal(gains, cues):
    rng = np.random.default_rng(0)
    images = [np.outer(gain, synthesize_voice(speaker, 0.3, rng)) for speaker, gain in enumerate(gains)]
    samples = [{"mixture": sum(images), "target": image} for image in images]
    inputs = build_processor("tf_map", "cdf")(samples, "np", sampling_rate=RATE, **cues)
    assert compute_snr_db(inputs["labels"].sum(0), np.atleast_2d(inputs["input_values"][0])[0]) > 100


def test_sample_cue_overrides_shared_cue_in_any_form():
    processor, sample = build_processor("tf_map"), tiny.make_sample(["speaker"])
    shared = sample.pop("enrollment")
    inputs = processor([sample | {"enrollment_span": (0, 0.25)}, sample], enrollment=shared)
    assert inputs["enrollment_lengths"].tolist() == [RATE // 4, len(shared)]


def test_later_layers_replace_every_form_of_a_cue():
    layers = {"enrollment": "a.wav", "channel": 1}, {"enrollment_span": (0, 1)}, {"channel": 0, "enrollment": None}
    assert build_processor("tf_map").merge_cues(*layers) == {"enrollment_span": (0, 1), "channel": 0}


@pytest.mark.parametrize("content", [None, "{}"])
def test_missing_processor_config_is_named(content, tiny_model_directory, tmp_path):
    directory = shutil.copytree(tiny_model_directory, tmp_path / "model")
    (path := directory / "processor_config.json").unlink()
    if content:
        path.write_text(content)
    for load in (AutoProcessor.from_pretrained, partial(pipeline, "target-speaker-extraction")):
        with pytest.raises(hf_tse.InputError, match=r"processor_config\.json of .*model' is missing"):
            load(str(directory))


def test_dc_offset_is_removed_from_every_signal():
    processor, sample = build_processor("tf_map"), tiny.make_sample(["speaker"], 1)
    expected = processor(sample)
    inputs = processor(sample | {name: sample[name] + 0.3 for name in ("mixture", "target", "enrollment")})
    for name in ("input_values", "labels", "enrollment_values"):
        assert compute_snr_db(inputs[name], expected[name]) > 20
