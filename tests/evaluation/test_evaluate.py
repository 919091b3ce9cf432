import csv
import gc
import io
import json
import re
import sys
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pytest
import soundfile
import transformers

import hf_tse
from hf_tse.cli import main
from hf_tse.evaluation.metrics import compute_si_sdr
from hf_tse.evaluation.scoring import evaluate
from tests import tiny
from tests.training import runs


@pytest.fixture(scope="module")
def extract():
    model = tiny.build_model("fullband", ["tf_map", "cdf"])
    processor = hf_tse.TSEProcessor.from_config(model.config)
    return transformers.pipeline("target-speaker-extraction", model=model, processor=processor)


def read_rows(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_scores_are_those_of_the_pipelines_output(extract, tmp_path):
    samples = runs.make_samples(4, ["speaker", "spatial"])
    samples[3] = samples[3] | {"target": 0 * samples[3]["target"]}
    report = evaluate(extract, runs.build_dataset(samples, tmp_path), cue_subsets=True, results=tmp_path / "scores.csv")

    def compute_improvement(sample, *cues):
        estimate = extract(sample["mixture"], sampling_rate=16000, **{cue: sample[cue] for cue in cues})["audio"]
        return compute_si_sdr(estimate, sample["target"]) - compute_si_sdr(sample["mixture"][0], sample["target"])

    for cues in ("enrollment+direction", "enrollment", "direction"):
        expected = [compute_improvement(sample, *cues.split("+")) for sample in samples[:3]]
        assert report["by_cues"][cues]["si_sdri"] == pytest.approx(np.mean(expected), abs=1e-3)
        rows = [row for row in read_rows(tmp_path / "scores.csv") if row["cues"] == cues]
        assert [float(row["si_sdri"]) for row in rows[:3]] == pytest.approx(expected, abs=1e-3)
        assert rows[3]["si_sdri"] == "" and float(rows[3]["suppression"]) > 0
    assert report == report["by_cues"]["enrollment+direction"] | {"by_cues": report["by_cues"]}
    assert (report["samples"], report["counts"]["si_sdri"], report["counts"]["suppression"]) == (4, 3, 1)
    assert report["intervals"]["si_sdri"][0] < report["si_sdri"] < report["intervals"]["si_sdri"][1]
    assert evaluate(extract, samples, cues=["direction"])["si_sdri"] == pytest.approx(np.mean(expected), abs=1e-3)


def test_samples_are_broken_down_by_the_cues_that_they_have(extract):
    report = evaluate(extract, runs.make_samples(3) + runs.make_samples(2, ["spatial"]))
    assert {name: group["samples"] for name, group in report["by_cues"].items()} == {"enrollment": 3, "direction": 2}
    assert report["samples"] == 5


def test_assignment_is_scored_only_on_request():
    extract, [sample] = tiny.Case("fullband", ["tf_map"]).pipeline(), runs.make_samples(1, seconds=2)
    sample |= {"mixture": sample["target"], "enrollment": sample["target"]}
    inputs = {name: sample[name] for name in ("mixture", "enrollment", "sampling_rate")}
    summaries = {assign: evaluate(extract, [sample], assign=assign) for assign in (False, True)}
    for assign, summary in summaries.items():
        expected = compute_si_sdr(extract(inputs, assign=assign)["audio"], sample["target"])
        assert summary["alone_si_sdr"] == pytest.approx(expected)
    assert evaluate(extract, [sample]) == summaries[False]
    assert summaries[True]["alone_si_sdr"] != summaries[False]["alone_si_sdr"]
    assert summaries[True]["speaker_model"] == extract.speaker_model.name


def test_names_stay_text_in_a_spreadsheet(extract, tmp_path):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", 'a,"b";=1\n=2', "Zoë"]
    samples = [runs.make_samples(1)[0] | {"mixture_id": name, "speaker_id": name} for name in names]
    evaluate(extract, samples, results=tmp_path / "scores.csv")
    for column in ("mixture_id", "speaker_id"):
        assert [row[column] for row in read_rows(tmp_path / "scores.csv")] == [
            f"'{name}" for name in names[:5]
        ] + names[5:]


def test_invalid_sample_is_named_and_existing_results_are_kept(extract, tmp_path):
    (path := tmp_path / "scores.csv").write_text("earlier")
    samples = runs.make_samples(3)
    with pytest.raises(FileExistsError, match="exists"):
        evaluate(extract, samples, results=path)
    samples[2] = samples[2] | {"target": samples[2]["target"][:-100]}
    with pytest.raises(hf_tse.InputError, match=r"m1.*The target lasts"):
        evaluate(extract, samples, results=path, overwrite=True)
    with pytest.raises(hf_tse.InputError, match=r"m0.*none of the cues"):
        evaluate(extract, samples, cues=["direction"])
    with pytest.raises(hf_tse.InputError, match="Did you mean 'enrollment'"):
        evaluate(extract, samples, cues=["enrolment"])
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"


def test_memory_does_not_grow_with_the_samples(extract, tmp_path):
    sample, allocated = runs.make_samples(1, seconds=0.1)[0], {}

    def iter_samples():
        for index in range(120):
            if index % 60 == 59:
                gc.collect()
                allocated[index // 60] = tracemalloc.get_traced_memory()[0]
            yield sample | {"mixture": sample["mixture"].copy(), "mixture_id": str(index)}

    tracemalloc.start()
    try:
        assert evaluate(extract, iter_samples(), results=tmp_path / "scores.csv")["samples"] == 120
    finally:
        tracemalloc.stop()
    assert allocated[1] - allocated[0] < 10 * sample["mixture"].nbytes


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_mapped_dataset_pages_are_released(extract, tmp_path, monkeypatch):
    sample, columns = runs.make_samples(1, seconds=3)[0], {}
    for name in ("mixture", "target", "enrollment"):
        soundfile.write(audio := io.BytesIO(), sample[name], tiny.RATE, "DOUBLE", format="WAV")
        columns[name] = [{"bytes": audio.getvalue()}] * 40
    data = datasets.Dataset.from_dict(columns)
    data.save_to_disk(tmp_path)
    resident = []

    def record_resident_size(self, sample, assign):
        maps = re.findall(rf"{tmp_path}/data.*?\nRss: +(\d+)", Path("/proc/self/smaps").read_text(), re.DOTALL)
        resident.append(1024 * sum(map(int, maps)))
        return {"audio": sample["mixture"]}

    monkeypatch.setattr("hf_tse.evaluation.distributed._ROWS_PER_REMAP", 4)
    monkeypatch.setattr(hf_tse.TSEPipeline, "__call__", record_resident_size)
    assert evaluate(extract, datasets.load_from_disk(tmp_path))["samples"] == 40
    assert 0 < max(resident) < data.data.nbytes / 2


def test_command_needs_extra_only_for_requested_metrics(tiny_model_directory, speech_directory, monkeypatch, capsys):
    for module in ("pesq", "pystoi", "torchmetrics", "torchmetrics.functional.audio.sdr"):
        monkeypatch.setitem(sys.modules, module, None)
    command = ["evaluate", str(speech_directory), "--model", str(tiny_model_directory), "--max_samples", "4"]
    assert main(command) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["samples"] == 4 and np.isfinite(report["si_sdri"]) and 0 <= report["accuracy"] <= 1
    assert main([*command, "--metrics", "all"]) == 1
    assert 'pip install "hf_tse[metrics]"' in capsys.readouterr().err


def test_the_command_gives_every_metric_from_a_stream_too(tiny_model_directory, tmp_path, capsys):
    for library in ("pesq", "pystoi", "torchmetrics"):
        pytest.importorskip(library)
    data = runs.save_rows(runs.make_samples(3, seconds=1.2), tmp_path / "rows")
    command = ["evaluate", str(data), "--model", str(tiny_model_directory), "--metrics", "all"]
    printed = []
    for options in ([], ["--streaming"]):
        assert main([*command, *options]) == 0
        printed.append(json.loads(capsys.readouterr().out))
    assert printed[0] == printed[1]
    expected = {"si_sdri", "accuracy", "si_sdr", "sdr", "stoi", "mixture_stoi", "pesq", "mixture_pesq"}
    assert set(printed[0]["intervals"]) == expected


def test_array_model_is_scored_on_downmix_of_stereo(extract):
    sample = runs.make_samples(1)[0]
    other, silence = sample["mixture"] - sample["target"], 0 * sample["target"]
    stereo = {"mixture": 2 * np.stack([other, sample["target"]]), "target": 2 * np.stack([silence, sample["target"]])}
    expected = evaluate(extract, [sample])["si_sdri"]
    assert evaluate(extract, [sample | stereo])["si_sdri"] == pytest.approx(expected, abs=0.01)


@pytest.fixture
def manifest_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sample = runs.make_samples(1)[0]
    for name in ("mixture", "target", "enrollment"):
        soundfile.write(f"{name}.wav", sample[name], tiny.RATE)
    Path("track.csv").write_text("0,30,0\n")
    Path("metadata.csv").write_text(
        "mixture,target,enrollment,direction_file_name\nmixture.wav,target.wav,enrollment.wav,track.csv\n"
    )
    Path("link.html").symlink_to("metadata.csv")
    return tmp_path


@pytest.mark.parametrize("data", ["metadata.csv", "."])
@pytest.mark.parametrize("output", [["-o", "metadata.csv"], ["-o", "track.csv"], ["--report", "link.html"]])
def test_command_never_replaces_an_input(manifest_directory, data, output, capsys):
    expected = Path(output[1]).read_bytes()
    assert main(["evaluate", data, *output, "--overwrite"]) == 1
    assert "is one of the inputs" in capsys.readouterr().err
    assert Path(output[1]).read_bytes() == expected


def test_command_replaces_its_results_beside_the_manifest(manifest_directory, tiny_model_directory):
    for _ in range(2):
        assert main(["evaluate", ".", "--model", str(tiny_model_directory), "-o", "scores.csv", "--overwrite"]) == 0
    assert len(read_rows(Path("scores.csv"))) == 1


@pytest.mark.parametrize(
    "command",
    [
        "evaluate metadata.csv --model {model}",
        "prepare manifest metadata.csv prepared",
        "train {recipes}/fine_tune.yaml --train_data metadata.csv --output_dir run --max_steps 1 --report_to none",
    ],
)
def test_commands_reject_truncated_wav(manifest_directory, tiny_model_directory, command, capsys):
    for path in map(Path, ("mixture.wav", "target.wav")):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 4])
    recipes = Path(__file__).parents[2] / "recipes"
    assert main([word.format(model=tiny_model_directory, recipes=recipes) for word in command.split()]) == 1
    assert "mixture.wav' is truncated" in capsys.readouterr().err
