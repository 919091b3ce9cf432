import numpy as np
import pytest
import torch
from transformers import pipeline

import hf_tse
from hf_tse import InputError, TextConfig, TextEncoder
from hf_tse.media.audio import Audio
from tests import tiny
from tests.tiny.voices import RATE, compute_snr_db, synthesize_voice


def build_model(**fields):
    model = tiny.build_model("fullband", ["keywords"], cue_configs={"text": fields})
    return model, hf_tse.TSEProcessor.from_config(model.config)


@torch.no_grad()
def embed_keywords(model, processor, *samples):
    inputs = processor([{"sampling_rate": RATE, "keywords": "hello there"} | sample for sample in samples])
    return model.encode_cues(**{name: tensor for name, tensor in inputs.items() if "keyword" in name})[
        "keywords"
    ].values


def test_the_default_has_the_size_of_dae_tses_encoder():
    with torch.device("meta"):
        backbone = TextEncoder(TextConfig()).backbone
    assert sum(parameter.numel() for parameter in backbone.parameters()) == 32_902_483


@pytest.mark.parametrize("pooling", ["all", "spotted"])
def test_samples_of_any_lengths_share_one_pass_that_masks_the_padding(pooling):
    model, processor = build_model(pooling=pooling)
    rng, passes = np.random.default_rng(0), []
    clips = [synthesize_voice(0, seconds, rng) for seconds in (0.9, 0.02, 0.5)]
    phrases = ["oh", "a rather longer phrase", "two words", "two others"]
    samples = [{"mixture": clip, "keywords": words} for clip, words in zip([*clips, clips[-1]], phrases, strict=True)]
    model.cues.text.backbone.register_forward_hook(lambda *_: passes.append(1))
    batched = embed_keywords(model, processor, *samples)
    assert len(passes) == 1
    for sample, vector in zip(samples, batched, strict=True):
        assert compute_snr_db(vector, embed_keywords(model, processor, sample)[0]) > 80


def test_low_level_mixture_is_amplified():
    model, processor = build_model()
    clip = synthesize_voice(0, 0.5, np.random.default_rng(0))
    quiet, quieter = embed_keywords(model, processor, {"mixture": clip * 1e-2}, {"mixture": clip * 1e-6})
    assert compute_snr_db(quieter, quiet) > 70


def test_a_long_recording_is_scanned_in_windows_and_the_best_is_kept():
    model, processor = build_model(window_seconds=1)
    encoder, rng, calls = model.cues.text, np.random.default_rng(0), []
    mixture = np.concatenate([synthesize_voice(speaker, 0.5, rng) for speaker in (0, 3, 1, 1, 2, 0)])
    encoder.backbone.register_forward_hook(lambda _, inputs, result: calls.append((inputs[1], result.match_score)))
    expected = embed_keywords(model, processor, {"mixture": mixture})
    assert [[len(window) for window in windows] for windows, _ in calls] == [[RATE]] * 6
    best = 0.5 * np.argmax([match.item() for _, match in calls[:5]])

    arguments = {"keywords": "hello there"}
    span = encoder.resolve_arguments(arguments, Audio(mixture[None], RATE))
    assert span == {"keywords_span": (best, best + 1)}
    assert processor.prepare_sample({"mixture": mixture, "sampling_rate": RATE, **arguments, **span})[
        "keyword_audio_values"
    ].shape == (RATE,)
    assert torch.equal(embed_keywords(model, processor, {"mixture": mixture, **span}), expected)
    assert encoder.resolve_arguments(arguments, Audio(mixture[None, :RATE], RATE)) == {}


def test_pipeline_encodes_a_single_window_of_a_long_mixture():
    model, processor = build_model(window_seconds=1)
    extract = pipeline("target-speaker-extraction", model=model, processor=processor)
    sample, lengths = tiny.make_sample(["text"], seconds=3), []
    with torch.no_grad():
        expected = model(**processor([sample])).audio_values[0]
    model.cues.text.register_forward_pre_hook(
        lambda _, __, inputs: lengths.append(inputs["keyword_audio_values"].shape[1]), with_kwargs=True
    )
    assert compute_snr_db(extract(sample)["audio"], expected) > 70
    extract(sample, keywords_span="0:01-0:01.5")
    assert lengths == [RATE, RATE // 2]


@pytest.mark.parametrize("span", [(0.2, 9), (-1, 0.2), (0.2, 0.1), (0, float("nan")), 3, "12", [(0, 1), (1, 2)]])
def test_invalid_span_is_rejected(span):
    with pytest.raises(InputError, match="`keywords_span`"):
        build_model()[1](**tiny.make_sample(["text"], seconds=2.5), keywords_span=span)


def test_keywords_need_the_complete_mixture():
    with pytest.raises(InputError, match=r"'keywords'.*causal"):
        tiny.build_config("fullband", ["keywords"], causal=True)
    with pytest.raises(InputError, match="cannot be encoded alone or streamed"):
        build_model()[1].prepare_cues({"keywords": "hello"}, None)


def test_the_tokenizer_is_saved_with_the_processor(tmp_path):
    inventory = [TextConfig().phonemes[0], *reversed(TextConfig().phonemes[1:])]
    build_model(phonemes=inventory, pronunciations={"hello": "ZH OY1"})[1].save_pretrained(tmp_path)
    inputs = hf_tse.TSEProcessor.from_pretrained(tmp_path)(**tiny.make_sample([]), keywords="Hello")
    assert [inventory[token_id] for token_id in inputs["keyword_ids"][0]] == ["<start>", "ZH", "OY1", "<end>"]


def test_a_frozen_backbone_leaves_only_the_adapter_to_train():
    model, processor = build_model(freeze_backbone=True)
    before = {name: tensor.clone() for name, tensor in model.cues.text.state_dict().items()}
    model.train()(**processor([tiny.make_sample(["text"])])).loss.backward()
    trainable = {name for name, parameter in model.cues.text.named_parameters() if parameter.grad is not None}
    assert trainable == {"adapter.weight", "adapter.bias", "norm.weight", "norm.bias"}
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.cues.text.state_dict().items())
