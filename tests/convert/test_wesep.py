import runpy
import shutil

import numpy as np
import pytest
import torch
import yaml

import hf_tse
from hf_tse.cli import main
from hf_tse.convert.wesep import convert
from tests.convert import fixtures
from tests.tiny.voices import RATE, compute_snr_db

SMALL = "real_tse_tfmap"
FULL_SIZE = [
    *("spk_emb", "spk_emb_causal", "tfmap_context", "tfmap_context_causal", "usef_context"),
    *("v1_ecapa", "v1_resnet34"),
]


def run_model(directory, mixture, enrollment):
    inputs = hf_tse.TSEProcessor.from_pretrained(directory)(mixture=mixture, enrollment=enrollment, sampling_rate=RATE)
    with torch.no_grad():
        return hf_tse.TSEForExtraction.from_pretrained(directory)(**inputs).audio_values[0].numpy()


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return fixtures.write_checkpoint(SMALL, tmp_path_factory.mktemp("wesep") / "model")


@pytest.fixture
def source(small, tmp_path):
    return shutil.copytree(small, tmp_path / "source")


def assert_rejected(source, message):
    before = set(source.parent.iterdir())
    with pytest.raises(hf_tse.InputError, match=message):
        convert(source, source.parent / "out")
    assert set(source.parent.iterdir()) == before


@pytest.mark.parametrize("case", FULL_SIZE)
def test_full_size_layout_matches_wesep(case, reference_data, tmp_path):
    cases = reference_data / "wesep_parity"
    runpy.run_path(cases / "make_checkpoint.py")["write_checkpoint"](cases / case, tmp_path / "source")
    assert main(["convert", "wesep", str(tmp_path / "source"), str(tmp_path / "out")]) == 0
    expected = np.load(cases / case / "expected.npy").ravel()
    audio = run_model(tmp_path / "out", cases / "mixture.wav", cases / "enrollment.wav")
    shutil.rmtree(tmp_path)
    assert compute_snr_db(audio[: len(expected)], expected) > 60


@pytest.mark.parametrize("case", sorted(path.name for path in fixtures.CASES.glob("[r2]*")))
def test_small_layout_matches_wesep(case, tmp_path):
    out = convert(fixtures.write_checkpoint(case, tmp_path / "source"), tmp_path / "out")
    assert compute_snr_db(run_model(out, *fixtures.make_signals()), fixtures.load_expected(case)) > 60
    assert hf_tse.TSEConfig.from_pretrained(out).output_gain is None


@pytest.mark.parametrize("kind", ["gztar", "tar", "zip"])
def test_archive_converts(kind, source, tmp_path):
    (source / "._avg_model.pt").write_bytes(b"from macOS")
    archive = shutil.make_archive(tmp_path / "packed", kind, tmp_path, "source")
    assert (
        compute_snr_db(
            run_model(convert(archive, tmp_path / "out"), *fixtures.make_signals()), fixtures.load_expected(SMALL)
        )
        > 60
    )


def test_training_checkpoint_is_selected_by_path(source, tmp_path):
    (source / "avg_model.pt").unlink()
    (source / "models").mkdir()
    state = {f"module.{name}": tensor for name, tensor in fixtures.make_state_dict(SMALL).items()}
    optimizer = torch.optim.Adam([torch.ones(1, requires_grad=True)]).state_dict()
    for epoch in (1, 2):
        torch.save({"models": [state], "optimizers": [optimizer], "scaler": None}, source / f"models/{epoch}.pt")
    assert_rejected(source, "2 checkpoints")
    (tmp_path / "out").mkdir()
    out = convert(source / "models/2.pt", tmp_path / "out")
    assert compute_snr_db(run_model(out, *fixtures.make_signals()), fixtures.load_expected(SMALL)) > 60


@pytest.mark.parametrize(
    ("key_path", "value"),
    [
        ("model.tse_model", "DPCCN"),
        ("model_args.tse_model.separator.nspk", 2),
        ("model_args.tse_model.separator.dropout", 0.1),
        ("model_args.tse_model.separator.num_repeat", "two"),
        ("model_args.tse_model.separator.sr", 8000),
        ("model_args.tse_model.speaker.features.listen.enabled", True),
        ("model_args.tse_model.speaker.features.tfmap.type", "emb"),
    ],
)
def test_unsupported_config_entry_is_named(key_path, value, source):
    section = config = yaml.full_load((source / "config.yaml").read_text())
    *parents, name = key_path.split(".")
    for parent in parents:
        section = section.setdefault(parent, {})
    section[name] = value
    (source / "config.yaml").write_text(yaml.dump(config))
    assert_rejected(source, f"`{key_path}: {value}`")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("sep_model.subband_norm.BN.3.1.bias", None, "lacks.*3.bias"),
        ("sep_model.band_masker.mask.3.1.bias", None, "lacks.*mask.3.1.bias"),
        ("sep_model.extra", torch.ones(1), "does not use: sep_model.extra"),
        ("sep_model.subband_norm.BN.3.1.extra", torch.ones(1), "does not use.*extra"),
        ("sep_model.subband_norm.BN.3.1.bias", torch.ones(5), r"shape \(5,\)"),
        ("sep_model.subband_norm.BN.3.1.bias", torch.full((16,), torch.nan), "not finite"),
    ],
)
def test_invalid_tensor_is_rejected(name, tensor, message, source):
    state = fixtures.make_state_dict(SMALL) | {name: tensor}
    torch.save({key: value for key, value in state.items() if value is not None}, source / "avg_model.pt")
    assert_rejected(source, message)


def test_truncated_files_are_rejected(source, tmp_path):
    archive = tmp_path / shutil.make_archive(tmp_path / "packed", "gztar", source)
    for file, src in ((archive, archive), (source / "avg_model.pt", source)):
        file.write_bytes(file.read_bytes()[:50_000])
        assert_rejected(src, "truncated")


def test_pickle_and_yaml_run_no_code(source, tmp_path):
    class Payload:
        def __reduce__(self):
            return shutil.copy, (str(source / "config.yaml"), str(tmp_path / "ran"))

    torch.save({"models": [Payload()]}, source / "avg_model.pt")
    assert_rejected(source, "would run code")
    (source / "config.yaml").write_text(f"model: !!python/object/apply:os.mkdir [{tmp_path / 'ran'}]")
    assert_rejected(source, "not plain YAML")


def test_paths_expand_home_directory(source, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(source)
    assert convert("~/source", "~/out") == tmp_path / "out"
    assert "trained with WeSep" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(("src", "message"), [(".", "one of the inputs"), ("avg_model.pt", "exists already")])
def test_output_never_replaces_existing_files(src, message, source):
    with pytest.raises(hf_tse.InputError, match=message):
        convert(source / src, source)
    assert {path.name for path in source.iterdir()} == {"config.yaml", "avg_model.pt"}
