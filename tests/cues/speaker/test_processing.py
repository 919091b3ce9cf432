import numpy as np
import pytest

from hf_tse import InputError, SpeakerConfig
from hf_tse.cues.speaker.processing import EnrollmentPreparer
from hf_tse.media.audio import Audio
from tests.tiny.voices import RATE


def prepare_enrollment(mixture=None, **arguments):
    mixture = None if mixture is None else Audio(mixture[None], RATE)
    return EnrollmentPreparer(SpeakerConfig())(arguments | {"sampling_rate": RATE}, mixture)["enrollment_values"]


def make_noise(seconds, rms=0.1):
    return np.random.default_rng(0).standard_normal(round(seconds * RATE), np.float32) * rms


def test_short_speech_clip_is_unchanged():
    clip = np.concatenate([make_noise(2, 1e-4), make_noise(13), make_noise(3, 0), make_noise(11.9, 0.02)])
    assert np.array_equal(prepare_enrollment(enrollment=clip), clip)


def test_clips_and_spans_are_concatenated():
    mixture, clip = make_noise(4), make_noise(1, 0.2)
    joined = prepare_enrollment(mixture, enrollment=[clip, clip], enrollment_span="0:01-0:02, 3-4")
    assert np.array_equal(joined, np.concatenate([clip, clip, mixture[RATE : 2 * RATE], mixture[3 * RATE :]]))


@pytest.mark.parametrize("pause", [8, 60])
def test_long_pauses_are_removed(pause):
    speech = prepare_enrollment(
        enrollment=np.concatenate([make_noise(pause, 1e-4), make_noise(2), make_noise(pause, 0), make_noise(3)])
    )
    assert len(speech) == 5 * RATE
    assert speech.reshape(20, -1).std(1).min() > 0.09


def test_long_clips_contribute_equally_to_thirty_seconds():
    speech = prepare_enrollment(enrollment=[make_noise(50, 0.3), make_noise(4, 0.1), make_noise(40, 0.01)])
    rms = speech.reshape(30, RATE).std(1).round(2)
    assert np.allclose(rms, [0.3] * 13 + [0.1] * 4 + [0.01] * 13, atol=0.011)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"enrollment": make_noise(0.1)}, "too short"),
        ({"enrollment": [make_noise(1), make_noise(1, 0) + 0.3]}, "silent"),
        ({"enrollment_span": (1, 1.1)}, "too short"),
        ({"enrollment_span": (2, 3)}, "from 2 to 3 s is silent"),
        ({"enrollment_span": (3, 9)}, "outside the recording, which lasts 4 s"),
    ],
)
def test_invalid_enrollment_is_rejected(arguments, cause):
    with pytest.raises(InputError, match=cause):
        prepare_enrollment(np.concatenate([make_noise(2), make_noise(2, 0)]), **arguments)
