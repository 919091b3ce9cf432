import pytest
import torch

import hf_tse
from hf_tse.convert.mapping import KeyMapper


def test_alias_must_have_same_weights():
    mapper = KeyMapper(
        {"net.a": torch.ones(1), "net.b": torch.ones(1), "alias.a": torch.ones(1), "alias.b": torch.zeros(1)}
    )
    mapper.rename_key("net", "target")
    mapper.ignore_alias("alias", "net")
    with pytest.raises(hf_tse.InputError, match=r"does not use: alias\.b\.$"):
        mapper.get_state_dict()
