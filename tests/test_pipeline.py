import io
import json
import math
import os
import shutil

import datasets
import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import save_file
from transformers import pipeline

from hf_tse import InputError, pretrained
from hf_tse.media.audio import load_audio
from tests import tiny
from tests.tiny.voices import RATE, compute_snr_db


def load_pipeline(directory):
    """Assignment could pass the mixture for any enrollment, and hide that a sample received the wrong one."""
    return pipeline("target-speaker-extraction", model=str(directory), assign=False)


@pytest.fixture(scope="module")
def extract(tiny_model_directory):
    return load_pipeline(tiny_model_directory)


@pytest.fixture
def files(tmp_path):
    """in/a.wav, in/b.flac, in/deep/a.wav, and the enrollments 0.wav and 1.wav."""
    (tmp_path / "in/deep").mkdir(parents=True)
    for seed, name in enumerate(["a.wav", "b.flac", "deep/a.wav"]):
        sample = tiny.make_sample(["speaker"], 0.4, seed % 2, seed)
        soundfile.write(tmp_path / "in" / name, sample["mixture"], RATE)
        soundfile.write(tmp_path / f"{seed}.wav", sample["enrollment"], RATE)
    return tmp_path


def list_names(paths, directory):
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def assert_file_equals(path, result):
    assert compute_snr_db(load_audio(path).samples[0], result["audio"]) > 80


def test_batch_size_does_not_affect_mixed_cue_results():
    case = tiny.Case("fullband", ["contextual", "tf_map", "cdf", "viseme", "keywords"])
    cue_sets = [["speaker"], ["visual"], ["speaker", "visual"], ["spatial"], ["text", "spatial"], ["speaker", "text"]]
    samples = [tiny.make_sample(cues, 0.7 if seed else 0.2, seed=seed) for seed, cues in enumerate(cue_sets)]
    extract = case.pipeline()
    unbatched = [extract(sample, window_seconds=0.5)["audio"] for sample in samples]
    for batch_size in (4, 9):
        for result, expected in zip(
            extract(samples, batch_size=batch_size, window_seconds=0.5), unbatched, strict=True
        ):
            assert compute_snr_db(result["audio"], expected) > 80


def test_shared_enrollment_is_encoded_once(extract, files):
    calls, mixture = [], files / "in/a.wav"
    hook = extract.model.cues["speaker"].register_forward_hook(lambda *_: calls.append(1))
    results = list(extract(iter([mixture] * 3), enrollment=io.BytesIO((files / "0.wav").read_bytes()), batch_size=2))
    hook.remove()
    assert (len(calls), len(results)) == (1, 3)
    assert compute_snr_db(results[2]["audio"], extract(mixture, enrollment=files / "0.wav")["audio"]) > 80
    assert extract([], enrollment=files / "0.wav") == []


def test_saved_enrollment_equals_its_clip(extract, files, tiny_model_directory):
    mixture, saved = files / "in/a.wav", files / "alice.safetensors"
    extract.enroll(mixture=mixture, enrollment_span=(0, 0.3)).save(saved)
    second = load_pipeline(tiny_model_directory)
    assert np.array_equal(
        second(mixture, enrollment=saved)["audio"], extract(mixture, enrollment_span="0-0.3")["audio"]
    )
    other = tiny.Case("fullband", ["speaker_embedding", "tf_map"], seed=1).pipeline()
    with pytest.raises(InputError, match="another model"):
        other(mixture, enrollment=saved)
    with pytest.raises(InputError, match="not a file that `enroll` wrote"):
        extract(mixture, enrollment=tiny_model_directory / "model.safetensors")


def test_multiple_targets(extract, files):
    mixture, clips = files / "in/a.wav", [files / "0.wav", files / "1.wav"]
    both = extract(io.BytesIO(mixture.read_bytes()), targets={"a": clips[0], "b": {"enrollment": clips[1]}})
    [listed] = extract([mixture], targets=clips, batch_size=2)
    report = extract.to_folder(mixture, files / "out", targets={"a": clips[0], "b/c": clips[1]})
    assert list_names(report.written, files / "out") == ["a-a.wav", "a-b_c.wav"]
    for clip, named, numbered, path in zip(clips, both.values(), listed, report.written, strict=True):
        unbatched = extract(mixture, enrollment=clip)
        assert min(compute_snr_db(result["audio"], unbatched["audio"]) for result in (named, numbered)) > 80
        assert_file_equals(path, unbatched)


