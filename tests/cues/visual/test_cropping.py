import sys

import numpy as np
import pytest

import hf_tse
from hf_tse import InputError, find_faces, read_lips
from hf_tse.cues.visual import detection
from hf_tse.media.video import Video
from tests import tiny
from tests.cues.visual.fixtures import draw_scene, encode_video

OPENINGS = np.random.default_rng(0).permutation([0, 1] * 15)


def get_visibility(lips):
    return lips.any((1, 2)).tolist()


def detect_open_mouths(lips):
    """Return whether the dark patch in the middle of each crop is tall."""
    return ((lips[:, 26:90, 56] < 50).sum(1) > 16).tolist()


@pytest.fixture(scope="module")
def pair():
    return encode_video([draw_scene([(50, 0, opening), (150, 1, 1 - opening)], 200) for opening in OPENINGS])


def test_the_crop_follows_a_moving_mouth():
    lips = read_lips(
        encode_video([draw_scene([(40 + 4 * frame, 0, opening)], 200) for frame, opening in enumerate(OPENINGS)])
    )
    assert (lips.shape, lips.dtype) == ((30, 112, 112), np.uint8)
    assert detect_open_mouths(lips) == OPENINGS.tolist()


def test_exactly_the_frames_without_a_face_are_absent():
    visibility = [False] * 3 + [True] * 14 + [False] * 7 + [True] * 4
    video = encode_video([draw_scene([(60, 0, 0)] * shown) for shown in visibility])
    assert get_visibility(read_lips(video)) == visibility
    assert [face.spans for face in find_faces(video)] == [[(0.12, 0.68), (0.96, 1.12)]]


def test_rotated_video_is_cropped_upright():
    stored = [np.rot90(draw_scene([(60, 0, opening)])) for opening in OPENINGS]
    assert detect_open_mouths(
        read_lips(encode_video(stored, adjust=lambda stream: stream.set_display_rotation(-90)))
    ) == list(OPENINGS)


def test_several_faces_require_an_index(pair):
    with pytest.raises(InputError, match=r"2 faces: 0, the face 2\d% from the left.*`face=0`"):
        read_lips(pair)
    assert detect_open_mouths(read_lips(pair, 0)) == OPENINGS.tolist()
    for face in (1, "1", 1.0, np.int64(1), [1]):
        assert detect_open_mouths(read_lips(pair, face)) == (1 - OPENINGS).tolist()


def test_faces_are_indexed_from_the_left():
    video = encode_video([draw_scene([(150, 0, 0)] + [(50, 0, 0)] * (frame >= 12), 200) for frame in range(20)])
    assert get_visibility(read_lips(video, 0)) == [False] * 12 + [True] * 8


def test_a_cut_to_another_person_is_another_face():
    people = [0] * 7 + [1] * 8 + [0] * 6
    video = encode_video([draw_scene([(60 + 4 * person, person, 0)]) for person in people])
    with pytest.raises(InputError, match="2 faces"):
        read_lips(video)
    assert get_visibility(read_lips(video, 1)) == people
    assert all(get_visibility(read_lips(video, "0,1")))
    assert all(get_visibility(read_lips(video, "largest")))


def test_whole_crops_the_central_half():
    image = np.pad(np.full((112, 112), 200, np.uint8), 56)
    np.testing.assert_allclose(read_lips(encode_video([image] * 3), "whole"), np.full((3, 112, 112), 200), atol=4)


@pytest.mark.parametrize("face", [2, -1, 0.5, "left", [], float("nan")])
def test_invalid_face_is_rejected(pair, face):
    with pytest.raises(InputError, match=r"has no face 2|`face` must be"):
        read_lips(pair, face)


def test_video_without_face_is_rejected():
    with pytest.raises(InputError, match="shows no face"):
        read_lips(encode_video(np.random.default_rng(0).integers(0, 256, (12, 96, 128), np.uint8)))


def test_long_video_without_face_is_rejected_before_decoding(monkeypatch):
    monkeypatch.delattr(Video, "iter_frames")
    with pytest.raises(InputError, match=r"no face in \d+ frames spread over its length"):
        read_lips(encode_video([draw_scene()] * 600, np.arange(600)))


def test_a_missing_detector_names_its_extra(monkeypatch, pair):
    monkeypatch.delattr(detection._thread_state, "detector", raising=False)
    monkeypatch.setitem(sys.modules, "dlib", None)
    with pytest.raises(ModuleNotFoundError, match=r"hf_tse\[video\]"):
        read_lips(pair)


def test_the_pipeline_takes_a_video_as_it_takes_its_lips(pair):
    extract = tiny.Case("fullband", ["viseme"]).pipeline()
    mixture = {"array": tiny.make_sample([], 1.2)["mixture"], "sampling_rate": 16000}
    left, right = (extract(mixture, video=pair, face=face)["audio"] for face in (0, 1))
    np.testing.assert_array_equal(right, extract(mixture, lips=read_lips(pair, 1))["audio"])
    assert not np.array_equal(left, right)


@pytest.mark.parametrize("name", ["other_brbk7n.mpg", "other_lbax4n.mpg", "s1_bbaf5a.mp4"])
def test_real_mouths_move_most_near_the_middle_of_the_crop(reference_data, name):
    lips = read_lips(reference_data / "data" / "video" / name)
    assert get_visibility(lips) == [True] * 75
    motion = np.abs(np.diff(lips[:, :, 40:72].astype(float), axis=0)).mean((0, 2))
    assert 40 < motion.argmax() < 80


def test_a_face_that_comes_after_the_mixture_is_no_cue():
    processor = hf_tse.TSEProcessor.from_config(tiny.build_config("fullband", ["viseme"]))
    with pytest.raises(InputError, match="no face while the mixture lasts"):
        processor(**tiny.make_sample([], 0.3), video=encode_video([draw_scene()] * 10 + [draw_scene([(60, 0, 0)])] * 5))
