import json
import re

import datasets
import numpy as np
import pytest

import hf_tse
from hf_tse.training.recipe import Recipe, load_recipe
from hf_tse.training.run import build_trainer, run_recipe
from tests import tiny
from tests.training import runs

# fine_tune.yaml has no `model` section to shrink, and is tested with the bundled model.
RECIPE_PATHS = sorted(
    set(runs.RECIPES.rglob("*.yaml")) - {*runs.RECIPES.glob("base/*"), runs.RECIPES / "fine_tune.yaml"}
)
CUE_OF_TASK = {"speaker": "speaker", "keywords": "text"}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """Prepared data with every cue."""
    directory = tmp_path_factory.mktemp("rows")
    samples = [sample | {"text": "hello there purple moon"} for sample in runs.make_samples(4, tiny.CUES, seconds=0.32)]
    data = runs.build_dataset([sample | {"keywords": "hello there"} for sample in samples], directory / "audio")
    datasets.DatasetDict(train=data, validation=data.select([0])).save_to_disk(directory / "data")
    return directory / "data"


@pytest.fixture(scope="module")
def transcribed_speech(tmp_path_factory):
    directory = tiny.write_speech_directory(tmp_path_factory.mktemp("speech"))
    header, *lines = (directory / "metadata.csv").read_text().splitlines()
    (directory / "metadata.csv").write_text("\n".join([f"{header},text", *(f"{line},a purple moon" for line in lines)]))
    return directory


def shrink_recipe(recipe):
    """Replace the recipe's sizes with tiny ones, and keep its other settings."""
    if recipe.task == "extraction":
        sizes = runs.build_model_section(recipe.model["features"], recipe.model["separator"])
        causal = recipe.model.get("separator_config", {}).get("causal", False)
        recipe.model["separator_config"] = sizes["separator_config"] | {"causal": causal}
        cue_configs = recipe.model.get("cue_configs", {})
        recipe.model["cue_configs"] = {
            cue: cue_configs.get(cue, {}) | size for cue, size in sizes["cue_configs"].items()
        }
    else:
        recipe.model |= tiny.CUES[CUE_OF_TASK[recipe.task]].SETTINGS
    recipe.data |= {"segment_seconds": 0.32, "enrollment_seconds": 0.32}
    recipe.training |= runs.QUIET | {"max_steps": 2, "per_device_train_batch_size": 2, "dataloader_num_workers": 0}
    recipe.training |= {"logging_steps": 1}
    return recipe


@pytest.mark.parametrize("path", RECIPE_PATHS, ids=lambda path: str(path.relative_to(runs.RECIPES)))
def test_every_recipe_is_valid_and_trains(path, rows, transcribed_speech, tmp_path):
    recipe = load_recipe(path, {"output_dir": str(tmp_path)})
    if recipe.task == "extraction":
        hf_tse.TSEConfig.compose(**recipe.model)
    else:
        hf_tse.CUES[CUE_OF_TASK[recipe.task]].config_class.from_fields(**recipe.model)
    is_prepared = path.parent != runs.RECIPES
    recipe.train_data = str(rows if is_prepared else transcribed_speech)
    if recipe.data.get("noise_data"):
        recipe.data["noise_data"] = str(transcribed_speech)
    recipe.pretrained = {}

    trainer = run_recipe(shrink_recipe(recipe))
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert len(steps) == 2
    assert all(np.isfinite(step["loss"]) and 0 < step["grad_norm"] < np.inf for step in steps)
    assert any("eval_si_sdri" in entry for entry in trainer.state.log_history) == is_prepared
    assert runs.get_weights(tmp_path).keys() == trainer.model.state_dict().keys()


def test_every_separator_and_feature_has_a_recipe():
    models = [recipe.model for recipe in map(load_recipe, RECIPE_PATHS) if recipe.task == "extraction"]
    assert {model["separator"] for model in models} >= set(tiny.SEPARATORS)
    assert {feature for model in models for feature in model["features"]} >= set(tiny.CUE_OF_FEATURE)


