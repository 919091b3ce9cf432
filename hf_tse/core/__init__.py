"""Base classes, the registry and batching helpers that separators, cues and the full model share."""

from .components import Component
from .configuration import BaseConfig
from .modeling import BaseModel
from .registry import Registry

__all__ = ["BaseConfig", "BaseModel", "Component", "Registry"]
