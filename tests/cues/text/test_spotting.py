import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_tse.cues.text.spotting import split_windows, spot_keywords


@given(st.floats(0, 100), st.floats(0.01, 4000), st.floats(1, 30))
def test_windows_cover_the_span_and_overlap_by_half(start, length, window):
    spans = split_windows(start, start + length, window)
    assert (spans[0][0], spans[-1][1]) == pytest.approx((start, start + length))
    assert all(end - first == pytest.approx(min(window, length)) for first, end in spans)
    assert all(0 < later[0] - earlier[0] <= window / 2 + 1e-6 for earlier, later in itertools.pairwise(spans))


def test_spotting_sums_over_every_alignment_and_ignores_padding():
    torch.manual_seed(0)
    evidence, frames, phonemes = torch.randn(1, 9, 5), 7, 3
    alignments = torch.tensor(list(itertools.combinations(range(frames), phonemes)))
    scores = evidence[0, alignments, torch.arange(phonemes)].sum(1)
    scores -= 0.5 * (alignments[:, -1] - alignments[:, 0] + 1 - phonemes)
    expected = torch.zeros(9).index_add(0, alignments.flatten(), scores.softmax(0).repeat_interleave(phonemes))

    match, weights = spot_keywords(evidence, torch.arange(9)[None] < frames, torch.arange(5)[None] < phonemes)
    assert match.item() == pytest.approx(scores.logsumexp(0).item(), abs=1e-4)
    assert torch.allclose(weights[0], expected / phonemes, atol=1e-5)


def test_more_phonemes_than_frames_stay_finite():
    evidence = torch.zeros(1, 2, 6, requires_grad=True)
    match, weights = spot_keywords(evidence, torch.tensor([[True, False]]), torch.ones(1, 6, dtype=torch.bool))
    (match + weights.square().sum()).backward()
    assert weights.tolist() == [[1, 0]]
    assert evidence.grad.isfinite().all()
