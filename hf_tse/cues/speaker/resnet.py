"""The ResNet speaker network, as implemented in WeSpeaker."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...layers import StridedShortcut
from .configuration import BOTTLENECK_EXPANSION, SpeakerConfig
from .pooling import AttentivePooling, StatisticsPooling


def _make_conv_norm(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))


def _make_shortcut(in_channels: int, out_channels: int, stride: int) -> nn.Module:
    if stride == 1 and in_channels == out_channels:
        return nn.Identity()
    return nn.Sequential(StridedShortcut(in_channels, out_channels, stride), nn.BatchNorm2d(out_channels))


class ResidualBlock(nn.Module):
    """The basic block of ResNet-18 and ResNet34 (He et al., 2016)."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.first = _make_conv_norm(in_channels, out_channels, 3, stride)
        self.second = _make_conv_norm(out_channels, out_channels, 3)
        self.shortcut = _make_shortcut(in_channels, out_channels, stride)

    def forward(self, hidden: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(hidden))) + self.shortcut(hidden))


class BottleneckBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        inner_channels = out_channels // BOTTLENECK_EXPANSION
        self.first = _make_conv_norm(in_channels, inner_channels, 1)
        self.second = _make_conv_norm(inner_channels, inner_channels, 3, stride)
        self.third = _make_conv_norm(inner_channels, out_channels, 1)
        self.shortcut = _make_shortcut(in_channels, out_channels, stride)

    def forward(self, hidden: Tensor) -> Tensor:
        return F.relu(self.third(F.relu(self.second(F.relu(self.first(hidden))))) + self.shortcut(hidden))


class ResNet(nn.Module):
    def __init__(self, config: SpeakerConfig) -> None:
        super().__init__()
        block, expansion = (BottleneckBlock, BOTTLENECK_EXPANSION) if config.resnet_bottleneck else (ResidualBlock, 1)
        self.stem = _make_conv_norm(1, config.channels, 3)
        self.stages = nn.Sequential()
        channels = config.channels
        for stage, depth in enumerate(config.resnet_depths):
            out_channels = expansion * config.channels * 2**stage
            first = block(channels, out_channels, stride=2 if stage else 1)
            self.stages.append(nn.Sequential(first, *(block(out_channels, out_channels) for _ in range(depth - 1))))
            channels = out_channels
        self.pooling = (
            AttentivePooling(config.frame_size, False) if config.uses_attentive_pooling else StatisticsPooling()
        )
        size = config.embedding_size
        self.embedding = nn.Linear(2 * config.frame_size, size)
        self.second_embedding = nn.Linear(size, size) if config.resnet_second_embedding else None

    def forward(self, fbank: Tensor, embed: bool) -> tuple[Tensor, Tensor | None]:
        # Convolutions are faster on this layout.
        image = F.relu(self.stem(fbank.mT[:, None])).contiguous(memory_format=torch.channels_last)
        frames = self.stages(image).flatten(1, 2)
        if not embed:
            return frames.mT, None
        embedding = self.embedding(self.pooling(frames))
        return frames.mT, embedding if self.second_embedding is None else self.second_embedding(F.relu(embedding))
