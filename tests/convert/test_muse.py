import json

import datasets
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModel

from hf_tse import InputError
from hf_tse.cli import main
from hf_tse.convert.muse import convert
from tests import tiny
from tests.tiny.voices import compute_snr_db

CHANNELS = 2


@pytest.fixture
def weights():
    """Random weights with the keys of `visual_frontend.pt`."""
    torch.manual_seed(0)
    convs, norms = {"frontend3D.0": (CHANNELS, 1, 5, 7, 7)}, {"frontend3D.1": CHANNELS}
    for stage in range(4):
        layer, in_channels, channels = (
            f"resnet.layer{stage + 1}",
            CHANNELS * 2 ** max(stage - 1, 0),
            CHANNELS * 2**stage,
        )
        convs |= {
            f"{layer}.conv1a": (channels, in_channels, 3, 3),
            f"{layer}.downsample": (channels, in_channels, 1, 1),
        }
        convs |= {f"{layer}.conv{name}": (channels, channels, 3, 3) for name in ("2a", "1b", "2b")}
        norms |= {f"{layer}.{name}": channels for name in ("bn1a", "outbna", "bn1b", "outbnb")}
    state = {f"{name}.weight": torch.nn.init.kaiming_normal_(torch.empty(shape)) for name, shape in convs.items()}
    for name, channels in norms.items():
        state |= {f"{name}.{suffix}": torch.rand(channels) + 0.5 for suffix in ("weight", "running_var")}
        state |= {f"{name}.{suffix}": torch.randn(channels) / 5 for suffix in ("bias", "running_mean")}
        state[f"{name}.num_batches_tracked"] = torch.tensor(9)
    return state


def compute_reference(weights, lips):
    def activate(hidden, norm):
        statistics = (weights[f"{norm}.{suffix}"] for suffix in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(hidden, *statistics, eps=1e-3).relu()

    hidden = F.conv3d(
        (lips[None, None] / 255 - 0.4161) / 0.1688, weights["frontend3D.0.weight"], None, (1, 2, 2), (2, 3, 3)
    )
    hidden = F.max_pool2d(activate(hidden, "frontend3D.1")[0].transpose(0, 1), 3, 2, 1)
    for stage, stride in enumerate((1, 2, 2, 2), 1):
        layer = f"resnet.layer{stage}"
        shortcut = hidden if stride == 1 else F.conv2d(hidden, weights[f"{layer}.downsample.weight"], stride=stride)
        for unit in "ab":
            inner = F.conv2d(hidden, weights[f"{layer}.conv1{unit}.weight"], None, stride if unit == "a" else 1, 1)
            inner = activate(inner, f"{layer}.bn1{unit}")
            shortcut = shortcut + F.conv2d(inner, weights[f"{layer}.conv2{unit}.weight"], padding=1)
            hidden = activate(shortcut, f"{layer}.outbn{unit}")
    return F.avg_pool2d(hidden, 4).flatten(1)


def test_converted_front_end_matches_reference(weights, tmp_path):
    torch.save(weights, tmp_path / "visual_frontend.pt")
    encoder = AutoModel.from_pretrained(convert(tmp_path, tmp_path / "out"))
    lips = torch.randint(256, (7, 112, 112), dtype=torch.uint8)
    assert compute_snr_db(encoder(lips[None])["viseme"].values[0].detach(), compute_reference(weights, lips)) > 100


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop("resnet.layer3.conv1b.weight"), r"lacks .*layer3\.conv1b"),
        (lambda weights: weights.update({"classifier.weight": torch.ones(2)}), "classifier.weight"),
        (lambda weights: weights.clear() or weights.update(other=torch.ones(2)), "not MuSE's lip front end"),
    ],
)
def test_missing_or_unused_tensor_is_rejected(weights, tmp_path, change, message):
    change(weights)
    torch.save(weights, tmp_path / "front.pt")
    with pytest.raises(InputError, match=message):
        convert(tmp_path / "front.pt", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_recipe_loads_and_freezes_converted_front_end(weights, tmp_path):
    torch.save(weights, tmp_path / "front.pt")
    assert main(["convert", "muse", str(tmp_path / "front.pt"), str(tmp_path / "front")]) == 0
    sample = tiny.make_sample(["visual"])
    row = {name: {"array": sample[name], "sampling_rate": 16000} for name in ("mixture", "target")}
    datasets.Dataset.from_list([row | {"lips": sample["lips"].tolist()}] * 2).save_to_disk(tmp_path / "data")
    visual = tiny.CUES["visual"].SETTINGS | {"front_end_width": CHANNELS, "freeze_front_end": True}
    recipe = {
        "model": {"separator": "fullband", "features": ["viseme"], "cue_configs": {"visual": visual}},
        "pretrained": {"visual": str(tmp_path / "front")},
        "train_data": str(tmp_path / "data"),
        "training": {"max_steps": 2, "output_dir": str(tmp_path / "out")},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    assert main(["train", str(tmp_path / "recipe.yaml")]) == 0
    trained = AutoModel.from_pretrained(tmp_path / "out").cues["visual"]
    converted = AutoModel.from_pretrained(tmp_path / "front")
    torch.testing.assert_close(trained.front_end.state_dict(), converted.front_end.state_dict(), rtol=0, atol=0)
    assert [block.first_norm.num_batches_tracked for block in trained.blocks] == [2, 2]
