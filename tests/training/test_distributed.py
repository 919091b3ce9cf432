"""Real launches, on this machine's loopback."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch

import hf_tse.cli
from hf_tse.training.recipe import load_recipe
from hf_tse.training.run import build_trainer
from tests.training import runs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")

# SGD without clipping, since Adam would hide an update of the wrong size.
SGD = {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 1e-3, "max_steps": 3}


def launch_processes(machines, *command):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    start = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2]
    start += ["--num_machines", machines, "--main_process_ip", "127.0.0.1", "--main_process_port", port]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    launchers = [
        subprocess.Popen(map(str, [*start, "--machine_rank", rank, *command]), env=environment, cwd=runs.RECIPES.parent)
        for rank in range(machines)
    ]
    try:
        assert [launcher.wait(900) for launcher in launchers] == [0] * machines
    finally:
        for launcher in launchers:
            launcher.terminate()


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, speech_directory):
    directory = tmp_path_factory.mktemp("workspace")
    enrollment, direction = runs.make_samples(6), runs.make_samples(6, ["spatial"])
    rows = [row for pair in range(0, 6, 2) for row in (*enrollment[pair : pair + 2], *direction[pair : pair + 2])]
    runs.save_rows(rows, directory / "rows")
    runs.save_rows([*rows * 3, *runs.make_samples(1, ["speaker", "spatial"])], directory / "odd")
    sequential = SGD | {"train_sampling_strategy": "sequential", "gradient_checkpointing": True}
    runs.write_recipe(
        directory / "cues.yaml", directory / "rows", runs.build_model_section(["tf_map", "cdf"]), None, sequential
    )
    with_norms = runs.build_model_section(losses={"si_snr": 1, "speaker_cross_entropy": 1})
    with_norms["cue_configs"]["speaker"]["backbone"] = "tdnn"
    saving = SGD | {"max_steps": 5, "save_steps": 3}
    runs.write_recipe(directory / "mixed.yaml", speech_directory, with_norms, {"samples_per_epoch": 8}, saving)
    saving |= {"per_device_train_batch_size": 3, "average_checkpoints": 2}
    both = runs.build_model_section(["tf_map", "cdf"])
    runs.write_recipe(
        directory / "shuffled.yaml", directory / "rows", both, None, saving, eval_data=str(directory / "odd")
    )
    return directory


@pytest.fixture(scope="module")
def reports(workspace):
    launch_processes(2, "-m", "tests.training.two_machines", workspace)
    return [json.loads((workspace / f"machine-{rank}" / "report.json").read_text()) for rank in (0, 1)]


def get_initial_weights(recipe, directory):
    return runs.get_weights(build_trainer(load_recipe(recipe, {"output_dir": str(directory)})).model)


def assert_same_update(recipe, trained, directory, *options):
    """Compare with a single process that has these `options`, ignoring batch statistics."""
    start = get_initial_weights(recipe, directory)
    assert runs.run_train(recipe, directory, *options) == 0
    names = [name for name in start if "running_" not in name and "num_batches" not in name]
    expected, actual = (
        torch.cat([(weights[name] - start[name]).flatten() for name in names])
        for weights in map(runs.get_weights, (directory, trained))
    )
    assert expected.norm() > 1e-3
    assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_two_process_command_matches_single_process(workspace, tmp_path):
    launch_processes(1, "-m", "hf_tse", "train", workspace / "cues.yaml", "--output_dir", tmp_path / "two")
    assert json.loads((tmp_path / "two" / "_run.json").read_text())["processes"] == 2
    assert_same_update(workspace / "cues.yaml", tmp_path / "two", tmp_path / "one", "--per_device_train_batch_size", 4)


def test_machines_agree_and_only_rank_zero_writes(workspace, reports):
    for report in reports:
        assert report["world_size"] == 2
        # The eighth command changes the seed of an existing run, and the tenth has a read error.
        assert report["status"] == [0] * 7 + [1, 0, 1, 0]
    assert sorted(path.name for path in (workspace / "machine-1").rglob("*")) == ["report.json", "scores.json"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rows", ["--per_device_train_batch_size", 4]),
        ("stream", ["--streaming", "--per_device_train_batch_size", 2, "--max_steps", 10]),
    ],
)
def test_different_cues_per_machine_match_single_process_update(workspace, reports, tmp_path, name, options):
    steps = list(zip(*(report["cues"][name] for report in reports), strict=True))
    assert (["enrollment_values"], ["direction_values"]) in steps
    assert_same_update(workspace / "cues.yaml", workspace / "machine-0" / name, tmp_path, *options)


def test_two_processes_with_batch_norm_match_gradient_accumulation(workspace, reports, tmp_path):
    recipe, trained = workspace / "mixed.yaml", workspace / "machine-0"
    assert_same_update(recipe, trained / "mixed", tmp_path / "a", "--gradient_accumulation_steps", 2)
    # Four steps stay short of the pass's last batch, which two processes pad with repeats.
    streamed = ["--streaming", "--model.losses", "{snr: 1}", "--max_steps", 4, "--gradient_accumulation_steps", 2]
    assert_same_update(recipe, trained / "mixed-stream", tmp_path / "b", *streamed)


@pytest.mark.parametrize("name", ["mixed", "shuffled"])
def test_resuming_is_exact_without_shared_file_system(workspace, reports, name):
    uninterrupted, resumed = (workspace / "machine-0" / directory for directory in (name, f"{name}-resumed"))
    assert len(reports[1]["cues"][resumed.name]) == 2
    assert not runs.find_changed_weights(runs.get_weights(uninterrupted), runs.get_weights(resumed))


def test_non_finite_loss_on_any_rank_changes_no_weights(workspace, reports, tmp_path):
    start = get_initial_weights(workspace / "cues.yaml", tmp_path)
    assert not runs.find_changed_weights(start, runs.get_weights(workspace / "machine-0" / "non-finite"))


def test_distributed_evaluation_matches_single_process(workspace, reports, tmp_path, capsys):
    first = workspace / "machine-0"
    options = [workspace / "odd", "--model", first / "rows", "--cue_subsets", "-o", tmp_path / "scores.csv"]
    assert hf_tse.cli.main(["evaluate", *map(str, options)]) == 0
    assert (first / "scores.json").read_text() == capsys.readouterr().out
    assert json.loads((first / "scores.json").read_text())["samples"] == 37
    assert (first / "scores.csv").read_bytes() == (tmp_path / "scores.csv").read_bytes()
    assert (workspace / "machine-1" / "scores.json").read_text() == ""


def test_read_error_on_another_rank_saves_checkpoint(workspace, reports):
    assert [path.name for path in (workspace / "machine-0" / "read-error").glob("checkpoint-*")] == ["checkpoint-2"]
