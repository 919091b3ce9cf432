import io
import os
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_tse import InputError
from hf_tse.media.audio import Audio, LongAudio, load_audio, open_audio
from hf_tse.media.samples import to_waveform
from tests.media.fixtures import encode_audio, encode_with_soundfile, make_tones
from tests.tiny.voices import RATE, compute_snr_db

CODECS = {"mp3": "libmp3lame", "m4a": "aac", "mp4": "aac", "opus": "libopus", "webm": "libopus", "flac": "flac"}
SNR_DB = {"PCM_U8": 28, "PCM_16": 70, "PCM_24": 110, "PCM_32": 110, "FLOAT": 200, "DOUBLE": 200, "ULAW": 28}


@given(st.sampled_from(list(SNR_DB)), st.integers(8000, 96000), st.integers(1, 32), st.integers(50, 3000))
def test_any_wav_is_read_exactly(subtype, rate, channels, length):
    samples = make_tones(length / rate, rate, channels)
    audio = load_audio(encode_with_soundfile(samples, rate, subtype))
    assert (audio.sampling_rate, audio.samples.shape) == (rate, samples.shape)
    assert compute_snr_db(audio.samples, samples) > SNR_DB[subtype] - 10


@pytest.mark.parametrize("suffix", CODECS)
def test_compressed_files_keep_their_time_and_length(suffix, tmp_path):
    samples = make_tones(0.71, 48000, 2)
    audio = load_audio(encode_audio(tmp_path / f"Zoë's 会议 1:2.{suffix}", samples, 48000, CODECS[suffix]))
    assert (audio.sampling_rate, audio.samples.shape) == (48000, samples.shape)
    assert compute_snr_db(audio.samples, samples) > 15


def test_every_form_gives_the_same_samples(tmp_path):
    pcm = (make_tones(channels=2) * 2**15).astype(np.int16)
    content = encode_with_soundfile(pcm, subtype="PCM_16")
    (path := tmp_path / os.fsdecode(b"latin\xe9.mp3")).write_bytes(content)
    (used := io.BytesIO(content)).seek(0, os.SEEK_END)
    pipe = SimpleNamespace(read=io.BytesIO(content).read)
    decoder = SimpleNamespace(get_all_samples=lambda: SimpleNamespace(data=torch.tensor(pcm / 2**15), sample_rate=RATE))
    files = [path, str(path), content, bytearray(content), used, used, pipe, {"bytes": content, "path": "gone.wav"}]
    arrays = [pcm, pcm.tolist(), pcm.astype(np.int32) << 16, pcm.astype(">i2"), torch.from_numpy(pcm), decoder]
    mappings = [{"array": pcm / 2**15, "sampling_rate": RATE}, {"audio": {"path": str(path), "bytes": None}}]
    mappings.append({"bytes": b"", "path": str(path)})
    for source in files + arrays + mappings:
        assert np.array_equal(load_audio(source, sampling_rate=RATE).samples, pcm / 2**15)


def test_piped_and_concatenated_files_are_read(tmp_path):
    piped = bytearray(encode_with_soundfile(make_tones(), subtype="PCM_16"))
    piped[4:8] = piped[40:44] = b"\xff" * 4
    assert load_audio(piped).length == RATE // 2
    mono = encode_audio(tmp_path / "a.mp3", make_tones(1), RATE, "libmp3lame", write_xing="0").read_bytes()
    stereo = encode_audio(tmp_path / "b.mp3", make_tones(1, 44100, 2), 44100, "libmp3lame").read_bytes()
    assert 2 <= load_audio(mono + stereo + b"TAG" + bytes(125)).seconds < 2.3


def test_non_utf8_tag_is_ignored(tmp_path):
    content = encode_audio(tmp_path / "a.m4a", make_tones(1), RATE, "aac").read_bytes()
    assert b"SoundHandler" in content
    tagged = content.replace(b"SoundHandler", b"Ton f\xfcr Zo\xeb ")
    assert np.array_equal(load_audio(tagged).samples, load_audio(content).samples)


