import datasets
import numpy as np
import pytest

from hf_tse import InputError
from hf_tse.data.samples import as_samples
from hf_tse.data.settings import DataSettings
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
    make_premixed_row,
    make_tone,
    make_white_noise,
    measure_pitch,
)

ALL_CUES = ["enrollment", "enrollment_span", "direction", "mic_positions", "video", "lips", "keywords"]


def create_samples(rows, cues=("enrollment",), **settings):
    settings = DataSettings(**{"segment_seconds": 0.8, "enrollment_seconds": 0.5} | settings)
    return as_samples(rows if isinstance(rows, datasets.Dataset) else make_dataset(rows), settings, RATE, 0, cues)


def iter_epochs(samples, count=12, index=0):
    for epoch in range(count):
        samples.set_epoch(epoch)
        yield samples[index]


def test_cropping_keeps_every_cue_aligned():
    track = [[0, 10, 0], [1, 20, 0], [1.5, 30, 0]]
    row = make_premixed_row(0, lips=make_indexed_lips(2), direction=track, **make_indexed_words(2))
    starts = set()
    for sample in iter_epochs(create_samples([row], ALL_CUES[2:], keyword_words=[2, 3])):
        start = find_offset(make_white_noise(2, 0), sample["target"])
        starts.add(start)
        assert np.array_equal(
            sample["mixture"], (make_white_noise(2, 0) + make_white_noise(2, 1000))[start : start + 20 * FRAME_LENGTH]
        )
        assert (sample["lips"][:, 0, 0] - 1).tolist() == [start / FRAME_LENGTH + frame for frame in range(20)]
        np.testing.assert_allclose(sample["direction"][:, 0], np.array([0, 1, 1.5]) - start / RATE)
        indices = [int(word[1:]) for word in sample["keywords"].split()]
        assert start <= indices[0] * WORD_LENGTH and (indices[-1] + 1) * WORD_LENGTH <= start + 20 * FRAME_LENGTH
    assert len(starts) > 3


def test_crop_contains_the_rows_keywords():
    for sample in iter_epochs(
        create_samples([make_premixed_row(0, keywords="W7, w8", **make_indexed_words(2))], ["keywords"])
    ):
        assert len(sample["target"]) == 0.8 * RATE and "w7 w8" in sample["text"]
    assert len(create_samples([make_premixed_row(0, keywords="w7 w8")], ["keywords"])[0]["target"]) == 2 * RATE


