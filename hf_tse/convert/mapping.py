"""Maps a source state dict to this package's keys, and checks that every tensor is used."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Self

import torch
from torch import Tensor

from ..core import BaseConfig, BaseModel
from ..errors import InputError


class KeyMapper:
    """Builds a target state dict from a source one. A missing or unused tensor is an error.

    A `source` or `target` argument is the key of a tensor or the prefix of a module's tensors.

    Example:
        >>> mapper = KeyMapper({"net.fc.weight": torch.ones(2, 2), "net.step": torch.tensor(9)})
        >>> mapper.with_prefixes("net", "encoder").rename_key("fc", "projection")
        >>> mapper.ignore_keys("net.step")
        >>> list(mapper.get_state_dict())
        ['encoder.projection.weight']
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._used_keys: set[str] = set()
        self._mapped: dict[str, Tensor] = {}
        self._source_prefix = self._target_prefix = ""

    def with_prefixes(self, source: str = "", target: str = "") -> Self:
        """Return a view whose keys are relative to the modules `source` and `target`."""
        view = copy(self)
        view._source_prefix = _join_keys(self._source_prefix, source)
        view._target_prefix = _join_keys(self._target_prefix, target)
        return view

    def has_key(self, source: str) -> bool:
        return bool(self._find_keys(source))

    def get_tensor(self, source: str) -> Tensor:
        """Return a source tensor and mark it as used."""
        key = _join_keys(self._source_prefix, source)
        if key not in self._tensors:
            raise InputError(f"The checkpoint lacks the tensor {key!r}, which its config requires.")
        self._used_keys.add(key)
        return self._tensors[key]

    def set_tensor(self, target: str, tensor: Tensor) -> None:
        self._mapped[_join_keys(self._target_prefix, target)] = tensor

    def set_layer(self, target: str, weight: Tensor, bias: Tensor) -> None:
        self.set_tensor(f"{target}.weight", weight)
        self.set_tensor(f"{target}.bias", bias)

    def rename_key(self, source: str, target: str) -> None:
        prefix = _join_keys(self._source_prefix, source)
        for key in self._find_keys(source) or [prefix]:
            suffix = key.removeprefix(prefix).lstrip(".")
            self.set_tensor(_join_keys(target, suffix), self.get_tensor(_join_keys(source, suffix)))

    def rename_keys(self, targets_by_source: Mapping[str, str]) -> None:
        for source, target in targets_by_source.items():
            self.rename_key(source, target)

    def ignore_keys(self, *sources: str) -> None:
        """Drop tensors that inference does not use, if they are present."""
        self._used_keys.update(key for source in sources for key in self._find_keys(source))

    def ignore_alias(self, alias: str, original: str) -> None:
        """Drop the second name of a shared module. A tensor that differs from the original's stays unused."""
        alias_prefix, original_prefix = (_join_keys(self._source_prefix, name) for name in (alias, original))
        for key in self._find_keys(alias):
            tensor = self._tensors.get(original_prefix + key.removeprefix(alias_prefix))
            if tensor is not None and torch.equal(tensor, self._tensors[key]):
                self._used_keys.add(key)

    def get_state_dict(self) -> dict[str, Tensor]:
        _reject_unused([key for key in self._tensors if key not in self._used_keys])
        return self._mapped

    def build_model[Model: BaseModel](self, model_class: type[Model], config: BaseConfig, credit: str) -> Model:
        """Return a model with exactly the mapped weights, whose shapes may differ by axes of length one.

        `credit` is a plain-text sentence on their origin, which the config passes on to every model card.
        """
        config.add_credits([credit])
        with torch.device("meta"):
            model = model_class(config)
        expected = model.state_dict()
        state = {key: _cast_like(tensor, expected[key], key) for key, tensor in self._mapped.items() if key in expected}
        if missing := [key for key in expected if key not in state]:
            raise InputError(f"The checkpoint lacks the weights for {_format_keys(missing)}.")
        _reject_unused([key for key in self.get_state_dict() if key not in expected])
        model.load_state_dict(state, assign=True)
        return model.eval()

    def _find_keys(self, source: str) -> list[str]:
        name = _join_keys(self._source_prefix, source)
        return [key for key in self._tensors if not name or key == name or key.startswith(f"{name}.")]


def _cast_like(tensor: Tensor, expected: Tensor, key: str) -> Tensor:
    if tensor.squeeze().shape != expected.squeeze().shape:
        raise InputError(
            f"The checkpoint does not match its config: {key!r} has the shape {tuple(tensor.shape)}, "
            f"expected {tuple(expected.shape)}."
        )
    if not tensor.isfinite().all():
        raise InputError(f"The checkpoint's weights for {key!r} are not finite.")
    # safetensors rejects tensors that share memory.
    return tensor.reshape(expected.shape).to(expected.dtype).clone(memory_format=torch.contiguous_format)


def _join_keys(*keys: str) -> str:
    return ".".join(filter(None, keys))


def _reject_unused(keys: Sequence[str]) -> None:
    if keys:
        raise InputError(f"The checkpoint has tensors that its config does not use: {_format_keys(keys)}.")


def _format_keys(keys: Sequence[str]) -> str:
    return ", ".join(keys[:4]) + (f" and {len(keys) - 4} more" if len(keys) > 4 else "")
