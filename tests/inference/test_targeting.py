import io
import re

import numpy as np
import pytest
import soundfile
from transformers import pipeline

from hf_tse import InputError, Voice
from hf_tse.inference import targeting
from hf_tse.media.audio import Audio, load_audio
from hf_tse.pretrained import DEFAULT_MODEL
from tests import tiny
from tests.tiny.conversation import RTTM, TURNS, SpectralSpeakerModel, make_enrollment, make_sources
from tests.tiny.voices import RATE, compute_snr_db

SOURCES = make_sources()
MIXTURE = Audio(SOURCES.sum(0, keepdims=True), RATE)


def make_pipeline(features=("tf_map",), name="spectral", **settings):
    return tiny.Case("fullband", list(features), **settings).pipeline(None, speaker_model=SpectralSpeakerModel(name))


@pytest.fixture(scope="module")
def extract():
    return make_pipeline()


@pytest.fixture
def files(tmp_path):
    soundfile.write(tmp_path / "call.wav", MIXTURE.samples[0], RATE, "FLOAT")
    (tmp_path / "call.rttm").write_text(RTTM)
    return tmp_path


def assert_is_speaker(result, index):
    assert compute_snr_db(load_audio(result).samples[0], SOURCES[index]) > 25
    if isinstance(result, dict):
        assert np.array(result["target_spans"]) == pytest.approx(np.array([*TURNS.values()][index]), abs=0.3)


@pytest.mark.parametrize("cues", [{"enrollment": make_enrollment(1)}, {"enrollment_span": (5, 8)}, {"speaker": 2}])
def test_turns_are_assigned_by_default(extract, cues):
    result = extract(MIXTURE, **cues)
    assert_is_speaker(result, 1)
    assert result["speaker_model"] == "spectral"
    assert compute_snr_db(extract(MIXTURE, remove=True, **cues)["audio"], SOURCES[0]) > 25


def test_full_band_stereo_turn_is_intact(extract):
    noise = np.random.default_rng(0).standard_normal((2, 3 * MIXTURE.length), np.float32) / 3000
    stereo = MIXTURE.resample(48000).samples * np.float32([[1], [0.4]]) + noise
    output = extract(stereo, sampling_rate=48000, speaker=1, keep_channels=True)["audio"]
    assert compute_snr_db(output[:, 48000:168000], stereo[:, 48000:168000]) > 90
    assert not output[:, 5 * 48000 + 24000 : 7 * 48000].any()


@pytest.mark.parametrize("settings", [{"output_gain": None}, {"causal": True}])
def test_assignment_works_with_fitted_gain_and_causal_models(settings):
    assert_is_speaker(make_pipeline(**settings)(MIXTURE, speaker=1, window_seconds=3), 0)


def test_separator_alone():
    case, short = tiny.Case("fullband", ["tf_map"]), tiny.make_sample(["speaker"])
    result = case.pipeline(None)(short, assign=False)
    assert compute_snr_db(result["audio"], case.run(short)[0]) > 80
    assert (result["target_spans"], result["speaker_model"]) == (None, None)
    assert make_pipeline(causal=True)(short)["speaker_model"] is None
    with_lips, extract = tiny.make_sample(["speaker", "visual"]), make_pipeline(["tf_map", "viseme"])
    assert [extract(with_lips, assign=assign)["speaker_model"] for assign in (None, True)] == [None, "spectral"]


def test_absent_target_gives_silence_and_a_warning(extract, caplog):
    result = extract(Audio(SOURCES[:1], RATE), enrollment=make_enrollment(1))
    assert result["target_spans"] == [] and not result["audio"].any()
    assert caplog.text.count("target speaker was not found") == 1


