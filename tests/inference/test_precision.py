import numpy as np
import pytest
import soundfile
import torch
from transformers import pipeline

from hf_tse import InputError, kernels
from hf_tse.cli import main
from hf_tse.inference import precision
from hf_tse.kernels import quantization
from tests import tiny
from tests.tiny.voices import RATE, compute_snr_db

needs_int8 = pytest.mark.skipif(not kernels.HAS_X86_ONEDNN, reason="int8 needs an x86 CPU")


def make_pipeline(name, case):
    return pipeline(
        "target-speaker-extraction", model=case.model, processor=case.processor, device="cpu", precision=name
    )


def make_inputs(case, seed=0):
    return {name: value for name, value in case.sample(seed=seed).items() if name != "target"}


@needs_int8
@pytest.mark.parametrize("state_size", [0.3, 3])
@pytest.mark.parametrize("quantized_class", [quantization.Int8LSTM, *[quantization.Bf16LSTM] * kernels.HAS_BF16])
@torch.no_grad()
def test_quantized_lstm_is_close_to_float32(quantized_class, state_size):
    torch.manual_seed(0)
    lstm = kernels.SlicedLSTM(16, 24, True)
    arguments = torch.randn(9, 40, 16), torch.randn(5, 48), tuple(state_size * torch.randn(2, 2, 40, 24).clamp(-3, 3))
    (output, last), (expected, expected_last) = (
        quantized_class(lstm).forward_projected(*arguments),
        lstm.forward_projected(*arguments),
    )
    assert min(map(compute_snr_db, (output, *last), (expected, *expected_last), strict=True)) > 30


@needs_int8
@pytest.mark.parametrize("quantized_class", [quantization.Int8LSTM, *[quantization.Bf16LSTM] * kernels.HAS_BF16])
@torch.no_grad()
def test_quantized_lstm_accumulates_small_increments(quantized_class):
    lstm = kernels.SlicedLSTM(16, 16, False)
    for weight in lstm.parameters():
        weight.zero_()
    lstm.bias_ih_l0.copy_(torch.tensor([20, 20, 0.01, 0]).repeat_interleave(16))
    state = torch.zeros(1, 2, 16), torch.full((1, 2, 16), 100.0)
    _, (_, cell) = quantized_class(lstm).forward_projected(torch.ones(100, 2, 16), torch.ones(1, 16), state)
    torch.testing.assert_close(cell, state[1] + 1, rtol=0, atol=0.01)


@needs_int8
@pytest.mark.parametrize("separator", tiny.SEPARATORS)
def test_int8_is_close_at_any_batch_size_and_does_not_modify_model(separator, monkeypatch):
    monkeypatch.setattr(quantization, "_MIN_WEIGHT_COUNT", 0)
    case = tiny.Case(separator, ["speaker_embedding"])
    expected = case.pipeline()(make_inputs(case))["audio"]
    extract = make_pipeline("int8", case)
    unbatched = extract(make_inputs(case))["audio"]
    assert 20 < compute_snr_db(unbatched, expected) < 110
    loud = make_inputs(case, seed=1)
    loud["mixture"] = 3 * loud["mixture"]
    assert compute_snr_db(extract([make_inputs(case), loud], batch_size=2)[0]["audio"], unbatched) > compute_snr_db(
        unbatched, expected
    )
    assert extract.model is case.model
    assert np.array_equal(case.pipeline()(make_inputs(case))["audio"], expected)


@needs_int8
@pytest.mark.parametrize("has_bf16", sorted({False, kernels.HAS_BF16}))
def test_int8_stream_accepts_float32_enrollment_and_matches_offline(has_bf16, monkeypatch):
    monkeypatch.setattr(quantization, "HAS_BF16", has_bf16)
    case = tiny.Case("bsrnn", ["speaker_embedding"], causal=True, output_gain=1.0)
    sample, extract = case.sample(), make_pipeline("int8", case)
    cues = {"enrollment": case.pipeline().enroll(sample["enrollment"], sampling_rate=RATE), "sampling_rate": RATE}
    stream = extract.stream(**cues)
    streamed = np.concatenate([*map(stream.push, np.array_split(sample["mixture"], 7)), stream.flush()])
    assert compute_snr_db(streamed, extract(sample["mixture"], **cues)["audio"]) > 50


def test_half_precision_applies_to_separator(monkeypatch):
    """The CPU's autocast substitutes for a GPU's."""
    monkeypatch.setattr(precision, "_check_support", lambda *_: None)
    case = tiny.Case("fullband", ["speaker_embedding"])
    assert (
        15
        < compute_snr_db(*(make_pipeline(name, case)(make_inputs(case))["audio"] for name in ("bf16", "float32")))
        < 80
    )


@pytest.mark.parametrize(("name", "reason"), [("int4", "int8"), ("bf16", "for GPUs"), ("fp16", "for GPUs")])
def test_unsupported_precision_is_rejected(name, reason):
    with pytest.raises(InputError, match=reason):
        make_pipeline(name, tiny.Case("fullband", ["tf_map"]))


@needs_int8
def test_command_accepts_precision(tmp_path):
    case = tiny.Case("bsrnn", ["speaker_embedding"])
    case.pipeline().save_pretrained(tmp_path / "model")
    for name in ("mixture", "enrollment"):
        soundfile.write(tmp_path / f"{name}.wav", case.sample()[name], RATE)
    command = ["extract", tmp_path / "mixture.wav", "--enrollment", tmp_path / "enrollment.wav"]
    for name in ("float32", "int8"):
        options = [
            "--model",
            tmp_path / "model",
            "--device",
            "cpu",
            "--precision",
            name,
            "-o",
            tmp_path / f"{name}.wav",
        ]
        assert main(list(map(str, command + options))) == 0
    assert 20 < compute_snr_db(*(soundfile.read(tmp_path / f"{name}.wav")[0] for name in ("int8", "float32"))) < 110
