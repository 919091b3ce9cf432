"""CAM++ (Wang et al., 2023), compatible with the checkpoints of 3D-Speaker and WeSpeaker.

Its time-delay layers work on (batch * frames, channels) rows, so that each 1×1 convolution is one matmul.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels import Pointwise
from ...layers import SmallBatchNorm1d
from .configuration import CAMPPLUS_DEPTHS, CAMPPLUS_GROWTH_DIVISOR, CAMPPLUS_MEL_REDUCTION, SpeakerConfig
from .pooling import pool_statistics

_DILATIONS = (1, 2, 2)
_IMAGE_CHANNELS = 32
_SEGMENT_FRAMES = 100


def _make_conv_norm(in_channels: int, out_channels: int, kernel_size: int = 3, mel_stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, (mel_stride, 1), kernel_size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))


def _convolve_rows(conv: nn.Module, rows: Tensor, batch_size: int) -> Tensor:
    """Apply a (1, kernel_size) convolution to `rows` as a channels-last image. Return (batch, frames, channels)."""
    return conv(rows.reshape(batch_size, 1, -1, rows.shape[-1]).movedim(-1, 1)).movedim(1, -1)[:, 0]


class MelReductionStage(nn.Module):
    """Two residual blocks on (batch, channels, mel_bins, frames). The first halves `mel_bins`."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(_make_conv_norm(channels, channels, mel_stride=stride) for stride in (2, 1, 1, 1))
        self.shortcut = _make_conv_norm(channels, channels, kernel_size=1)

    def forward(self, image: Tensor) -> Tensor:
        # Strides by slicing, for the reason given in `StridedShortcut`.
        image = self.convs[1](self.convs[0](image).relu_()).add_(self.shortcut(image[:, :, ::2])).relu_()
        return self.convs[3](self.convs[2](image).relu_()).add_(image).relu_()


class ContextMaskedLayer(nn.Module):
    """A bottleneck and a dilated convolution, gated by the means of the clip and of the frame's segment."""

    def __init__(self, in_channels: int, hidden_size: int, out_channels: int, dilation: int) -> None:
        super().__init__()
        self.norm = SmallBatchNorm1d(in_channels)
        self.bottleneck = nn.Sequential(Pointwise(in_channels, hidden_size, bias=False), SmallBatchNorm1d(hidden_size))
        self.conv = nn.Conv2d(
            hidden_size, out_channels, (1, 3), padding=(0, dilation), dilation=(1, dilation), bias=False
        )
        self.squeeze = nn.Linear(hidden_size, hidden_size // 2)
        self.excite = nn.Linear(hidden_size // 2, out_channels)

    def forward(self, rows: Tensor, context_weights: Tensor, segment_indices: Tensor) -> Tensor:
        """`context_weights` is (batch, segments, frames), and `segment_indices` is (frames,)."""
        batch_size = context_weights.shape[0]
        hidden = self.bottleneck(self.norm(rows).relu_()).relu_()
        context = context_weights @ hidden.reshape(batch_size, -1, hidden.shape[-1])
        mask = self.excite(self.squeeze(context).relu_()).sigmoid()
        return (_convolve_rows(self.conv, hidden, batch_size) * mask.index_select(1, segment_indices)).flatten(0, 1)


class DenseBlock(nn.Module):
    """Each layer appends its output to the channels, which a final projection halves."""

    def __init__(self, in_channels: int, hidden_size: int, depth: int, dilation: int) -> None:
        super().__init__()
        growth = hidden_size // CAMPPLUS_GROWTH_DIVISOR
        self.layers = nn.ModuleList(
            ContextMaskedLayer(in_channels + index * growth, hidden_size, growth, dilation) for index in range(depth)
        )
        channels = in_channels + depth * growth
        self.norm = SmallBatchNorm1d(channels)
        self.projection = Pointwise(channels, channels // 2, bias=False)

    def forward(self, rows: Tensor, context_weights: Tensor, segment_indices: Tensor) -> Tensor:
        for layer in self.layers:
            rows = torch.cat([rows, layer(rows, context_weights, segment_indices)], 1)
        return self.projection(self.norm(rows).relu_())


class CamPlusPlus(nn.Module):
    def __init__(self, config: SpeakerConfig) -> None:
        super().__init__()
        channels = config.channels
        self.stem = _make_conv_norm(1, _IMAGE_CHANNELS)
        self.stages = nn.Sequential(MelReductionStage(_IMAGE_CHANNELS), MelReductionStage(_IMAGE_CHANNELS))
        self.reduction = _make_conv_norm(_IMAGE_CHANNELS, _IMAGE_CHANNELS, mel_stride=2)
        flat_channels = _IMAGE_CHANNELS * -(-config.mel_bins // CAMPPLUS_MEL_REDUCTION)
        self.subsampling = nn.Sequential(
            nn.Conv2d(flat_channels, channels, (1, 5), (1, 2), (0, 2), bias=False), nn.BatchNorm2d(channels)
        )
        self.blocks = nn.ModuleList()
        for depth, dilation in zip(CAMPPLUS_DEPTHS, _DILATIONS, strict=True):
            self.blocks.append(block := DenseBlock(channels, config.channels, depth, dilation))
            channels = block.projection.out_features
        self.norm = SmallBatchNorm1d(channels)
        self.embedding = nn.Sequential(
            nn.Linear(2 * channels, config.embedding_size, bias=False),
            SmallBatchNorm1d(config.embedding_size, affine=False),
        )

    def forward(self, fbank: Tensor, embed: bool) -> tuple[Tensor, Tensor | None]:
        image = self.stem(fbank.mT[:, None]).contiguous(memory_format=torch.channels_last).relu_()
        image = self.reduction(self.stages(image)).relu_()
        frames = F.relu(_convolve_rows(self.subsampling, image.flatten(1, 2).mT.contiguous(), fbank.shape[0]))
        batch_size, frame_count, _ = frames.shape
        segment_indices = torch.arange(frame_count, device=frames.device) // _SEGMENT_FRAMES
        segments = torch.arange((frame_count + _SEGMENT_FRAMES - 1) // _SEGMENT_FRAMES, device=frames.device)
        is_in_segment = (segment_indices == segments[:, None]).float()
        context_weights = is_in_segment / is_in_segment.sum(1, keepdim=True) + 1 / is_in_segment.sum()
        context_weights = context_weights.to(frames.dtype).expand(batch_size, -1, -1)
        rows = frames.flatten(0, 1)
        for block in self.blocks:
            rows = block(rows, context_weights, segment_indices)
        frames = self.norm(rows).relu_().unflatten(0, (batch_size, frame_count))
        return frames, self.embedding(pool_statistics(frames.mT)) if embed else None
