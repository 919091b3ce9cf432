"""Runs the manual's snippets. `test_extending.py` runs that page's, and `tests/hub` those that use the Hub."""

import argparse
import inspect
import pkgutil
import re
import runpy
import shutil
import signal
import sys
from annotationlib import Format
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import soundfile
import torch

import hf_tse
from hf_tse.cli import parse_arguments
from hf_tse.cli.commands.train import parse_overrides
from hf_tse.kernels import HAS_X86_ONEDNN
from hf_tse.training.model_building import build_model
from hf_tse.training.recipe import Recipe, load_recipe
from hf_tse.training.run import build_trainer
from hf_tse.training.tasks import TASKS
from tests import manual, tiny
from tests.convert import fixtures
from tests.convert.test_muse import weights as muse_weights  # noqa: F401
from tests.data import corpus_fixtures
from tests.manual import ROOT, read_code_blocks, read_commands, run_command, run_commands, run_python
from tests.tiny.voices import compute_snr_db
from tests.training import runs

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "examples/README.md"])


EACH_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture(autouse=True)
def enter_clone(tmp_path, monkeypatch):
    manual.make_clone(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tiny_models(monkeypatch):
    compose = hf_tse.TSEConfig.compose

    def compose_tiny(separator, features, *sizes, **options):
        section = runs.build_model_section(features, separator)
        return compose(separator, features, *sizes or (section["separator_config"], section["cue_configs"]), **options)

    monkeypatch.setattr(hf_tse.TSEConfig, "compose", compose_tiny)


def list_anchors(page):
    headings = re.findall("^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def parse_recipe(text):
    Path("mine.yaml").write_text(text)
    return load_recipe("mine.yaml")


@EACH_PAGE
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in list_anchors(target)), f"{name}#{anchor}"


@EACH_PAGE
def test_commands_and_recipes_parse(page):
    """This includes those that need a corpus, a download or several machines."""
    for command in read_commands(page):
        options = parse_arguments(command)
        if command[0] == "train" and options.recipe.startswith("recipes/"):
            assert load_recipe(options.recipe, parse_overrides(options.overrides)).train_data
    for text in read_code_blocks(page, "yaml"):
        assert parse_recipe(text) != Recipe()


@EACH_PAGE
def test_benchmark_commands_parse(page, monkeypatch):
    parse_args = argparse.ArgumentParser.parse_args
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", lambda parser: parse_args(parser) and sys.exit(0))
    for script, *arguments in read_commands(page, program="python"):
        # That one passes its arguments to `hf-tse evaluate`.
        if script.startswith("benchmarks/") and script != "benchmarks/evaluation.py":
            monkeypatch.setattr(sys, "argv", [script, *arguments])
            with pytest.raises(SystemExit, match="0"):
                runpy.run_path(manual.REPOSITORY / script, run_name="__main__")


def test_api_page_matches_package():
    page = (manual.REPOSITORY / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in hf_tse.__all__ if not re.search(rf"`{name}\b", page)] == []
    for name, parameters in re.findall(r"`([\w.]+)\(([\w, ]*)\)`", page):
        signature = inspect.signature(pkgutil.resolve_name(f"hf_tse.{name}"), annotation_format=Format.STRING)
        assert set(re.findall(r"\w+", parameters)) <= signature.parameters.keys(), name


def test_readme():
    run_command(read_commands("README.md")[0])
    assert run_python("README.md")["voice"]["audio"].shape == (soundfile.info("voice.wav").frames,)


def test_extracting():
    variables = run_python("docs/extracting.md")
    assert list(variables["voices"]) == ["alice", "bob"]
    assert "does not exist" in variables["results"][1]["error"]
    assert variables["report"].written and not variables["report"].failed
    # The content determines the format, not the extension.
    soundfile.write("meeting.m4a", np.resize(variables["voice"]["audio"], (20 * 16000, 2)), 16000, format="WAV")
    run_commands("docs/extracting.md")
    assert soundfile.info("alice.flac").duration == 20


def test_streaming():
    variables = run_python("docs/streaming.md")
    assert compute_snr_db(variables["voice"], soundfile.read("examples/target_a.flac")[0]) > 4


@pytest.mark.skipif(not HAS_X86_ONEDNN, reason="int8 needs an x86 CPU")
def test_speed():
    assert run_python("docs/speed.md")["extract"].model.dtype == torch.float32


def test_separators():
    variables = run_python("docs/separators.md")
    assert variables["model"].config.latency == 0.017
    assert list(variables["extended"].cues) == ["speaker", "spatial"]
    assert list(variables["joined"].config.feature_specs) == ["contextual", "tf_map"]


def test_spatial():
    pytest.importorskip("pyroomacoustics")
    soundfile.write("array.wav", np.random.default_rng(0).normal(0, 0.1, (16000, 4)), 16000)
    shutil.copy("examples/enrollment_a.flac", "alice.wav")
    variables = run_python("docs/spatial.md")
    assert compute_snr_db(variables["voice"]["audio"], variables["target"]) > 4
    assert not np.array_equal(variables["still"]["audio"], variables["moving"]["audio"])

    Path("track.csv").write_text("0,30,0\n0.4,45,0\n0.8,60,10\n")
    np.savetxt("array.csv", variables["extract"].model.config.cues["spatial"].mic_positions, delimiter=",")
    for command in read_commands("docs/spatial.md"):
        run_command(command)
    assert compute_snr_db(soundfile.read("moving.wav")[0], variables["moving"]["audio"]) > 60
    square = build_model(parse_recipe(*read_code_blocks("docs/spatial.md", "yaml")))
    assert square.config.cues["spatial"].mic_positions[0][1] == 0.03
    assert torch.equal(square.separator.mask.weight, variables["extract"].model.separator.mask.weight)


def test_keywords(capsys):
    # The third downloads Whisper.
    assert run_python("docs/keywords.md", block_count=2)["voice"]["audio"].any()
    assert "'SH', 'IH0', 'V', 'AO1', 'N'" in capsys.readouterr().out


def test_data(speech_directory):
    pytest.importorskip("pyroomacoustics")
    shutil.copytree(speech_directory, "my-speech")
    assert run_python("docs/data.md")["samples"][0]["mixture"].shape == (48000,)


def test_training_and_evaluation():
    pytest.importorskip("pesq")
    speech = corpus_fixtures.write_librispeech(Path("LibriSpeech"))
    shutil.copytree(speech / "test-clean", speech / "train-clean-100")
    Path("LibriMix/metadata").mkdir(parents=True)
    for subset in ("train-clean-100", "dev-clean", "test-clean"):
        corpus_fixtures.write_list(Path("LibriMix/metadata/Libri2Mix"), corpus_fixtures.MIXTURES[:1], subset)
    prepare, train = read_commands("docs/training.md", "# Training")
    run_command(prepare)
    run_command(train, *manual.make_tiny_flags("bsrnn", "speaker"))
    for command in read_commands("docs/evaluation.md", "# Evaluation"):
        run_command(command)
    assert '"pesq"' in Path("scores.csv").read_text(encoding="utf-8")
    report = run_python("docs/evaluation.md")["report"]
    assert report["samples"] == 2 and 0 < report["stoi"] <= 1


def test_training_from_python(speech_directory, tiny_models):
    manual.add_own_speech(speech_directory)
    train, register = read_code_blocks("docs/training.md", "python")
    exec(train.replace("max_steps=10_000", "max_steps=1, per_device_train_batch_size=2, report_to=[]"), {})
    assert Path("runs/bsrnn/model.safetensors").is_file()
    try:
        exec(register, {"GestureModel": torch.nn.Linear})
        recipe = Recipe("gesture", {"in_features": 2, "out_features": 3}, train_data="my-speech")
        recipe.training = {"output_dir": "gesture", "report_to": []}
        assert build_trainer(recipe).model.out_features == 3
    finally:
        TASKS.pop("gesture", None)


def test_importing():
    source = fixtures.write_checkpoint("real_tse_tfmap", Path("tfmap_context_100"))
    shutil.make_archive("bsrnn_ecapa_vox1", "gztar", ".", source)
    encoder = fixtures.write_checkpoint("wespeaker_resnet50_two", Path("voxceleb_resnet34"))
    shutil.make_archive("voxceleb_resnet34_LM", "zip", encoder)
    for name, samples in zip(("meeting.wav", "alice.wav"), fixtures.make_signals(), strict=True):
        soundfile.write(name, samples, 16000)
    torch.save(fixtures.make_state_dict("campplus"), "campplus_cn_common.bin")
    run_commands("docs/importing.md")
    run_python("docs/importing.md")
    assert soundfile.read("voice.wav")[0].any()
    assert not runs.find_changed_weights(runs.get_weights(Path("my-model")), runs.get_weights(Path("my-english-model")))
    (recipe := parse_recipe(*read_code_blocks("docs/importing.md", "yaml"))).model["separator_config"] = {
        "num_blocks": 1
    }
    assert not runs.find_changed_weights(
        runs.get_weights(Path("resnet34")), runs.get_weights(build_model(recipe).cues["speaker"])
    )


def test_visual(tiny_models, muse_weights):  # noqa: F811
    pytest.importorskip("dlib")
    from tests.cues.visual.fixtures import draw_scene, encode_video

    Path("talk.mp4").write_bytes(encode_video([draw_scene([(64, 0, 0.5)])] * 12, audio_start=0))
    Path("interview.mp4").write_bytes(encode_video([draw_scene([(50, 0, 0), (150, 1, 1)], 200)] * 12, audio_start=0))
    variables = run_python("docs/visual.md")
    assert variables["lips"].any() and variables["number"] == 1 and variables["face"].position > 0.5

    torch.save(muse_weights, "visual_frontend.pt")
    runs.save_rows(runs.make_samples(2, ["visual"], 0.32), Path("DATA").absolute())
    convert, train = read_commands("docs/visual.md")
    run_command(convert)
    run_command(train, *manual.make_tiny_flags("bsrnn", "visual"))
    trained = hf_tse.TSEForExtraction.from_pretrained("OUT").cues["visual"].state_dict()
    assert all(torch.equal(trained[name], tensor) for name, tensor in runs.get_weights(Path("lip-front-end")).items())


def test_export(monkeypatch):
    pytest.importorskip("onnxruntime", reason="onnxruntime is missing: it has no build for Python 3.15 yet")
    tiny.Case("conv_tasnet", ["fbank"]).pipeline().save_pretrained("tiny")
    run_command(*read_commands("docs/export.md"), "--model", "tiny")
    assert run_python("docs/export.md")["audio"].shape == (1, 16000)
    for name, samples in zip(("mixture.wav", "enrollment.wav"), fixtures.make_signals(), strict=True):
        soundfile.write(name, samples, 16000)
    monkeypatch.setattr(sys, "argv", *read_commands("docs/export.md", program="python"))
    runpy.run_path(sys.argv[0], run_name="__main__")
    assert soundfile.info("voice.wav").frames == soundfile.info("mixture.wav").frames


def test_demo(speech_directory, monkeypatch):
    pytest.importorskip("gradio")
    pages = []

    def fetch_page(url):
        pages.append(build_opener(ProxyHandler({})).open(url).read().decode())
        raise KeyboardInterrupt

    monkeypatch.setattr("webbrowser.open", fetch_page)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    shutil.copytree(speech_directory, "DATA")
    run_commands("docs/demo.md")
    run_python("docs/demo.md")
    assert "Extract one voice" in pages[0] and "worst cases" in Path("report.html").read_text(encoding="utf-8")
    assert Path("voice.png").read_bytes().startswith(b"\x89PNG") and Path("voice.pdf").read_bytes().startswith(b"%PDF")
