import copy
import re
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from hypothesis import example, given, strategies
from markdown_it import MarkdownIt

import hf_tse
from hf_tse.hub.cards import CardInfo, is_user_written, render_card, retarget_card
from tests import tiny
from tests.hub.mock_hub import find_metadata_errors

MODEL = tiny.build_model("fullband", ["speaker_embedding"], causal=True)


def run_snippet(directory, monkeypatch):
    monkeypatch.chdir(directory)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (directory / "README.md").read_text(), re.DOTALL)[1], names)
    return names


@pytest.mark.parametrize("cue", tiny.CUES)
def test_card_snippets_run(cue, tmp_path, monkeypatch):
    model = tiny.build_model("fullband", hf_tse.CUES[cue].config_class.feature_names[:1])
    model.save_pretrained(tmp_path / "model")
    model.cues[cue].save_pretrained(tmp_path / "component")
    assert run_snippet(tmp_path / "model", monkeypatch)["result"]["audio"].shape == (32000,)
    assert type(run_snippet(tmp_path / "component", monkeypatch)["component"]) is type(model.cues[cue])


def test_card_describes_the_model():
    model = tiny.build_model("bsrnn", ["speaker_embedding", "tf_map"], causal=True)
    model.config.speaker_config.credits = ["From elsewhere."]
    text = ModelCard(render_card(model).decode()).text
    for fact in ("`bsrnn`", "`speaker_embedding`, `tf_map`", "16000 Hz", "32 ms, causal", "- From elsewhere."):
        assert fact in text
    # Credits describe the initial weights, not the data of this run.
    assert "was not recorded" not in text
    assert b"was not recorded" in render_card(model, CardInfo(training={"Steps": 2}))


@pytest.mark.parametrize("save", ["model", "trainer"])
def test_only_unedited_generated_card_is_replaced(save, tmp_path):
    readme = tmp_path / "README.md"
    tiny.build_model("bsrnn", ["tf_map"]).save_pretrained(tmp_path)
    readme.write_bytes(readme.read_bytes().replace(b"\n", b"\r\n"))
    trainer = hf_tse.TSETrainer(MODEL, hf_tse.TSETrainingArguments(output_dir=str(tmp_path), report_to=[]))
    save = MODEL.save_pretrained if save == "model" else trainer.save_model
    save(tmp_path)
    assert "`fullband`" in readme.read_text()
    for user_card in (readme.read_bytes().replace(b"## Limits", b"## Caveats"), "Mes mots à moi".encode("latin-1")):
        readme.write_bytes(user_card)
        save(tmp_path)
        assert readme.read_bytes() == user_card


def test_results_are_kept_only_for_the_same_weights(tmp_path):
    MODEL.save_pretrained(tmp_path)
    (tmp_path / "README.md").write_bytes(render_card(MODEL, CardInfo(results={"test": {"si_sdri": 7.25}})))
    model = hf_tse.TSEForExtraction.from_pretrained(tmp_path)
    model.save_pretrained(tmp_path / "copy")
    assert "7.25" in (tmp_path / "copy" / "README.md").read_text()
    next(model.parameters()).data += 1
    model.save_pretrained(tmp_path)
    assert "7.25" not in (tmp_path / "README.md").read_text()


def parse_card(text):
    model = copy.deepcopy(MODEL)
    model.config.credits = [text]
    info = CardInfo(name=text, data=[text], training={text: text}, results={text: {"si_sdri": 1.0}})
    card = retarget_card(render_card(model, info), "me/model")
    assert not is_user_written(card)
    assert find_metadata_errors(card) == []
    blocks = MarkdownIt().enable(["table", "strikethrough"]).parse(ModelCard(card.decode()).text)
    return [token for block in blocks for token in (block, *(block.children or ()))]


@given(strategies.text("a1. \n\r|#<>[]()`*_~+=&:-'\"é\\", min_size=1).filter(str.strip))
@example("<script>alert(1)</script> [link](https://example.org) ![](image.png) &amp;")
@example("1. item")
@example("---")
def test_user_text_is_rendered_literally(text):
    tokens, reference = parse_card(text), parse_card("a")
    assert [token.type for token in tokens] == [token.type for token in reference]
    # The title, the credit, the setting's name and value, and the dataset of the result.
    assert sum(token.type == "text" and token.content == " ".join(text.split()) for token in tokens) >= 5


def test_model_index_has_valid_and_distinct_dataset_types():
    results = {name: {"si_sdri": value} for value, name in enumerate(["validation data", "données", "me/speech"])}
    card = render_card(MODEL, CardInfo(results=results))
    assert len(find_metadata_errors(card)) == 2
    card = retarget_card(card, "me/model")
    assert find_metadata_errors(card) == []
    actual = [
        (row.dataset_type, row.dataset_name, row.metric_value) for row in ModelCard(card.decode()).data.eval_results
    ]
    assert actual == [("local-1", "validation data", 0), ("local-2", "données", 1), ("me/speech", "me/speech", 2)]


def test_bundled_cards_have_valid_metadata():
    cards = list(Path(hf_tse.bundled("voice")).parent.glob("*/README.md"))
    assert len(cards) >= 3
    assert [error for card in cards for error in find_metadata_errors(card.read_bytes())] == []