def test_crop_contains_target_speech_and_face():
    waveform, lips = make_white_noise(4, 0), make_indexed_lips(4).copy()
    waveform[RATE // 4 :], lips[:90] = 0, 0
    row = make_premixed_row(0, seconds=4, direction=0.0, lips=lips)
    assert all(
        sample["target"].any()
        for sample in iter_epochs(create_samples([row | {"target": encode_wav(waveform)}], ["direction"]))
    )
    assert all(sample["lips"].any() for sample in iter_epochs(create_samples([row], ["lips"])))


def test_empty_values_are_absent_cues():
    rows = [
        make_premixed_row(0, enrollment=encode_wav(make_tone(500, 1)), direction=float("nan"), keywords=" "),
        make_premixed_row(1, direction=0.0),
        make_premixed_row(2, lips=make_indexed_lips(2)),
    ]
    data = make_dataset(rows).cast_column("lips", datasets.Array3D((None, 8, 8), "uint8"))
    actual = [set(sample) & set(ALL_CUES) for sample in create_samples(data, ALL_CUES)]
    assert actual == [{"enrollment"}, {"direction"}, {"lips"}]
    with pytest.raises(InputError, match=r"Row 1 \(mixture_id 'm1'.*no cue"):
        create_samples(data)[1]


def test_validation_rows_are_uncropped_and_fixed():
    row = make_premixed_row(0, enrollment=encode_wav(make_white_noise(1.5, 5)), **make_indexed_words(2))
    samples = as_samples(make_dataset([row]), DataSettings(cue_dropout=1).for_validation(), cues=ALL_CUES)
    first, second = iter_epochs(samples, 2)
    assert are_samples_equal(first, second) and len(first["keywords"].split()) == 4
    assert np.array_equal(first["target"], make_white_noise(2, 0)) and np.array_equal(
        first["enrollment"], make_white_noise(1.5, 5)
    )


def test_model_without_direction_gets_the_reference_channel():
    row = make_premixed_row(
        0,
        enrollment=encode_wav(make_white_noise(1, 5)),
        direction=10.0,
        mixture=encode_wav([make_white_noise(2, 0), make_white_noise(2, 1)]),
    )
    sample = create_samples([row])[0]
    assert np.array_equal(sample["mixture"], sample["target"])
    assert create_samples([row], ["direction"])[0]["mixture"].shape == (2, 0.8 * RATE)


def test_enrollment_span_refers_to_the_uncropped_mixture():
    row = make_premixed_row(
        0, enrollment_span=[1.5, 2.0], mixture=encode_wav(np.r_[make_tone(300, 1.5), make_tone(900, 0.5)])
    )
    assert {measure_pitch(sample["enrollment"]) for sample in iter_epochs(create_samples([row]), 3)} == {900}


def test_other_rows_enroll_but_never_with_the_same_utterance():
    quieter_and_shorter = encode_wav(0.5 * make_tone(500, 1))
    targets = [
        encode_wav(make_tone(500, 2)),
        quieter_and_shorter,
        encode_wav(make_tone(600, 2)),
        encode_wav(make_tone(700, 2)),
        encode_wav(np.zeros(RATE)),
    ]
    rows = [make_premixed_row(index) | {"target": target, "mixture": target} for index, target in enumerate(targets)]
    assert {measure_pitch(sample["enrollment"]) for sample in iter_epochs(create_samples(rows))} == {600, 700}
    with_enrollment = [row | {"enrollment": encode_wav(make_tone(900, 1))} for row in rows]
    assert {measure_pitch(sample["enrollment"]) for sample in iter_epochs(create_samples(with_enrollment))} == {900}
    assert {
        measure_pitch(sample["enrollment"])
        for sample in iter_epochs(create_samples(with_enrollment, redraw_cues=["enrollment"]))
    } == {600, 700}


@pytest.mark.parametrize(
    ("key", "choice", "expected"),
    [
        ("speaker", "random", {500, 600, 700}),
        ("speaker", "fixed", {500}),
        ("mixture", "random", {600, 700, 800}),
        ("both", "random", {600, 700}),
        (None, "fixed", {600}),
    ],
)
def test_repositories(key, choice, expected):
    listed = [("m0", "7", make_white_noise(2, 0) / 2), ("m1", "7", make_tone(500, 1)), ("m0", "7", make_tone(600, 1))]
    listed += [("m0", "7", make_tone(700, 1)), ("m0", "8", make_tone(800, 1))]
    data = make_dataset(
        [
            {"mixture_id": mixture, "speaker_id": speaker_id, "audio": encode_wav(clip)}
            for mixture, speaker_id, clip in listed
        ]
    )
    samples = create_samples(
        [make_premixed_row(0, speaker=7)], cue_repositories=[{"data": data, "key": key, "choice": choice}]
    )
    assert {measure_pitch(sample["enrollment"]) for sample in iter_epochs(samples, 20)} == expected


def test_a_repository_serves_any_cue():
    data = make_dataset([{"mixture_id": "m0", "direction": 40.0, "color": "red"}])
    sample = create_samples([make_premixed_row(0)], ["direction", "color"], cue_repositories=[{"data": data}])[0]
    assert (sample["direction"].tolist(), sample["color"]) == ([40, 0], "red")


def test_dropout_by_name():
    row = make_premixed_row(0, enrollment=encode_wav(make_tone(500, 1)), direction=0.0)
    samples = create_samples([row], ALL_CUES, cue_dropout={"enrollment": 1, "direction": 0.9})
    assert all("direction" in sample and "enrollment" not in sample for sample in iter_epochs(samples))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"target": encode_wav(make_white_noise(1, 0))}, "unequal.*32000.*16000"),
        ({"mixture": b"not audio"}, "cannot be read"),
        ({"target": None}, "target is missing"),
        ({"target": encode_wav(np.full(2 * RATE, np.nan))}, "NaN"),
        ({"enrollment": make_premixed_row(1)["target"]}, "target's own audio"),
        ({"enrollment": encode_wav(np.zeros(RATE))}, "silent"),
    ],
)
def test_invalid_row_error_names_id_and_cause(change, cause):
    rows = [make_premixed_row(index, enrollment=encode_wav(make_tone(500, 1))) for index in range(2)]
    with pytest.raises(InputError, match=f"Row 1 .*'m1'.*{cause}"):
        create_samples([rows[0], rows[1] | change])[1]


def test_speaker_without_enrollment_is_rejected_at_construction():
    with pytest.raises(InputError, match=r"(?s)enroll from.*'m2', speaker_id 'b'"):
        create_samples([make_premixed_row(0), make_premixed_row(1), make_premixed_row(2, speaker="b")])


def test_truncated_source_loses_its_unaligned_text():
    row = {
        "source_1": encode_wav(make_white_noise(1, 0)),
        "gain_1": 0.5,
        "source_2": encode_wav(make_white_noise(2, 1)),
        "text_1": "a b",
        "text_2": "c d",
    }
    row |= {f"enrollment_{source_index}": encode_wav(make_tone(500 * source_index, 1)) for source_index in (1, 2)}
    first, second = create_samples([row], ["enrollment", "keywords"], fixed=True)
    assert np.array_equal(second["mixture"], make_white_noise(1, 0) / 2 + make_white_noise(2, 1)[:RATE])
    assert (
        np.array_equal(second["target"], make_white_noise(2, 1)[:RATE]) and measure_pitch(second["enrollment"]) == 1000
    )
    assert first["keywords"] == "a b" and "keywords" not in second


@pytest.mark.parametrize("cues", [["enrollment"], ["enrollment", "direction"]])
@pytest.mark.parametrize("side", [0, 1])
def test_stereo_target_uses_the_mixtures_downmix(cues, side):
    mixture, target = np.array([make_white_noise(2, 0), make_white_noise(2, 1)]), np.zeros((2, 2 * RATE))
    target[side] = mixture[side]
    row = {
        "mixture": encode_wav(mixture),
        "target": encode_wav(target),
        "enrollment": encode_wav(make_white_noise(1, 2)),
    }
    np.testing.assert_allclose(create_samples([row], cues, fixed=True)[0]["target"], mixture[side] / 2)
