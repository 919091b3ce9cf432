"""A web page for trying a model. It requires the `demo` extra."""

from ..errors import import_extra

import_extra("gradio", "demo")
import_extra("matplotlib", "demo")

from .server import running, serve  # noqa: E402

__all__ = ["running", "serve"]
