"""Runs each benchmark on a tiny input, and checks that it reports finite figures."""

import io
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
import torch

from hf_tse.kernels import HAS_X86_ONEDNN
from tests import tiny
from tests.tiny.conversation import RTTM, make_sources
from tests.tiny.speech_models import save_speech_model, save_tiny_whisper
from tests.tiny.voices import RATE, synthesize_voice

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
LINUX_ONLY = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's memory statistics")
TEXTS = ("good morning to you", "the train leaves soon", "add a little butter")


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """Three speakers with three transcribed clips of 3.9 s each."""
    directory, rng, lines = tmp_path_factory.mktemp("speech"), np.random.default_rng(0), ["file_name,speaker_id,text"]
    for speaker, clip in np.ndindex(3, 3):
        soundfile.write(directory / f"{speaker}-{clip}.flac", synthesize_voice(speaker, 3.9, rng), RATE)
        lines.append(f"{speaker}-{clip}.flac,{speaker},{TEXTS[clip]}")
    (directory / "metadata.csv").write_text("\n".join(lines))
    return directory


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    directory = tmp_path_factory.mktemp("noise")
    soundfile.write(directory / "noise.flac", np.random.default_rng(0).normal(0, 0.1, RATE), RATE)
    return directory


@pytest.fixture
def run_benchmark(monkeypatch, capfd):
    def run(name, *arguments, forks=False):
        """Return the output. A script that `forks` gets its own process, because this one has threads."""
        argv = [str(BENCHMARKS / f"{name}.py"), *map(str, arguments)]
        if forks:
            subprocess.run([sys.executable, *argv], check=True)
        else:
            monkeypatch.setattr(sys, "argv", argv)
            try:
                runpy.run_path(argv[0], run_name="__main__")
            except SystemExit as error:
                assert not error.code
        stdout, stderr = capfd.readouterr()
        assert not re.search(r"\b(nan|inf)\b", stdout), stdout
        return stdout + stderr

    yield run
    torch.set_flush_denormal(False)


def test_every_benchmark_has_a_test():
    assert [path.name for path in BENCHMARKS.glob("*.py") if f"test_{path.stem}" not in globals()] == []


def test_conversations(run_benchmark, tmp_path, tiny_model_directory):
    soundfile.write(tmp_path / "call.wav", make_sources().sum(0), RATE)
    (tmp_path / "call.rttm").write_text(RTTM)
    output = run_benchmark("conversations", tmp_path, "--model", tiny_model_directory, "--speaker-model", "voice")
    assert "| 2 targets" in output and len(re.findall(r"median \| -?\d+\.\d+ dB", output)) == 3
    assert len(re.findall(r"1 recordings of two people, count \w+ \| \d+\.\d%", output)) == 2


@LINUX_ONLY
def test_data_loading(run_benchmark, speech, noise):
    pytest.importorskip("pyroomacoustics")
    sizes = ["--batches", 1, "--rows", 20, "--memory-samples", 2]
    output = run_benchmark("data_loading", speech, "--noise", noise, *sizes, forks=True)
    assert len(re.findall(r": \d+ s of samples per second", output)) == 4
    assert re.search(r"memory, 20 rows: .* after 2 samples, .* after 8 samples", output)


@LINUX_ONLY
def test_evaluation(run_benchmark, speech, tiny_model_directory):
    output = run_benchmark("evaluation", speech, "--model", tiny_model_directory, "--max_samples", 2)
    assert '"samples": 2' in output and re.search(r"peak [1-9]\d+ MB", output)


@pytest.mark.skipif(not HAS_X86_ONEDNN, reason="int8 needs an x86 CPU")
def test_int8_quality(run_benchmark, speech, tmp_path):
    sizes = ["--cpu-seconds", 0.05, "--samples", 1, "--held-out-seconds", 5]
    output = run_benchmark("int8_quality", speech, tmp_path / "model", *sizes)
    changes = [float(change) for change in re.findall(r"largest change in a mixture (\S+) dB", output)]
    assert len(changes) == 3 and changes[0] == 0 and max(changes) < 1


def test_keywords(run_benchmark, speech, tmp_path):
    save_speech_model("whisper", tmp_path / "whisper", max_source_positions=250)
    sizes = ["--encoder-steps", 1, "--steps", 1, "--batch-size", 2, "--samples", 10]
    output = run_benchmark("keywords", speech, speech, tmp_path, "--speech-encoder", tmp_path / "whisper", *sizes)
    assert "correct keywords" in output and re.search(r"the correct one in \d of 5", output)


