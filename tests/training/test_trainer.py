import copy
import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import hf_tse
from hf_tse.training import callbacks
from tests import tiny
from tests.training import runs

PAPER = {"adam_l2": True, "weight_decay": 1e-4, "final_learning_rate": 2.5e-5, "clip_each_tensor": True}


def build_model(features=("speaker_embedding", "tf_map"), separator="fullband", **settings):
    return tiny.build_model(separator, list(features), **settings)


def collate_samples(model, samples):
    return hf_tse.TSEProcessor.from_config(model.config)(samples)


def test_paper_update_matches_reference_loop(tmp_path):
    model, samples = build_model(["tf_map"]), runs.make_samples(6)
    expected = copy.deepcopy(model).train()
    optimizer = torch.optim.Adam(expected.parameters(), weight_decay=0.1)
    for step in range(3):
        optimizer.param_groups[0]["lr"] = 1e-3 * np.exp(step / 3 * np.log(2.5e-5 / 1e-3))
        optimizer.zero_grad()
        expected(**collate_samples(model, samples[2 * step : 2 * step + 2])).loss.backward()
        norms = [torch.nn.utils.clip_grad_norm_(parameter, 0.5) for parameter in expected.parameters()]
        assert min(norms) < 0.5 < max(norms)
        optimizer.step()

    settings = PAPER | {"weight_decay": 0.1, "max_grad_norm": 0.5, "train_sampling_strategy": "sequential"}
    runs.build_trainer(model, tmp_path, samples, max_steps=3, **settings).train()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=2e-6, rtol=0)


def test_frozen_modules_keep_weights_and_statistics(tmp_path):
    model = build_model()
    before = runs.get_weights(model)
    frozen = ["speaker.backbone", "separator.blocks.[0]"]
    runs.build_trainer(model, tmp_path, runs.make_samples(4), freeze=frozen, **PAPER).train()
    changed = runs.find_changed_weights(before, runs.get_weights(model))
    assert any(name.startswith("separator.blocks.1.") for name in changed)
    assert any("running_mean" in name for name in before)
    assert not any(name.startswith(("cues.speaker.backbone.", "separator.blocks.0.")) for name in changed)


@pytest.mark.parametrize(("freeze", "message"), [("seperator", "Did you mean 'separator'"), ("*", "nothing to train")])
def test_invalid_freeze_pattern_raises(tmp_path, freeze, message):
    with pytest.raises(hf_tse.InputError, match=message):
        runs.build_trainer(build_model(), tmp_path, runs.make_samples(2), freeze=freeze)


def test_batch_may_lack_the_only_trainable_cue(tmp_path):
    model = build_model(["tf_map", "cdf"])
    samples = runs.make_samples(2) + runs.make_samples(2, ["spatial"])
    before = runs.get_weights(model)
    settings = {"freeze": ["separator", "speaker", "injectors.tf_map*"], "train_sampling_strategy": "sequential"}
    runs.build_trainer(model, tmp_path, samples, **settings).train()
    assert {name.split(".")[1] for name in runs.find_changed_weights(before, runs.get_weights(model))} == {
        "cdf_at_input"
    }


@pytest.mark.parametrize("optimizer", [{}, PAPER, {"muon": True}, {"max_grad_norm": 0}])
def test_non_finite_step_changes_nothing(tmp_path, optimizer):
    model = build_model()
    trainer = runs.build_trainer(model, tmp_path, runs.make_samples(6), max_steps=3, logging_steps=1, **optimizer)
    snapshots = []

    class SnapshotCallback(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, optimizer, **_):
            snapshots.append((runs.get_weights(model), copy.deepcopy(optimizer.state_dict()["state"])))

    def inject_nan(module, inputs):
        return (inputs[0] * torch.nan,) if module.training and trainer.state.global_step == 1 else None

    trainer.add_callback(SnapshotCallback())
    model.cues.speaker.backbone.register_forward_pre_hook(inject_nan)
    trainer.train()
    torch.testing.assert_close(snapshots[1], snapshots[0], atol=0, rtol=0)
    assert runs.find_changed_weights(snapshots[1][0], snapshots[2][0])
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert trainer.state.log_history[2]["skipped_steps"] == 1


