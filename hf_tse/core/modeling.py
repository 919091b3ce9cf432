"""The base class of every model in the package."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn
from transformers import PROCESSOR_MAPPING, PreTrainedModel
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_NAME

from ..errors import InputError
from ..hub.cards import CARD_NAME, is_user_written, read_card, read_source_card, render_card, retarget_card
from ..hub.mixins import HubMixin
from ..hub.validation import check_loading_info
from ..utils.files import add_path_to_errors, as_path, write_files_atomically

_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


class BaseModel(HubMixin, PreTrainedModel):
    """A model that keeps torch's initialization. A module with bare parameters must define `reset_parameters`."""

    # With an empty prefix, the loader drops the first character of some keys.
    base_model_prefix = "tse"
    main_input_name = "input_values"
    supports_gradient_checkpointing = True
    # Losses are already means; otherwise the trainer scales them by accumulation steps and world size.
    accepts_loss_kwargs = False
    # Training checkpoints also contain the parameters of the loss.
    _keys_to_ignore_on_load_unexpected = [r"^training_head\."]

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, strict: bool = True, **kwargs: Any) -> Any:
        """Load a model as transformers does, but only from safetensors.

        Args:
            strict: Reject missing, mismatched and unexpected weights. Pass False to train a changed config from them.
        """
        source = pretrained_model_name_or_path
        output_loading_info = kwargs.pop("output_loading_info", False)
        allow_resized = kwargs.pop("ignore_mismatched_sizes", False)
        kwargs |= {"use_safetensors": True, "weights_only": True, "ignore_mismatched_sizes": strict or allow_resized}
        try:
            model, loading_info = super().from_pretrained(source, *args, output_loading_info=True, **kwargs)
        except SafetensorError as error:
            raise InputError(f"The weights of {str(source)!r} are truncated or damaged: {error}") from None
        if strict:
            check_loading_info(loading_info, source, allow_resized)
        return (model, loading_info) if output_loading_info else model

    def save_pretrained(self, save_directory: str | os.PathLike, is_main_process: bool = True, **kwargs: Any) -> None:
        """Save the config, the weights, a card and, for a full model, the processor.

        No file in `save_directory` is replaced until all of them are written, so a failure leaves the old model.
        """
        kwargs["is_main_process"] = is_main_process
        directory = as_path(save_directory)
        push = self._begin_save(directory, kwargs)
        if not self.should_save_on_this_rank(is_main_process):
            # Every rank takes part in gathering sharded weights.
            PreTrainedModel.save_pretrained(self, directory, **kwargs)
            return
        with add_path_to_errors(directory), write_files_atomically(directory) as staging:
            try:
                self._write_model_files(staging, **kwargs)
            except SafetensorError as error:
                raise OSError(f"Cannot write the weights to {str(directory)!r}: {error}") from None
            if not is_user_written(existing_card := read_card(directory)):
                card = read_source_card(self) or render_card(self)
                (staging / CARD_NAME).write_bytes(retarget_card(card, ".", existing_card=existing_card))
            weight_names = set(filter(_WEIGHT_FILE.fullmatch, (path.name for path in staging.iterdir())))
        # If the sharding changed, the loader could otherwise pick the old weights.
        for path in directory.iterdir():
            if weight_names and _WEIGHT_FILE.fullmatch(path.name) and path.name not in weight_names:
                path.unlink()
        push()

    def _write_model_files(self, directory: Path, **kwargs: Any) -> None:
        PreTrainedModel.save_pretrained(self, directory, **kwargs)
        if not self.state_dict():
            # transformers writes no file for a model without weights, but requires one to load it.
            save_file({}, directory / SAFE_WEIGHTS_NAME, {"format": "pt"})
        # safetensors makes its files readable only by their owner. Some file systems have no modes.
        for path in directory.glob("model*.safetensors"):
            with suppress(OSError):
                shutil.copymode(directory / CONFIG_NAME, path)
        if type(self.config) in PROCESSOR_MAPPING:
            PROCESSOR_MAPPING[type(self.config)].from_config(self.config).save_pretrained(directory)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the parameters, or float32 for a model that has none."""
        return next((weight.dtype for weight in self.parameters() if weight.is_floating_point()), torch.float32)

    @property
    def device(self) -> torch.device:
        return next((weight.device for weight in self.parameters()), torch.device("cpu"))

    def _init_weights(self, module: nn.Module) -> None:
        # BatchNorm's `reset_parameters` would also clear running statistics that were loaded.
        if hasattr(module, "reset_parameters") and not isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.reset_parameters()  # type: ignore[operator]
        else:
            super()._init_weights(module)
