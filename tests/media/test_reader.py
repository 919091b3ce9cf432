import io
import os
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_tse import InputError
from hf_tse.media.audio import load_audio
from hf_tse.media.decoding import AudioDecoder
from hf_tse.media.reader import AudioReader, check_audio
from tests.media.fixtures import copy_streams, encode_audio, encode_with_soundfile, make_tones
from tests.tiny.voices import RATE, compute_snr_db

NOISE = np.random.default_rng(0).normal(0, 0.05, (1, 32160)).astype(np.float32)
TIMES = st.floats(0, 2.01)
READERS = [load_audio, AudioReader, check_audio]


def encode_tones(subtype, format, channels=1, rate=RATE):
    return encode_with_soundfile(make_tones(2, rate, channels), rate, subtype, format)


def assert_readers_agree(source, is_seekable):
    reader = AudioReader(source, "audio")
    expected = load_audio(source).resample(reader.sampling_rate)
    assert (reader.length, reader.is_seekable) == (expected.length, is_seekable)
    # FFmpeg drops the last frame of a Vorbis file that has a single page.
    assert compute_snr_db(reader.read().samples[:, :-256], expected.samples[:, :-256]) > 25
    start = reader.length // 2
    assert compute_snr_db(reader.read(start, 4000).samples, expected.samples[:, start : start + 4000]) > 25
    check_audio(source, "audio")


@pytest.mark.parametrize(
    ("subtype", "format", "channels", "rate", "is_seekable"),
    [
        ("PCM_16", "WAV", 8, RATE, True),
        ("ULAW", "WAV", 1, 8000, True),
        ("GSM610", "WAV", 1, 8000, False),
        ("IMA_ADPCM", "WAV", 1, RATE, False),
        ("PCM_24", "AIFF", 2, RATE, True),
        ("PCM_16", "NIST", 1, RATE, True),
        ("PCM_16", "FLAC", 6, RATE, True),
        ("MPEG_LAYER_III", "MP3", 2, 44100, True),
        ("VORBIS", "OGG", 2, RATE, True),
        ("VORBIS", "OGG", 6, RATE, False),
        ("VORBIS", "OGG", 8, RATE, False),
        ("OPUS", "OGG", 1, 48000, True),
        ("OPUS", "OGG", 6, 48000, False),
    ],
)
def test_random_access_agrees_with_decoding(subtype, format, channels, rate, is_seekable, tmp_path):
    (path := tmp_path / os.fsdecode(b"Jos\xe9")).write_bytes(content := encode_tones(subtype, format, channels, rate))
    assert_readers_agree(content, is_seekable)
    assert_readers_agree(path, is_seekable)


@pytest.mark.parametrize(("subtype", "format"), [("VORBIS", "OGG"), ("OPUS", "OGG"), ("MPEG_LAYER_III", "MP3")])
def test_concatenated_files_are_read_to_the_end(subtype, format):
    content = encode_tones(subtype, format) + encode_tones(subtype, format)
    assert AudioReader(content, "audio").seconds == pytest.approx(4, abs=0.2)
    assert_readers_agree(content, is_seekable=False)


@pytest.mark.parametrize("has_xing_header", [False, True])
def test_mp3_is_seekable_only_with_declared_length(has_xing_header, tmp_path):
    path = encode_audio(tmp_path / "a.mp3", make_tones(2), RATE, "libmp3lame", write_xing=str(int(has_xing_header)))
    assert_readers_agree(path, has_xing_header)


@pytest.mark.parametrize(("start", "end"), [(0, 1), (0.5, 1.5), (1, 3)])
def test_flac_stream_copy_is_read(start, end):
    content = encode_with_soundfile(NOISE, RATE, "PCM_16", "FLAC")
    copy = copy_streams(content, "flac", lambda time: time if start <= time < end else None)
    assert soundfile.info(io.BytesIO(copy)).frames == NOISE.shape[1]
    first, last = (-(-round(time * RATE) // 4096) * 4096 for time in (start, end))
    assert np.array_equal(load_audio(copy).samples, load_audio(content).samples[:, first:last])
    assert_readers_agree(copy, is_seekable=False)


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("suffix", ["wav", "aiff", "flac", "mp3", "opus", "m4a", "mka"])
def test_every_reader_rejects_truncated_and_empty_files(read, suffix, tmp_path):
    codec = {"wav": "pcm_s16le", "aiff": "pcm_s16be", "mp3": "libmp3lame", "opus": "libopus", "m4a": "aac"}
    path = encode_audio(tmp_path / f"a.{suffix}", NOISE, RATE, codec.get(suffix, "flac"))
    read(path, "mixture")
    for size, cause in ((path.stat().st_size // 4, "truncated"), (0, "empty")):
        os.truncate(path, size)
        with pytest.raises(InputError, match=rf"The mixture '.*a\.{suffix}' .*{cause}"):
            read(path, "mixture")


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(("source", "cause"), [("missing.wav", "does not exist"), (b"text" * 99, "cannot be read")])
def test_every_reader_rejects_unreadable_files(read, source, cause):
    with pytest.raises(InputError, match=cause):
        read(source, "mixture")


def test_check_does_not_decode_the_file(tmp_path, monkeypatch):
    monkeypatch.delattr(AudioDecoder, "iter_blocks")
    assert check_audio(encode_audio(tmp_path / "a.m4a", NOISE, RATE, "aac"), "audio") is None


def test_damaged_flac_is_rejected_when_read():
    content = bytearray(encode_with_soundfile(NOISE, RATE, "PCM_16", "FLAC"))
    content[20000:30000] = bytes(10000)
    with pytest.raises(InputError, match="damaged"):
        AudioReader(bytes(content), "audio").read()


def test_decoder_takes_over_when_libsndfile_fails(monkeypatch):
    def raise_error(*_, **__):
        raise soundfile.SoundFileError

    content = encode_with_soundfile(NOISE, RATE, "OPUS", "OGG")
    expected = AudioReader(content, "audio").read().samples[0, 8000:12000]
    monkeypatch.setattr(soundfile.SoundFile, "read", raise_error)
    assert np.corrcoef(AudioReader(content, "audio").read(8000, 4000).samples[0], expected)[0, 1] > 0.8


@pytest.mark.skipif("HF_TSE_TEST_DATA" not in os.environ, reason="needs HF_TSE_TEST_DATA")
def test_real_noise_clips_have_the_decoded_length():
    paths = sorted(Path(os.environ["HF_TSE_TEST_DATA"], "data", "noise").glob("*.opus"))
    assert paths
    # Some of these files declare a length that is off by part of a 20 ms frame.
    for path in paths:
        assert AudioReader(path, "noise").read().seconds == pytest.approx(load_audio(path).seconds, abs=0.02)


@settings(max_examples=200)
@given(
    st.floats(0.01, 3), st.none() | st.tuples(TIMES, TIMES).map(sorted), st.sampled_from([0, 0.04]), st.integers(0, 9)
)
def test_crop_matches_its_range_and_contains_required_span(seconds, span, step, seed):
    reader = AudioReader(encode_with_soundfile(NOISE), "audio")
    audio, crop = reader.sample_crop(seconds, np.random.default_rng(seed), required_span=span, step_seconds=step)
    start, end = round(crop.start * RATE), round(crop.end * RATE)
    assert np.array_equal(audio.samples, NOISE[:, start:end])
    assert end - start >= min(round(seconds * RATE), reader.length)
    assert crop.is_full_length == (end - start == reader.length)
    assert start % max(round(step * RATE), 1) == 0
    assert span is None or (start <= round(span[0] * RATE) and round(span[1] * RATE) <= end)
