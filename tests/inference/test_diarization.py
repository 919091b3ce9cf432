import numpy as np
import pytest

from hf_tse.errors import InputError
from hf_tse.inference.diarization import diarize
from hf_tse.media.audio import Audio
from tests.inference.conversations import RATE, BandModel, create_conversation

EXPECTED_SPANS = {"speaker_1": [(0.5, 5), (10, 14)], "speaker_2": [(5.6, 10), (19.5, 24)], "speaker_3": [(14.8, 19)]}


@pytest.mark.parametrize(("rate", "channels", "gain"), [(16000, 1, 1), (48000, 2, 1), (8000, 1, 1e-4)])
def test_speakers_are_found_in_order_of_appearance(rate, channels, gain):
    samples = create_conversation()[0].resample(rate).samples.repeat(channels, 0) * gain
    increments = []
    spans_by_name = diarize(Audio(samples, rate), BandModel(), on_progress=increments.append).spans_by_name
    assert list(spans_by_name) == list(EXPECTED_SPANS)
    for name, spans in spans_by_name.items():
        np.testing.assert_allclose(spans, EXPECTED_SPANS[name], atol=0.15)
    assert min(increments) > 0
    assert sum(increments) == pytest.approx(25)


@pytest.mark.parametrize("num_speakers", [1, 2, 3])
def test_given_count_is_used(num_speakers):
    assert len(diarize(create_conversation()[0], BandModel(), num_speakers).spans_by_name) == num_speakers


@pytest.mark.parametrize("num_speakers", [0, -1, 1.5, True, "2"])
def test_invalid_count_raises(num_speakers):
    with pytest.raises(InputError, match="`num_speakers` must be a positive integer"):
        diarize(create_conversation()[0], BandModel(), num_speakers)


def test_monologue_has_one_speaker_and_is_embedded_once():
    model = BandModel()
    diarization = diarize(create_conversation([("a", 1, 12), ("a", 13, 24)])[0], model)
    assert list(diarization.spans_by_name) == ["speaker_1"]
    assert model.embedded_seconds == pytest.approx(22, abs=1.5)


@pytest.mark.parametrize("length", [1, 319, 5 * RATE])
def test_silence_has_no_speakers(length):
    assert diarize(Audio(np.zeros((1, length), np.float32), RATE), BandModel(), 2).spans_by_name == {}


def test_given_spans_are_clipped_and_need_no_embeddings():
    model, spans = BandModel(), {"Ann": [(5.6, 12), (19.5, 40)], "Bo": [(10, 14)], "late": [(30, 31)]}
    diarization = diarize(create_conversation()[0], model, spans_by_name=spans)
    assert diarization.spans_by_name == {"Ann": [(5.6, 12), (19.5, 25)], "Bo": [(10, 14)]}
    np.testing.assert_allclose(diarization.select_enrollment_spans("Ann"), [(5.6, 9.8), (19.5, 24)], atol=0.05)
    assert model.embedded_seconds == 0
    with pytest.raises(InputError, match="within the recording"):
        diarize(create_conversation()[0], model, spans_by_name={"late": [(30, 31)]})


def test_enrollment_spans_are_bounded():
    diarization = diarize(create_conversation([("a", 1, 30), ("b", 30, 35)], 37)[0], BandModel())
    spans = np.array(diarization.select_enrollment_spans("speaker_1"))
    assert 18 < np.diff(spans).sum() <= 20
    assert spans.max() < 30
