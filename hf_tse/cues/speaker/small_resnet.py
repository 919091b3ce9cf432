"""A small ResNet speaker network, which trains in a minute on a GPU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...layers import SmallBatchNorm1d
from .configuration import SpeakerConfig
from .pooling import AttentivePooling
from .resnet import ResidualBlock

# Above the rounding noise of bf16, for a channel that is constant in a clip.
_VARIANCE_FLOOR = 1e-4


class SmallResNet(nn.Module):
    def __init__(self, config: SpeakerConfig) -> None:
        super().__init__()
        first, second, third = config.channels, 2 * config.channels, config.channels * 8 // 3
        stem = nn.Conv2d(1, first, (5, 3), (2, 1), (2, 1), bias=False)
        self.stem = nn.Sequential(stem, nn.BatchNorm2d(first), nn.ReLU())
        self.stages = nn.Sequential(
            ResidualBlock(first, first),
            ResidualBlock(first, second, stride=2),
            ResidualBlock(second, second),
            ResidualBlock(second, third, stride=2),
            ResidualBlock(third, third),
        )
        frame_size, size = config.frame_size, config.embedding_size
        frame_proj = nn.Conv1d(third * -(-config.mel_bins // 8), frame_size, 1)
        self.frame_proj = nn.Sequential(frame_proj, nn.ReLU(), SmallBatchNorm1d(frame_size))
        self.pooling = AttentivePooling(frame_size, False, _VARIANCE_FLOOR)
        self.embedding = nn.Sequential(
            SmallBatchNorm1d(2 * frame_size), nn.Linear(2 * frame_size, size), SmallBatchNorm1d(size)
        )

    def forward(self, fbank: Tensor, embed: bool) -> tuple[Tensor, Tensor | None]:
        image = self.stem(fbank.mT[:, None]).contiguous(memory_format=torch.channels_last)
        frames = self.frame_proj(self.stages(image).flatten(1, 2))
        if not embed:
            return frames.mT, None
        embedding = self.embedding(self.pooling(frames))
        # A cosine classifier leaves the norm arbitrary.
        return frames.mT, F.rms_norm(embedding, embedding.shape[-1:], eps=1e-6)
