"""Lets transformers find the classes of this model. They come with the hf_tse package."""

from hf_tse import TSEConfig, TSEForExtraction, TSEProcessor  # noqa: F401
