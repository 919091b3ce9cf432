"""Given one mixture with two cues, a tiny model learns to return the two speakers. Only the cue tells them apart."""

import pytest
import torch

import hf_tse
from hf_tse.evaluation.metrics import compute_si_sdr_improvement
from tests import tiny

MAX_STEPS = 300
# Ignoring the cue, no output gains more than about 0 dB on both speakers.
MIN_IMPROVEMENT_DB = 10


def train_and_score(separator, features, swap=False):
    """Return the lower of the two SI-SDR improvements."""
    torch.manual_seed(0)
    model = hf_tse.TSEForExtraction(tiny.build_config(separator, features)).train()
    second = {"swap": True} if swap else {"speaker": 1}
    samples = [tiny.make_sample(model.config.cue_names, 0.16, **overrides) for overrides in ({}, second)]
    inputs = hf_tse.TSEProcessor.from_config(model.config)(samples)
    mixture, other_mixture = (torch.atleast_2d(values)[0] for values in inputs["input_values"])
    assert torch.allclose(mixture, other_mixture, atol=1e-6)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, fused=True)
    for _ in range(MAX_STEPS):
        output = model(**inputs)
        pairs = zip(output.audio_values.detach(), inputs["labels"], strict=True)
        score = min(compute_si_sdr_improvement(estimate, target, mixture) for estimate, target in pairs)
        if score > MIN_IMPROVEMENT_DB:
            break
        optimizer.zero_grad()
        output.loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
    return score


@pytest.mark.parametrize("separator", tiny.SEPARATORS)
def test_separator_learns(separator):
    assert train_and_score(separator, ["speaker_embedding"]) > MIN_IMPROVEMENT_DB


@pytest.mark.parametrize("feature", tiny.CUE_OF_FEATURE)
def test_feature_learns(feature):
    if tiny.add_identifying_feature(feature) == [feature]:
        assert train_and_score("bsrnn", [feature]) > MIN_IMPROVEMENT_DB
    else:
        # It describes only the scene: with equal cues, it must reveal that the speakers have swapped positions.
        assert train_and_score("bsrnn", [feature, "speaker_embedding"], swap=True) > MIN_IMPROVEMENT_DB
