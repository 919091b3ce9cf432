import io

import datasets
import numpy as np
import pytest
import torch

import hf_tse
from hf_tse import InputError
from hf_tse.media import mapped
from tests import tiny
from tests.tiny.cues.visual import SIDE

LIPS = np.random.default_rng(0).integers(1, 256, (4, SIDE, SIDE), np.uint8)


@pytest.fixture(scope="module")
def prepare():
    processor = hf_tse.TSEProcessor.from_config(tiny.build_config("fullband", ["viseme", "tf_map"]))
    sample = tiny.make_sample(["speaker"])
    return lambda lips, **arguments: processor.prepare_sample(sample | {"lips": lips} | arguments).get("lips_values")


def encode_npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def test_every_form_gives_the_same_lips(prepare, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = tmp_path / "губы 1.npy"
    path.write_bytes(encode_npy(np.asfortranarray(LIPS)))
    features = datasets.Features({"lips": datasets.Array3D((None, SIDE, SIDE), "uint8")})
    table = datasets.Dataset.from_dict({"lips": [LIPS]}, features)
    values = [table.with_format(kind)[0]["lips"] for kind in (None, "numpy", "torch")]
    opened = io.BytesIO(encode_npy(LIPS))
    files = [path, f"~/{path.name}", encode_npy(LIPS), opened, opened, {"bytes": None, "path": str(path)}]
    for form in (LIPS, torch.tensor(LIPS), LIPS.tolist(), list(LIPS), LIPS.astype(float), *values, *files):
        np.testing.assert_array_equal(prepare(form), LIPS, strict=True)


@pytest.mark.parametrize("empty", [[], np.nan, np.full((4, SIDE, SIDE), np.nan), 0 * LIPS, {"bytes": None}])
def test_empty_value_or_no_face_is_an_absent_cue(prepare, empty):
    assert prepare(empty) is None


def test_other_sizes_are_resized_and_absent_frames_stay_absent(prepare):
    levels = np.array([7, 0, 255], np.uint8)[:, None, None]
    np.testing.assert_array_equal(prepare(np.tile(levels, (1, 88, 96))), np.tile(levels, (1, SIDE, SIDE)))


def test_long_lips_stay_on_disk(prepare, monkeypatch):
    monkeypatch.setattr(mapped, "_MAX_BUFFERED_BYTES", 2000)
    lips = prepare(LIPS.astype(np.int64))
    assert isinstance(lips, np.memmap)
    np.testing.assert_array_equal(lips, LIPS)


@pytest.mark.parametrize(
    ("lips", "cause"),
    [
        (LIPS[0], r"shaped \(frames, height, width\)"),
        (np.ones((4, SIDE, SIDE, 3), np.uint8), "must be gray"),
        (LIPS / 255, "not scaled"),
        (LIPS - 100.0, "not scaled"),
        (np.where(LIPS > 9, LIPS, np.nan), "range from nan"),
        ([LIPS[0], LIPS[1, 1:]], "differ in size"),
        (np.ones((1, 720, 1280), np.uint8), "512 pixels a side"),
        (np.broadcast_to(LIPS[0], (300_000, SIDE, SIDE)), "270000 frames"),
        ("no such file.npy", "does not exist"),
    ],
)
def test_invalid_lips_error_names_cause(prepare, lips, cause):
    with pytest.raises(InputError, match=cause):
        prepare(lips)


@pytest.mark.parametrize(
    "content", [encode_npy(np.array([{}], object)), encode_npy(LIPS)[:-9], b"", b"not an array" * 9]
)
def test_pickles_and_damaged_files_are_rejected(prepare, tmp_path, content):
    (tmp_path / "lips.npy").write_bytes(content)
    for source in (content, tmp_path / "lips.npy"):
        with pytest.raises(InputError, match=r"not a complete \.npy array"):
            prepare(source)


def test_a_video_beside_lips_is_ambiguous(prepare):
    with pytest.raises(InputError, match="not both"):
        prepare(LIPS, video="talk.mp4")
