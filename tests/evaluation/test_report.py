import base64
import csv
import io
import json
from html.parser import HTMLParser

import numpy as np
import pytest
import soundfile

import hf_tse
from hf_tse.cli import main
from hf_tse.evaluation.metrics import compute_si_sdr_improvement
from hf_tse.evaluation.report import ReportData
from hf_tse.evaluation.scoring import evaluate
from hf_tse.media.audio import Audio
from tests import tiny
from tests.training import runs

MARKUP = '</bdi><b id="mine">{{ 7 * 7 }} & "é"'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append(dict(attributes, tag=tag))

    def handle_data(self, data):
        self.texts.append(data)

    def decode_clips(self, role):
        sources = [element["src"].partition(",")[2] for element in self.elements if element.get("aria-label") == role]
        return [soundfile.read(io.BytesIO(base64.b64decode(source)))[0] for source in sources]


@pytest.fixture(scope="module")
def extract():
    return tiny.Case("fullband", ["tf_map", "cdf"]).pipeline()


def test_report_has_worst_cases_and_counts_each_sample_once(extract, tmp_path):
    samples = [sample | {"speaker_id": MARKUP} for sample in runs.make_samples(13, ["speaker", "spatial"])]
    samples[5]["target"] = 0 * samples[5]["target"]
    report, results = tmp_path / "report.html", tmp_path / "scores.csv"
    summary = evaluate(extract, samples, cue_subsets=True, results=results, report=report, title=MARKUP)
    page, rows = Page(report), csv.DictReader(results.read_text("utf-8-sig").splitlines())
    gains = sorted(float(row["si_sdri"]) for row in rows if row["si_sdri"] and "+" in row["cues"])

    *cases, absent = zip(*map(page.decode_clips, ("output", "target", "mixture")), strict=True)
    assert [compute_si_sdr_improvement(*case) for case in cases] == pytest.approx(gains[:10], abs=0.05)
    assert not absent[1].any() and len(page.decode_clips("enrollment")) == 11
    bars = [element["title"].split() for element in page.elements if "title" in element]
    assert sum(int(bar[4]) for bar in bars) == 13
    assert {"enrollment + direction", "enrollment", "direction"} <= set(page.texts)
    assert f"{summary['by_cues']['direction']['si_sdri']:.1f}\xa0dB".replace("-", "−") in page.texts

    assert page.texts.count(MARKUP) == 13 and not any(element.get("id") == "mine" for element in page.elements)
    assert not any(element["tag"] == "script" or "href" in element for element in page.elements)
    assert all(element["src"].startswith("data:") for element in page.elements if "src" in element)


def test_shards_merge_and_long_sample_is_cropped_to_largest_error():
    silence, output = Audio(np.zeros((1, 160000), "f4"), 4000), Audio(np.zeros((1, 160000), "f4"), 4000)
    output.samples[0, -4000:] = 2
    expected, shards = ReportData(), [ReportData(), ReportData()]
    for index, gain in enumerate(np.random.default_rng(0).integers(-3, 4, 24)):
        for data in (expected, shards[index % 2]):
            data.add_sample(
                {"sample": index}, {"si_sdri": gain}, lambda: {"mixture": silence, "output": output, "target": silence}
            )
    assert ReportData.from_shards(shards) == expected
    case = expected.worst["si_sdri"][0]
    excerpt, _ = soundfile.read(io.BytesIO(case.clips["output"]))
    assert case.start == 25 and len(excerpt) == 60000 and excerpt[-1] == pytest.approx(0.98, abs=1e-3)


def test_command_does_not_replace_report(tiny_model_directory, speech_directory, tmp_path, capsys):
    report = tmp_path / "new" / "report.html"
    command = ["evaluate", speech_directory, "--model", tiny_model_directory, "--max_samples", 1, "--report", report]
    assert main(list(map(str, command))) == 0
    assert json.loads(capsys.readouterr().out)["samples"] == len(Page(report).decode_clips("output")) == 1
    assert str(speech_directory.parent) not in report.read_text("utf-8")
    assert main(list(map(str, command))) == 1
    assert "--overwrite" in capsys.readouterr().err


def test_wrong_suffix_is_rejected_before_scoring(extract, tmp_path):
    with pytest.raises(hf_tse.InputError, match=r"\.html"):
        evaluate(extract, None, report=tmp_path / "scores.csv")
