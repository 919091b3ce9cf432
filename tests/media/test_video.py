import io
import os

import av
import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_tse import InputError
from hf_tse.media.video import Video
from tests.cues.visual.fixtures import encode_video

STEP = 4


def make_indexed_frames(count):
    """Return uniform frames whose gray level encodes their index. Black decodes as -1."""
    return [np.full((16, 16), STEP * (index + 1), np.uint8) for index in range(count)]


def decode_frames(source, max_seconds=3600):
    return list(Video(source, max_seconds).iter_frames(25))


def decode_indices(source):
    return [round(image.mean() / STEP) - 1 for image in decode_frames(source)]


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
@pytest.mark.parametrize("rate", [24000 / 1001, 25, 30000 / 1001, 50, 60])
def test_each_tick_takes_the_nearest_frame(rate, container):
    times = np.arange(60) / rate
    indices = decode_indices(encode_video(make_indexed_frames(60), times, container=container))
    assert abs(len(indices) - 60 / rate * 25) <= 1
    assert np.abs(times[indices] - np.arange(len(indices)) / 25)[:-1].max() <= 0.5 / rate + 0.003


@given(st.lists(st.integers(5, 400), min_size=2, max_size=30))
def test_variable_rate_frames_are_neither_early_nor_late(milliseconds):
    times = np.cumsum([0, *milliseconds]) / 1000
    indices = decode_indices(encode_video(make_indexed_frames(len(times)), times, container="matroska"))
    assert len(indices) >= times[-1] * 25
    for tick, index in enumerate(indices):
        assert times[index] - 0.021 <= tick / 25 < [*times, np.inf][index + 1]


@pytest.mark.parametrize(
    ("video_start", "audio_start", "expected"),
    [
        (0.2, 0, [-1] * 5 + list(range(20))),
        (0, 0.2, list(range(20))),
        (7, 7.2, list(range(20))),
        (7, 7, list(range(20))),
        (7, None, list(range(20))),
    ],
)
def test_time_zero_is_the_earliest_stream_start(video_start, audio_start, expected):
    assert (
        decode_indices(encode_video(make_indexed_frames(20), video_start + np.arange(20) / 25, audio_start, "matroska"))
        == expected
    )


@pytest.mark.parametrize("container", ["avi", "h264", "mp4"])
def test_frames_that_are_stored_out_of_order(container):
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream("libx264", 25, {"bf": "3", "b_strategy": "0", "qp": "4"}, width=16, height=16)
        for image in make_indexed_frames(20):
            output.mux(stream.encode(av.VideoFrame.from_ndarray(image, "gray")))
        output.mux(stream.encode())
    assert decode_indices(file) == list(range(20))


def test_audio_encoder_delay_does_not_shift_video():
    assert decode_indices(encode_video(make_indexed_frames(20), None, 0)) == list(range(20))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_display_matrix_is_applied(turns, mirrored):
    stored = np.kron(np.arange(6).reshape(2, 3) * 40, np.ones((16, 16))).astype(np.uint8)
    video = encode_video([stored] * 2, adjust=lambda stream: stream.set_display_rotation(90 * turns, hflip=mirrored))
    expected = np.rot90(stored, turns)[:, :: -1 if mirrored else 1]
    np.testing.assert_allclose(decode_frames(video)[0], expected, atol=4)


def test_pixels_are_made_square():
    video = encode_video(
        make_indexed_frames(2), adjust=lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", 2)
    )
    assert decode_frames(video)[0].shape == (16, 32)


def test_every_form_gives_the_same_frames(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    video, path = encode_video(make_indexed_frames(5)), tmp_path / "видео: 1.mp4"
    path.write_bytes(video)
    value = datasets.Dataset.from_dict({"video": [video]}).cast_column("video", datasets.Video(decode=False))[0][
        "video"
    ]
    already_read = io.BytesIO(video)
    already_read.read()
    read_end, write_end = os.pipe()
    os.write(write_end, video)
    os.close(write_end)
    with os.fdopen(read_end, "rb") as pipe:
        for source in (path, f"~/{path.name}", video, value, {"bytes": None, "path": str(path)}, already_read, pipe):
            assert decode_indices(source) == list(range(5))
    assert already_read.tell() == len(video)


def test_non_utf8_title_is_ignored():
    video = encode_video(make_indexed_frames(5), adjust=lambda stream: stream.container.metadata.update(title="cafX"))
    assert b"cafX" in video
    assert decode_indices(video.replace(b"cafX", b"caf\xe9")) == list(range(5))


def encode_audio_only():
    file = io.BytesIO()
    with av.open(file, "w", "wav") as output:
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), "s16", "mono")
        frame.sample_rate = 8000
        output.mux(output.add_stream("pcm_s16le", 8000, layout="mono").encode(frame))
    return file.getvalue()


def encode_truncated(container, **options):
    noise = np.random.default_rng(0).integers(0, 256, (100, 16, 16), np.uint8)
    video = encode_video(noise, container=container, **options)
    return video[: len(video) // 2]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: "no such file.mp4", "does not exist"),
        (lambda: b"not a video" * 100, "cannot be read as video"),
        (lambda: b"", "cannot be read as video"),
        (lambda: np.zeros((3, 16, 16), np.uint8), "as `lips`"),
        (encode_audio_only, "has no video stream"),
        (lambda: encode_video(make_indexed_frames(1)), "still image"),
        (lambda: encode_video([np.zeros((16, 4112), np.uint8)] * 2), "4112×16 pixels; the limit is 4096"),
        (lambda: encode_video(make_indexed_frames(2), [0, 4000], container="matroska"), "limit of 1 hours"),
        (lambda: encode_video(make_indexed_frames(50), container="mpegts") * 2, "jump back"),
        (lambda: encode_truncated("mp4"), "cannot be read as video"),
        (lambda: encode_truncated("matroska"), "truncated"),
    ],
)
def test_invalid_video_error_names_cause(make, cause):
    with pytest.raises(InputError, match=cause):
        decode_frames(make())
