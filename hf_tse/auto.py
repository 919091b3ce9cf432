"""Registers the package with transformers' Auto classes and with `pipeline`."""

from inspect import signature
from typing import Any

from transformers import AutoConfig, AutoModel, AutoProcessor, pipeline
from transformers.pipelines import PIPELINE_REGISTRY
from transformers.utils import copy_func

from .configuration_tse import TSEConfig
from .core.locating import locate_model
from .modeling_tse import TSEForExtraction
from .pipeline import TASK, TSEPipeline
from .pretrained import bundled, list_bundled_models
from .processing_tse import TSEProcessor

# The `pipeline_tag` of these models on the Hub, which `pipeline(model=...)` takes as the task.
_HUB_TASK = "audio-to-audio"


def register_with_transformers() -> None:
    AutoConfig.register(TSEConfig.model_type, TSEConfig, exist_ok=True)
    AutoModel.register(TSEConfig, TSEForExtraction, exist_ok=True)
    AutoProcessor.register(TSEConfig, TSEProcessor, exist_ok=True)
    PIPELINE_REGISTRY.register_pipeline(
        TASK,
        pipeline_class=TSEPipeline,
        pt_model=TSEForExtraction,
        default={"model": (bundled(), "main")},
        type="audio",
    )
    PIPELINE_REGISTRY.task_aliases.setdefault(_HUB_TASK, TASK)
    _wrap_pipeline_factory()


def _wrap_pipeline_factory() -> None:
    """Make `transformers.pipeline` resolve bundled model names. Other calls are passed through unchanged.

    It queries the Hub before it calls any class of this package, and has no hook. The function object is modified in
    place because programs often import it before they import `hf_tse`.
    """
    original, pipeline_signature = copy_func(pipeline), signature(pipeline)

    def create_pipeline(task: str | None = None, model: Any = None, *args: Any, **kwargs: Any) -> Any:
        if task == TASK and model is None and not args and kwargs.get("config") is None:
            model, kwargs = bundled(), {"is_default_model": True} | kwargs
        elif task in (TASK, _HUB_TASK, None) and isinstance(model, str) and model in list_bundled_models():
            task, model = TASK, locate_model(model)
        return original(task, model, *args, **kwargs)

    def call_wrapper(*args: Any, _wrapper: Any, **kwargs: Any) -> Any:
        return _wrapper(*args, **kwargs)

    pipeline.__code__, pipeline.__defaults__ = call_wrapper.__code__, None
    pipeline.__kwdefaults__ = {"_wrapper": create_pipeline}
    pipeline.__signature__ = pipeline_signature
