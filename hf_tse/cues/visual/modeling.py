"""The `viseme` feature of MuSE (Pan et al., 2021): a vector for each video frame of the mouth."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...conditioning import Feature
from ...layers import SmallBatchNorm1d, StridedShortcut
from ..base import CueEncoder, register_cue
from .configuration import FRAME_RATE, MAX_GRAY_LEVEL, NUM_STAGES, WINDOW_FRAMES, VisualConfig
from .processing import LipsPreparer

# Outside training, this bounds the memory of the front end's feature maps.
_FRONT_END_BATCH_SIZE = 32


def _build_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=1e-3)


def _build_branch(in_channels: int, channels: int, stride: int) -> nn.Sequential:
    first = nn.Conv2d(in_channels, channels, 3, stride, 1, bias=False)
    return nn.Sequential(
        first, _build_norm(channels), nn.ReLU(inplace=True), nn.Conv2d(channels, channels, 3, 1, 1, bias=False)
    )


class Stage(nn.Module):
    """Two residual units. Unlike in a standard ResNet, the norm follows the sum, and the shortcut bypasses it."""

    def __init__(self, in_channels: int, channels: int, stride: int) -> None:
        super().__init__()
        self.shortcut = nn.Identity() if stride == 1 else StridedShortcut(in_channels, channels, stride)
        self.first = _build_branch(in_channels, channels, stride)
        self.first_norm = _build_norm(channels)
        self.second = _build_branch(channels, channels, 1)
        self.second_norm = _build_norm(channels)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = self.first(hidden) + self.shortcut(hidden)
        return F.relu(self.second_norm(self.second(F.relu(self.first_norm(hidden))) + hidden))


class LipFrontEnd(nn.Module):
    """The lip-reading front end of Afouras et al. (2018): a 3-D convolution, then ResNet-18.

    Neighboring frames are stacked as channels, which computes the 3-D convolution for any subset of frames.
    """

    def __init__(self, config: VisualConfig) -> None:
        super().__init__()
        channels = config.front_end_width
        self.stem = nn.Conv2d(WINDOW_FRAMES, channels, 7, 2, 3, bias=False)
        self.stem_norm = _build_norm(channels)
        downsampling = (Stage(channels * 2**stage, channels * 2 ** (stage + 1), 2) for stage in range(NUM_STAGES - 1))
        self.stages = nn.Sequential(Stage(channels, channels, 1), *downsampling)

    def forward(self, windows: Tensor) -> Tensor:
        """Map standardized (frames, `WINDOW_FRAMES`, height, width) to (frames, hidden_size)."""
        hidden = self.stem_norm(self.stem(windows.contiguous(memory_format=torch.channels_last)))
        return self.stages(F.relu(F.max_pool2d(hidden, 3, 2, 1))).mean((2, 3))


def _unpack_frames(packed: Tensor, mask: Tensor) -> Tensor:
    """Scatter (frames, hidden_size) to the true positions of `mask` in a zero (batch, steps, hidden_size) tensor."""
    return packed.new_zeros(*mask.shape, packed.shape[-1]).index_put((mask,), packed)


class TemporalBlock(nn.Module):
    def __init__(self, hidden_size: int, causal: bool) -> None:
        super().__init__()
        self.context = (2, 0) if causal else (1, 1)
        self.first_norm = SmallBatchNorm1d(hidden_size)
        self.depthwise = nn.Conv1d(hidden_size, hidden_size, 3, groups=hidden_size, bias=False)
        self.activation = nn.PReLU()
        self.second_norm = SmallBatchNorm1d(hidden_size)
        self.pointwise = nn.Linear(hidden_size, hidden_size, bias=False)

    def forward(self, packed: Tensor, mask: Tensor) -> Tensor:
        sequence = _unpack_frames(self.first_norm(F.relu(packed)), mask).mT
        mixed = self.depthwise(F.pad(sequence, self.context)).mT[mask]
        return packed + self.pointwise(self.second_norm(self.activation(mixed)))


@register_cue
class VisualEncoder(CueEncoder):
    """Computes `viseme`. A frame without a face is never encoded, and acts as zero padding for its neighbors."""

    config: VisualConfig
    main_input_name = "lips_values"
    preparer_class = LipsPreparer
    input_names = ("lips_values",)
    masks_padding = True

    def __init__(self, config: VisualConfig) -> None:
        super().__init__(config)
        self.front_end = LipFrontEnd(config)
        self.blocks = nn.ModuleList(
            TemporalBlock(config.hidden_size, config.causal) for _ in range(config.temporal_blocks)
        )
        self.post_init()
        self.train()

    @property
    def samples_per_step(self) -> float:
        return self.config.sampling_rate / FRAME_RATE

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.config.freeze_front_end:
            self.front_end.eval().requires_grad_(False)
        return self

    def forward(self, lips_values: Tensor, lips_lengths: Tensor | None = None) -> dict[str, Feature]:  # type: ignore[override]
        """`lips_values` is (batch, frames, height, width), with gray levels from 0 to 255."""
        batch, steps = lips_values.shape[:2]
        mask = lips_values.flatten(2).amax(2) > 0
        if lips_lengths is not None:
            mask &= torch.arange(steps, device=mask.device) < lips_lengths[:, None]
        if mask.any():
            values = self._encode_frames(lips_values, mask)
        else:
            values = torch.zeros(batch, steps, self.config.hidden_size, dtype=self.dtype, device=mask.device)
        return {"viseme": Feature(values, mask, hop=self.samples_per_step)}

    def _encode_frames(self, lips: Tensor, mask: Tensor) -> Tensor:
        indices = mask.nonzero()
        batch_size = len(indices) if self.front_end.training else _FRONT_END_BATCH_SIZE
        packed = torch.cat(
            [self.front_end(self._gather_windows(lips, mask, batch)) for batch in indices.split(batch_size)]
        )
        for block in self.blocks:
            packed = block(packed, mask)
        return _unpack_frames(packed, mask)

    def _gather_windows(self, lips: Tensor, mask: Tensor, indices: Tensor) -> Tensor:
        """Return the standardized frames around each (row, step) of `indices`, or up to it in a causal model."""
        left_context = WINDOW_FRAMES - 1 if self.config.causal else WINDOW_FRAMES // 2
        rows, unclamped = (
            indices[:, :1],
            indices[:, 1:] + torch.arange(WINDOW_FRAMES, device=indices.device) - left_context,
        )
        steps = unclamped.clamp(0, mask.shape[1] - 1)
        gain = (mask[rows, steps] & (steps == unclamped)) / (MAX_GRAY_LEVEL * self.config.pixel_deviation)
        pixels = lips[rows, steps].float() - MAX_GRAY_LEVEL * self.config.pixel_mean
        return pixels.mul_(gain[..., None, None]).to(self.dtype)
