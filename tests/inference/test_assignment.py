import numpy as np
import pytest
from scipy.signal import butter, sosfilt

from hf_tse.inference.assignment import assign_enrollment, assign_speaker, match_bandwidth
from hf_tse.inference.diarization import diarize
from hf_tse.media.audio import Audio
from tests.inference.conversations import RATE, BandModel, create_conversation, create_voice

ENROLLMENT = create_voice("a", 4)


def apply_in_chunks(assignment, mixture, estimate, seconds=5, **options):
    outputs, samples = [], mixture.samples[0]
    for start in range(0, len(samples), seconds * RATE):
        chunk = slice(start, start + seconds * RATE)
        is_needed = assignment.needs_separator(start / RATE, start / RATE + seconds)
        outputs.append(
            assignment.apply(samples[chunk], estimate[chunk] if is_needed else None, start / RATE, **options)
        )
    return np.concatenate(outputs)


def crop(samples, start, end):
    return samples[..., round(start * RATE) : round(end * RATE)].ravel()


@pytest.mark.parametrize("separator_gain", [0, 0.5, 1])
@pytest.mark.parametrize("cue", ["enrollment", "span", "speaker"])
def test_turns_are_kept_or_silenced_although_the_separator_fails(cue, separator_gain):
    mixture, _ = create_conversation()
    diarization = diarize(mixture, BandModel())
    if cue == "speaker":
        assignment = assign_speaker(diarization, "speaker_2")
    else:
        assignment = assign_enrollment(diarization, ENROLLMENT, [(20, 23)] if cue == "span" else [])
    output = apply_in_chunks(assignment, mixture, separator_gain * mixture.samples[0])
    for start, end in [(5.5, 9.6), (19.4, 25)]:
        np.testing.assert_array_equal(crop(output, start, end), crop(mixture.samples, start, end))
    assert not crop(output, 0, 5.1).any()
    assert not crop(output, 10.4, 19.1).any()
    np.testing.assert_allclose(assignment.target_spans, [(5.6, 10), (19.5, 24)], atol=0.2)
    assert assignment.enrollment_spans
    assert all(5.5 < start < end < 10 or start > 19.4 for start, end in assignment.enrollment_spans)


@pytest.mark.parametrize("separator_gain", [0, 0.5, 1])
@pytest.mark.parametrize("seconds", [4, 25])
def test_single_speaker_is_kept_only_if_it_is_the_target(seconds, separator_gain):
    mixture, _ = create_conversation([("a", 0.5, seconds)], seconds)
    diarization, estimate = diarize(mixture, BandModel()), separator_gain * mixture.samples[0]
    output = apply_in_chunks(assign_enrollment(diarization, ENROLLMENT), mixture, estimate)
    np.testing.assert_array_equal(output, mixture.samples[0])
    assignment = assign_enrollment(diarization, create_voice("c", 4))
    assert not apply_in_chunks(assignment, mixture, estimate).any()
    assert assignment.target_spans == []


@pytest.mark.parametrize("separated_name", ["a", "b"])
@pytest.mark.parametrize("seconds", [5, 25])
def test_full_overlap_gives_the_separator_output_that_has_the_target(seconds, separated_name):
    mixture, sources = create_conversation([("a", 0, seconds), ("b", 0, seconds)], seconds)
    assignment = assign_enrollment(diarize(mixture, BandModel()), ENROLLMENT)
    assert assignment.enrollment_spans == []
    np.testing.assert_allclose(apply_in_chunks(assignment, mixture, sources[separated_name]), sources["a"], atol=1e-3)


def test_overlap_after_an_enrollment_span_uses_the_separator():
    mixture, sources = create_conversation([("a", 0.5, 15), ("b", 5, 15)], 16)
    assignment = assign_enrollment(diarize(mixture, BandModel()), ENROLLMENT, [(1, 4)])
    output = apply_in_chunks(assignment, mixture, 7 * sources["a"], fits_gain=True)
    np.testing.assert_allclose(crop(output, 5.5, 14.5), crop(sources["a"], 5.5, 14.5), atol=2e-3)


def test_bundled_encoder_never_bypasses_the_separator_in_a_conversation():
    (mixture, _), model = create_conversation(), BandModel()
    model.name = "voice"
    assignment = assign_enrollment(diarize(mixture, model), ENROLLMENT, [(20, 23)])
    output = apply_in_chunks(assignment, mixture, mixture.samples[0] / 2)
    np.testing.assert_array_equal(crop(output, 5.5, 9.6), crop(mixture.samples, 5.5, 9.6) / 2)
    assert not crop(output, 0, 5.1).any()
    assert assignment.enrollment_spans == []


def test_separator_is_skipped_after_confirmations():
    mixture, sources = create_conversation([("a", 0.5, 45), ("b", 48, 100)], 100)
    assignment = assign_speaker(diarize(mixture, BandModel()), "speaker_1")
    assert assignment.needs_separator(0, 5)
    apply_in_chunks(assignment, mixture, sources["a"])
    assert not assignment.needs_separator(35, 40)
    assert not assignment.needs_separator(90, 95)


@pytest.mark.parametrize("cue", ["enrollment", "span", "speaker"])
def test_given_spans_use_the_separator_in_overlap_with_fades(cue):
    mixture, _ = create_conversation([("b", 1, 4), ("a", 3, 8)], 10)
    diarization = diarize(mixture, BandModel(), spans_by_name={"b": [(1, 4)], "a": [(3, 8)]})
    if cue == "speaker":
        assignment = assign_speaker(diarization, "a")
    else:
        assignment = assign_enrollment(diarization, ENROLLMENT, [(5, 7)] if cue == "span" else [])
    gains = assignment.apply(np.ones(10 * RATE, np.float32), np.full(10 * RATE, 0.5, np.float32), 0)
    np.testing.assert_array_equal(gains[[round(time * RATE) for time in (2, 3.5, 6, 9)]], [0, 0.5, 1, 0])
    assert np.abs(np.diff(gains)).max() < 1 / (0.05 * RATE)
    assert not assignment.needs_separator(5, 10)


def test_silent_recording_has_no_target():
    mixture = Audio(np.zeros((1, RATE), np.float32), RATE)
    assignment = assign_enrollment(diarize(mixture, BandModel()), ENROLLMENT)
    assert not apply_in_chunks(assignment, mixture, mixture.samples[0]).any()
    assert assignment.target_spans == []


def test_enrollment_is_limited_to_the_bandwidth_of_the_recording():
    wideband, enrollment = np.random.default_rng(0).normal(0, 0.05, (2, 4 * RATE)).astype(np.float32)
    assert match_bandwidth(enrollment, diarize(Audio(wideband[None], RATE), BandModel())) is enrollment
    telephone = sosfilt(butter(12, [300, 3400], "band", fs=RATE, output="sos"), wideband).astype(np.float32)
    matched = match_bandwidth(enrollment, diarize(Audio(telephone[None], RATE), BandModel()))
    before, after = (np.abs(np.fft.rfft(signal * np.hanning(len(signal)))) ** 2 for signal in (enrollment, matched))
    frequencies = np.fft.rfftfreq(len(enrollment), 1 / RATE)
    for low, high, min_gain, max_gain in [(50, 150, 0, 0.02), (500, 3000, 0.98, 1.02), (4500, 8000, 0, 1e-3)]:
        band = (frequencies > low) & (frequencies < high)
        assert min_gain <= after[band].sum() / before[band].sum() <= max_gain
