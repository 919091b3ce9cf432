import contextlib
import resource
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from hf_tse import InputError
from hf_tse.media import writing
from hf_tse.media.audio import load_audio
from hf_tse.media.writing import FORMATS, AudioWriter, read_comment
from tests.media.fixtures import make_tones
from tests.tiny.voices import RATE, compute_snr_db


def write_audio(path, samples, rate=RATE, **options):
    with contextlib.closing(AudioWriter(path, rate, **options)) as writer:
        for block in np.array_split(samples, 3):
            writer.append(block)
        return writer.finish()


@contextlib.contextmanager
def limit_file_size(size):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("rate", [8000, 44100])
@pytest.mark.parametrize("suffix", FORMATS)
def test_a_file_has_the_rate_and_length_of_its_samples(suffix, rate, tmp_path):
    samples = make_tones(1.63, rate)[0]
    audio = load_audio(write_audio(tmp_path / f"голос 1.{suffix.upper()}", samples, rate))
    if FORMATS[suffix].codec == "libopus":
        audio = audio.resample(rate)
    assert (audio.sampling_rate, audio.length) == (rate, len(samples))
    assert compute_snr_db(audio.samples[0], samples) > (12 if FORMATS[suffix].is_lossy else 110)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3"])
def test_clipping_output_is_attenuated_with_warning(suffix, tmp_path, caplog):
    samples = make_tones()[0] * 10
    written = load_audio(write_audio(tmp_path / f"a.{suffix}", samples)).samples[0]
    assert 0.8 < abs(written).max() < 1
    assert np.corrcoef(written, samples)[0, 1] > 0.999
    assert "attenuated" in caplog.text


@pytest.mark.parametrize("suffix", FORMATS)
def test_near_full_scale_output_decodes_within_full_scale(suffix, tmp_path):
    samples = np.clip(make_tones(1)[0] * 30, -0.995, 0.995)
    peak = np.abs(load_audio(write_audio(tmp_path / f"a.{suffix}", samples)).samples).max()
    assert 0.9 < peak < 1 if FORMATS[suffix].is_lossy else peak == pytest.approx(0.995)


@pytest.mark.parametrize("suffix", FORMATS)
def test_very_short_loud_output_is_written(suffix, tmp_path):
    assert write_audio(tmp_path / f"a.{suffix}", np.full(100, 0.9, np.float32)).stat().st_size > 0


@pytest.mark.parametrize("suffix", FORMATS)
def test_comment_round_trip(suffix, tmp_path):
    comment, path = "hf_tse " + "0123456789abcdef" * 4, tmp_path / f"a.{suffix}"
    assert read_comment(path) is None
    expected = load_audio(write_audio(path, make_tones()[0]))
    assert read_comment(path) is None
    assert read_comment(write_audio(path, make_tones()[0], overwrite=True, comment=comment)) == comment
    assert np.array_equal(load_audio(path).samples, expected.samples)


@pytest.mark.parametrize("suffix", ["mp3", "ogg"])
def test_soundfile_receives_text_paths_on_windows(suffix, tmp_path, monkeypatch):
    def record_path(self, file, *arguments, open_file=soundfile.SoundFile._open):
        paths.append(file)
        return open_file(self, file, *arguments)

    paths = []
    monkeypatch.setattr("hf_tse.media.sources.sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(soundfile.SoundFile, "_open", record_path)
    (tmp_path / "José").mkdir()
    write_audio(tmp_path / "José" / f"a.{suffix}", make_tones()[0])
    assert paths and all(isinstance(path, str) and "José" in path for path in paths)


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "m4a", "ogg"])
def test_a_full_disk_keeps_the_old_file(suffix, tmp_path):
    (path := tmp_path / f"a.{suffix}").write_bytes(b"old")
    noise = np.random.default_rng(0).normal(0, 0.1, 2 * RATE).astype(np.float32)
    with pytest.raises(OSError, match="Cannot write"), limit_file_size(6000):
        write_audio(path, noise, overwrite=True)
    writer = AudioWriter(path, RATE, overwrite=True)
    writer.append(noise)
    with pytest.raises(OSError, match="Cannot write"), limit_file_size(6000):
        writer.finish()
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_an_interrupt_leaves_nothing(tmp_path, monkeypatch):
    def interrupted(*arguments, frames=writing._to_frames):
        yield next(frames(*arguments))
        raise KeyboardInterrupt

    monkeypatch.setattr(writing, "_to_frames", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_audio(tmp_path / "a.flac", make_tones(5)[0])
    assert not list(tmp_path.iterdir())


def test_a_file_that_appears_meanwhile_is_not_replaced(tmp_path):
    writer = AudioWriter(tmp_path / "a.wav", RATE)
    writer.append(make_tones()[0])
    (tmp_path / "a.wav").write_bytes(b"theirs")
    with pytest.raises(FileExistsError):
        writer.finish()
    assert (tmp_path / "a.wav").read_bytes() == b"theirs"


@pytest.mark.parametrize(
    ("name", "cause"), [("a.xyz", "must end in"), ("a.mp3", "no 96000 Hz"), ("b/a.wav", "directory")]
)
def test_invalid_output_is_rejected_before_writing(name, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        AudioWriter(tmp_path / name, 96000)
