"""Runs the functions behind the exported graphs in torch, since tracing each of them would take minutes."""

import numpy as np
import pytest
import torch

from hf_tse.export.graphs import encode_enrollment, extract_target
from hf_tse.export.operators import ExportableOperators
from hf_tse.export.stream import StreamStep
from hf_tse.export.verification import (
    EXTRACT_FILE,
    STREAM_FILE,
    compute_expected,
    compute_snr_db,
    generate_test_signal,
    run_stream,
)
from tests import tiny
from tests.tiny.voices import RATE

FEATURES = ["speaker_embedding", "contextual", "fbank", "tf_map", "usef"]
ENROLLMENT = generate_test_signal(0.3, RATE, 0)


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


def wrap_as_graph(function):
    def run(inputs):
        with ExportableOperators():
            outputs = function({name: torch.from_numpy(array) for name, array in inputs.items()})
        return {name: tensor.numpy() for name, tensor in outputs.items()}

    return run


def run_enrollment_graph(model):
    return wrap_as_graph(lambda inputs: encode_enrollment(model, inputs))({"enrollment": ENROLLMENT})


@pytest.mark.parametrize(
    ("separator", "options"), [*((name, {}) for name in tiny.SEPARATORS), ("fullband", {"num_further_passes": 2})]
)
def test_exportable_operators_preserve_output(separator, options):
    model, mixture = (
        tiny.build_model(separator, FEATURES, separator_config=options, output_gain=None),
        generate_test_signal(0.11, RATE, 1),
    )
    audio = wrap_as_graph(lambda inputs: extract_target(model, inputs))(
        {"mixture": mixture} | run_enrollment_graph(model)
    )["audio"]
    assert compute_snr_db(audio, compute_expected(model, mixture, ENROLLMENT)[EXTRACT_FILE]) > 80


@pytest.mark.parametrize(
    ("separator", "features", "options", "chunk_size"),
    [
        ("bsrnn", FEATURES, {}, 1),
        ("bsrnn", ["usef"], {"cue_configs": {"speaker": {"usef_looks_ahead": True}}, "output_gain": None}, 384),
        ("bsrnn", ["fbank"], {"separator_config": {"hop_length": 256, "pads_end": False}}, 256),
        ("fullband", ["tf_map"], {"separator_config": {"n_fft": 640}}, 256),
        ("fullband", ["tf_map"], {"separator_config": {"window_shape": "sine", "revises_frames": True}}, 256),
        ("fullband", ["contextual"], {"output_gain": None}, 1000),
        ("band_transformer", ["speaker_embedding", "tf_map"], {}, 256),
        ("conv_tasnet", ["speaker_embedding"], {}, 100),
        ("conv_tasnet", ["tf_map"], {}, 256),
        ("conv_tasnet", ["usef"], {}, 256),
    ],
)
def test_stream_equals_offline_output(separator, features, options, chunk_size):
    model = tiny.build_model(separator, features, causal=True, **options)
    encoded = run_enrollment_graph(model)
    step = StreamStep(model, {name: torch.from_numpy(array) for name, array in encoded.items()}, chunk_size)
    assert not any(zeros.any() for zeros in step.initial_state.values())
    for length in (3, 768, 1023, 1100):
        mixture = generate_test_signal(length / RATE, RATE, length)
        audio = run_stream(wrap_as_graph(step), step, mixture, encoded)
        assert compute_snr_db(audio, compute_expected(model, mixture, ENROLLMENT)[STREAM_FILE]) > 70, length


def test_snr_is_not_positive_for_invalid_output():
    expected = np.ones((1, 4), np.float32)
    assert compute_snr_db(expected * 1.01, expected) == pytest.approx(40, abs=0.01)
    for actual in (expected[:, :1], expected * np.nan, expected * 0):
        assert compute_snr_db(actual, expected) <= 0
