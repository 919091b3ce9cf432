"""Invariants of every separator with every feature. A component is included through its module in `tests/tiny`."""

import contextlib

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoProcessor

import hf_tse
from tests import tiny
from tests.tiny import Case
from tests.tiny.voices import RATE, compute_snr_db


@pytest.fixture(scope="module", params=list(tiny.iter_pairs()))
def case(request):
    separator, feature = request.param
    return Case(separator, tiny.add_identifying_feature(feature))


@pytest.fixture(scope="module", params=list(tiny.iter_pairs(causal=True)))
def causal_case(request):
    separator, feature = request.param
    return Case(separator, tiny.add_identifying_feature(feature), causal=True)


def test_every_registered_component_has_tiny_settings():
    for registry, covered in ((hf_tse.SEPARATORS, tiny.SEPARATORS), (hf_tse.CUES, tiny.CUES)):
        assert {name for name, component in registry.items() if component.__module__.startswith("hf_tse.")} == set(
            covered
        )


def test_output_depends_on_cue_and_is_deterministic(case):
    random_state = torch.get_rng_state()
    first, again, other = (case.run(case.sample(0.15, speaker=speaker)) for speaker in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_output_is_independent_of_batch(case):
    samples = [case.sample(seconds, seed=seed) for seed, seconds in enumerate((0.2, 0.13, 0.2))]
    for sample, batched in zip(samples, case.run(*samples), strict=True):
        single = case.run(sample)[0]
        assert compute_snr_db(batched[: len(single)], single) > 70
        assert not batched[len(single) :].any()


@pytest.mark.parametrize(
    ("separator", "feature"),
    [*((name, "all") for name in tiny.SEPARATORS), *(("bsrnn", name) for name in tiny.CUE_OF_FEATURE)],
)
def test_save_and_load_preserves_output(separator, feature, tmp_path):
    """Injections have independent weights, so one model with all features covers a separator's pairs."""
    features = tiny.list_compatible_features(separator) if feature == "all" else tiny.add_identifying_feature(feature)
    case = Case(separator, features)
    case.model.save_pretrained(tmp_path)
    sample = case.sample(0.1)
    inputs = AutoProcessor.from_pretrained(tmp_path)([sample])
    with torch.no_grad():
        assert compute_snr_db(AutoModel.from_pretrained(tmp_path)(**inputs).audio_values, case.run(sample)) > 100


@pytest.mark.parametrize("mixed_precision", [False, True])
def test_output_and_gradients_are_finite(case, mixed_precision):
    sample = case.sample(0.1)
    signals = [np.clip(sample["mixture"] * gain, -1, 1) for gain in (0, 1e-7, 1e3)]
    inputs = case.processor([sample | {"mixture": audio, "target": np.atleast_2d(audio)[0] / 2} for audio in signals])
    case.model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16) if mixed_precision else contextlib.nullcontext():
        output = case.model(**inputs)
    output.loss.backward()
    assert output.audio_values.isfinite().all()
    assert output.loss.isfinite()
    assert all(weight.grad.isfinite().all() for weight in case.model.parameters() if weight.grad is not None)


def test_causal_output_is_independent_of_future(causal_case):
    sample, change = causal_case.sample(0.3), 3000
    changed = sample["mixture"].copy()
    changed[..., change:] = 0.5
    before, after = causal_case.run(sample)[0], causal_case.run(sample | {"mixture": changed})[0]
    unaffected = change - round(causal_case.model.config.latency * RATE)
    assert unaffected > 1500
    assert compute_snr_db(after[:unaffected], before[:unaffected]) > 100
    assert compute_snr_db(after[change:], before[change:]) < 40


@pytest.mark.parametrize("filter_length", [16, 256])
@pytest.mark.parametrize("feature", ["speaker_embedding", "tf_map", "usef"])
def test_time_domain_latency_holds_at_every_offset(feature, filter_length):
    """Maps add the latency of an STFT window too, even where its stride equals the STFT's hop."""
    case = Case("conv_tasnet", [feature], causal=True, separator_config={"filter_length": filter_length})
    sample, changes = case.sample(0.1), range(1000, 1128, 9)
    altered = [np.concatenate([sample["mixture"][:change], sample["mixture"][change:] + 0.5]) for change in changes]
    before, *outputs = case.run(sample, *(sample | {"mixture": mixture} for mixture in altered))
    first_differences = [((after - before).abs() > 1e-6).nonzero()[0].item() for after in outputs]
    lookahead, stated = max(np.subtract(changes, first_differences)), round(case.model.config.latency * RATE)
    assert stated / 2 < lookahead <= stated


def test_pipeline_matches_model(case):
    sample = case.sample(0.13)
    result = case.pipeline()({name: value for name, value in sample.items() if name != "target"})
    assert compute_snr_db(result["audio"], case.run(sample)[0]) > 70


@pytest.mark.parametrize("separator", tiny.SEPARATORS)
def test_output_scales_with_mixture(separator):
    case = Case(separator, ["speaker_embedding"])
    sample = case.sample()
    loud, quiet, silent = case.run(*(sample | {"mixture": sample["mixture"] * gain} for gain in (4, 0.25, 0)))
    assert compute_snr_db(quiet * 16, loud) > 30
    assert not silent.any()


@pytest.mark.parametrize("separator", tiny.SEPARATORS)
@pytest.mark.parametrize(("rate", "length"), [(16000, 1), (16000, 2047), (8000, 1501), (44100, 7001)])
def test_pipeline_preserves_rate_and_length(separator, rate, length):
    case = Case(separator, ["tf_map"])
    extract = case.pipeline()
    mixture = {"array": np.random.default_rng(0).normal(0, 0.1, length), "sampling_rate": rate}
    result = extract(mixture, enrollment=case.sample()["enrollment"], sampling_rate=RATE)
    assert (result["audio"].shape, result["audio"].dtype, result["sampling_rate"]) == ((length,), np.float32, rate)


@pytest.mark.parametrize("separator", tiny.SEPARATORS)
def test_components_can_be_saved_separately(separator, tmp_path):
    case = Case(separator, [hf_tse.CUES[cue].config_class.feature_names[0] for cue in tiny.CUES])
    expected = case.run(case.sample())
    for name, owner in [("separator", case.model), *((name, case.model.cues) for name in case.model.cues)]:
        getattr(owner, name).save_pretrained(tmp_path / name)
        setattr(owner, name, AutoModel.from_pretrained(tmp_path / name))
    assert compute_snr_db(case.run(case.sample()), expected) > 100
