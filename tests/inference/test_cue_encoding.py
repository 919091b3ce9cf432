import numpy as np
import pytest

from hf_tse.inference import cue_encoding
from tests import tiny
from tests.tiny.voices import compute_snr_db


def extract_with_segment_length(extract, samples, segment_steps, monkeypatch, **options):
    monkeypatch.setattr(cue_encoding, "_SEGMENT_STEPS", segment_steps)
    return [result["audio"] for result in extract(samples, window_seconds=0.6, **options)]


@pytest.mark.parametrize(("separator", "causal"), [("fullband", False), ("conv_tasnet", False), ("fullband", True)])
def test_segment_length_does_not_affect_result(separator, causal, monkeypatch):
    case = tiny.Case(separator, ["viseme"], causal=causal)
    extract, sample = case.pipeline(), case.sample(4.4 if causal else 2)
    sample["lips"][11:40] = 0
    samples = [sample | {"lips": sample["lips"][:6]}, sample]
    unsegmented = extract_with_segment_length(extract, samples, 1000, monkeypatch)
    for estimate, expected in zip(
        extract_with_segment_length(extract, samples, 7, monkeypatch, batch_size=2), unsegmented, strict=True
    ):
        assert compute_snr_db(estimate, expected) > 90


def test_segments_are_encoded_once_and_on_demand(monkeypatch):
    case, encoded, cached_lengths = tiny.Case("fullband", ["viseme"]), [], []
    sample, context = case.sample(3), case.model.config.visual_config.context_frames
    sample["lips"] = np.tile(sample["lips"], (100, 1, 1))
    case.model.cues.visual.register_forward_hook(lambda _, __, out: encoded.append(out["viseme"].values.shape[1]))
    case.model.injectors["viseme_at_bottleneck"].register_forward_pre_hook(
        lambda _, inputs: cached_lengths.append(inputs[1].values.shape[1])
    )
    extract_with_segment_length(case.pipeline(), [sample], 20, monkeypatch)
    assert encoded == [20 + context] + [20 + 2 * context] * 3
    assert max(cached_lengths) == 40


def test_stream_encodes_all_segments(monkeypatch):
    case = tiny.Case("fullband", ["viseme"], causal=True)
    sample = case.sample(1)
    monkeypatch.setattr(cue_encoding, "_SEGMENT_STEPS", 7)
    stream = case.pipeline().stream(lips=sample["lips"])
    assert compute_snr_db(np.concatenate([stream.push(sample["mixture"]), stream.flush()]), case.run(sample)[0]) > 90
