import numpy as np
import pytest
import soundfile
import torch
from huggingface_hub.errors import StrictDataclassError
from hypothesis import given
from hypothesis import strategies as st

from hf_tse import InputError
from hf_tse.data.dynamic_mixing import sample_onsets
from hf_tse.data.samples import as_samples
from hf_tse.data.settings import DataSettings
from hf_tse.data.speaker_pool import SpeakerClassDataset
from tests.data.fixtures import (
    FRAME_LENGTH,
    RATE,
    WORD_LENGTH,
    are_samples_equal,
    encode_wav,
    find_offset,
    make_dataset,
    make_indexed_lips,
    make_indexed_words,
    make_tone,
    make_tone_rows,
    make_white_noise,
    measure_pitch,
    measure_rms_db,
)

DIRECTION = ["direction", "mic_positions"]


def create_samples(rows=None, cues=None, seed=0, **settings):
    settings = {"segment_seconds": 0.5, "enrollment_seconds": 0.5, "samples_per_epoch": 20} | settings
    return as_samples(make_dataset(rows or make_tone_rows()), DataSettings(**settings), RATE, seed, cues)


def detect_speakers(samples):
    spectrum = np.abs(np.fft.rfft(samples, RATE))
    return {speaker for speaker in range(4) if spectrum[500 * speaker + 480 : 500 * speaker + 620].max() > 10}


@pytest.fixture(scope="module")
def noise_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("noise")
    soundfile.write(directory / "hum.wav", make_tone(6000, 0.3), RATE)
    return str(directory)


def test_sample_depends_only_on_seed_epoch_and_index(noise_directory):
    settings = {
        "noise_data": noise_directory,
        "speeds": [0.9, 1.1],
        "overlap_ratio": [0, 1],
        "room": {"rt60_seconds": [0.1, 0.1]},
        "samples_per_epoch": 8,
    } | {f"{name}_probability": 0.4 for name in ("noise", "reverb", "colour", "telephone", "absent", "alone", "solo")}
    samples = create_samples(**settings)
    forwards, other = list(samples), create_samples(**settings)
    assert all(are_samples_equal(forwards[index], other[index]) for index in reversed(range(8)))
    assert not are_samples_equal(forwards[0], create_samples(seed=1, **settings)[0])
    samples.set_epoch(1)
    assert not np.array_equal(forwards[7]["mixture"], samples[7]["mixture"])
    samples.set_epoch(0)
    assert are_samples_equal(forwards[7], samples[7])


def test_persistent_workers_see_the_new_epoch():
    samples = create_samples(samples_per_epoch=2)
    loader = torch.utils.data.DataLoader(samples, batch_size=None, num_workers=1, persistent_workers=True)
    for epoch in range(2):
        samples.set_epoch(epoch)
        assert np.array_equal(next(iter(loader))["mixture"], samples[0]["mixture"])


def test_both_sources_are_targets_at_their_rms():
    samples = create_samples(level_db=[-20, -20], interferer_db=[-6, -6])
    first, second = samples[0], samples[1]
    np.testing.assert_allclose(first["target"] + second["target"], first["mixture"], atol=1e-6)
    assert (measure_rms_db(first["target"]), measure_rms_db(second["target"])) == pytest.approx((-20, -26), abs=0.01)


def test_without_both_targets_mixtures_are_unique_and_targets_alternate():
    samples = list(create_samples(level_db=[-20, -20], interferer_db=[-6, -6], both_targets=False))
    assert len({sample["mixture_id"] for sample in samples}) == len(samples)
    assert len({sample["mixture"].tobytes() for sample in samples}) == len(samples)
    assert [measure_rms_db(sample["target"]) for sample in samples[:4]] == pytest.approx([-20, -26, -20, -26], abs=0.01)


def test_enrollment_is_another_utterance_despite_duplicate_rows():
    for sample in create_samples(make_tone_rows(clips=2) * 2):
        assert detect_speakers(sample["enrollment"]) == detect_speakers(sample["target"]) == {int(sample["speaker_id"])}
        assert measure_pitch(sample["enrollment"]) != measure_pitch(sample["target"])


def test_single_utterance_enrolls_from_its_other_half():
    rows = [
        {"audio": encode_wav(np.r_[make_tone(hz, 2), make_tone(hz + 50, 2)]), "speaker_id": str(hz)}
        for hz in (500, 1000)
    ]
    assert all(
        abs(measure_pitch(sample["enrollment"]) - measure_pitch(sample["target"])) == 50
        for sample in create_samples(rows)
    )


