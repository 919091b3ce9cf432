"""Separators and cues by name, including those that other packages declare as `hf_tse` entry points."""

from collections.abc import Iterator, Mapping
from functools import cache
from importlib.metadata import entry_points

from transformers import AutoConfig, AutoModel

from ..errors import check_names
from .modeling import BaseModel


@cache
def load_plugins() -> None:
    """Import every `hf_tse` entry point, which registers its components."""
    for entry_point in entry_points(group="hf_tse"):
        entry_point.load()


class Registry[Model: BaseModel](Mapping[str, type[Model]]):
    """Model classes by component name or `model_type`. `kind` names them in errors."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._classes: dict[str, type[Model]] = {}

    def register(self, model_class: type[Model]) -> type[Model]:
        """Register a model class and its config with `TSEConfig` and the Auto classes. Usable as a decorator."""
        config_class = model_class.config_class
        if not config_class.model_type.startswith("tse_"):
            raise ValueError(f"The `model_type` of {config_class.__name__} must be 'tse_<name>'.")
        AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
        AutoModel.register(config_class, model_class, exist_ok=True)
        self._classes[config_class.get_component_name()] = model_class
        return model_class

    def __getitem__(self, name: str) -> type[Model]:
        name = name.removeprefix("tse_")
        check_names([name], self, self._kind)
        return self._classes[name]

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __iter__(self) -> Iterator[str]:
        load_plugins()
        return iter(self._classes)

    def __len__(self) -> int:
        load_plugins()
        return len(self._classes)
