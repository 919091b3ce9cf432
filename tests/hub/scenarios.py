"""End-to-end Hub scenarios. The client reads its endpoint on import, so each runs in a separate process."""

import json
import multiprocessing
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import HfApi
from transformers import AutoModel, AutoProcessor, pipeline

TASK = "target-speaker-extraction"
NOISE = np.random.default_rng(0).normal(0, 0.1, (2, 8000)).astype(np.float32)
SAMPLE = {"mixture": NOISE[0], "enrollment": NOISE[1], "sampling_rate": 16000}


def block_external_hosts(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        raise SystemExit(f"Tried to reach {arguments[0]}")


def run_model(model, processor):
    with torch.no_grad():
        return model.eval()(**processor(**SAMPLE)).audio_values[0].numpy()


def publish_models(directory, speech):
    import datasets

    import hf_tse
    import hf_tse.cli
    from hf_tse.data.loading import load_data
    from hf_tse.data.settings import DataSettings
    from tests import tiny

    datasets.config.USE_PARQUET_EXPORT = False

    def run_training(name, data, eval_data=None, **settings):
        settings = {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 2, "report_to": []} | settings
        args = hf_tse.TSETrainingArguments(output_dir=str(directory / name), hub_token="hf_secret", **settings)
        model = tiny.build_model("fullband", ["speaker_embedding"])
        data_settings = DataSettings(segment_seconds=0.3, enrollment_seconds=0.5)
        trainer = hf_tse.TSETrainer(model, args, data, eval_data, data_settings=data_settings)
        trainer.train()
        return trainer

    validation = [tiny.make_sample(["speaker"])]
    settings = {"hub_strategy": "checkpoint", "hub_always_push": True, "eval_strategy": "steps", "eval_steps": 1}
    trainer = run_training(
        "trained", load_data(speech), validation, push_to_hub=True, metric_for_best_model="loss", **settings
    )
    (directory / "trained" / "notes.txt").write_text("private")
    trainer.push_to_hub(license="mit", dataset="Buzzing *voices*")
    np.save(directory / "trained.npy", run_model(trainer.model, trainer.processor))

    other = tiny.build_model("fullband", ["tf_map"], seed=1)
    processor = hf_tse.TSEProcessor.from_config(other.config)
    np.save(directory / "other.npy", run_model(other, processor))
    other.push_to_hub("me/trained", revision="other", tags=["mine"])
    processor.push_to_hub("me/trained", revision="other")
    other.push_to_hub("me/written")
    other.push_to_hub("me/public", private=False)
    with pytest.raises(ValueError, match='"license" with value "CC BY"'):
        HfApi().upload_file(path_or_fileobj=b"---\nlicense: CC BY\n---", path_in_repo="README.md", repo_id="me/public")
    other.save_pretrained(directory / "saved", push_to_hub=True)
    trainer.model.separator.push_to_hub("me/separator")
    other.cues["speaker"].push_to_hub("me/speaker")
    pipeline(TASK, model=str(directory / "trained")).push_to_hub("me/pipeline")

    # The pushed datasets must contain their audio, so the source files are deleted.
    local = shutil.copytree(speech, directory / "speech")
    load_data(local).push_to_hub("me/speech")
    assert (
        hf_tse.cli.main(
            ["prepare", "manifest", str(local), str(directory / "prepared"), "--push_to_hub", "me/prepared"]
        )
        == 0
    )
    shutil.rmtree(local)
    shutil.rmtree(directory / "prepared")
    assert run_training("streamed", load_data("me/speech", streaming=True), save_strategy="no").state.global_step == 2
    recipe = {
        "pretrained": {"model": "me/trained"},
        "data": {"segment_seconds": 0.3, "enrollment_seconds": 0.5},
        "training": {"max_steps": 2, "per_device_train_batch_size": 2, "report_to": []},
    }
    (directory / "recipe.yaml").write_text(json.dumps(recipe))
    command = ["train", str(directory / "recipe.yaml"), "--train_data", "me/prepared", "--streaming", "--push_to_hub"]
    assert hf_tse.cli.main([*command, "--output_dir", str(directory / "tuned")]) == 0
    public = ["--hub_private_repo", "false", "--hub_model_id", "me/tuned-public"]
    assert hf_tse.cli.main([*command, "--output_dir", str(directory / "tuned"), *public]) == 0
    HfApi().upload_file(path_or_fileobj=b"", path_in_repo="new.md", repo_id="me/prepared", repo_type="dataset")
    assert hf_tse.cli.main([*command, "--output_dir", str(directory / "tuned")]) == 1
    run_manual_snippets(directory / "clone", speech)


def run_manual_snippets(directory, speech):
    import hf_tse
    from tests import manual, tiny
    from tests.training import runs

    manual.make_clone(directory)
    os.chdir(directory)
    manual.add_own_speech(speech)
    for command in manual.read_commands("docs/training.md", "Fine-tuning"):
        manual.run_command(command)
    assert (
        runs.find_changed_weights(runs.get_weights(Path("runs/mine")), runs.get_weights(Path("runs/mine/checkpoint-1")))
        == set()
    )

    shutil.rmtree("my-speech")
    shutil.copytree(speech, "my-speech")
    trainer = runs.build_trainer(tiny.build_model("fullband", ["tf_map"]), "licensed", None)
    names = manual.run_python("docs/sharing.md", trainer=trainer)
    assert isinstance(names["model"], hf_tse.TSEForExtraction) and next(iter(names["streamed"]))["speaker_id"]
    runs.write_recipe(Path("RECIPE"), "DATA")
    shutil.copytree(speech, "DATA")
    manual.run_commands("docs/sharing.md")


def load_models(directory):
    assert "hf_tse" not in sys.modules
    trained, other = np.load(directory / "trained.npy"), np.load(directory / "other.npy")
    trusted = {"trust_remote_code": True}

    def load_model(**options):
        model = AutoModel.from_pretrained("me/trained", revision="other", **options)
        processor = AutoProcessor.from_pretrained("me/trained", revision="other", **options)
        np.testing.assert_allclose(run_model(model, processor), other, atol=1e-6)
        model.push_to_hub("me/again")

    def load_processor(**options):
        assert AutoProcessor.from_pretrained("me/trained", **options)(**SAMPLE)["enrollment_values"].shape == (1, 8000)

    def load_pipeline(task=TASK, **options):
        extract = pipeline(task, model="me/pipeline", **options)
        np.testing.assert_allclose(run_model(extract.model, extract.processor), trained, atol=1e-6)
        assert extract(SAMPLE)["audio"].shape == trained.shape

    def load_components(**options):
        assert type(AutoModel.from_pretrained("me/separator", **options)).__name__ == "FullBand"
        assert type(AutoModel.from_pretrained("me/speaker", **options)).__name__ == "SpeakerEncoder"

    # Each in a process that has not imported the package.
    for load in (load_model, load_processor, load_pipeline, load_components):
        process = multiprocessing.get_context("fork").Process(target=load, kwargs=trusted)
        process.start()
        process.join()
        assert process.exitcode == 0, load

    import hf_tse  # noqa: F401

    for load in (load_model, load_processor, load_pipeline, load_components):
        load()
    load_pipeline(task=None)


if __name__ == "__main__":
    sys.addaudithook(block_external_hosts)
    {"publish": publish_models, "load": load_models}[sys.argv[1]](*map(Path, sys.argv[2:]))