def test_extends_merges_sections_and_replaces_lists_and_losses(tmp_path):
    parent = runs.RECIPES / "paper" / "causal_usef_contextual.yaml"
    (path := tmp_path / "mine.yaml").write_text(
        f"extends: {json.dumps(str(parent))}\ndata:\nmodel:\n  features: [contextual]\n  losses: {{snr: 1}}\n"
        "training:\n  final_learning_rate:\n  max_steps: 1e3\n"
    )
    recipe = load_recipe(path, {"run_name": "2024 #1", "output_dir": "007", "model.separator_config.num_blocks": "2"})
    assert recipe.model["features"] == ["contextual"] and recipe.model["losses"] == {"snr": 1}
    assert recipe.model["separator_config"] == {"causal": True, "num_blocks": 2}
    assert recipe.data["segment_seconds"] == 3 and "final_learning_rate" not in recipe.training
    assert (recipe.training["run_name"], recipe.training["output_dir"]) == ("2024 #1", "007")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_give_the_same_recipe(tmp_path, encoding):
    clean = runs.RECIPES / "voice.yaml"
    (tmp_path / "saved.yaml").write_text(clean.read_text(), encoding=encoding, newline="\r\n")
    assert load_recipe(tmp_path / "saved.yaml") == load_recipe(clean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainig: {}", "Did you mean 'training'"),
        ("extend: a.yaml", "Did you mean 'extends'"),
        ("extends: mine.yaml", "extends itself"),
        ("extends: gone.yaml", "gone.yaml' does not exist"),
        ("task: speker", "Did you mean 'speaker'"),
        ("learning_rate: 1", "belongs under `training:`"),
        ("training: {segment_seconds: 1}", "belongs under `data:`"),
        ("training: {learning_rat: 1}", "Did you mean 'learning_rate'"),
        ("training: {learning_rate: fast}", "`learning_rate` must be a number, got the string 'fast'"),
        ("training: {learning_rate: -1}", "must be positive"),
        ("training: {max_steps: 2.5}", "must be an integer"),
        ("training: {bf16: 'no'}", "must be true or false"),
        ("training: {save_strategy: epochs}", "Did you mean 'epoch'"),
        ("training: {muon: true, adam_l2: true}", "Choose one"),
        ("training: {final_learning_rate: 1e-5, lr_scheduler_type: cosine}", "exponential decay off"),
        ("training: {seed: 1, seed: 2}", "duplicate key"),
        ("data: {segment_second: 1}", "Did you mean 'segment_seconds'"),
        ("data: {speeds: 1.1}", "must be a list, as [a, b], each a number"),
        ("model: {seperator: bsrnn}", "Did you mean 'separator'"),
        ("model: {separator: bsrn}", "Did you mean 'bsrnn'"),
        ("model: {features: [tfmap]}", "Did you mean 'tf_map'"),
        ("model: {losses: [snr]}", "must be a mapping, as {name: value}, each a number"),
        ("model: {losses: {sisnr: 1}}", "Did you mean 'si_snr'"),
        ("model: {separator_config: {hiden_size: 1}}", "Did you mean 'hidden_size'"),
        ("model: {separator_config: {hidden_size: big}}", "hidden_size"),
        ("pretrained: {speker: x}", "Did you mean 'speaker'"),
    ],
)
def test_invalid_setting_raises_with_suggestion(tmp_path, speech_directory, text, message):
    base = runs.write_recipe(tmp_path / "base.yaml", speech_directory)
    (path := tmp_path / "mine.yaml").write_text(text if "extends" in text else f"extends: {base.name}\n{text}")
    with pytest.raises(hf_tse.InputError, match=re.escape(message)):
        recipe = load_recipe(path)
        recipe.training.setdefault("output_dir", str(tmp_path / "run"))
        build_trainer(recipe)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[("1e-3", 0.001), ("2.5E+2", 250.0), (".5", 0.5), ("-.inf", -np.inf), ("010", 10), ("10_000", 10000)],
        *[("no", "no"), ("off", "off"), ("1:30", "1:30"), ("False", False), ("~", None), ("'1e3'", "1e3")],
        ("{<<: {a: 1, b: 2}, b: 3}", {"a": 1, "b": 3}),
    ],
)
def test_scalars_follow_yaml_1_2(tmp_path, text, expected):
    (path := tmp_path / "recipe.yaml").write_text(f"model:\n  value: {text}\n")
    for recipe in (load_recipe(path), load_recipe(path, {"model.value": text})):
        assert (recipe.model["value"], type(recipe.model["value"])) == (expected, type(expected))


def test_misspelled_split_raises(rows):
    assert len(Recipe(train_data=str(rows)).load_eval_data()) == 1
    with pytest.raises(hf_tse.InputError, match="validaton"):
        Recipe(train_data=str(rows), eval_split="validaton").load_eval_data()
    with pytest.raises(hf_tse.InputError, match="trian"):
        Recipe(train_data=str(rows), train_split="trian").load_train_data()