def test_saved_enrollment_equals_its_clip_and_one_without_audio_is_not_assigned(extract, tmp_path):
    clip = make_enrollment(0)
    (voice := extract.enroll(clip)).save(tmp_path / "new.safetensors")
    Voice(voice.features, voice.encoder).save(tmp_path / "old.safetensors")
    for name, assign in (("new", None), ("old", False)):
        result = extract(MIXTURE, enrollment=tmp_path / f"{name}.safetensors")
        expected = extract(MIXTURE, enrollment=clip, assign=assign)
        assert np.array_equal(result.pop("audio"), expected.pop("audio")) and result == expected


def test_find_speakers(extract, files):
    speakers = extract.find_speakers(files / "call.wav")
    assert [(speaker.name, speaker.speaker_model) for speaker in speakers] == [(name, "spectral") for name in TURNS]
    for speaker in speakers:
        assert np.array(speaker.spans) == pytest.approx(np.array(TURNS[speaker.name]), abs=0.3)
    speakers[1].enrollment.save(files / "bob.safetensors")
    assert_is_speaker(extract(MIXTURE, enrollment=files / "bob.safetensors"), 1)
    assert len(extract.find_speakers(MIXTURE, num_speakers=1)) == 1
    silence = Audio(MIXTURE.samples * 0, RATE)
    assert (extract.find_speakers(silence), extract.separate(silence)) == ([], {})


def test_recording_is_read_and_analyzed_once_for_all_speakers(extract, files, monkeypatch):
    calls, diarize = [], targeting.diarize
    monkeypatch.setattr(targeting, "diarize", lambda *arguments: calls.append(1) or diarize(*arguments))
    tracks = extract.separate(io.BytesIO((files / "call.wav").read_bytes()), batch_size=2)
    assert (list(tracks), len(calls)) == (list(TURNS), 1)
    for index, result in enumerate(tracks.values()):
        assert_is_speaker(result, index)
        assert compute_snr_db(result["audio"], extract(MIXTURE, speaker=index + 1)["audio"]) > 80


def test_rttm_names_the_speakers(extract, files):
    rttm = files / "call.rttm"
    assert list(extract.separate(MIXTURE, rttm=rttm)) == ["ann", "bob/b"]
    assert_is_speaker(extract(MIXTURE, rttm=rttm, speaker="bob/b"), 1)
    report = extract.separate_to_directory(files / "call.wav", files / "out", rttm=rttm)
    assert [path.name for path in report.written] == ["call-ann.wav", "call-bob_b.wav"]
    assert_is_speaker(report.written[0], 0)
    assert extract.separate_to_directory(files / "call.wav", files / "out", rttm=rttm).skipped == report.written
    rttm.write_text(RTTM.replace("0.5", "0.7"))
    assert len(extract.separate_to_directory(files / "call.wav", files / "out", rttm=rttm).failed) == 2


def test_rttm_turns_that_are_tiny_or_outside_the_recording(extract, files):
    extra = [(4.2, 0.1, "click"), (3.9, 0.1, "blip"), (99, 1, "late")]
    lines = [f"SPEAKER call 1 {start} {length} <NA> <NA> {name} <NA> <NA>\n" for start, length, name in extra]
    (files / "call.rttm").write_text(RTTM + "".join(lines[:2]))
    speakers = extract.find_speakers(MIXTURE, rttm=files / "call.rttm")
    assert [speaker.name for speaker in speakers if speaker.enrollment is None] == ["blip", "click"]
    tracks = extract.separate(MIXTURE, rttm=files / "call.rttm")
    assert list(tracks) == ["ann", "blip", "click", "bob/b"]
    assert_is_speaker(tracks["bob/b"], 1)
    (files / "call.rttm").write_text(RTTM + lines[2])
    with pytest.raises(InputError, match="outside the recording"):
        extract.separate(MIXTURE, rttm=files / "call.rttm")


def test_speaker_and_enrollment_override_each_other(extract):
    rows = [{"mixture": MIXTURE, "speaker": 1}, {"mixture": MIXTURE}]
    for index, result in enumerate(extract(rows, enrollment=make_enrollment(1), batch_size=2)):
        assert_is_speaker(result, index)
    assert_is_speaker(extract({"mixture": MIXTURE, "enrollment_span": (1, 4)}, speaker=2), 0)


