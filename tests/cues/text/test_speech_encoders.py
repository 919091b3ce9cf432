import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import hf_tse
from hf_tse import InputError, TextEncoder
from hf_tse.cues.text.speech_encoders import compute_hidden_states
from tests import tiny
from tests.tiny.speech_models import save_speech_model
from tests.tiny.voices import RATE, compute_snr_db, synthesize_voice

SETTINGS = tiny.CUES["text"].SETTINGS


@pytest.mark.parametrize("model_type", ["whisper", "wav2vec2", "hubert", "wavlm"])
def test_speech_encoder_is_loaded_frozen_and_saved(model_type, tmp_path):
    source = save_speech_model(model_type, tmp_path / "source")
    encoder = TextEncoder.from_speech_encoder(tmp_path / "source", **SETTINGS)
    settings = {"speech_encoder_config": encoder.config.speech_encoder_config}
    model = tiny.build_model("fullband", ["keywords"], cue_configs={"text": settings})
    model.cues["text"] = encoder.eval()
    processor = hf_tse.TSEProcessor.from_config(model.config)
    model.save_pretrained(tmp_path / "model")
    shutil.rmtree(tmp_path / "source")
    assert str(tmp_path) not in (tmp_path / "model" / "config.json").read_text()

    loaded = transformers.AutoModel.from_pretrained(tmp_path / "model")
    speech_encoder = loaded.cues.text.backbone.front_end.speech_encoder
    published = (source.base_model.encoder if model_type == "whisper" else source.base_model).state_dict()
    assert all(torch.equal(tensor, published[name]) for name, tensor in speech_encoder.state_dict().items())
    samples = [tiny.make_sample(["text"], seconds) for seconds in (0.3, 0.01)]
    with torch.no_grad():
        batched = loaded(**processor(samples)).audio_values
        assert compute_snr_db(batched[0], model(**processor(samples[:1])).audio_values[0]) > 80

    loaded.train()(**processor(samples)).loss.backward()
    assert all(parameter.grad is None for parameter in speech_encoder.parameters())
    assert loaded.cues.text.backbone.front_end.projection.weight.grad.any()


@pytest.mark.parametrize("model_type", ["whisper", "wav2vec2"])
def test_hidden_states_match_transformers(model_type, tmp_path):
    source = save_speech_model(model_type, tmp_path).base_model
    encoder = TextEncoder.from_speech_encoder(tmp_path, freeze_speech_encoder=False, **SETTINGS).eval()
    clip = synthesize_voice(0, 1, np.random.default_rng(0))
    if model_type == "whisper":
        extractor, source = transformers.WhisperFeatureExtractor(chunk_length=1), source.encoder
    else:
        extractor = transformers.Wav2Vec2FeatureExtractor()
    expected = source(**extractor(clip, sampling_rate=RATE, return_tensors="pt")).last_hidden_state
    actual = compute_hidden_states(encoder.backbone.front_end.speech_encoder, torch.from_numpy(clip)[None])[-1]
    assert actual.requires_grad
    assert compute_snr_db(actual.detach(), expected.detach()) > 80


def test_unusable_speech_encoders_are_rejected(tmp_path):
    save_speech_model("whisper", tmp_path)
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del weights["model.encoder.conv1.weight"]
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"lacks 1 weights, such as 'conv1\.weight'"):
        TextEncoder.from_speech_encoder(tmp_path, **SETTINGS)
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="Unknown speech encoder 'bert'"):
        TextEncoder.from_speech_encoder(tmp_path, **SETTINGS)