def test_consecutive_non_finite_steps_stop_training(tmp_path, monkeypatch):
    monkeypatch.setattr(callbacks, "MAX_CONSECUTIVE_SKIPS", 3)
    model = build_model(["tf_map"])
    model.separator.register_forward_hook(lambda module, inputs, output: output * torch.inf)
    with pytest.raises(hf_tse.InputError, match="last 3 steps"):
        runs.build_trainer(model, tmp_path, runs.make_samples(2), max_steps=10).train()


def test_mixed_precision_keeps_stft_loss_and_weights_in_float32(tmp_path, monkeypatch):
    model = build_model(losses={"si_snr": 1, "multi_resolution_stft": 1, "speaker_cross_entropy": 1})
    layers, dtypes = set(), set()
    for function in (torch.stft, torch.log10):

        def record_dtype(signal, *args, real=function, **kwargs):
            dtypes.add((real.__name__, signal.dtype))
            return real(signal, *args, **kwargs)

        monkeypatch.setattr(torch, function.__name__, record_dtype)
    for layer in (model.separator.blocks[0].expand, model.cues.speaker.backbone.embedding):
        layer.register_forward_hook(lambda module, inputs, output: layers.add(output.dtype))
    trainer = runs.build_trainer(model, tmp_path, runs.make_samples(4), bf16=True)
    assert np.isfinite(trainer.train().training_loss)
    assert layers == {torch.bfloat16}
    assert dtypes == {("stft", torch.float32), ("log10", torch.float32)}
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


@pytest.mark.parametrize("separator", tiny.SEPARATORS)
def test_gradient_checkpointing_saves_memory_and_gives_the_same_update(tmp_path, separator):
    results, saved_sizes = [], []
    for checkpointing in (False, True):
        model = build_model(["tf_map"], separator, losses={"snr": 1})
        trainer = runs.build_trainer(
            model, tmp_path, runs.make_samples(2), max_steps=1, gradient_checkpointing=checkpointing
        )
        sizes = []

        def pack(tensor, sizes=sizes):
            sizes.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            trainer.train()
        results.append(runs.get_weights(model))
        saved_sizes.append(sum(sizes))
    assert not runs.find_changed_weights(*results)
    assert saved_sizes[1] < saved_sizes[0]


def test_last_checkpoints_are_averaged(tmp_path):
    model = build_model()
    before = runs.get_weights(model)
    settings = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "average_checkpoints": 3}
    runs.build_trainer(model, tmp_path, runs.make_samples(4), max_steps=5, freeze="separator.mask", **settings).train()
    assert sorted(path.name for path in tmp_path.glob("[!_]*")) == [f"checkpoint-{step}" for step in (3, 4, 5)]
    last = [runs.get_weights(tmp_path / f"checkpoint-{step}") for step in (3, 4, 5)]
    for name, tensor in model.state_dict().items():
        expected = sum(weights[name] for weights in last) / 3 if tensor.is_floating_point() else last[-1][name]
        torch.testing.assert_close(tensor, expected)
    assert not any(
        name.startswith("separator.mask") for name in runs.find_changed_weights(before, runs.get_weights(model))
    )


def test_best_checkpoint_is_kept_and_loaded(tmp_path):
    model, scores = build_model(["tf_map"]), iter([1, 5, 2, 3])
    settings = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1, "max_steps": 4}
    settings |= {"save_total_limit": 1, "load_best_model_at_end": True, "metric_for_best_model": "si_sdri"}
    trainer = runs.build_trainer(model, tmp_path, runs.make_samples(4), runs.make_samples(2), **settings)
    trainer.compute_metrics = lambda _: {"si_sdri": next(scores)}
    trainer.train()
    assert sorted(path.name for path in tmp_path.glob("[!_]*")) == ["checkpoint-2", "checkpoint-4"]
    assert not runs.find_changed_weights(runs.get_weights(model), runs.get_weights(tmp_path / "checkpoint-2"))


def make_target_only_samples(count):
    """Samples on which the identity model is perfect."""
    return [sample | {"mixture": sample["target"]} for sample in runs.make_samples(count)]


def build_model_with_gain(gain, **settings):
    model = build_model(["tf_map"], **settings)
    model.separator.register_forward_hook(lambda module, inputs, output: gain * inputs[0].reference + 1e-4 * output)
    return model


