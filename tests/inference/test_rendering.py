import numpy as np
import pytest
import soundfile
import torch
import transformers

from hf_tse import InputError
from hf_tse.inference.rendering import Renderer
from hf_tse.media.audio import Audio, load_audio
from hf_tse.media.writing import FORMATS
from tests import tiny
from tests.tiny.voices import RATE, compute_snr_db

ENROLLMENT = {"array": tiny.make_sample(["speaker"])["enrollment"], "sampling_rate": RATE}


@pytest.fixture(scope="module")
def extract():
    return tiny.Case("fullband", ["tf_map"]).pipeline()


def make_noise(channels, length, seed=0):
    return np.random.default_rng(seed).standard_normal((channels, length), np.float32) / 20


def select_band(samples, rate, low, high):
    frequencies = np.fft.rfftfreq(samples.shape[-1], 1 / rate)
    return np.fft.irfft(np.fft.rfft(samples) * ((low <= frequencies) & (frequencies < high)), samples.shape[-1])


def render(mixture, target, block_length=5000, keep_channels=True):
    """Render with a perfect estimate of `target`."""
    signals = np.concatenate([audio.to_mono(mixture).resample(RATE).samples for audio in (mixture, target)])
    blocks = (signals[:, start : start + block_length] for start in range(0, signals.shape[1], block_length))
    renderer = Renderer(mixture, mixture.downmix_weights, RATE, mixture.sampling_rate, keep_channels)
    return np.concatenate(list(renderer.render(blocks)), 1)


@pytest.mark.parametrize("length", [100, 768, 20_001])
@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (11025, 2), (16000, 2), (44100, 1), (48000, 6)])
def test_estimate_equal_to_input_gives_original_samples(rate, channels, length):
    mixture = Audio(make_noise(channels, length), rate)
    assert compute_snr_db(render(mixture, mixture), mixture.samples) > 80
    assert not render(mixture, Audio(mixture.samples * 0, rate)).any()


def test_result_does_not_depend_on_block_length():
    target = make_noise(2, 30_000)
    mixture, target = Audio(target + make_noise(2, 30_000, 1), 44100), Audio(target, 44100)
    assert compute_snr_db(render(mixture, target, 97), render(mixture, target, 10**6)) > 80


def test_high_band_and_each_channel_follow_the_target():
    rate, times = 48000, np.arange(96000) / 48000
    target, other = make_noise(2, len(times)) * (times % 1 < 0.5), make_noise(2, len(times), 1) * (times % 1 > 0.55)
    output = render(Audio(target + other, rate), Audio(target, rate))
    for channel in range(2):
        assert compute_snr_db(output[channel], target[channel]) > 25
        assert compute_snr_db(*(select_band(signal[channel], rate, 8500, 24000) for signal in (output, target))) > 25


def test_model_band_of_the_downmix_is_the_estimate():
    target = make_noise(2, 48000)
    output = render(Audio(target + make_noise(2, 48000, 1), 48000), Audio(target, 48000))
    assert compute_snr_db(*(select_band(signal.mean(0), 48000, 50, 7000) for signal in (output, target))) > 40


@pytest.mark.parametrize("gains", [(1, 1), (1, 0), (1, -1), (1, 0.3)])
def test_channel_gains_and_polarity_are_kept(gains):
    target, other = np.outer(gains, make_noise(1, RATE)), np.outer(gains, make_noise(1, RATE, 1))
    mixture = Audio((target + other).astype(np.float32), RATE)
    assert compute_snr_db(render(mixture, Audio(target.astype(np.float32), RATE)), target) > 60


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("rate", "channels"), [(16000, 1), (8000, 1), (44100, 2)])
def test_results_with_and_without_remove_sum_to_the_input(rate, channels, causal):
    extract = tiny.Case("fullband", ["tf_map"], causal=causal, output_gain=None).pipeline()
    mixture = make_noise(channels, rate + 3) + 0.2
    arguments = {"sampling_rate": rate, "enrollment": ENROLLMENT, "window_seconds": 0.6, "assign": False}
    for keep_channels, expected in ((True, mixture), (None, mixture.mean(0))):
        kept, removed = (
            extract(mixture, remove=remove, keep_channels=keep_channels, **arguments)["audio"]
            for remove in (False, True)
        )
        assert kept.shape == removed.shape == expected.shape
        assert compute_snr_db(kept + removed, expected) > 100
        assert abs(kept.mean()) < 0.02 < kept.std() / mixture.std()


