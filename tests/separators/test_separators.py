"""Tests of each separator without cues."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import hf_tse
from hf_tse.separators.layers import DepthwiseConv
from tests import tiny
from tests.tiny.voices import compute_snr_db


def build_separator(name, **settings):
    separator_class = hf_tse.SEPARATORS[name]
    return separator_class(separator_class.config_class.from_fields(**settings))


class RecordingConditioner(hf_tse.Conditioner):
    def __init__(self):
        self.shapes = {}

    def uses_site(self, site):
        return True

    def __call__(self, site, hidden):
        self.shapes[site] = hidden.shape
        return hidden


def run_separator(separator, length):
    condition, waveform = RecordingConditioner(), torch.randn(2, 1, length, generator=torch.Generator().manual_seed(0))
    return separator.eval()(hf_tse.Mixture(waveform, separator.config.grid), condition), condition.shapes


@pytest.mark.parametrize(
    ("name", "wesep_count"),
    # Counted without WeSep's speaker branch. Its Conv-TasNet has 513 biases on the filterbanks, which the paper lacks.
    [("conv_tasnet", 4_985_009 - 513), ("dpccn", 6_300_402), ("nbc2", 938_978), ("tf_gridnet", 8_175_008)],
)
def test_default_parameter_count_matches_wesep(name, wesep_count):
    with torch.device("meta"):
        assert build_separator(name).num_parameters() == wesep_count


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in tiny.SEPARATORS),
        ("conv_tasnet", {"skip_connections": False, "kernel_size": 2}),
        ("dpccn", {"n_fft": 100, "hop_length": 50, "level_sizes": [3, 4, 5, 6], "dense_levels": 4}),
        ("dpccn", {"level_sizes": [4]}),
        ("tf_gridnet", {"kernel_size": 1, "stride": 1}),
        ("tf_gridnet", {"kernel_size": 8, "stride": 8}),
    ],
)
@pytest.mark.parametrize("length", [1, 1279])
def test_sites_match_config_and_every_weight_has_gradient(name, settings, length):
    separator = build_separator(name, **tiny.SEPARATORS[name].SETTINGS | settings)
    estimate, shapes = run_separator(separator, length)
    assert estimate.shape == (2, length)
    assert shapes.keys() == separator.config.sites.keys()
    for key, site in separator.config.sites.items():
        batch, bands, frames, width = shapes[key]
        assert (batch, bands, width) == (2, site.bands, site.width)
        assert length == 1 or abs(frames - length / site.hop) <= 2
    estimate.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in separator.parameters())
    with torch.no_grad():
        assert torch.allclose(run_separator(separator, length)[0], estimate, atol=1e-4)


def test_recurrent_separators_have_state_site():
    for name, module in tiny.SEPARATORS.items():
        separator = build_separator(name, **module.SETTINGS)
        recurrent = any(isinstance(layer, torch.nn.RNNBase) for layer in separator.modules())
        assert ("state" in separator.config.sites) == recurrent


def test_nbc2_norms_do_not_couple_samples_in_training():
    case = tiny.Case("nbc2", ["tf_map"], separator_config={"dropout": 0})
    case.model.train()
    assert compute_snr_db(case.run(case.sample(), case.sample(seed=1))[0], case.run(case.sample())[0]) > 90


@pytest.mark.parametrize("separator", tiny.SEPARATORS)
def test_bfloat16_output_is_close(separator):
    case = tiny.Case(separator, ["tf_map"])
    expected = case.run(case.sample())
    case.model.to(torch.bfloat16)
    assert compute_snr_db(case.run(case.sample()), expected) > 15


@given(st.integers(1, 5), st.integers(1, 9), st.integers(1, 20), st.booleans())
def test_depthwise_convolution_matches_torch(kernel_size, dilation, frames, causal):
    torch.manual_seed(0)
    conv, hidden = DepthwiseConv(4, kernel_size, dilation, causal), torch.randn(2, frames, 4)
    padded = F.pad(hidden.mT, (conv.past, conv.future))
    expected = F.conv1d(padded, conv.weight, conv.bias, dilation=dilation, groups=4).mT
    assert torch.allclose(conv(hidden), expected, atol=1e-5)
    if causal:
        cache = {}
        assert torch.allclose(torch.cat([conv(chunk, cache) for chunk in hidden.split(3, 1)], 1), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("conv_tasnet", {"filter_length": 15}, "`filter_length` must be even"),
        ("dpccn", {"level_sizes": [8, 8]}, "`dense_levels` .5. exceeds"),
        ("dpccn", {"pool_sizes": []}, "`pool_sizes` must be one or more"),
        ("nbc2", {"num_heads": 5}, "`hidden_size` .96. must be a multiple of `num_heads`"),
        ("nbc2", {"dropout": 1}, "`dropout` must be"),
        ("tf_gridnet", {"stride": 5}, "`stride` .5. must not exceed"),
    ],
)
def test_invalid_sizes_are_rejected(name, settings, message):
    with pytest.raises(hf_tse.InputError, match=message):
        hf_tse.TSEConfig.compose(name, ["tf_map"], settings)
