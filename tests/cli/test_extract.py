import io
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from hf_tse.cli import main
from hf_tse.cli.commands import extract
from hf_tse.pretrained import DEFAULT_MODEL
from hf_tse.utils.manifests import MANIFEST_SUFFIXES
from tests import tiny
from tests.tiny.voices import RATE, compute_snr_db


@pytest.fixture
def run(tiny_model_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sample = tiny.make_sample(["speaker"], 0.5)
    signals = {"mix": sample["mixture"], "clip": sample["enrollment"], "silent": np.zeros(RATE), "empty": np.zeros(0)}
    for name, samples in signals.items():
        soundfile.write(f"{name}.wav", samples, RATE, "FLOAT")
    (tmp_path / "text.wav").write_text("not a recording")
    return lambda line, model=tiny_model_directory: main([*line.split(), "--model", str(model)])


def save_model(case, directory):
    case.pipeline().save_pretrained(directory)
    return directory


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("gone.wav --enrollment clip.wav", "mixture 'gone.wav' does not exist"),
        ("mix.wav --enrollment ~gone.wav", "enrollment '~gone.wav' does not exist"),
        ("text.wav --enrollment clip.wav", "'text.wav' cannot be read as audio"),
        ("empty.wav --enrollment clip.wav", "'empty.wav' is empty"),
        ("mix.wav --enrollment silent.wav", "'silent.wav' is silent"),
        ("mix.wav", "No cue"),
        ("mix.wav --enrollment-span 0:12-0:20", "outside the recording"),
        ("mix.wav --enrollment clip.wav --window-seconds inf", "must be a finite number"),
        ("mix.wav --keywords hello", "cannot use `keywords`"),
        ("mix.wav --enrollment clip.wav --device abacus", "'abacus' is not available"),
        ("mix.wav clip.wav --enrollment clip.wav", "Name a directory"),
    ],
)
def test_error_is_one_line_and_leaves_no_file(run, tmp_path, capfd, line, cause):
    before = set(tmp_path.iterdir())
    assert run(f"extract {line} -o out.wav") == 1
    [message] = capfd.readouterr().err.splitlines()
    assert cause in message
    assert set(tmp_path.iterdir()) == before


def test_output_is_replaced_only_with_overwrite(run, tmp_path):
    assert run("enroll clip.wav -o alice.safetensors") == run("extract mix.wav --enrollment clip.wav -o a.flac") == 0
    assert run("extract mix.wav --enrollment alice.safetensors -o text.wav") == 1
    assert (tmp_path / "text.wav").read_text() == "not a recording"
    assert run("extract mix.wav --cue enrollment=alice.safetensors -o text.wav --overwrite") == 0
    assert compute_snr_db(soundfile.read("text.wav")[0], soundfile.read("a.flac")[0]) > 90
    for output in ("mix.wav", "clip.wav"):
        assert run(f"extract mix.wav --enrollment clip.wav -o {output} --overwrite") == 1


def test_batch_continues_after_invalid_file(run, tmp_path, capfd):
    line = "extract mix.wav text.wav --target alice=clip.wav -o out --format flac"
    assert run(line) == run(line) == 1
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["mix-alice.flac"]
    assert "0 written, 1 already there, 1 failed" in capfd.readouterr().err


def test_every_cue_has_a_flag(run, tmp_path):
    case = tiny.Case("fullband", ["tf_map", "cdf", "viseme", "keywords"])
    sample = case.sample(0.5)
    soundfile.write("array.wav", sample["mixture"].T, RATE, "FLOAT")
    np.save("lips.npy", sample["lips"])
    positions = [[0, 0, 0], [0.1, 0, 0], [0, 0.1, 0], [0.1, 0.1, 0]]
    flags = "--enrollment-span 0:00.1-0:00.4 --direction -30,10 --lips lips.npy --keywords hello"
    flags += " --keywords-span 0-0.3 --mic-positions " + ";".join(",".join(map(str, row)) for row in positions)
    assert run(f"extract array.wav -o out.wav {flags}", save_model(case, tmp_path / "model")) == 0
    cues = {"enrollment": None, "enrollment_span": (0.1, 0.4), "direction": (330, 10), "mic_positions": positions}
    expected = case.run(sample | cues | {"keywords": "hello", "keywords_span": (0, 0.3)})[0]
    assert compute_snr_db(soundfile.read("out.wav")[0], expected) > 80


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("vocie", "Did you mean 'voice'"),
        ("./gone", "does not exist"),
        ("runs/gone", "does not exist"),
        ("runs", "not a saved model"),
        ("clip.wav", "not a saved model"),
    ],
)
def test_missing_model_is_reported(run, tmp_path, capfd, model, cause):
    (tmp_path / "runs").mkdir()
    assert run("extract mix.wav --enrollment clip.wav -o out.wav", model) == 1
    assert cause in capfd.readouterr().err