@pytest.mark.parametrize("length", [1, 2, 5])
def test_shortest_recordings_keep_their_shape(extract, length):
    for rate in (8000, 44100):
        result = extract(Audio(make_noise(2, length), rate), enrollment=ENROLLMENT, keep_channels=True, assign=True)
        assert result["audio"].shape == (2, length) and np.isfinite(result["audio"]).all()


@pytest.mark.parametrize("output_rate", [8000, 16000, 96000])
def test_output_sampling_rate(extract, output_rate, tmp_path):
    mixture = Audio(make_noise(1, 30_001), 44100)
    expected = load_audio(extract(mixture, enrollment=ENROLLMENT)).resample(output_rate)
    result = extract(mixture, enrollment=ENROLLMENT, output_sampling_rate=output_rate)
    path = extract.to_file(mixture, tmp_path / "out.wav", enrollment=ENROLLMENT, output_sampling_rate=output_rate)
    for audio in map(load_audio, (result, path)):
        assert (audio.sampling_rate, audio.length) == (output_rate, expected.length)
        assert compute_snr_db(*(select_band(item.samples, output_rate, 50, 3500) for item in (audio, expected))) > 40


@pytest.mark.parametrize("suffix", FORMATS)
def test_file_keeps_its_channels_in_order(extract, suffix, tmp_path):
    for channels in (2, 6):
        gains = np.linspace(1, 0.2, channels, dtype=np.float32)[:, None]
        mixture = Audio(gains * select_band(make_noise(1, 48000), 48000, 100, 3000).astype(np.float32), 48000)
        written = load_audio(extract.to_file(mixture, tmp_path / f"{channels}.{suffix}", enrollment=ENROLLMENT)).samples
        if channels > FORMATS[suffix].max_channels:
            assert len(written) == 1
            with pytest.raises(InputError, match="at most 2 channels"):
                extract.to_file(mixture, tmp_path / f"all.{suffix}", enrollment=ENROLLMENT, keep_channels=True)
        else:
            assert written.std(1) / written[0].std() == pytest.approx(gains[:, 0], abs=0.03)


def test_mono_outputs(extract, tmp_path):
    stereo, cues = Audio(make_noise(2, RATE), RATE), {"enrollment": ENROLLMENT}
    path = extract.to_file(stereo, tmp_path / "mono.wav", keep_channels=False, **cues)
    assert np.array_equal(soundfile.read(path, dtype="float32")[0], extract(stereo, **cues)["audio"])
    assert soundfile.info(extract.to_file(stereo, tmp_path / "channel.wav", channel=1, **cues)).channels == 1
    case = tiny.Case("fullband", ["cdf"])
    assert soundfile.info(case.pipeline().to_file(case.sample(), tmp_path / "array.wav")).channels == 1
    assert case.pipeline()(case.sample(), keep_channels=True)["audio"].shape == case.sample()["mixture"].shape


@pytest.mark.parametrize(("rate", "keep_channels"), [(16000, False), (44100, True)])
def test_speech_recognition_pipeline_accepts_a_result(extract, rate, keep_channels, tmp_path):
    (tmp_path / "vocab.json").write_text('{"<pad>": 0, "<unk>": 1, "|": 2, "a": 3, "b": 4}')
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1}
    recognize = transformers.AutomaticSpeechRecognitionPipeline(
        transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(vocab_size=5, conv_dim=[8] * 7, **sizes)).eval(),
        feature_extractor=transformers.Wav2Vec2FeatureExtractor(),
        tokenizer=transformers.Wav2Vec2CTCTokenizer(str(tmp_path / "vocab.json")),
    )
    result = extract(Audio(make_noise(2, rate), rate), enrollment=ENROLLMENT, keep_channels=keep_channels)
    keys, expected = list(result), recognize({"raw": result["audio"], "sampling_rate": rate})["text"]
    assert recognize(result)["text"] == expected != ""
    assert [item["text"] for item in recognize([result, result], batch_size=2)] == [expected] * 2
    assert (list(result), result["sampling_rate"]) == (keys, rate)
