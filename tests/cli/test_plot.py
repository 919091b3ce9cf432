from pathlib import Path

import pytest

from hf_tse.cli import main

MIXTURE = Path(__file__).parents[2] / "examples" / "mixture.flac"


@pytest.fixture
def run(tiny_model_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start = ["extract", str(MIXTURE), "--model", str(tiny_model_directory), "--enrollment-span", "1-2"]
    return lambda line: main([*start, *line.split()])


def test_plot_is_written_beside_unchanged_output(run):
    assert run("-o plain.wav") == run("-o voice.wav --plot") == 0
    assert Path("voice.wav").read_bytes() == Path("plain.wav").read_bytes()
    assert Path("voice.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-o voice.wav --plot old.png", "--overwrite"),
        ("-o old.wav --plot", "--overwrite"),
        ("-o voice.wav --plot voice.wav", "must end in .png"),
        ("-o voice.wav --plot gone/plot.svg", "does not exist"),
        ("-o voice.wav --enrollment old.png --plot old.png --overwrite", "one of the inputs"),
        ("-o voices/ --plot", "shows one voice"),
    ],
)
def test_invalid_plot_path_is_rejected_before_extraction(run, capsys, line, cause):
    Path("old.png").write_text("old")
    assert run(line) == 1
    assert cause in capsys.readouterr().err
    assert [path.read_text() for path in Path().iterdir()] == ["old"]


def test_output_never_replaces_the_mixture_with_plot(tiny_model_directory, tmp_path):
    mixture = MIXTURE.copy_into(tmp_path)
    arguments = [mixture, "-o", mixture, "--model", tiny_model_directory, "--enrollment-span", "1-2"]
    assert main(["extract", *map(str, arguments), "--plot", "--overwrite"]) == 1
    assert mixture.read_bytes() == MIXTURE.read_bytes()
