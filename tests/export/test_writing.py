import runpy
import shutil
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import torch.nn.functional as F

import hf_tse
from hf_tse.cli import main
from hf_tse.export import export_onnx
from tests import tiny
from tests.tiny.voices import RATE, compute_snr_db

onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime is missing: it has no build for Python 3.15 yet")
onnx = pytest.importorskip("onnx")
writing = import_module("hf_tse.export.writing")

EXAMPLE = Path(__file__).parents[2] / "examples" / "run_onnx.py"


@pytest.fixture(scope="module")
def case():
    return tiny.Case(
        "bsrnn",
        ["speaker_embedding", "contextual", "tf_map"],
        causal=True,
        output_gain=None,
        separator_config={"num_blocks": 1, "band_bins": [64, 193]},
        cue_configs={"speaker": {"backbone": "tdnn"}},
        injections=[{"feature": "tf_map", "site": "spectrum"}],
    )


@pytest.fixture(scope="module")
def exported(case, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    case.pipeline().save_pretrained(directory / "model")
    assert main(["export", "--model", str(directory / "model"), "-o", str(directory / "onnx")]) == 0
    return directory / "onnx"


@pytest.fixture
def run_example(exported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sample = tiny.make_sample(["speaker"], 0.4567)
    for name in ("mixture", "enrollment"):
        soundfile.write(f"{name}.wav", sample[name], RATE, "PCM_16")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [EXAMPLE.name, str(exported), *arguments])
        runpy.run_path(EXAMPLE, run_name="__main__")
        return soundfile.read(arguments[2], dtype="float32")[0]

    return run


def test_example_matches_pipeline(case, run_example):
    expected = case.pipeline()("mixture.wav", enrollment="enrollment.wav")["audio"]
    assert compute_snr_db(run_example("mixture.wav", "enrollment.wav", "out.wav"), expected) > 60


def test_example_stream_matches_pipeline_stream(case, run_example):
    stream = case.pipeline().stream(enrollment="enrollment.wav")
    expected = np.concatenate([stream.push(soundfile.read("mixture.wav", dtype="float32")[0]), stream.flush()])
    assert compute_snr_db(run_example("mixture.wav", "enrollment.wav", "out.wav", "--stream"), expected) > 60


@pytest.mark.parametrize(
    ("mixture", "output", "message"), [("44100.wav", "out.wav", "16000 Hz"), ("mixture.wav", "44100.wav", "exists")]
)
def test_example_rejects_invalid_arguments(run_example, capsys, mixture, output, message):
    soundfile.write("44100.wav", np.ones(100) / 2, 44100, "PCM_16")
    with pytest.raises(SystemExit):
        run_example(mixture, "enrollment.wav", output)
    assert message in capsys.readouterr().err


def test_files_are_standard_and_contain_no_local_paths(exported):
    assert sorted(path.name for path in exported.iterdir()) == ["enroll.onnx", "extract.onnx", "stream.onnx"]
    for path in exported.iterdir():
        graph = onnx.load(path)
        onnx.checker.check_model(graph)
        assert {node.domain for node in graph.graph.node} == {""}
        assert str(Path(hf_tse.__file__).parent).encode() not in path.read_bytes()


def test_mismatching_files_are_discarded(case, exported, tmp_path, monkeypatch):
    other = hf_tse.TSEForExtraction(case.model.config)
    monkeypatch.setattr(writing, "write_graph", lambda path, *_: shutil.copyfile(exported / path.name, path))
    with pytest.raises(hf_tse.InputError, match="60 dB is required"):
        export_onnx(other, tmp_path / "out")
    assert not list(tmp_path.iterdir())
    assert other.training


def test_non_causal_separator_has_no_stream(tiny_model_directory, tmp_path, capsys):
    assert main(["export", "--model", str(tiny_model_directory), "-o", str(tmp_path)]) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["enroll.onnx", "extract.onnx"]
    assert "is not causal" in capsys.readouterr().out


def test_time_domain_separator_streams_in_whole_frames(tmp_path):
    snrs = export_onnx(tiny.build_model("conv_tasnet", ["tf_map"], causal=True), tmp_path, chunk_seconds=0.03)
    assert min(snrs["extract.onnx"], snrs["stream.onnx"]) > 80
    assert onnxruntime.InferenceSession(tmp_path / "stream.onnx").get_inputs()[0].shape == [1, 512]


def test_norms_stay_accurate_on_long_recordings(tmp_path):
    def apply_norms(inputs):
        image = inputs["image"]
        return {"layer": F.layer_norm(image, image.shape[-2:]), "group": F.group_norm(image, 1)}

    image = torch.rand(1, 1, 30000, 128, generator=torch.Generator().manual_seed(0))
    axes = {name: {2: "frames"} for name in ("image", "layer", "group")}
    writing.write_graph(tmp_path / "norms.onnx", torch.nn.Module(), apply_norms, {"image": image[:, :, :9]}, axes, {})
    outputs = onnxruntime.InferenceSession(tmp_path / "norms.onnx").run(None, {"image": image.numpy()})
    for output, expected in zip(outputs, apply_norms({"image": image.double()}).values(), strict=True):
        assert compute_snr_db(output.ravel(), expected.numpy().ravel()) > 100


def test_unsupported_operator_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(hf_tse.Mixture, "synthesise", lambda _, spectrum: torch.angle(spectrum))
    with pytest.raises(hf_tse.InputError, match=r"cannot be exported.*`angle` of a complex tensor"):
        export_onnx(tiny.build_model("fullband", ["tf_map"]), tmp_path / "out")
    assert not list(tmp_path.iterdir())
