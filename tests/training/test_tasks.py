import numpy as np
import pytest
import torch
import torch.nn.functional as F

import hf_tse
from hf_tse.training.model_building import build_model
from hf_tse.training.recipe import load_recipe
from hf_tse.training.tasks import KeywordCollator
from tests import tiny
from tests.tiny.speech_models import save_speech_model
from tests.training import runs

SETTINGS = tiny.CUES["text"].SETTINGS
TRANSCRIPTS = [{"text": "Oh, hi Joe", "keywords": "hi"}, {"text": "see me", "keywords": "see"}]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    samples = [sample | TRANSCRIPTS[index % 2] for index, sample in enumerate(runs.make_samples(2, (), seconds=0.5))]
    return runs.save_rows(samples, tmp_path_factory.mktemp("keywords") / "rows")


def test_keyword_loss_is_ctc_plus_half_the_speaker_loss():
    config = hf_tse.TextConfig(**SETTINGS, num_speakers=2)
    samples = [
        sample | transcript
        for sample, transcript in zip(runs.make_samples(2, (), seconds=0.6), TRANSCRIPTS, strict=True)
    ]
    batch = KeywordCollator(config, ["other", "s0"])(samples)
    assert " ".join(config.phonemes[token_id] for token_id in batch["labels"][0]) == "OW1 <start> HH AY1 <end> JH OW1"
    assert batch["speaker_labels"].tolist() == [1, -100]

    output = hf_tse.TextForPreTraining(config)(**batch)
    frames = [output.logits.shape[1]] * 2
    ctc = F.ctc_loss(output.logits.transpose(0, 1), batch["labels"], frames, [7, 6], reduction="sum") / 2
    speaker = F.cross_entropy(output.speaker_logits[0], torch.tensor(1)) / 2 + 0.01 * (0.5**0.5 - 1) ** 2
    assert output.loss.item() == pytest.approx((ctc + 0.5 * speaker).item())

    with pytest.raises(hf_tse.InputError, match="needs `text`"):
        KeywordCollator(config, [])([samples[0] | {"text": None}])


def test_keyword_pretraining_learns_transcripts_and_speakers():
    torch.manual_seed(0)
    config = hf_tse.TextConfig(**SETTINGS | {"hidden_size": 16, "audio_layers": 1}, num_speakers=2)
    samples = [
        sample | transcript
        for sample, transcript in zip(runs.make_samples(2, (), seconds=0.6), TRANSCRIPTS, strict=True)
    ]
    batch, model = KeywordCollator(config, ["s0", "s1"])(samples), hf_tse.TextForPreTraining(config)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(150):
        optimizer.zero_grad()
        (output := model(**batch)).loss.backward()
        optimizer.step()
    assert output.speaker_logits.argmax(1).tolist() == [0, 1]
    for path, labels in zip(output.logits.argmax(2), batch["labels"], strict=True):
        decoded = path.unique_consecutive()
        assert decoded[decoded > 0].tolist() == labels[labels > 0].tolist()


def test_speech_encoder_weights_survive_pretraining_and_extraction(rows, tmp_path):
    published = runs.get_weights(save_speech_model("whisper", tmp_path / "whisper").model.encoder)
    first = runs.write_recipe(tmp_path / "first.yaml", rows, SETTINGS, task="keywords", eval_data=str(rows))
    options = ["--pretrained.speech_encoder", tmp_path / "whisper", "--eval_steps", 1]
    assert runs.run_train(first, tmp_path / "encoder", *options) == 0
    again = runs.write_recipe(tmp_path / "again.yaml", rows, {}, task="keywords")
    assert runs.run_train(again, tmp_path / "further", "--pretrained.text", tmp_path / "encoder") == 0
    section = runs.build_model_section(["keywords"]) | {"cue_configs": {"text": {"freeze_backbone": True}}}
    second = runs.write_recipe(tmp_path / "second.yaml", rows, section)
    assert runs.run_train(second, tmp_path / "model", "--pretrained.text", tmp_path / "further") == 0

    model = hf_tse.TSEForExtraction.from_pretrained(tmp_path / "model")
    trained = hf_tse.TextEncoder.from_pretrained(tmp_path / "further").backbone
    assert trained.phoneme_head.weight.any()
    assert not runs.find_changed_weights(runs.get_weights(trained), runs.get_weights(model.cues.text.backbone))
    assert not runs.find_changed_weights(published, runs.get_weights(trained.front_end.speech_encoder))
    assert "`whisper` model" in model.config.all_credits[0]


def test_extraction_recipe_loads_speech_encoder(rows, tmp_path):
    published = runs.get_weights(save_speech_model("wav2vec2", tmp_path / "speech").base_model)
    section, sources = runs.build_model_section(["keywords"]), {"speech_encoder": str(tmp_path / "speech")}
    model = build_model(load_recipe(runs.write_recipe(tmp_path / "r.yaml", rows, section, pretrained=sources)))
    loaded = runs.get_weights(model.cues.text.backbone.front_end.speech_encoder)
    assert all(np.array_equal(tensor, published[name]) for name, tensor in loaded.items())


def test_pretrained_speaker_encoder_initializes_extraction(tmp_path, speech_directory):
    encoder = tiny.CUES["speaker"].SETTINGS | {"backbone": "resnet", "backbone_width": 2}
    first = runs.write_recipe(tmp_path / "first.yaml", speech_directory, encoder, task="speaker")
    assert runs.run_train(first, tmp_path / "encoder") == 0
    section = runs.build_model_section(["contextual", "usef"]) | {"cue_configs": {"speaker": {"freeze_backbone": True}}}
    second = runs.write_recipe(tmp_path / "second.yaml", speech_directory, section)
    assert runs.run_train(second, tmp_path / "model", "--pretrained.speaker", tmp_path / "encoder") == 0

    model = hf_tse.TSEForExtraction.from_pretrained(tmp_path / "model")
    trained = hf_tse.SpeakerEncoder.from_pretrained(tmp_path / "encoder")
    assert not runs.find_changed_weights(
        runs.get_weights(trained.backbone), runs.get_weights(model.cues.speaker.backbone)
    )
    assert all(parameter.requires_grad for parameter in build_model(load_recipe(second)).parameters())
