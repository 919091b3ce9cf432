"""Errors that are raised before tracing, so these tests need no ONNX package."""

import sys

import pytest

import hf_tse
from hf_tse.cli import main
from tests import tiny


@pytest.mark.parametrize(
    ("features", "causal", "chunk_seconds", "message"),
    [
        (["cdf"], False, None, "take an `enrollment`"),
        (["tf_map"], False, 0.1, "not causal"),
        (["tf_map"], True, 0, "more than 0"),
        (["tf_map"], True, float("nan"), "more than 0"),
        (["tf_map"], True, 16, "at most 10 s"),
    ],
)
def test_invalid_arguments_are_rejected(tmp_path, features, causal, chunk_seconds, message):
    with pytest.raises(hf_tse.InputError, match=message):
        hf_tse.export_onnx(tiny.build_model("bsrnn", features, causal=causal), tmp_path / "out", chunk_seconds)
    assert not list(tmp_path.iterdir())


def test_existing_file_is_not_replaced(tmp_path):
    (tmp_path / "enroll.onnx").write_text("mine")
    with pytest.raises(hf_tse.InputError, match="exists already"):
        hf_tse.export_onnx(tiny.build_model("fullband", ["tf_map"]), tmp_path)
    assert (tmp_path / "enroll.onnx").read_text() == "mine"


def test_model_directory_is_rejected_as_output(tiny_model_directory, capsys):
    assert main(["export", "--model", str(tiny_model_directory), "-o", str(tiny_model_directory)]) == 1
    assert "one of the inputs" in capsys.readouterr().err


def test_missing_onnxruntime_is_named_with_remedy(tiny_model_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert main(["export", "--model", str(tiny_model_directory), "-o", str(tmp_path / "out")]) == 1
    message = capsys.readouterr().err
    assert "needs onnxruntime" in message
    assert ("Export from Python 3.14" if sys.version_info >= (3, 15) else "[onnx]") in message
    assert not list(tmp_path.iterdir())
