"""Audio and video are decoded on the timeline that a player shows."""

import numpy as np
import pytest

from hf_tse import InputError
from hf_tse.media.audio import load_audio
from hf_tse.media.reader import AudioReader
from hf_tse.media.video import Video
from tests.media.fixtures import copy_streams, encode_audio, encode_movie, encode_with_soundfile, make_tones
from tests.tiny.voices import compute_snr_db


def get_frame_indices(movie):
    return [round(frame.mean() / 4) - 1 for frame in Video(movie, 60).iter_frames(25)]


@pytest.mark.parametrize(("container", "codec"), [("matroska", "flac"), ("mp4", "aac"), ("mov", "pcm_s16le")])
@pytest.mark.parametrize("delay", [0, 0.02, 0.5, 3])
def test_delayed_audio_starts_with_silence(container, codec, delay):
    samples = make_tones(1)
    movie = copy_streams(encode_movie([samples], container, codec), container, lambda time: time + delay)
    audio = load_audio(movie)
    assert audio.seconds == pytest.approx(delay + 1, abs=0.07)
    assert np.abs(audio.crop(0, max(delay - 0.01, 0)).samples).max(initial=0) < 0.01
    assert compute_snr_db(audio.crop(delay, delay + 1).samples, samples) > 15
    assert np.array_equal(AudioReader(movie, "mixture").read().samples, audio.samples)
    assert get_frame_indices(movie) == list(range(50))


@pytest.mark.parametrize(("container", "codec"), [("matroska", "flac"), ("matroska", "aac"), ("mpegts", "aac")])
def test_time_stamp_gap_is_filled_with_silence(container, codec):
    movie = encode_movie([make_tones(2)], container, codec)
    expected = load_audio(movie)
    audio = load_audio(copy_streams(movie, container, lambda time: None if 0.5 < time < 1.3 else time))
    assert audio.seconds == pytest.approx(expected.seconds, abs=0.002)
    assert not audio.crop(0.9, 1.2).samples.any()
    assert compute_snr_db(audio.crop(1.6, 1.9).samples, expected.crop(1.6, 1.9).samples) > 15


def test_time_stamp_jitter_inserts_nothing():
    movie, rng = encode_movie([make_tones(2)]), np.random.default_rng(0)
    jittered = copy_streams(movie, "matroska", lambda time: time and time + rng.uniform(-0.02, 0.02))
    assert np.array_equal(load_audio(jittered).samples, load_audio(movie).samples)


def test_gap_above_limit_is_rejected():
    movie = copy_streams(encode_movie([make_tones(2)]), "matroska", lambda time: time + 10**6 * (time > 1))
    with pytest.raises(InputError, match=r"gap of 1000000 s .* limit is 3600 s"):
        load_audio(movie)


@pytest.mark.parametrize("container", ["matroska", "mp4"])
@pytest.mark.parametrize("default_track", [None, 0, 1, 2])
def test_default_track_is_read(container, default_track):
    tracks = make_tones(1, channels=3)[:, None]
    audio = load_audio(encode_movie(tracks, container, default_track=default_track))
    assert compute_snr_db(audio.samples, tracks[default_track or 0]) > 70


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_inexact_codec_time_stamps_insert_nothing(rate, tmp_path):
    rng = np.random.default_rng(0)
    # Transients make Vorbis switch its block size.
    samples = (rng.normal(0, 0.1, (1, 3 * rate)) * (np.arange(3 * rate) % (rate // 3) < 200)).astype(np.float32)
    assert load_audio(encode_with_soundfile(samples, rate, "VORBIS", "OGG")).length == samples.shape[1]
    wma = load_audio(encode_audio(tmp_path / "a.wma", make_tones(3, rate), rate, "wmav2", b="64k"))
    assert wma.seconds == pytest.approx(3, abs=0.15) and np.count_nonzero(wma.samples == 0) < 10
