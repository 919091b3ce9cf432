import torch

from tests import tiny


def test_campplus_provides_features_and_gradients_to_a_separator():
    cue_configs = {"speaker": {"backbone": "campplus", "mel_bins": 20}}
    case = tiny.Case("bsrnn", ["speaker_embedding", "contextual"], cue_configs=cue_configs)
    case.model.train()(**case.processor([case.sample(), case.sample(speaker=1)])).loss.backward()
    gradients = [parameter.grad for parameter in case.model.cues["speaker"].parameters()]
    assert all(gradient.isfinite().all() for gradient in gradients) and gradients[0].any()


@torch.no_grad()
def test_exported_campplus_accepts_another_segment_count():
    encoder = tiny.build_model("bsrnn", ["speaker_embedding"], cue_configs={"speaker": {"backbone": "campplus"}}).cues[
        "speaker"
    ]
    backbone, fbank = encoder.backbone, torch.randn(1, 430, 80)
    for block in backbone.blocks:
        block.layers = block.layers[:1]
        block.norm, block.projection = torch.nn.Identity(), torch.nn.LazyLinear(block.projection.out_features)
    expected = backbone(fbank, True)
    shapes = ({1: torch.export.Dim.DYNAMIC}, None)
    exported = torch.export.export(backbone, (torch.randn(1, 250, 80), True), dynamic_shapes=shapes).module()
    torch.testing.assert_close(exported(fbank, True), expected)
