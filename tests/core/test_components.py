import numpy as np
import pytest
import torch

import hf_tse
from hf_tse import InputError, TSEForExtraction
from hf_tse.data.collator import TSECollator
from tests import tiny
from tests.tiny.voices import compute_snr_db


def run_model(model, speaker=0):
    """The sample has every cue, so that models with different cues get the same mixture."""
    processor = hf_tse.TSEProcessor.from_config(model.config)
    sample = tiny.make_sample(tiny.CUES, 0.15, speaker)
    if "spatial" not in model.cues:
        sample["mixture"] = np.atleast_2d(sample["mixture"])[0]
    return model(**TSECollator(processor)([sample]))


def assert_same_weights(module, trained):
    weights = module.state_dict()
    assert trained.state_dict()
    assert all(torch.equal(weights[key], weight) for key, weight in trained.state_dict().items())


@pytest.mark.parametrize("feature", [name for name in tiny.CUE_OF_FEATURE if name != "speaker_embedding"])
def test_added_feature_preserves_output_until_trained(feature):
    trained = tiny.build_model("bsrnn", ["speaker_embedding"], output_gain=0.5)
    cue = tiny.CUE_OF_FEATURE[feature]
    model = trained.with_features([feature], {cue: tiny.CUES[cue].SETTINGS})
    assert_same_weights(model, trained)
    assert not model.training
    assert list(trained.config.feature_specs) == ["speaker_embedding"]
    output = run_model(model)
    assert compute_snr_db(output.audio_values.detach(), run_model(trained).audio_values.detach()) > 100
    output.loss.backward()
    (added,) = (injector for key, injector in model.injectors.items() if key not in trained.injectors)
    assert any(weight.grad.any() for weight in added.parameters())


@pytest.mark.parametrize("fusion", ["add", "concat", "film", "multiply"])
@pytest.mark.parametrize("feature", ["tf_map", "speaker_embedding"])
@torch.no_grad()
def test_new_fusion_is_identity_after_saving(feature, fusion, tmp_path):
    trained = tiny.build_model("conv_tasnet", ["fbank"])
    model = trained.with_features(feature, injections=[{"feature": feature, "site": "block.*", "fusion": fusion}])
    model.save_pretrained(tmp_path)
    assert (
        compute_snr_db(
            run_model(TSEForExtraction.from_pretrained(tmp_path)).audio_values, run_model(trained).audio_values
        )
        > 100
    )


def test_model_is_built_from_saved_components(tmp_path):
    first, second = tiny.build_model("nbc2", ["tf_map"]), tiny.build_model("bsrnn", ["speaker_embedding"], seed=1)
    first.separator.save_pretrained(tmp_path / "separator")
    second.cues["speaker"].save_pretrained(tmp_path / "speaker")
    model = TSEForExtraction.from_parts(tmp_path / "separator", tmp_path / "speaker", ["contextual", "usef"])
    assert_same_weights(model.separator, first.separator)
    assert_same_weights(model.cues["speaker"], second.cues["speaker"])
    assert not torch.equal(run_model(model, 0).audio_values, run_model(model, 1).audio_values)
    model.save_pretrained(tmp_path / "joined")
    assert str(tmp_path) not in (tmp_path / "joined" / "config.json").read_text()


def test_components_are_copied_from_full_models(tiny_model_directory):
    other = tiny.build_model("dpccn", ["tf_map"])
    model = TSEForExtraction.from_parts(other, [tiny_model_directory])
    assert list(model.config.feature_specs) == ["speaker_embedding", "tf_map"]
    assert_same_weights(model.cues, TSEForExtraction.from_pretrained(tiny_model_directory).cues)
    assert not set(model.parameters()) & set(other.parameters())


def test_credits_follow_transferred_weights():
    trained = tiny.build_model(
        "fullband", ["contextual"], credits=["Whole."], separator_config={"credits": ["Separator."]}
    )
    assert set(trained.with_features(["tf_map"]).config.all_credits) == {"Whole.", "Separator."}
    assert TSEForExtraction.from_parts(tiny.build_model("nbc2", ["usef"]), trained).config.all_credits == ["Whole."]


def test_pretrained_front_end_gets_temporal_blocks():
    front_end = tiny.build_model("fullband", ["viseme"], cue_configs={"visual": {"temporal_blocks": 0}}).cues["visual"]
    model = tiny.build_model("fullband", ["tf_map"]).with_features(["viseme"], cues=front_end)
    assert model.config.cues["visual"].temporal_blocks == 5
    assert_same_weights(model.cues["visual"], front_end)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"separator": "nbc2"}, "trained component is 'nbc2'.*'bsrnn'"),
        ({"separator_config": {"num_blocks": 1}}, "other settings.*blocks.1"),
        ({"separator_config": {"sampling_rate": 8000}}, "8000 Hz.*16000 Hz"),
        ({"cue_configs": {"speaker": {"backbone": "tdnn"}}}, "'speaker' has other settings"),
        ({"injections": [{"feature": "speaker_embedding", "fusion": "add"}]}, "'add'.*'multiply'"),
    ],
)
def test_incompatible_weights_are_rejected_without_changes(overrides, message):
    model, before = (tiny.build_model("bsrnn", ["speaker_embedding", "usef"]) for _ in range(2))
    trained = tiny.build_model(**{"separator": "bsrnn", "features": ["speaker_embedding"], "seed": 1} | overrides)
    with pytest.raises(InputError, match=message):
        model.load_parts(model=trained)
    assert_same_weights(model, before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.with_features(["usef"]), "'usef' already"),
        (lambda model: model.with_features(["tfmap"]), "Did you mean 'tf_map'"),
        (lambda model: model.with_features(["tf_map"], cues=model), "speaker encoder already"),
        (lambda model: model.with_features("tf_map", None, [{"feature": "tf_map", "site": "spectrum"}]), "first layer"),
        (lambda model: model.load_parts(model=model.separator), "must be a full model"),
        (lambda model: model.load_parts(speeker=model), "Did you mean 'speaker'"),
        (lambda model: model.load_parts(separator=torch.nn.Linear(1, 1)), "got a Linear"),
        (lambda model: model.from_parts(model.cues["speaker"], model), "'separator' has no such component"),
        (lambda model: model.from_parts(model, model.separator), "not a cue encoder"),
        (lambda model: model.from_parts(model, [model, model]), "two speaker encoders"),
    ],
)
def test_invalid_component_arguments_name_cause(call, message):
    with pytest.raises(InputError, match=message):
        call(tiny.build_model("bsrnn", ["usef"]))
