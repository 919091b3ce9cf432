import pytest

from tests.training import runs


@pytest.fixture
def recipe(tmp_path, speech_directory):
    training = {"max_steps": 5, "save_steps": 2, "save_total_limit": 2, "average_checkpoints": 2, "adam_l2": True}
    model = runs.build_model_section(losses={"si_snr": 1, "speaker_cross_entropy": 0.5})
    model["cue_configs"]["speaker"]["backbone"] = "tdnn"
    return runs.write_recipe(tmp_path / "recipe.yaml", speech_directory, model, {"samples_per_epoch": 6}, training)