@pytest.mark.parametrize("gain", [-250, 0.02])
def test_scale_invariant_run_calibrates_output_gain(tmp_path, gain):
    model, samples = build_model_with_gain(gain, output_gain=3), make_target_only_samples(4)
    samples[0] = samples[0] | {"target": 0 * samples[0]["target"]}
    trainer = runs.build_trainer(model, tmp_path, samples, save_strategy="steps")
    trainer.train()
    trainer.save_model()
    assert hf_tse.TSEConfig.from_pretrained(tmp_path).output_gain == pytest.approx(1 / gain, rel=0.02)
    assert hf_tse.TSEConfig.from_pretrained(tmp_path / "checkpoint-2").output_gain is None


@pytest.mark.parametrize(("before", "after"), [(1.0, 1.0), (None, -1 / 250)])
def test_scale_aware_run_keeps_or_initializes_output_gain(tmp_path, before, after):
    model = build_model_with_gain(-250, losses={"snr": 1}, output_gain=before)
    runs.build_trainer(model, tmp_path, make_target_only_samples(2)).train()
    assert model.config.output_gain == pytest.approx(after, rel=0.02)


def test_speaker_cross_entropy_trains_embedding_and_is_not_saved(tmp_path):
    model = build_model(["speaker_embedding", "cdf"], losses={"snr": 1e-6, "speaker_cross_entropy": 2})
    names = set(model.state_dict())
    samples = [sample | {"enrollment": sample["enrollment"][:6000]} for sample in runs.make_samples(6)]
    samples += runs.make_samples(2, ["spatial"])
    settings = {"max_steps": 12, "per_device_train_batch_size": 8, "logging_steps": 1, "save_strategy": "steps"}
    trainer = runs.build_trainer(model, tmp_path, samples, samples, learning_rate=0.03, **settings)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[0] == pytest.approx(2 * np.log(2) * 6 / 8, abs=1e-3)
    assert losses[-1] < losses[0] / 4
    assert set(model.state_dict()) == names < set(load_file(tmp_path / "checkpoint-12" / "model.safetensors"))
    assert abs(trainer.evaluate()["eval_loss"]) < 1e-3


@pytest.mark.parametrize(
    ("losses", "message"),
    [
        ({"snr": 1, "speaker_cross_entropy": 1}, "needs the feature 'speaker_embedding'"),
        ({"speaker_cross_entropy": 1}, "waveform loss"),
        ({"snr": -1}, "negative"),
    ],
)
def test_invalid_losses_raise(tmp_path, losses, message):
    with pytest.raises(hf_tse.InputError, match=message):
        runs.build_trainer(build_model(["tf_map"], losses=losses), tmp_path, runs.make_samples(2))


def test_validation_matches_evaluate_and_is_logged_to_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from hf_tse.evaluation.scoring import evaluate

    model, validation = build_model(losses={"snr": 1}), runs.make_samples(3) + runs.make_samples(2, seconds=0.4)
    validation[0] = validation[0] | {"target": 0 * validation[0]["target"]}
    settings = {"eval_strategy": "steps", "eval_steps": 1, "report_to": "tensorboard", "audio_samples": 2}
    trainer = runs.build_trainer(model, tmp_path, runs.make_samples(4), validation, **settings)
    trainer.train()
    trainer.save_model()

    logged = [entry for entry in trainer.state.log_history if "eval_si_sdri" in entry][-1]
    report = evaluate(transformers.pipeline("target-speaker-extraction", model=str(tmp_path)), validation)
    for name in ("si_sdri", "accuracy", "suppression"):
        assert logged[f"eval_{name}"] == pytest.approx(report[name], abs=0.02)
    accumulator = events.EventAccumulator(str(tmp_path / "_tensorboard")).Reload()
    assert [event.step for event in accumulator.Scalars("eval/si_sdri")] == [1, 2]
    assert len(accumulator.Tags()["audio"]) == 2 * 3
    audio_events = [
        (event.step, event.length_frames, event.sample_rate) for event in accumulator.Audio("validation_1/estimate")
    ]
    assert audio_events == [(1, 6400, 16000), (2, 6400, 16000)]
    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved["output_gain"] == 1 and "use_cache" not in saved