def test_invalid_sample_is_reported_and_others_continue(extract, files, caplog):
    inputs = [files / "gone.wav", files / "in/a.wav"]
    bad, good = extract(inputs, enrollment=files / "0.wav", batch_size=2)
    assert bad["audio"] is None
    assert "gone.wav' does not exist" in bad["error"] in caplog.text
    assert len(good["audio"]) == 0.4 * RATE
    with pytest.raises(InputError, match="does not exist"):
        extract(inputs, enrollment=files / "0.wav", on_error="raise")


@pytest.mark.parametrize("streaming", [False, True])
def test_dataset_input(extract, files, streaming):
    columns = {"audio": [str(files / "in/a.wav")] * 2, "enrollment": [str(files / "1.wav"), None], "output": ["x", "y"]}
    data = datasets.Dataset.from_dict(columns).cast_column("audio", datasets.Audio())
    results = extract(data.to_iterable_dataset() if streaming else data, enrollment=files / "0.wav")
    for result, clip in zip(results, ["1.wav", "0.wav"], strict=True):
        assert np.array_equal(result["audio"], extract(files / "in/a.wav", enrollment=files / clip)["audio"])


def test_row_cues_override_call_cues(extract, files):
    row = {"audio": {"path": files / "in/a.wav"}, "enrollment": files / "1.wav"}
    [result] = extract([row], enrollment=files / "0.wav")
    assert np.array_equal(result["audio"], extract(files / "in/a.wav", enrollment=files / "1.wav")["audio"])


def test_enrollment_keeps_sampling_rate_of_call(extract):
    sample = tiny.make_sample(["speaker"])
    slow, clip = {"mixture": sample["mixture"], "sampling_rate": 8000}, sample["enrollment"]
    expected = extract(slow, enrollment={"array": clip, "sampling_rate": RATE})
    assert np.array_equal(extract(slow, enrollment=clip, sampling_rate=RATE)["audio"], expected["audio"])


def test_manifest_accepts_saved_enrollment_and_float_channel(extract, files):
    extract.enroll(files / "1.wav").save(files / "bob.safetensors")
    (files / "list.jsonl").write_text('{"mixture": "in/a.wav", "enrollment": "bob.safetensors", "channel": 0.0}')
    report = extract.to_folder(files / "list.jsonl", files / "out")
    assert report.failed == []
    assert_file_equals(report.written[0], extract(files / "in/a.wav", enrollment=files / "1.wav"))


def test_misspelled_column_is_rejected(extract, files):
    (files / "list.csv").write_text("mixture,enrolment\nin/a.wav,1.wav")
    with pytest.raises(InputError, match=r"'enrolment'. Did you mean 'enrollment'"):
        extract.to_folder(files / "list.csv", files / "out", enrollment=files / "0.wav")


def test_error_suggests_bundled_model(extract, files, monkeypatch):
    monkeypatch.setattr(pretrained, "MODELS_DIRECTORY", files)
    tiny.build_config("fullband", ["tf_map"]).save_pretrained(files / "plain")
    tiny.build_config("fullband", ["tf_map"], causal=True).save_pretrained(files / "live")
    tiny.build_config("fullband", ["tf_map", "cdf"]).save_pretrained(files / "array")
    with pytest.raises(InputError, match=r"cannot stream.*The bundled live can.*--model live`"):
        extract.stream(enrollment=files / "0.wav")
    with pytest.raises(InputError, match=r'cannot use `direction`.*The bundled array can.*bundled\("array"\)'):
        extract(files / "in/a.wav", direction=30)
    with pytest.raises(InputError, match=r"cannot use `keywords`. It takes `enrollment` or `enrollment_span`.$"):
        extract(files / "in/a.wav", keywords="hello")


