import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from hf_tse import InputError
from hf_tse.media.audio import Audio
from tests import tiny
from tests.tiny.voices import RATE, compute_snr_db

CAUSAL = [name for name, module in tiny.SEPARATORS.items() if module.CAN_BE_CAUSAL]


def split_sample(sample):
    return sample["mixture"], {name: value for name, value in sample.items() if name not in ("mixture", "target")}


def run_stream(stream, mixture, boundaries):
    return np.concatenate([*map(stream.push, np.split(mixture, sorted(boundaries), -1)), stream.flush()])


def assert_streams(case):
    sample = case.sample(0.25)
    (mixture, cues), offline = split_sample(sample), case.run(sample)[0].numpy()
    stream = case.pipeline().stream(**cues)
    boundaries = [0, 1, 255, 256, 257, 700, 1023, 1023, 1151, 1279, 1280, 1500, 2900, 3071, 3999]
    outputs = [stream.push(block) for block in np.split(mixture, boundaries, -1)]
    lags = np.array([*boundaries, len(offline)]) - np.cumsum([len(output) for output in outputs])
    assert lags.max() / RATE <= stream.latency <= min(case.model.config.latency, 0.04)
    assert compute_snr_db(np.concatenate([*outputs, stream.flush()]), offline) > 80


@pytest.mark.parametrize("pair", list(tiny.iter_pairs(causal=True)))
def test_stream_equals_offline_result(pair):
    separator, feature = pair
    case = tiny.Case(separator, tiny.add_identifying_feature(feature), causal=True)
    if feature != "keywords":
        assert_streams(case)
        return
    with pytest.raises(InputError, match="whole recording"):
        case.pipeline().stream(keywords="hello")


@pytest.mark.parametrize("separator", ["bsrnn", "conv_tasnet"])
def test_cue_with_lookahead_streams(separator):
    assert_streams(tiny.Case(separator, ["usef"], causal=True, cue_configs={"speaker": {"usef_looks_ahead": True}}))


@pytest.mark.parametrize("hop", [256, 160])
def test_frame_revision_adds_no_latency(hop):
    revising = {"hop_length": hop, "window_shape": "sine", "revises_frames": True}
    assert_streams(tiny.Case("fullband", ["tf_map"], causal=True, separator_config=revising))


@pytest.fixture(scope="module", params=[*((name, 128) for name in CAUSAL), ("bsrnn", 160), ("fullband", 256)], ids=str)
def streaming_setup(request):
    separator, hop = request.param
    case = tiny.Case(separator, ["tf_map"], causal=True, separator_config={"hop_length": hop})
    extract, (mixture, cues) = case.pipeline(), split_sample(case.sample())
    return extract, mixture, extract.enroll(**cues)


@settings(max_examples=15, phases=[Phase.generate])
@given(st.integers(1, 1500), st.lists(st.integers(0, 1500), max_size=3), st.sampled_from([RATE, RATE, 8000, 44100]))
def test_any_block_boundaries_at_any_sampling_rate(streaming_setup, length, boundaries, rate):
    extract, mixture, voice = streaming_setup
    offline = extract(mixture[:length], enrollment=voice, sampling_rate=rate)["audio"]
    result = run_stream(extract.stream(enrollment=voice, sampling_rate=rate), mixture[:length], boundaries)
    assert result.shape == offline.shape
    assert np.allclose(result, offline, atol=1e-4 * abs(offline).max() + 1e-7)


@pytest.fixture(scope="module")
def case():
    return tiny.Case("fullband", ["contextual", "viseme"], causal=True)


def test_latency_includes_resampling(case):
    mixture, cues = split_sample(case.sample(0.6))
    stream = case.pipeline().stream(lips=cues["lips"], sampling_rate=48000)
    blocks = Audio(mixture[None], RATE).resample(48000).samples.reshape(-1, 240)
    lag = np.cumsum([len(block) - len(stream.push(block)) for block in blocks]).max() / 48000
    assert stream.latency / 2 < lag <= stream.latency


@pytest.mark.parametrize("gains", [(1, 0.5), (1, -1), (0, 1)])
def test_stereo_downmix_equals_offline(case, gains):
    mixture, cues = split_sample(case.sample())
    extract, stereo = case.pipeline(), np.outer(gains, mixture)
    assert compute_snr_db(run_stream(extract.stream(**cues), stereo, [1, 900]), extract(stereo, **cues)["audio"]) > 80


