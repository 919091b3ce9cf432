import numpy as np
import pytest
from transformers import pipeline

import hf_tse
from tests import tiny
from tests.tiny.voices import RATE, compute_snr_db


def build_causal_pipeline(separator, features):
    model = tiny.build_model(separator, features, causal=True)
    return pipeline("target-speaker-extraction", model=model, processor=hf_tse.TSEProcessor.from_config(model.config))


def run_stream(stream, mixture):
    chunks = [stream.push(chunk) for chunk in np.array_split(mixture, 23, axis=-1)]
    return np.concatenate([*chunks, stream.flush()])


@pytest.mark.parametrize(
    ("separator", "features"),
    [
        ("bsrnn", ["cdf", "sdf", "ipd", "delta_stft", "multiply_emb", "init_state_emb"]),
        ("conv_tasnet", ["cdf", "ipd"]),
        ("conv_tasnet", ["multiply_emb"]),
    ],
)
def test_stream_matches_offline_for_moving_direction(separator, features):
    extract, mixture = build_causal_pipeline(separator, features), tiny.make_sample(["spatial"])["mixture"]
    track = "0,30,0; 0.05,80,10; 0.13,,; 0.171,200,0"
    offline = extract(mixture, direction=track, sampling_rate=RATE)["audio"]
    assert compute_snr_db(run_stream(extract.stream(direction=track), mixture), offline) > 80
    assert compute_snr_db(run_stream(extract.stream(direction=30), mixture), offline) < 60


@pytest.mark.parametrize("cues", [["speaker"], ["speaker", "spatial"]], ids=["mono", "array"])
def test_stream_accepts_enrollment_without_direction(cues):
    extract, sample = (
        build_causal_pipeline("bsrnn", ["tf_map", "ipd", "cdf"]),
        tiny.make_sample(cues) | {"direction": None},
    )
    stream = extract.stream(enrollment=sample["enrollment"], sampling_rate=RATE)
    assert compute_snr_db(run_stream(stream, sample["mixture"]), extract(sample)["audio"]) > 80


def test_training_simulates_model_array(speech_directory, tmp_path):
    pytest.importorskip("pyroomacoustics")
    triangle = [[0, 0, 0], [0.08, 0, 0], [0, 0.08, 0]]
    model = tiny.build_model("fullband", ["cdf"], cue_configs={"spatial": {"mic_positions": triangle}})
    args, settings = hf_tse.TSETrainingArguments(str(tmp_path)), hf_tse.DataSettings(segment_seconds=0.3)
    sample = hf_tse.TSETrainer(model, args, hf_tse.load_data(speech_directory), data_settings=settings).train_dataset[0]
    assert np.allclose(sample["mic_positions"], triangle)
    assert len(sample["mixture"]) == 3