@pytest.mark.parametrize(
    "change", [{"remove": True}, {"assign": False}, {"num_speakers": 1}, {"output_sampling_rate": 8000}, {"speaker": 2}]
)
def test_options_identify_the_work(extract, files, change):
    arguments = files / "call.wav", files / "out"
    assert len(extract.to_folder(*arguments, speaker=1).written) == 1
    assert len(extract.to_folder(*arguments, **{"speaker": 1} | change).failed) == 1


def test_speaker_model_identifies_the_work_only_if_it_is_used(extract, files):
    other = make_pipeline(name="other")
    for assign, skipped_count in ((None, 0), (False, 1)):
        arguments = {"inputs": files / "call.wav", "folder": files / str(assign), "enrollment_span": (1, 4)}
        assert len(extract.to_folder(assign=assign, **arguments).written) == 1
        assert len(other.to_folder(assign=assign, **arguments).skipped) == skipped_count


def test_rttm_file_is_never_replaced(extract, files):
    rttm = (files / "call.rttm").rename(files / "call-ann.wav")
    with pytest.raises(InputError, match="never replaced"):
        extract.to_file(MIXTURE, rttm, speaker=1, rttm=rttm, overwrite=True)
    [message] = extract.separate_to_directory(files / "call.wav", files, rttm=rttm, overwrite=True).failed
    assert "never replaced" in message and rttm.read_text() == RTTM


def test_bundled_encoder_is_the_fallback_and_is_announced_once(tiny_model_directory, caplog):
    extract = pipeline("target-speaker-extraction", model=str(tiny_model_directory))
    extract(tiny.make_sample(["speaker"]), assign=False)
    assert "cannot be downloaded" not in caplog.text
    assert [extract(tiny.make_sample(["speaker"]))["speaker_model"] for _ in range(2)] == [DEFAULT_MODEL] * 2
    assert caplog.text.count("cannot be downloaded") == 1


def test_progress_bars_cover_every_stage(extract, capsys):
    extract(MIXTURE, speaker=1, progress=True)
    assert re.search("Analyzing.*/17 s of audio.*Extracting.*Rendering", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"speaker": 3}, "no speaker 3. Found 2, counted from 1: speaker_1, speaker_2"),
        ({"speaker": "ann"}, "no speaker 'ann'"),
        ({"speaker": 0}, "counted from 1"),
        ({"speaker": 1, "enrollment_span": (1, 2)}, "either `speaker` or an enrollment"),
        ({"speaker": 1, "num_speakers": 0}, "`num_speakers` must be a positive integer"),
        ({"speaker": 1, "num_speakers": 2, "rttm": "a.rttm"}, "either `rttm` or `num_speakers`"),
        ({"speaker": 1, "remove": "no"}, "`remove` must be True or False"),
        ({"speaker": 1, "output_sampling_rate": 16}, "`output_sampling_rate`"),
    ],
)
def test_invalid_call_raises(extract, arguments, cause):
    with pytest.raises(InputError, match=cause):
        extract(MIXTURE, **arguments)


def test_unsupported_combinations_raise(extract, files):
    with pytest.raises(InputError, match="describes one recording"):
        extract([MIXTURE] * 2, speaker=1, rttm=files / "call.rttm")
    with pytest.raises(InputError, match="one recording at a time"):
        extract.separate([MIXTURE])
    with pytest.raises(InputError, match="Unknown argument 'enrollment'"):
        extract.separate(MIXTURE, enrollment=make_enrollment(0))
    with pytest.raises(InputError, match="needs a model that takes an `enrollment`"):
        make_pipeline(["viseme"]).separate(MIXTURE)
    for name in ("remove", "speaker"):
        with pytest.raises(InputError, match=f"stream does not support `{name}`"):
            make_pipeline(causal=True).stream(**{name: 1 if name == "speaker" else True})