def test_reset_clears_state_and_invalid_block_keeps_it(case):
    mixture, cues = split_sample(case.sample())
    stream = case.pipeline().stream(**cues)
    expected = run_stream(stream, mixture, [2000])
    stream.push(mixture[::-1])
    stream.reset()
    first = stream.push(mixture[:2000])
    for invalid_block in (np.full(9, np.nan), np.zeros((2, 9))):
        with pytest.raises(InputError, match=r"NaN|2 channels"):
            stream.push(invalid_block)
    assert np.array_equal(np.concatenate([first, run_stream(stream, mixture[2000:], [])]), expected)
    assert len(stream.flush()) == 0


def test_update_changes_target_and_caches_attention_keys(case):
    (mixture, first), (_, second) = (split_sample(case.sample(2.5, speaker) | {"lips": None}) for speaker in (0, 1))
    extract, calls = case.pipeline(), []
    stream = extract.stream(**first)
    hook = case.model.injectors["contextual_at_bottleneck"].alignment.key.register_forward_hook(
        lambda *_: calls.append(1)
    )
    before = np.concatenate([stream.push(block) for block in np.split(mixture[:4000], 4)])
    with pytest.raises(InputError, match="No cue"):
        stream.update(enrollment=None)
    stream.update(enrollment=second["enrollment"])
    after = run_stream(stream, mixture[4000:], [1000, 2000])
    hook.remove()
    assert len(calls) == 2
    assert compute_snr_db(before, extract(mixture, **first)["audio"][: len(before)]) > 80
    assert compute_snr_db(after[-8000:], extract(mixture, **second)["audio"][-8000:]) > 80


@pytest.mark.parametrize("ahead", [False, True])
def test_incremental_lips_equal_full_video(case, ahead):
    mixture, cues = split_sample(case.sample(1.2))
    lips = cues.pop("lips")
    lips[:2] = lips[12:16] = 0
    stream, outputs, buffer = case.pipeline().stream(**cues), [], np.empty_like(lips[:2])
    for frames, block in zip(np.split(lips, 15), np.split(mixture, 15), strict=True):
        buffer[:] = frames
        stream.update(lips=buffer)
        outputs.append(stream.push([] if ahead else block))
    outputs.append(stream.push(mixture if ahead else []))
    offline = case.run(cues | {"mixture": mixture, "lips": lips})[0]
    assert compute_snr_db(np.concatenate([*outputs, stream.flush()]), offline) > 100


@pytest.mark.parametrize("separator", CAUSAL)
def test_state_size_is_constant(separator):
    case = tiny.Case(separator, ["tf_map"], causal=True)
    mixture, cues = split_sample(case.sample())
    stream, sizes = case.pipeline().stream(**cues), []
    for _ in range(6):
        stream.push(mixture[:4096])
        tensors = torch.utils._pytree.tree_leaves(list(stream._chunker._cache.values()))
        sizes.append(sum(tensor.untyped_storage().nbytes() for tensor in tensors) + stream._chunker._buffer[0].size)
    assert sizes[2] == sizes[-1]


def test_running_gain_is_independent_of_block_boundaries():
    case = tiny.Case("bsrnn", ["tf_map"], causal=True, output_gain=None)
    extract, (mixture, cues) = case.pipeline(), split_sample(case.sample(1))
    single_block, several_blocks = (
        run_stream(extract.stream(**cues), mixture, boundaries) for boundaries in ([], [100, 3000, 3001, 9000])
    )
    assert compute_snr_db(single_block, several_blocks) > 80
    assert compute_snr_db(single_block[-10:], extract(mixture, **cues)["audio"][-10:]) > 30


def test_non_causal_model_is_rejected():
    case = tiny.Case("fullband", ["tf_map"])
    with pytest.raises(InputError, match="'fullband' is not causal"):
        case.pipeline().stream(**split_sample(case.sample())[1])


@pytest.mark.parametrize("rate", [RATE, 44100])
def test_stream_with_dc_offset_equals_offline_result(streaming_setup, rate):
    extract, mixture, voice = streaming_setup
    offline = extract(mixture + 0.5, enrollment=voice, sampling_rate=rate)["audio"]
    stream = extract.stream(enrollment=voice, sampling_rate=rate)
    assert compute_snr_db(run_stream(stream, mixture + 0.5, [1, 10, 300, 2000]), offline) > 80


def test_blocks_may_be_shaped_samples_by_channels(case):
    mixture, cues = split_sample(case.sample())
    stream, stereo = case.pipeline().stream(**cues), np.outer((1, 0.5), mixture)
    result = np.concatenate([*map(stream.push, np.split(stereo.T, [len(mixture) - 5])), stream.flush()])
    assert compute_snr_db(result, run_stream(stream, stereo, [])) > 80