def test_directory_run_continues_after_invalid_file_and_rerun_skips(extract, files):
    (files / "in/bad.mp3").write_text("no sound")
    (files / "in/notes.txt").write_text("no recording")
    out, cues = files / "in/voices", {"enrollment": files / "0.wav", "batch_size": 2}
    report = extract.to_folder(files / "in", out, **cues)
    assert list_names(report.written, out) == ["a.wav", "b.wav", "deep/a.wav"]
    assert ["bad.mp3" in line for line in report.failed] == [True]
    assert_file_equals(out / "deep/a.wav", extract(files / "in/deep/a.wav", **cues))
    (out / "b.wav").unlink()
    second = extract.to_folder(files / "in", out, **cues)
    assert (list_names(second.written, out), list_names(second.skipped, out)) == (["b.wav"], ["a.wav", "deep/a.wav"])


def test_manifest_rows_get_distinct_outputs(extract, files):
    rows = [
        "in/a.wav,0.wav,",
        "in/a.wav,1.wav,",
        "in/gone.wav,0.wav,",
        "in/b.flac,1.wav,b.flac",
        "in/b.flac,0.wav,../x",
    ]
    (files / "list.csv").write_text("\n".join(["mixture,enrollment,output", *rows]))
    report = extract.to_folder(files / "list.csv", files / "out")
    assert list_names(report.written, files / "out") == ["a-0.wav", "a-1.wav", "b.flac"]
    assert len(report.failed) == 2
    assert_file_equals(files / "out/a-1.wav", extract(files / "in/a.wav", enrollment=files / "1.wav"))


def test_inputs_are_never_replaced(extract, files):
    mixture, clip = files / "in/a.wav", files / "0.wav"
    before = mixture.read_bytes(), clip.read_bytes()
    (files / "link.wav").symlink_to(mixture)
    os.link(clip, files / "hard.wav")
    with mixture.open("rb") as opened:
        for source, output in [(mixture, files / "link.wav"), (opened, mixture), (mixture, files / "hard.wav")]:
            with pytest.raises(InputError, match="never replaced"):
                extract.to_file(source, output, enrollment=[clip], overwrite=True)
    rows = [{"mixture": files / "in/b.flac", "output": "a.wav"}, {"mixture": mixture, "output": "c.wav"}]
    assert "never replaced" in extract.to_folder(rows, files / "in", enrollment=clip, overwrite=True).failed[0]
    assert "a later one" in extract.to_folder(iter(rows), files / "in", enrollment=clip, overwrite=True).failed[0]
    assert (mixture.read_bytes(), clip.read_bytes()) == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "No cue says whom to extract. Give `enrollment`"),
        ({"enrollment": []}, "`enrollment` is empty"),
        ({"enrolment": "a.wav"}, "Did you mean 'enrollment'"),
        ({"keywords": "hello"}, "cannot use `keywords`"),
        ({"enrollment_span": (0, 0.3), "channel": 1}, "no channel 1"),
        ({"enrollment_span": (0, 0.3), "batch_size": 0}, "batch_size"),
        ({"enrollment_span": (0, 0.3), "window_seconds": 0}, "window_seconds"),
        ({"enrollment_span": (0, 0.3), "window_seconds": math.inf}, "`window_seconds` must be a finite number"),
    ],
)
def test_invalid_call_raises(extract, files, arguments, cause):
    with pytest.raises(InputError, match=cause):
        extract(files / "in/a.wav", **arguments)


def test_pipeline_calls_processor_and_model_for_each_chunk(extract, files, monkeypatch):
    calls, call_processor = [], type(extract.processor).__call__
    monkeypatch.setattr(
        type(extract.processor),
        "__call__",
        lambda *args, **kwargs: calls.append("processor") or call_processor(*args, **kwargs),
    )
    with extract.model.register_forward_pre_hook(lambda *_: calls.append("model")):
        extract(tiny.make_sample(["speaker"], 0.8), window_seconds=0.5)
    assert calls == ["processor", "model"] * 2


