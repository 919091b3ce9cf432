import json

import pytest
import torch

import hf_tse
from hf_tse.training.model_building import adapt_weights, build_model
from hf_tse.training.recipe import Recipe, load_recipe
from tests import tiny
from tests.tiny.voices import compute_snr_db
from tests.training import runs


def test_new_features_do_not_change_the_output():
    trained, extended = (
        tiny.Case("fullband", ["tf_map"]),
        tiny.Case("fullband", ["tf_map", "speaker_embedding"], seed=1),
    )
    adapt_weights(extended.model, trained.model)
    assert compute_snr_db(extended.run(trained.sample()), trained.run(trained.sample())) > 100


def test_interpolated_layer_preserves_response_to_smooth_spectrum():
    trained = tiny.build_model("fullband", ["tf_map"], separator_config={"n_fft": 640})
    model = tiny.build_model("fullband", ["tf_map"], seed=1)
    trained.separator.embed[1].weight.data = torch.linspace(0, 1, 321) * torch.randn(32, 1)
    adapt_weights(model, trained)
    before, after = (
        variant.separator.embed[1](torch.linspace(1, 2, bins)) for variant, bins in ((trained, 321), (model, 257))
    )
    assert compute_snr_db(after.detach(), before.detach()) > 40


def test_causal_layer_preserves_response_to_constant_input():
    trained, causal = (
        tiny.build_model("fullband", ["tf_map"]),
        tiny.build_model("fullband", ["tf_map"], seed=1, causal=True),
    )
    adapt_weights(causal, trained)
    for name, frame in (("blocks.1", torch.randn(32)), ("detail.convolution", torch.randn(8, 4))):
        frames = frame.expand(1, 9, *frame.shape)
        before, after = (variant.separator.get_submodule(name)(frames, None)[0, 4] for variant in (trained, causal))
        assert torch.allclose(after, before, atol=1e-5)


def test_recipe_initializes_from_similar_model(tmp_path):
    trained = tiny.build_model("fullband", ["speaker_embedding", "tf_map"])
    trained.config.credits = ["Trained on tones."]
    trained.save_pretrained(tmp_path)
    section = runs.build_model_section()
    section["separator_config"] = section["separator_config"] | {"n_fft": 640, "num_blocks": 3}
    section["cue_configs"] = {"speaker": section["cue_configs"]["speaker"] | {"freeze_backbone": True}}
    model = build_model(Recipe(model=section, pretrained={"similar": str(tmp_path)}))
    assert torch.equal(model.separator.blocks[1].taps, trained.separator.blocks[1].taps)
    assert model.config.cues["speaker"].freeze_backbone
    assert model.config.credits == trained.config.credits

    with pytest.raises(hf_tse.InputError, match="same separator"):
        build_model(Recipe(model=runs.build_model_section(separator="bsrnn"), pretrained={"similar": str(tmp_path)}))
    with pytest.raises(hf_tse.InputError, match="not both"):
        build_model(Recipe(model=section, pretrained={"similar": str(tmp_path), "model": str(tmp_path)}))


def build_from_sources(tmp_path, section, **pretrained):
    (tmp_path / "r.yaml").write_text(json.dumps({"model": section, "pretrained": pretrained}, default=str))
    return build_model(load_recipe(tmp_path / "r.yaml"))


def test_pretrained_model_is_loaded_unchanged(tmp_path, tiny_model_directory, monkeypatch):
    monkeypatch.setattr("hf_tse.pretrained.MODELS_DIRECTORY", tiny_model_directory.parent)
    saved = hf_tse.TSEForExtraction.from_pretrained(tiny_model_directory)
    model = build_from_sources(tmp_path, None, model=tiny_model_directory.name)
    assert not runs.find_changed_weights(runs.get_weights(saved), runs.get_weights(model))
    model.save_pretrained(tmp_path / "again")
    assert (tmp_path / "again" / "config.json").read_text() == (tiny_model_directory / "config.json").read_text()

    extended = build_from_sources(tmp_path, {"features": ["cdf"], "losses": {"snr": 1}}, model=tiny_model_directory)
    assert set(extended.config.feature_specs) == {"speaker_embedding", "tf_map", "cdf"}
    assert extended.config.losses == {"snr": 1}
    assert not runs.find_changed_weights(runs.get_weights(saved.separator), runs.get_weights(extended.separator))


@pytest.mark.parametrize(
    ("changes", "component", "message"),
    [
        ({"separator_config": tiny.SEPARATORS["fullband"].SETTINGS | {"num_blocks": 3}}, "separator", "absent"),
        ({"separator_config": tiny.SEPARATORS["fullband"].SETTINGS | {"num_blocks": 1}}, "model", "absent"),
        ({"separator": "bsrnn", "separator_config": {}}, "separator", "fullband"),
        ({"cue_configs": {"speaker": {"backbone": "tdnn"}}}, "speaker", "other settings"),
        ({"features": ["tf_map"]}, "model", "does not use the pretrained model's speaker_embedding"),
        ({}, "visual", "no such component"),
        ({"features": ["usef"]}, "speaker", "no weights for any"),
    ],
)
def test_incompatible_source_raises(tmp_path, tiny_model_directory, changes, component, message):
    with pytest.raises(hf_tse.InputError, match=message):
        build_from_sources(
            tmp_path, json.loads(json.dumps(runs.build_model_section() | changes)), **{component: tiny_model_directory}
        )


def test_freezing_weights_missing_from_source_raises(tmp_path):
    tiny.build_model("fullband", ["usef"]).save_pretrained(tmp_path / "usef")
    section = runs.build_model_section(["usef", "speaker_embedding"])
    section["cue_configs"]["speaker"]["freeze_backbone"] = True
    with pytest.raises(hf_tse.InputError, match="would freeze untrained"):
        build_from_sources(tmp_path, section, speaker=tmp_path / "usef")


def test_source_with_missing_weights_raises(tmp_path):
    model = tiny.build_model("fullband", ["tf_map"])
    model.save_pretrained(tmp_path / "incomplete", state_dict=dict(list(model.state_dict().items())[1:]))
    with pytest.raises(hf_tse.InputError, match="incomplete"):
        build_from_sources(tmp_path, None, model=tmp_path / "incomplete")
    with pytest.raises(hf_tse.InputError, match="does not exist"):
        build_from_sources(tmp_path, None, model=tmp_path / "gone")
