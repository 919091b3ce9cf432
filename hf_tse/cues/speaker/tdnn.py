"""A time-delay speaker network that is small enough to pretrain on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...layers import SmallBatchNorm1d
from .configuration import SpeakerConfig
from .pooling import pool_statistics


class SplicedLayer(nn.Module):
    """A convolution over (batch, frames, channels) as one matmul, which is faster and which Muon can train."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 1, dilation: int = 1, stride: int = 1
    ) -> None:
        super().__init__()
        self.offsets = range(0, kernel_size * dilation, dilation)
        self.stride = stride
        self.linear = nn.Linear(kernel_size * in_channels, out_channels)
        self.norm = SmallBatchNorm1d(out_channels)

    def forward(self, hidden: Tensor) -> Tensor:
        frames, context = hidden.shape[1], self.offsets[-1] // 2
        padded = F.pad(hidden, (0, 0, context, context))
        spliced = torch.cat([padded[:, offset : offset + frames : self.stride] for offset in self.offsets], -1)
        return self.norm(F.relu(self.linear(spliced.flatten(0, 1)))).unflatten(0, (len(hidden), -1))


class SmallTDNN(nn.Module):
    def __init__(self, config: SpeakerConfig) -> None:
        super().__init__()
        channels, pooled_channels = config.channels, config.channels * 3 // 2
        self.layers = nn.Sequential(
            SplicedLayer(config.mel_bins, channels, kernel_size=5, stride=2),
            SplicedLayer(channels, channels, kernel_size=3, dilation=2),
            SplicedLayer(channels, channels, kernel_size=3, dilation=3),
        )
        self.widen = SplicedLayer(channels, pooled_channels)
        self.embedding = nn.Sequential(
            SmallBatchNorm1d(2 * pooled_channels),
            nn.Linear(2 * pooled_channels, config.embedding_size),
            SmallBatchNorm1d(config.embedding_size),
        )

    def forward(self, fbank: Tensor, embed: bool) -> tuple[Tensor, Tensor | None]:
        frames = self.layers(fbank)
        if not embed:
            return frames, None
        embedding = self.embedding(pool_statistics(self.widen(frames).mT))
        # A cosine classifier leaves the norm unconstrained.
        return frames, F.rms_norm(embedding, embedding.shape[-1:], eps=1e-6)