def test_enrollment_of_newer_format_version_is_rejected(extract, files):
    voice = extract.enroll(files / "0.wav")
    features = {name: values.contiguous() for name, values in voice.features.items()}
    save_file(features, files / "new.safetensors", {"format": "hf_tse voice 3", "encoder": voice.encoder})
    with pytest.raises(InputError, match=r"format version 3.*Upgrade hf_tse"):
        extract(files / "in/a.wav", enrollment=files / "new.safetensors")


@pytest.mark.parametrize("other_row", ["a.wav,typo.wav", "a.wav,../0.wav,extra,fields", "b.flac,../0.wav,a.wav"])
def test_any_path_in_a_manifest_is_an_input(extract, files, other_row):
    shutil.copy(files / "in/b.flac", files / "in/a.flac")
    original = (files / "in/a.wav").read_bytes()
    (files / "in/list.csv").write_text(f"mixture,enrollment,notes\na.flac,../0.wav,\n{other_row}")
    report = extract.to_folder(files / "in/list.csv", files / "in", overwrite=True)
    assert sum("never replaced" in message for message in report.failed) == 1
    assert (files / "in/a.wav").read_bytes() == original


def test_ignored_dataset_column_is_an_input(extract, files):
    data = datasets.Dataset.from_dict({"mixture": [str(files / "in/deep/a.wav")], "target": [str(files / "in/a.wav")]})
    report = extract.to_folder(data, files / "in", enrollment=files / "0.wav", overwrite=True)
    assert ["never replaced" in message for message in report.failed] == [True]


@pytest.mark.parametrize("change", ["mixture", "contents", "enrollment", "span", "option", "model", "foreign file"])
def test_output_of_different_work_is_a_conflict(extract, files, change):
    mixture, cues, output = files / "in/a.wav", {"enrollment": files / "0.wav"}, files / "out/a.wav"
    assert extract.to_folder(mixture, output.parent, **cues).written == [output]
    match change:
        case "mixture":
            mixture = files / "in/deep/a.wav"
        case "contents":
            shutil.copy(files / "1.wav", files / "0.wav")
        case "enrollment":
            cues["enrollment"] = files / "1.wav"
        case "span":
            cues["enrollment_span"] = (0, 0.3)
        case "option":
            cues["window_seconds"] = 1
        case "model":
            extract = tiny.Case("fullband", ["speaker_embedding", "tf_map"], seed=1).pipeline()
        case "foreign file":
            shutil.copy(mixture, output)
    original = output.read_bytes()
    report = extract.to_folder(mixture, output.parent, **cues)
    assert (report.written, report.skipped, output.read_bytes()) == ([], [], original)
    assert [f"{str(output)!r} exists" in message for message in report.failed] == [True]
    assert extract.to_folder(mixture, output.parent, overwrite=True, **cues).written == [output]
    assert_file_equals(output, extract(mixture, **cues))


@pytest.mark.parametrize("format", ["wav", "flac", "mp3", "m4a", "ogg"])
def test_identical_work_is_skipped_at_any_path(extract, files, tiny_model_directory, format):
    [output] = extract.to_folder(files / "in/a.wav", files / "out", enrollment=files / "0.wav", format=format).written
    assert files.name.encode() not in output.read_bytes()
    moved = load_pipeline(shutil.copytree(tiny_model_directory, files / "model"))
    mixture, enrollment = shutil.copy(files / "in/a.wav", files), io.BytesIO((files / "0.wav").read_bytes())
    assert moved.to_folder(mixture, files / "out", enrollment=enrollment, format=format, batch_size=2).skipped == [
        output
    ]


def test_arrays_and_encoded_enrollments_identify_the_work(extract, files):
    sample, voice = tiny.make_sample(["speaker"]), extract.enroll(files / "0.wav")
    rows = [{"mixture": sample["mixture"] * gain, "sampling_rate": RATE, "enrollment": voice} for gain in (1, 1, 0.5)]
    reports = [extract.to_folder([row], files / "out") for row in rows]
    assert [(len(report.written), len(report.skipped)) for report in reports] == [(1, 0), (0, 1), (0, 0)]


