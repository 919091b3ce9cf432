import httpx2
import pytest

from tests.training import runs


@pytest.mark.parametrize(("token", "cause"), [(None, "hf auth login"), ("hf_mock", "The Hub cannot be reached")])
def test_unusable_hub_is_reported_before_training(speech_directory, tmp_path, monkeypatch, capsys, token, cause):
    def raise_connect_error(*_, **__):
        raise httpx2.ConnectError("Connection refused")

    monkeypatch.setattr("huggingface_hub.get_token", lambda: token)
    monkeypatch.setattr("huggingface_hub.hf_api.get_session", raise_connect_error)
    assert (
        runs.run_train(runs.write_recipe(tmp_path / "recipe.yaml", speech_directory), tmp_path / "out", "--push_to_hub")
        == 1
    )
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.safetensors"))
