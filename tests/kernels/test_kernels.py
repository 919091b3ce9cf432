"""The custom kernels match torch's reference implementations."""

import pytest
import torch
import torch.nn.functional as F

from hf_tse import TFGridNetConfig, kernels
from hf_tse.layers import ResidualLSTM
from hf_tse.separators.tf_gridnet import UnfoldedLSTM
from tests import tiny
from tests.tiny.voices import compute_snr_db


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    for name, limit in {
        "dispatch._MIN_ROWS": 1,
        "matmul._MIN_MULTIPLICATIONS": 1,
        "matmul._SLICE_QUERIES": 7,
        "parallel._SLICE_ELEMENTS": 500,
        "lstm._MAX_GROUP_SIZE": 8,
        "lstm.SlicedLSTM._min_group_size": 2,
        "lstm._SLICE_ROWS": 64,
    }.items():
        monkeypatch.setattr(f"hf_tse.kernels.{name}", limit)
    torch.manual_seed(0)


def assert_same_with_gradients(outputs, expected, inputs):
    torch.testing.assert_close(outputs, expected)
    losses = (sum(output.square().mean() for output in group) for group in (outputs, expected))
    torch.testing.assert_close(*(torch.autograd.grad(loss, inputs) for loss in losses))


@pytest.fixture(params=[False, True], ids=["avx512", "avx2"])
def instruction_set(request, monkeypatch):
    monkeypatch.setattr("hf_tse.kernels.dispatch._HAS_ONLY_AVX2", request.param)


@pytest.mark.parametrize("dilation", [1, 4])
@pytest.mark.parametrize(("frames", "patches"), [(1, 1), (7, 6)])
def test_patch_convolution_matches_torch(frames, patches, dilation, instruction_set):
    shapes = (2, frames + 2 * dilation, patches, 5), (4, 45), (4,)
    hidden, weight, bias = tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    kernel = weight.view(4, 3, 3, 5).movedim(-1, 1)
    expected = F.conv2d(hidden.movedim(-1, 1), kernel, bias, padding=(0, 1), dilation=(dilation, 1)).movedim(1, -1)
    assert_same_with_gradients([kernels.patch_convolution(*tensors, dilation)], [expected], tensors)


@pytest.mark.parametrize("shape", [(3, 5), (2, 7, 100, 5), (1, 600, 1)])
def test_pointwise_matches_linear(shape, instruction_set):
    layer, hidden = kernels.Pointwise(shape[-1], 4), torch.randn(shape).transpose(0, -2).requires_grad_()
    expected = F.linear(hidden, layer.weight, layer.bias)
    assert_same_with_gradients([layer(hidden)], [expected], [hidden, *layer.parameters()])


@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize(("steps", "sequences"), [(1, 1), (70, 1), (1, 19), (21, 19)])
def test_sliced_lstm_matches_torch(steps, sequences, directions):
    lstm = kernels.SlicedLSTM(5, 6, directions == 2)
    shapes = [(steps, sequences, 5), (3, 6 * directions), *[(directions, sequences, 6)] * 2]
    inputs, weight, *state = tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def layer(group, state):
        projected, last_state = lstm.forward_projected(group.transpose(0, 1), weight, state)
        return projected.transpose(0, 1), last_state

    projected, last_state = lstm.map_groups(layer, inputs.transpose(0, 1), tuple(state))
    output, expected = lstm(inputs, tuple(state))
    assert_same_with_gradients(
        [projected.transpose(0, 1), *last_state], [output @ weight.T, *expected], [*tensors, *lstm.parameters()]
    )


@pytest.mark.parametrize("separator", tiny.SEPARATORS)
def test_model_matches_reference_layers(separator, use_threads):
    case = tiny.Case(separator, ["contextual", "usef"])
    samples = case.sample(), case.sample(seed=1)
    fast = case.run(*samples)
    with kernels.plain_layers():
        assert compute_snr_db(fast, case.run(*samples)) > 80
    use_threads(2)
    threaded = case.run(*samples)
    assert compute_snr_db(threaded, fast) > 80
    torch.testing.assert_close(case.run(*samples), threaded, rtol=0, atol=0)


@pytest.mark.parametrize("threads", [2, 3, 8])
@pytest.mark.parametrize(("causal", "sequences"), [(True, 5), (False, 3), (False, 7), (False, 30)])
@torch.inference_mode()
def test_threads_preserve_lstm_output_and_state(causal, sequences, threads, use_threads):
    layer, hidden = ResidualLSTM(5, 6, causal), torch.randn(sequences, 40, 5)
    state, caches = tuple(torch.randn(2, 2 - causal, sequences, 6)), ({}, {})
    with kernels.plain_layers():
        expected = layer(hidden, caches[0], state)
    use_threads(threads)
    torch.testing.assert_close((layer(hidden, caches[1], state), caches[1][layer]), (expected, caches[0][layer]))


@pytest.mark.parametrize("width", [3, 12])
def test_attention_matches_torch(width):
    tensors = [torch.randn(2, 3, *shape, requires_grad=True) for shape in ((20, 4), (9, 4), (9, width))]
    expected = F.scaled_dot_product_attention(*tensors)
    assert_same_with_gradients([kernels.attention(*tensors)], [expected], tensors)
    with torch.no_grad():
        torch.testing.assert_close(kernels.attention(*tensors), expected)


@pytest.mark.parametrize(("size", "stride", "steps"), [(1, 1, 5), (4, 1, 9), (4, 3, 9), (4, 2, 1)])
def test_tf_gridnet_fold_matches_transposed_convolution(size, stride, steps):
    layer = UnfoldedLSTM(TFGridNetConfig(hidden_size=4, lstm_size=3, kernel_size=size, stride=stride))
    hidden = torch.randn(1, 2, steps, 4)
    padded = F.pad(layer.norm(hidden[0]), (0, 0, 0, max(size - steps, (size - steps) % stride)))
    output, _ = layer.lstm(padded.transpose(0, 1).unfold(0, size, stride).mT.flatten(2))
    torch.testing.assert_close(layer(hidden), hidden + layer.fold(output.movedim(-1, 0))[:, :steps].permute(2, 1, 0))


def test_activation_checkpointing_preserves_gradients():
    case, gradients = tiny.Case("bsrnn", ["tf_map"]), []
    inputs = case.processor([case.sample()])
    for switch in (case.model.activation_checkpointing_disable, case.model.activation_checkpointing_enable):
        switch()
        gradients.append(torch.autograd.grad(case.model.train()(**inputs).loss, list(case.model.parameters())))
    torch.testing.assert_close(*gradients)