def test_speaker_without_enrollment_is_reported_and_only_interferes():
    rows = [*make_tone_rows(speakers=1), {"audio": encode_wav(make_tone(1000, 1)), "speaker_id": "brief"}]
    with pytest.warns(UserWarning, match="enroll from.*'brief'"):
        samples = create_samples(rows)
    assert all(sample["speaker_id"] == "0" and detect_speakers(sample["mixture"]) == {0, 1} for sample in samples)
    with pytest.raises(InputError, match=r"enroll from.*'0', '1'"):
        create_samples(make_tone_rows(speakers=2, clips=1))


def test_a_missing_file_is_reported_with_its_row():
    rows = [{"audio": f"/nowhere/{index}.wav", "speaker_id": "ab"[index % 2]} for index in range(4)]
    with pytest.raises(InputError, match=r"Row \d \(speaker_id '.'\).*nowhere.*does not exist"):
        create_samples(rows)[0]


def test_corpus_weights_and_same_corpus_interferers():
    rows = [row | {"corpus": "ab"[int(row["speaker_id"]) // 2]} for row in make_tone_rows()]
    samples = create_samples(rows, corpus_weights={"b": 9}, same_corpus_probability=1, samples_per_epoch=100)
    actual = [detect_speakers(samples[index]["mixture"]) for index in range(0, 100, 2)]
    assert 40 <= actual.count({2, 3}) == 50 - actual.count({0, 1}) < 50
    with pytest.raises(InputError, match="Unknown corpus 'c'"):
        create_samples(rows, corpus_weights={"c": 2})


def test_speaker_count():
    assert all(len(detect_speakers(sample["mixture"])) == 3 for sample in create_samples(talkers=3))
    assert all(
        len(detect_speakers(sample["mixture"])) == 4 for sample in create_samples(talkers=3, third_talker_probability=1)
    )
    with pytest.raises(InputError, match="`talkers`=5"):
        create_samples(talkers=5)


@pytest.mark.parametrize("ratio", [0, 0.3, 0.8])
def test_overlap_ratio(ratio):
    samples = create_samples(
        [row | {"audio": encode_wav(make_white_noise(1, n))} for n, row in enumerate(make_tone_rows())],
        overlap_ratio=[ratio] * 2,
    )
    first, second = (samples[index]["target"] != 0 for index in (0, 1))
    assert len(first) == RATE // 2
    assert (first & second).sum() / first.sum() == pytest.approx(ratio, abs=0.002)
    assert (first | second).mean() > 0.999


@given(st.lists(st.integers(1, 500), min_size=1, max_size=4), st.floats(0, 1), st.integers(1, 600), st.integers(0, 99))
def test_onsets_keep_sources_inside_the_mixture(lengths, ratio, min_length, seed):
    starts, total = sample_onsets(lengths, ratio, min_length, np.random.default_rng(seed))
    assert total >= min_length
    assert all(0 <= start <= total - length for start, length in zip(starts, lengths, strict=True))


def test_target_absent_and_target_only_samples():
    for sample in create_samples(absent_probability=1):
        assert not sample["target"].any()
        assert len(detect_speakers(sample["mixture"])) == 2
        assert detect_speakers(sample["enrollment"]).isdisjoint(detect_speakers(sample["mixture"]))
    assert all(np.array_equal(sample["mixture"], sample["target"]) for sample in create_samples(alone_probability=1))
    solo = create_samples(solo_probability=1)
    assert np.array_equal(solo[0]["mixture"], solo[0]["target"]) and not solo[1]["target"].any()


def test_noise_and_speed(noise_directory):
    noise = {
        "noise_data": noise_directory,
        "noise_probability": 1,
        "snr_db": [10, 10],
        "enrollment_noise_probability": 0,
    }
    sample = create_samples(make_tone_rows(clips=2), speeds=[1.2], alone_probability=1, **noise)[0]
    residual = sample["mixture"] - sample["target"]
    assert (measure_pitch(residual), measure_rms_db(sample["target"]) - measure_rms_db(residual)) == pytest.approx(
        (6000, 10), abs=0.01
    )
    base = 500 * (int(sample["speaker_id"]) + 1)
    assert {measure_pitch(sample["target"]), measure_pitch(sample["enrollment"])} == {
        round(base * 1.2),
        round((base + 50) * 1.2),
    }
    assert np.abs(np.fft.rfft(sample["enrollment"], RATE))[6000] < 0.1


def test_mixture_and_enrollment_reverb_are_independent():
    click = np.zeros(RATE // 2, np.float32)
    click[100] = 1
    rows = [row | {"audio": encode_wav(click * (1 + n))} for n, row in enumerate(make_tone_rows())]
    for name, setting in (("target", "reverb_probability"), ("enrollment", "enrollment_reverb_probability")):
        sample = create_samples(rows, **{setting: 1})[0]
        assert sample["mixture"].ndim == 1
        assert [key for key in ("target", "enrollment") if sample[key][500:].any()] == [name]


def test_the_direction_is_that_of_the_target():
    rows = [row | {"audio": encode_wav(make_white_noise(1, n))} for n, row in enumerate(make_tone_rows())]
    room = {"mic_positions": [[-0.2, 0, 0], [0.2, 0, 0]], "distance_metres": [1.5, 3]}
    for sample in create_samples(
        rows, DIRECTION, room=room, reverb_probability=0, alone_probability=1, samples_per_epoch=4
    ):
        assert "enrollment" not in sample
        assert np.array_equal(sample["mixture"][0], sample["target"])
        lead = 0.4 * np.cos(np.radians(sample["direction"])).prod() / 343 * RATE
        assert find_offset(*sample["mixture"]) == pytest.approx(lead, abs=1)


def make_noise_rows(values):
    return [
        {"audio": encode_wav(make_white_noise(2, speaker)), "speaker_id": str(speaker), **values}
        for speaker in range(3)
    ]


def test_unaligned_keywords_disable_cropping():
    for sample in create_samples(make_noise_rows(make_indexed_words(2, aligned=False)), ["keywords"]):
        assert len(sample["target"]) == 2 * RATE
        assert 2 <= len(sample["keywords"].split()) <= 6 and sample["keywords"] in sample["text"]
        assert sample["text"] == make_indexed_words(2)["text"]


def test_keywords_and_lips_stay_aligned():
    rows = make_noise_rows(make_indexed_words(2) | {"lips": make_indexed_lips(2)})
    for sample in create_samples(rows, ["keywords", "video", "lips"], segment_seconds=1.2, overlap_ratio=[0, 1]):
        assert len(sample["target"]) <= 1.2 * RATE + 2 * FRAME_LENGTH
        offset = find_offset(make_white_noise(2, int(sample["speaker_id"])), sample["target"])
        actual = np.flatnonzero(sample["target"])[[0, -1]] + offset
        inside = [
            f"w{n}" for n in range(10) if actual[0] <= n * WORD_LENGTH + 80 and (n + 1) * WORD_LENGTH <= actual[1] + 81
        ]
        assert sample["text"].split() == inside and sample["keywords"] in sample["text"]
        visible = np.flatnonzero(sample["lips"][:, 0, 0])
        assert np.array_equal(sample["lips"][visible, 0, 0] - 1, visible + offset / FRAME_LENGTH)
        assert len(visible) == np.ceil((actual[1] - actual[0] + 1) / FRAME_LENGTH)


def test_lips_follow_the_speed():
    lips = create_samples(make_noise_rows({"lips": make_indexed_lips(2)}), ["lips"], speeds=[2], segment_seconds=0.4)[
        0
    ]["lips"]
    assert np.diff(lips[:, 0, 0].astype(int)).tolist() == [2] * 9


def test_dropout_leaves_a_cue_and_the_array():
    room = {"rt60_seconds": [0, 0], "mic_positions": [[0, 0, 0], [0.1, 0, 0]]}
    samples = list(create_samples(cues=["enrollment", *DIRECTION], cue_dropout=0.6, room=room, samples_per_epoch=30))
    assert {("enrollment" in sample, "direction" in sample) for sample in samples} == {(1, 1), (1, 0), (0, 1)}
    assert all(len(sample["mixture"]) == len(sample["mic_positions"]) == 2 for sample in samples)


def test_speaker_classes():
    clips = SpeakerClassDataset(
        make_dataset(make_tone_rows(clips=1)), DataSettings(enrollment_seconds=0.5, speeds=[1, 1.1])
    )
    assert clips.num_classes == 8
    for clip in clips:
        speaker, speed = divmod(clip["labels"], 2)
        assert measure_pitch(clip["enrollment_values"]) == round(500 * (speaker + 1) * (1, 1.1)[speed])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cue_dropout": {"enrolment": 0.3}}, "Did you mean 'enrollment'"),
        ({"room": {"rt60": [0, 1]}}, "rt60"),
        ({"overlap_ratio": [0, 100]}, "between 0 and 1"),
        ({"speeds": []}, "positive"),
        ({"cue_repositories": [{"data": "x", "key": "speakers"}]}, "Did you mean 'speaker'"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises((InputError, StrictDataclassError), match=message):
        create_samples(**settings)


def test_very_short_clip_is_replaced():
    short_clips = [{"audio": encode_wav(make_tone(3000, 0.2)), "speaker_id": str(speaker)} for speaker in range(4)] * 3
    for sample in create_samples(make_tone_rows() + short_clips):
        for name in ("mixture", "enrollment"):
            assert np.abs(np.fft.rfft(sample[name], RATE))[3000] < 5
    only_short_clips = create_samples(make_tone_rows(seconds=0.2))[0]
    assert detect_speakers(only_short_clips["enrollment"]) == {int(only_short_clips["speaker_id"])}
