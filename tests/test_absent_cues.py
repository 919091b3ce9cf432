"""An absent cue has no effect, and samples with any subsets of cues share a batch."""

import copy
from itertools import combinations

import numpy as np
import pytest
import torch

import hf_tse
from hf_tse.data.collator import TSECollator
from hf_tse.data.settings import DataSettings
from tests import tiny
from tests.tiny import Case
from tests.tiny.voices import compute_snr_db

SUBSETS = [subset for size in range(len(tiny.CUES)) for subset in combinations(tiny.CUES, size + 1)]


def make_rows(subsets):
    """Dataset rows: every column in every row, and None where a cue is missing."""
    empty = dict.fromkeys(tiny.make_sample(tiny.CUES))
    return [empty | tiny.make_sample(cues, (0.12, 0.16)[seed % 2], seed=seed) for seed, cues in enumerate(subsets)]


@pytest.fixture(scope="module", params=tiny.SEPARATORS)
def all_features_case(request):
    return Case(request.param, tiny.list_compatible_features(request.param))


@pytest.mark.parametrize("pair", list(tiny.iter_pairs()))
def test_absent_cue_is_not_encoded_and_has_no_effect(pair):
    separator, feature = pair
    cue = tiny.CUE_OF_FEATURE[feature]
    other = "multiply_emb" if cue == "speaker" else "tf_map"
    case = Case(separator, [*tiny.add_identifying_feature(feature), other])
    both, absent = case.sample(0.1), tiny.make_sample([tiny.CUE_OF_FEATURE[other]], 0.1, seed=1)
    encoded_rows = []
    case.model.cues[cue].register_forward_hook(
        lambda _, __, inputs, ___: encoded_rows.append(len(next(iter(inputs.values())))), with_kwargs=True
    )
    single = case.run(absent)[0]
    assert not encoded_rows

    injectors = [injector for injector in case.model.injectors.values() if injector.injection.feature != other]
    for parameter in torch.nn.ModuleList([case.model.cues[cue], *injectors]).parameters():
        torch.nn.init.constant_(parameter, torch.nan)
    with_cue, without_cue = case.run(both, absent)
    assert encoded_rows == [1]
    assert with_cue.isnan().all()
    assert compute_snr_db(without_cue, single) > 70


def test_all_cue_subsets_share_a_batch(all_features_case):
    case, rows = all_features_case, make_rows(SUBSETS)
    with torch.no_grad():
        collated = case.model(**TSECollator(case.processor)(rows)).audio_values
    results = case.pipeline()([row | {"target": None} for row in rows], batch_size=len(rows))
    for row, in_batch, in_pipeline in zip(rows, collated, results, strict=True):
        single = case.run(row)[0]
        assert compute_snr_db(in_batch[: len(single)], single) > 70
        assert compute_snr_db(in_pipeline["audio"], single) > 70


def test_activation_checkpointing_preserves_gradients_of_mixed_batch(all_features_case):
    inputs = all_features_case.processor(make_rows(SUBSETS[-5:]))
    gradients = []
    for checkpointing in (False, True):
        model = copy.deepcopy(all_features_case.model).train()
        if checkpointing:
            model.activation_checkpointing_enable()
            assert model.separator.is_activation_checkpointing
        torch.manual_seed(0)
        model(**inputs).loss.backward()
        assert all(
            weight.grad.any() for injector in model.injectors.values() for weight in injector.fusion.parameters()
        )
        gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]))
    assert compute_snr_db(*gradients) > 70


@pytest.mark.parametrize("absent", tiny.CUES)
def test_trainer_updates_only_present_cues(absent, tmp_path):
    model = tiny.build_model("bsrnn", list(tiny.CUE_OF_FEATURE))
    before = copy.deepcopy(model.injectors), copy.deepcopy(model.cues[absent])
    rows = make_rows([cues for cues in SUBSETS if absent not in cues])
    args = hf_tse.TSETrainingArguments(
        output_dir=str(tmp_path), max_steps=2, per_device_train_batch_size=len(rows), save_strategy="no", use_cpu=True
    )
    trainer = hf_tse.TSETrainer(model, args, rows, rows, data_settings=DataSettings(segment_seconds=0.16))
    assert np.isfinite(trainer.train().training_loss)
    assert np.isfinite(trainer.evaluate()["eval_loss"])

    def is_unchanged(module, earlier):
        return all(map(torch.equal, module.state_dict().values(), earlier.state_dict().values(), strict=True))

    assert is_unchanged(model.cues[absent], before[1])
    for key, injector in model.injectors.items():
        assert is_unchanged(injector, before[0][key]) == (tiny.CUE_OF_FEATURE[injector.injection.feature] == absent)


@pytest.mark.parametrize("feature", ["ipd", "delta_stft"])
def test_channel_features_apply_without_direction(feature):
    case = Case("bsrnn", ["tf_map", feature])
    sample = case.sample() | {"direction": None}
    reordered = sample | {"mixture": sample["mixture"][[0, 3, 2, 1]]}
    assert compute_snr_db(*case.run(sample, reordered)) < 60
    with pytest.raises(hf_tse.InputError, match="No cue says whom to extract"):
        case.run(sample | {"enrollment": None})


def test_sample_without_cue_is_rejected():
    case = Case("fullband", ["tf_map"])
    with pytest.raises(hf_tse.InputError, match="Give `enrollment`"):
        case.run(case.sample(), tiny.make_sample([]))
    inputs = case.processor([case.sample(), case.sample()])
    inputs["enrollment_lengths"][1] = 0
    with pytest.raises(hf_tse.InputError, match="sample 1 of the batch"):
        case.model(**inputs)


@pytest.mark.parametrize("cue", [name for name in tiny.CUES if name != "speaker"])
def test_unsupported_cue_is_rejected(cue):
    with pytest.raises(hf_tse.InputError, match="This model cannot use"):
        Case("fullband", ["tf_map"]).run(tiny.make_sample(["speaker", cue]))


def test_cue_at_spectrum_site_is_required():
    case = Case("nbc2", ["tf_map", "multiply_emb"], injections=[{"feature": "tf_map", "site": "spectrum"}])
    assert case.run(case.sample()).isfinite().all()
    with pytest.raises(hf_tse.InputError, match="needs the speaker cue for every sample"):
        case.run(case.sample(), tiny.make_sample(["spatial"]))
