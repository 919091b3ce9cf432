import inspect
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import soundfile
from transformers import pipeline

import hf_tse
from hf_tse.cli import main
from hf_tse.data.rooms import RoomSettings, spatialise
from hf_tse.evaluation.scoring import evaluate
from hf_tse.pretrained import list_bundled_models
from tests.tiny.voices import RATE, compute_snr_db

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


@cache
def load_extractor(name):
    return pipeline("target-speaker-extraction", model=hf_tse.bundled(name))


def read_example(name):
    return soundfile.read(EXAMPLES / f"{name}.flac", dtype="float32")[0]


@pytest.mark.parametrize("name", ["voice", "voice-streaming"])
@pytest.mark.parametrize(("target", "other"), ["ab", "ba"])
def test_enrollment_selects_the_speaker(name, target, other):
    voice = load_extractor(name)(EXAMPLES / "mixture.flac", enrollment=EXAMPLES / f"enrollment_{target}.flac")["audio"]
    # Plain SNR, so level, sign and delay count too.
    assert compute_snr_db(voice, read_example(f"target_{target}")) > (6 if name == "voice" else 4)
    assert compute_snr_db(voice, read_example(f"target_{other}")) < 0


@pytest.mark.parametrize("target", [0, 1])
@pytest.mark.parametrize("cue", ["direction", "enrollment"])
def test_either_cue_selects_the_speaker_from_an_array(cue, target):
    pytest.importorskip("pyroomacoustics")
    sources = np.stack([read_example("target_a"), read_example("target_b")])
    scene = spatialise(sources, RoomSettings(), RATE, np.random.default_rng(0))
    cues = {"direction": scene.directions[target], "enrollment": EXAMPLES / f"enrollment_{'ab'[target]}.flac"}
    voice = load_extractor("voice-array")(scene.images.sum(0), sampling_rate=RATE, **{cue: cues[cue]})
    assert compute_snr_db(voice["audio"], scene.images[target, 0]) > 4
    assert compute_snr_db(voice["audio"], scene.images[1 - target, 0]) < 0


@pytest.mark.parametrize(("name", "min_si_sdri"), [("voice", 7.5), ("voice-streaming", 5)])
def test_si_sdri_on_unseen_speakers(name, min_si_sdri, reference_data):
    assert (
        evaluate(load_extractor(name), hf_tse.load_data(reference_data / "data/libri2mix_test"))["si_sdri"]
        > min_si_sdri
    )


@pytest.mark.parametrize("name", list_bundled_models())
def test_model_is_small_and_has_its_card(name):
    directory = Path(hf_tse.bundled(name))
    assert sum(file.stat().st_size for file in directory.iterdir()) <= 10_000_000
    assert (directory / "README.md").read_bytes() == (ROOT / f"model_cards/{name}.md").read_bytes()


def test_stream_command_uses_streaming_model_with_32_ms_latency():
    enrollment, mixture = EXAMPLES / "enrollment_a.flac", read_example("mixture")
    command = [sys.executable, "-m", "hf_tse", "stream", "--format", "f32le", "--enrollment", enrollment]
    output = subprocess.run(command, input=mixture.astype("<f4").tobytes(), capture_output=True, check=True).stdout
    extract = load_extractor("voice-streaming")
    assert (
        compute_snr_db(
            np.frombuffer(output, "<f4"), extract(mixture, enrollment=enrollment, sampling_rate=RATE)["audio"]
        )
        > 60
    )
    assert extract.stream(enrollment=enrollment).latency <= 0.032


def test_errors_suggest_other_bundled_models():
    extract = load_extractor("voice")
    with pytest.raises(hf_tse.InputError, match=r"beamforms.*--model voice`"):
        load_extractor("voice-array")(EXAMPLES / "mixture.flac", enrollment=EXAMPLES / "enrollment_a.flac")
    with pytest.raises(hf_tse.InputError, match="--model voice-streaming"):
        extract.stream(enrollment=EXAMPLES / "enrollment_a.flac")
    with pytest.raises(hf_tse.InputError, match="--model voice-array"):
        extract(EXAMPLES / "mixture.flac", direction=30)


def test_fine_tuning_the_bundled_model(speech_directory, tmp_path):
    arguments = ["--train_data", str(speech_directory), "--output_dir", str(tmp_path), "--max_steps", "2"]
    arguments += ["--pretrained.model", "voice"]
    assert main(["train", str(ROOT / "recipes/fine_tune.yaml"), *arguments, "--segment_seconds", "0.5"]) == 0
    tuned, bundled = map(hf_tse.TSEForExtraction.from_pretrained, (tmp_path, hf_tse.bundled("voice")))
    assert 0 < (tuned.separator.mask.weight - bundled.separator.mask.weight).abs().max() < 1e-3


@pytest.mark.parametrize("name", ["voice", "voice-streaming"])
def test_dc_offset_does_not_degrade_quiet_speech(name):
    mixture, enrollment, target = (read_example(file)[: 3 * RATE] for file in ("mixture", "enrollment_a", "target_a"))
    gain, extract = 10 ** (-55 / 20) / mixture.std(), load_extractor(name)
    clean, with_offset = (
        extract(gain * mixture + offset, enrollment=gain * enrollment - offset, sampling_rate=RATE)["audio"]
        for offset in (0, 0.02)
    )
    assert compute_snr_db(with_offset, gain * target) > compute_snr_db(clean, gain * target) - 0.1 > 4


def test_pipeline_resolves_bundled_names_without_the_hub(monkeypatch, tmp_path, tiny_model_directory):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    for extract in (pipeline("target-speaker-extraction", "voice-streaming"), pipeline(model="voice-streaming")):
        assert extract.model.name_or_path == hf_tse.bundled("voice-streaming")
    tiny_model_directory.copy("voice-streaming")
    assert not pipeline("target-speaker-extraction", model="voice-streaming").model.config.separator.causal
    assert list(inspect.signature(pipeline).parameters)[:2] == ["task", "model"]


@pytest.mark.parametrize("name", ["voice", "voice-streaming"])
def test_saved_enrollment_selects_its_bundled_model_unless_one_is_named(name, tmp_path):
    mixture, saved = tmp_path / "mixture.wav", tmp_path / "a.safetensors"
    soundfile.write(mixture, read_example("mixture")[:RATE], RATE)
    load_extractor(name).enroll(EXAMPLES / "enrollment_a.flac").save(saved)
    expected, extract = load_extractor(name)(mixture, enrollment=saved)["audio"], pipeline("target-speaker-extraction")
    assert np.array_equal(extract([mixture], enrollment=saved)[0]["audio"], expected)
    rows = [{"mixture": mixture, "enrollment": enrollment} for enrollment in (mixture, saved)]
    assert compute_snr_db(extract(rows, batch_size=2, on_error="raise")[1]["audio"], expected) > 80
    assert main(["extract", str(mixture), "--enrollment", str(saved), "-o", str(tmp_path / "out.wav")]) == 0
    assert compute_snr_db(soundfile.read(tmp_path / "out.wav")[0], expected) > 80
    with pytest.raises(hf_tse.InputError, match=f"another model, the bundled {name}:.*--model {name}`"):
        load_extractor("voice-streaming" if name == "voice" else "voice")(mixture, enrollment=saved)
