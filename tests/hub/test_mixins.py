import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from tests.hub.mock_hub import Hub, Repository

MODEL_FILES = {"README.md", "config.json", "hf_tse_auto.py", "model.safetensors", "processor_config.json"}
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("scenarios")


def run_scenario(hub, home, *arguments):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(home),
        "HF_TOKEN": "hf_mock",
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "NO_PROXY": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "tests.hub.scenarios", *arguments]
    process = subprocess.run(
        command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-3000:]


@pytest.fixture(scope="module")
def hub(directory, speech_directory):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name, card in {"me/written": b"My own words", "me/saved": b"---\nlicense: cc0-1.0\n---\n"}.items():
            server.repositories["model", name] = Repository()
            server[name].get_files()["README.md"] = card
        try:
            run_scenario(server, directory / "author", "publish", directory, speech_directory)
            yield server
        finally:
            server.shutdown()


def get_card(repository, revision=None):
    return ModelCard(repository.get_files(revision)["README.md"].decode())


def test_pushed_models_load_in_fresh_processes_with_the_same_output(hub, directory):
    run_scenario(hub, directory / "reader", "load", directory)
    assert {frozenset(files) for files in hub["me/again"].commits.values() if files} == {frozenset(MODEL_FILES)}


def test_every_push_is_complete(hub):
    for name in ("me/saved", "me/pipeline", "me/written"):
        assert set(hub[name].get_files()) == MODEL_FILES
    for name in ("me/separator", "me/speaker"):
        assert set(hub[name].get_files()) == MODEL_FILES - {"processor_config.json"}
    assert hub["me/trained"].messages[:3] == [*(f"Training in progress, step {n}" for n in (1, 2)), "End of training"]
    for files in list(hub["me/trained"].commits.values())[1:]:
        assert {name for name in files if "/" not in name} == MODEL_FILES
        assert {"last-checkpoint/optimizer.pt", "last-checkpoint/trainer_state.json"} <= set(files)


def test_no_local_path_or_token_is_pushed(hub, directory):
    for repository in hub.repositories.values():
        for name, content in (file for files in repository.commits.values() for file in files.items()):
            assert not name.endswith((".bin", ".txt"))
            assert not any(secret.encode() in content for secret in (str(directory.parent), str(ROOT), "hf_secret")), (
                name
            )
            assert not name.endswith(".py") or len(content) < 500


def test_pushed_cards_describe_their_weights(hub):
    trained = get_card(hub["me/trained"])
    assert (trained.data.license, trained.data.pipeline_tag) == ("mit", "audio-to-audio")
    assert {"si_sdri", "accuracy"} <= {result.metric_type for result in trained.data.eval_results}
    assert r"Buzzing \*voices\*" in trained.text
    assert 'model="me/trained")' in trained.text

    # The same weights keep their results, and others do not.
    assert get_card(hub["me/pipeline"]).data.eval_results == trained.data.eval_results
    other = get_card(hub["me/trained"], "other")
    assert other.data.eval_results is None
    assert "mine" in other.data.tags
    assert 'model="me/trained", revision="other")' in other.text


def test_user_written_cards_and_metadata_are_kept(hub):
    assert hub["me/written"].get_files()["README.md"] == b"My own words"
    assert get_card(hub["me/saved"]).data.license == "cc0-1.0"
    assert "## Usage" in get_card(hub["me/saved"]).text


def test_manual_snippets_push_their_models(hub, directory):
    assert (
        hub["me/mine"].get_files()["model.safetensors"]
        == (directory / "clone/runs/mine/model.safetensors").read_bytes()
    )
    assert (directory / "clone/mine.wav").is_file()
    assert set(hub["me/voice"].get_files("experiment")) == MODEL_FILES
    assert hub["me/voice"].get_files()["model.safetensors"] == (directory / "clone/OUT/model.safetensors").read_bytes()
    assert get_card(hub["me/licensed"]).data.license == "cc-by-4.0"
    assert {"me/mine", "me/voice", "me/speaker-encoder", "me/prepared"} <= hub.private


def test_pushed_dataset_is_streamed_for_training(hub):
    tuned = hub["me/tuned"]
    assert set(tuned.get_files()) == MODEL_FILES
    assert tuned.get_files()["model.safetensors"] != hub["me/trained"].get_files()["model.safetensors"]
    assert get_card(tuned).data.datasets == ["me/prepared"]
    assert get_card(tuned).data.base_model == "me/trained"
    assert get_card(hub["me/mine"]).data.base_model is None


def test_new_repositories_are_private_unless_requested(hub):
    models = {name for kind, name in hub.repositories if kind == "model"}
    assert {"me/trained", "me/tuned", "me/pipeline", "me/separator", "me/licensed"} <= models
    # The last two existed before their push.
    assert models - hub.private == {"me/public", "me/tuned-public", "me/written", "me/saved"}
