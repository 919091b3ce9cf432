import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModel, AutoProcessor

from hf_tse import InputError, TextEncoder
from hf_tse.cli import main
from hf_tse.convert.dae_tse import convert
from tests.convert import dae_tse_release as release
from tests.tiny.voices import compute_snr_db

# The output of DAE-TSE's code for this release, mixture and "he hoped": every 40th sample, and the pooled vector.
EXPECTED = json.loads(Path(__file__).with_name("dae_tse_expected.json").read_text())


@pytest.mark.parametrize(("multi_fuse", "src"), [(False, "."), (True, "backbone/models/checkpoint_150.pt")])
def test_model_output_matches_reference(multi_fuse, src, tmp_path):
    directory, out = release.write_release(tmp_path / "release", multi_fuse), tmp_path / "out"
    main(["convert", "dae-tse", str(directory / src), str(out)])
    inputs = AutoProcessor.from_pretrained(out)(
        mixture=release.make_mixture(), keywords="He hoped!", sampling_rate=16000
    )
    with torch.no_grad():
        estimate = AutoModel.from_pretrained(out)(**inputs).audio_values[0]
    assert compute_snr_db(estimate[::40], EXPECTED["every_block" if multi_fuse else "once"]) > 95


def test_keyword_encoder_converts_alone(tmp_path):
    encoder = AutoModel.from_pretrained(convert(release.write_release(tmp_path) / "kce", tmp_path / "out"))
    assert isinstance(encoder, TextEncoder)
    output = encoder.backbone(
        torch.tensor([[71, 34, 39, 34, 48, 53, 58, 72]]), [torch.from_numpy(release.make_mixture())]
    )
    assert compute_snr_db(output.embedding[0], EXPECTED["pooled"]) > 95


def _modify_encoder_config(change):
    config = release.make_encoder_config()
    change(config)
    return {"encoder": config}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fbank": {"window_type": "hamming"}}, "window_type: hamming"),
        (
            _modify_encoder_config(lambda config: config["kw_net_config"].update(num_phn_token=100)),
            "num_phn_token: 100",
        ),
        (
            _modify_encoder_config(lambda config: config.update(num_kw_block=2)),
            r"lacks the tensor .*keyword_transformer\.1",
        ),
        (
            _modify_encoder_config(lambda config: config["sv_net_config"]["pooling_conf"].update(type="mean")),
            "does not use: .*sv_ce",
        ),
        (
            _modify_encoder_config(lambda config: config["sv_net_config"]["pooling_conf"].update(layer_indices=[0, 5])),
            "layer_indices",
        ),
    ],
)
def test_mismatch_is_rejected_by_name(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        convert(release.write_release(tmp_path, **changes), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_backbone_requires_encoder_config(tmp_path):
    shutil.rmtree(release.write_release(tmp_path) / "kce")
    with pytest.raises(InputError, match="`kce` directory beside"):
        convert(tmp_path / "backbone", tmp_path / "out")