def test_directory_does_not_shadow_default_model(run, tiny_model_directory):
    line = "extract mix.wav --enrollment clip.wav --no-assign -o"
    assert main([*line.split(), f"{DEFAULT_MODEL}/"]) == run(f"{line} named.wav", DEFAULT_MODEL) == 0
    shutil.copytree(tiny_model_directory, DEFAULT_MODEL, dirs_exist_ok=True)
    assert main([*line.split(), "default.wav"]) == run(f"{line} local.wav", DEFAULT_MODEL) == 0
    first, named, default, local = (
        soundfile.read(f"{name}.wav")[0] for name in (f"{DEFAULT_MODEL}/mix", "named", "default", "local")
    )
    assert np.array_equal(first, named) and np.array_equal(first, default) and not np.array_equal(first, local)


def test_flags_accept_dashes_or_underscores(run, speech_directory, capfd):
    assert run("extract mix.wav --enrollment_span=0-0.4 --batch_size 2 -o a_b.wav") == 0
    assert soundfile.info("a_b.wav").duration == 0.5
    assert main(["prepare", "manifest", str(speech_directory), "prepared", "--skip-bad-rows"]) == 0


def test_manifest_suffixes_match_the_reader():
    assert extract.MANIFEST_SUFFIXES == MANIFEST_SUFFIXES


def test_argument_errors_do_not_import_torch():
    script = (
        "import sys, hf_tse_cli\n"
        "assert hf_tse_cli.main('extract gone.wav --enrollment gone.wav -o a.wav'.split()) == 1\n"
        "assert not {'torch', 'numpy', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.parametrize(("format", "dtype", "scale"), [("s16le", "<i2", 2**15), ("f32le", "<f4", 1)])
@pytest.mark.parametrize("gain", [1, 100])
def test_stream_filters_raw_pcm(run, tmp_path, monkeypatch, caplog, format, dtype, scale, gain):
    case = tiny.Case("fullband", ["tf_map"], causal=True, output_gain=gain)
    pcm = (np.stack([soundfile.read("mix.wav")[0]] * 2, 1) * scale).astype(dtype)
    source, sink = io.BytesIO(pcm.tobytes()), io.BytesIO()
    with monkeypatch.context() as patch:
        reader = SimpleNamespace(read1=lambda size: source.read(3001))
        patch.setattr(sys, "stdin", SimpleNamespace(buffer=reader, isatty=bool))
        patch.setattr(sys, "stdout", SimpleNamespace(buffer=sink, isatty=bool, flush=bool))
        line = f"stream --enrollment clip.wav --rate 8000 --channels 2 --format {format}"
        assert run(line, save_model(case, tmp_path / "model")) == 0
    expected = case.pipeline()(pcm.T, sampling_rate=8000, enrollment="clip.wav")["audio"]
    clips = gain > 1 and scale > 1
    assert (
        compute_snr_db(np.frombuffer(sink.getvalue(), dtype) / scale, expected.clip(-1, 1) if clips else expected) > 60
    )
    assert caplog.text.count("clipped") == clips


def test_stale_output_exits_with_an_error(run, capfd):
    assert run("extract mix.wav --enrollment clip.wav -o out/") == 0
    assert run("extract mix.wav --enrollment mix.wav -o out/") == 1
    assert "0 written, 0 already there, 1 failed" in capfd.readouterr().err


def test_enroll_never_replaces_the_model(run, tiny_model_directory, tmp_path, capfd):
    model = shutil.copytree(tiny_model_directory, tmp_path / "model")
    assert run("enroll clip.wav -o model/model.safetensors --overwrite", model) == 1
    assert "never replaced" in capfd.readouterr().err
