import pytest
import torch

from hf_tse.training.optimizers import Float32Muon


@pytest.mark.parametrize("shape", [(32, 80), (80, 32)])
def test_float32_muon_matches_torch_updates_and_state(shape):
    results = []
    for muon in (torch.optim.Muon, Float32Muon):
        torch.manual_seed(0)
        matrix, unused = (torch.nn.Parameter(0.01 * torch.randn(shape)) for _ in range(2))
        optimizer = muon([matrix, unused], lr=0.1, weight_decay=2, momentum=0.9, adjust_lr_fn="match_rms_adamw")
        for _ in range(3):
            matrix.grad = torch.randn(shape)
            optimizer.step()
        results.append((matrix.detach(), unused.detach(), optimizer.state_dict()["state"]))
    (expected, *expected_state), (actual, *actual_state) = results
    assert (actual - expected).norm() < 0.03 * expected.norm()
    torch.testing.assert_close(actual_state, expected_state)