@pytest.mark.parametrize(
    ("column", "value", "cue"),
    [
        ("Enrollment File", "1.wav", "enrollment"),
        ("enrollment_path", "1.wav", "enrollment"),
        ("ref_audio", "1.wav", "enrollment"),
        ("span", "0-0.3", "enrollment_span"),
        ("Enrollment Start", "0", "enrollment_span"),
    ],
)
def test_column_that_resembles_a_cue_is_rejected(extract, files, column, value, cue):
    (files / "list.csv").write_text(f"mixture,{column}\nin/a.wav,{value}")
    with pytest.raises(InputError, match=f"Did you mean '{cue}'"):
        extract.to_folder(files / "list.csv", files / "out", enrollment=files / "0.wav")
    assert not (files / "out").exists()


def test_unrelated_columns_are_ignored(extract, files):
    (files / "list.csv").write_text("mixture,enrollment,enrollment_id,notes\nin/a.wav,1.wav,7,\nin/b.flac,,,loud")
    report = extract.to_folder(files / "list.csv", files / "out", enrollment=files / "0.wav")
    assert (list_names(report.written, files / "out"), report.failed) == (["a.wav", "b.wav"], [])


def test_one_mixture_with_different_spans(extract, files):
    (files / "list.csv").write_text("mixture,enrollment_span\nin/a.wav,0-0.3\nin/a.wav,0.1-0.4")
    report = extract.to_folder(files / "list.csv", files / "out")
    assert [path.name for path in report.written] == ["a-0-0.3s.wav", "a-0.1-0.4s.wav"]
    assert_file_equals(report.written[1], extract(files / "in/a.wav", enrollment_span=(0.1, 0.4)))


def test_equal_file_and_parent_names(extract, files):
    mixtures = [files / day / "mic/z.wav" for day in ("day1", "day2")]
    for mixture, source in zip(mixtures, ("in/a.wav", "in/deep/a.wav"), strict=True):
        mixture.parent.mkdir(parents=True)
        shutil.copy(files / source, mixture)
    report = extract.to_folder(mixtures, files / "out", enrollment=files / "0.wav")
    assert [path.name for path in report.written] == ["day1-mic-z.wav", "day2-mic-z.wav"]
    assert_file_equals(report.written[1], extract(mixtures[1], enrollment=files / "0.wav"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.csv", "mixture\nin/a.wav\nin/x.wav,surplus\nin/b.flac"),
        ("list.jsonl", '\n{"mixture": "in/a.wav"}\n{"mixture": \n{"mixture": "in/b.flac"}'),
    ],
)
def test_malformed_line_fails_alone(extract, files, name, text):
    (files / name).write_text(text)
    report = extract.to_folder(files / name, files / "out", enrollment=files / "0.wav")
    assert list_names(report.written, files / "out") == ["a.wav", "b.wav"]
    assert [f"{name}, line 3" in message for message in report.failed] == [True]


def test_nemo_offset_and_duration_crop_the_mixture(extract, files):
    (files / "list.json").write_text(json.dumps({"audio_filepath": "in/a.wav", "offset": 0.1, "duration": 0.2}))
    [output] = extract.to_folder(files / "list.json", files / "out", enrollment=files / "0.wav").written
    assert_file_equals(output, extract(load_audio(files / "in/a.wav").crop(0.1, 0.3), enrollment=files / "0.wav"))


def test_directory_run_includes_every_media_suffix(extract, files):
    suffixes = ["3g2", "m2ts", "ogv", "spx", "ts"]
    (files / "media").mkdir()
    for suffix in suffixes:
        shutil.copy(files / "in/a.wav", files / f"media/{suffix}.{suffix}")
    report = extract.to_folder(files / "media", files / "out", enrollment=files / "0.wav")
    assert [path.stem for path in report.written] == suffixes


def test_allocation_failure_names_the_window_option(extract, files):
    with (
        extract.model.separator.register_forward_pre_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8)),
        pytest.raises(InputError, match=r"out of memory\. Reduce `window_seconds`"),
    ):
        extract(files / "in/a.wav", enrollment=files / "0.wav")
