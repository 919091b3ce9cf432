import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests import tiny
from tests.tiny.voices import RATE, compute_snr_db


class UnsupportedOnMPS(TorchFunctionMode):
    """Records what MPS lacks: complex linear algebra, and float64 that does not derive from `device="cpu"`."""

    def __init__(self):
        super().__init__()
        self.calls = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        inputs, outputs = ([leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)] for tree in (args, result))
        has_double_input, has_double_output = (
            any(tensor.dtype in (torch.double, torch.cdouble) for tensor in tensors) for tensors in (inputs, outputs)
        )
        name = getattr(func, "__name__", "")
        is_complex_linalg = name.startswith("linalg_") and any(tensor.is_complex() for tensor in inputs)
        if is_complex_linalg or (has_double_output and not has_double_input and (kwargs or {}).get("device") != "cpu"):
            self.calls.add(name)
        return result


def test_mps_check_detects_unsupported_calls():
    with UnsupportedOnMPS() as mode:
        torch.linalg.inv(torch.eye(2, dtype=torch.cfloat)).real.double()
    assert mode.calls == {"linalg_inv", "double"}


@pytest.mark.parametrize("separator", tiny.SEPARATORS)
def test_forward_avoids_operators_that_mps_lacks(separator):
    optional_modules = {"num_further_passes": 1, "num_beamforming_passes": 1} if separator == "fullband" else {}
    case = tiny.Case(separator, tiny.list_compatible_features(separator), separator_config=optional_modules)
    inputs = case.processor([case.sample(0.1)])
    with UnsupportedOnMPS() as mode, torch.no_grad():
        case.model(**inputs)
    assert mode.calls == set()


@torch.no_grad()
def test_start_aligns_encoded_cues_with_window():
    case = tiny.Case("bsrnn", ["cdf"])
    sample = case.sample() | {"direction": [[0, 30, 0], [0.1, 130, 0]]}
    shifted = {"direction": [[0, 77, 0], [9, 30, 0], [10.1, 130, 0]]}
    cues = case.model.encode_cues(**case.processor.collate([case.processor.prepare_cues(shifted, None)]))
    inputs = case.processor([{"mixture": case.processor.open_mixture(sample)}], with_cues=False)
    assert compute_snr_db(case.model(**inputs, encoded_cues=cues, start=10 * RATE).audio_values, case.run(sample)) > 100
    assert compute_snr_db(case.model(**inputs, encoded_cues=cues).audio_values, case.run(sample)) < 80