@LINUX_ONLY
def test_long_recordings(run_benchmark, speech, tiny_model_directory, tmp_path):
    output = run_benchmark("long_recordings", "cost", speech, "--seconds", 24, "--model", tiny_model_directory)
    assert re.search(r"24 s: \S+ s of CPU", output) and output.count("dB in pauses") == 2

    model = ["--untrained", "fullband", "tf_map", "--settings", json.dumps(tiny.SEPARATORS["fullband"].SETTINGS)]
    output = run_benchmark("long_recordings", "stream", speech, "--seconds", 3, "--piece-ms", 500, *model)
    assert float(re.search(r"Against offline: (\d+) dB", output)[1]) > 60
    assert output.count("ms of CPU per chunk") == 6


def test_readme_picture(run_benchmark, tmp_path):
    pytest.importorskip("matplotlib")
    run_benchmark("readme_picture", tmp_path / "picture.jpg")
    assert (tmp_path / "picture.jpg").read_bytes().startswith(b"\xff\xd8")


@LINUX_ONLY
def test_spatial(run_benchmark, speech, tmp_path):
    pytest.importorskip("pyroomacoustics")
    output = run_benchmark("spatial", "--rooms", 2)
    assert "first 2 rooms" in output and "measured RT60" in output
    tiny.build_model("fullband", ["cdf"]).save_pretrained(tmp_path)
    assert "all (2 mixtures): SI-SDRi" in run_benchmark(
        "spatial", "--model", tmp_path, "--data", speech, "--mixtures", 2
    )


@LINUX_ONLY
def test_speed(run_benchmark):
    sizes = ["--seconds", 0.2, "--batch-sizes", 1, "--repeats", 1, "--threads", 1]
    output = run_benchmark("speed", "--features", "tf_map", *sizes, forks=True)
    paths = re.findall(r"^fullband\+tf_map +(\w+) +0\.2 +1 +\d+\.\d+", output, re.MULTILINE)
    assert sorted(paths) == ["command", "forward", "pipeline", "stream", "train"], output


def test_visual(run_benchmark, tmp_path):
    pytest.importorskip("dlib")
    from tests.cues.visual.fixtures import draw_scene, encode_video

    rng, frames = np.random.default_rng(0), [draw_scene([(64, 0, opening)]) for opening in (0, 0.5, 1)] * 25
    for index in range(5):
        write_talking_video(tmp_path / f"{index}.mp4", encode_video(frames), synthesize_voice(0, 3, rng))
    assert run_benchmark("visual", "learn", tmp_path, "--videos", 5, "--steps", 1).count("lips: mean SI-SDRi") == 4

    (video := tmp_path / "short.mkv").write_bytes(encode_video(frames[:3], container="matroska"))
    output = run_benchmark("visual", "cost", video, "--seconds", 1, "--memory-seconds", 1)
    assert output.count("CPU s per second") == 3 and "cropping 1 s" in output


def write_talking_video(path, silent_video, waveform):
    with av.open(io.BytesIO(silent_video)) as source, av.open(path, "w") as output:
        video = output.add_stream_from_template(source.streams.video[0])
        audio = output.add_stream("aac", RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(waveform[None], "flt", "mono")
        frame.sample_rate = RATE
        output.mux(audio.encode(frame) + audio.encode())
        for packet in source.demux():
            if packet.size:
                packet.stream = video
                output.mux(packet)


def test_voice(run_benchmark, speech, noise, tiny_model_directory):
    pytest.importorskip("pyroomacoustics")
    output = run_benchmark("voice", speech, "--noise", noise, "--model", tiny_model_directory, "--samples", 2)
    assert output.count("mean SI-SDRi") == 5 and "median SNR" in output and "median attenuation" in output


def test_voice_recognition(run_benchmark, speech, tiny_model_directory, tmp_path):
    pytest.importorskip("torchmetrics")
    save_tiny_whisper(tmp_path / "whisper")
    row = {"mixture": "0-0.flac", "target": "0-0.flac", "enrollment": "0-1.flac"}
    row = {name: str(speech / file) for name, file in row.items()} | {"text": TEXTS[0], "split": "test"}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    models = ["--model", tiny_model_directory, "--whisper", tmp_path / "whisper"]
    output = run_benchmark("voice_recognition", tmp_path / "rows.jsonl", *models)
    assert "1 samples, 4 words" in output
    # The random model knows none of the words.
    error_rates = [float(rate) for rate in re.findall(r"word error rate (\S+)%", output)]
    assert len(error_rates) == 3 and min(error_rates) >= 100