@pytest.fixture(scope="module")
def complete_files(tmp_path_factory):
    directory, samples = tmp_path_factory.mktemp("complete"), make_tones(4, 48000)
    files = [encode_audio(directory / f"a.{suffix}", samples, 48000, codec) for suffix, codec in CODECS.items()]
    files.append(encode_audio(directory / "fast.m4a", samples, 48000, "aac", movflags="faststart"))
    uncompressed = [encode_with_soundfile(samples, 48000, "PCM_16", format) for format in ("WAV", "AIFF", "RF64")]
    # A function, since Hypothesis would format the list itself as text.
    return lambda: [file.read_bytes() for file in files] + uncompressed


@given(st.floats(0, 0.8))
def test_truncated_file_is_rejected(complete_files, fraction):
    for content in complete_files():
        size = int(fraction * len(content))
        # A FLAC file that ends on a frame boundary is a valid stream copy.
        size += content.startswith(b"fLaC") and content.startswith(b"\xff\xf8", size)
        with pytest.raises(InputError, match=r"truncated|empty"):
            load_audio(content[:size])


@given(st.binary(max_size=300))
def test_arbitrary_bytes_are_rejected(content):
    with pytest.raises(InputError, match=r"^The mixture"):
        load_audio(content, "mixture")


@pytest.mark.parametrize(
    ("source", "rate", "cause"),
    [
        ("~nowhere.wav", None, "'~nowhere.wav' does not exist"),
        (".", None, "directory"),
        (__file__, None, "cannot be read as audio|has no sound"),
        (io.StringIO("RIFF"), None, "opened as text"),
        (encode_with_soundfile(np.zeros((1, 0))), None, "empty"),
        (encode_with_soundfile(np.float32([[0, np.nan]])), None, "NaN"),
        (encode_with_soundfile(np.zeros((33, 9))), None, "33 channels"),
        (encode_with_soundfile(np.zeros((1, 9)), 1000), None, "4000 to 384000 Hz"),
        (np.zeros(9), None, "no sampling rate"),
        (np.zeros(9), 44.1, "must be an integer"),
        (np.zeros(0), RATE, "empty"),
        ([0, np.inf], RATE, "infinite"),
        (np.zeros((900, 40)), RATE, r"shape \(900, 40\): 40 channels"),
        ([[0, 1], [0]], RATE, "numbers shaped"),
        ([2**20], RATE, "full scale is unknown"),
        ({"samples": [0]}, RATE, "dict without"),
    ],
    ids=lambda value: value if isinstance(value, str) and value != __file__ else "",
)
def test_invalid_audio_error_names_cause(source, rate, cause):
    with pytest.raises(InputError, match=cause):
        load_audio(source, "mixture", rate)


@pytest.mark.parametrize("channels", [1, 2, 6])
def test_soundfile_arrays_are_transposed(channels):
    samples = make_tones(channels=channels)
    array, rate = soundfile.read(io.BytesIO(encode_with_soundfile(samples)), always_2d=True)
    assert np.array_equal(load_audio(array, sampling_rate=rate).samples, samples)
    assert np.array_equal(to_waveform(array[:9], "It", channels), samples[:, :9])


@given(st.lists(st.tuples(st.floats(0, 15), st.floats(0, 6)), max_size=4))
def test_long_audio_is_cropped_as_if_it_were_in_memory(spans):
    samples = np.arange(28 * RATE, dtype=np.float32).reshape(2, -1)
    long, loaded = open_audio(encode_with_soundfile(samples), "mixture", max_buffered_samples=10), Audio(samples, RATE)
    assert isinstance(long, LongAudio)
    for actual, expected in ((long, loaded), (long.select_channel(1), loaded.select_channel(1))):
        for start, seconds in spans:
            assert np.array_equal(
                actual.crop(start, start + seconds).samples, expected.crop(start, start + seconds).samples
            )


def test_file_modified_while_reading_is_rejected(tmp_path):
    (path := tmp_path / "a.wav").write_bytes(encode_with_soundfile(make_tones(1)))
    long = open_audio(path, "mixture", max_buffered_samples=10)
    path.write_bytes(encode_with_soundfile(make_tones(0.5)))
    with pytest.raises(InputError, match="changed"):
        list(long.iter_blocks())
