"""Pools (batch, channels, frames) to (batch, 2 * channels) means and standard deviations."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_VARIANCE_FLOOR = 1e-7
_ATTENTION_SIZE = 128


def pool_statistics(frames: Tensor) -> Tensor:
    values = frames.float()
    mean = values.mean(-1)
    variance = (values - mean[..., None]).square().sum(-1) / max(frames.shape[-1] - 1, 1)
    return torch.cat([mean, (variance + _VARIANCE_FLOOR).sqrt()], 1).to(frames.dtype)


class StatisticsPooling(nn.Module):
    def forward(self, frames: Tensor) -> Tensor:
        return pool_statistics(frames)


class AttentivePooling(nn.Module):
    def __init__(self, channels: int, global_context: bool, variance_floor: float = _VARIANCE_FLOOR) -> None:
        super().__init__()
        self.variance_floor = variance_floor
        self.hidden = nn.Conv1d(3 * channels if global_context else channels, _ATTENTION_SIZE, 1)
        self.score = nn.Conv1d(_ATTENTION_SIZE, channels, 1)

    def forward(self, frames: Tensor) -> Tensor:
        channels = frames.shape[1]
        hidden = F.conv1d(frames, self.hidden.weight[:, :channels], self.hidden.bias)
        if self.hidden.in_channels > channels:
            # The context is the same for every frame, so it is projected once.
            hidden = hidden + F.conv1d(pool_statistics(frames)[..., None], self.hidden.weight[:, channels:])
        weights = self.score(hidden.tanh()).float().softmax(-1)
        mean = (weights * frames).sum(-1)
        variance = (weights * frames.float().square()).sum(-1) - mean.square()
        return torch.cat([mean, variance.clamp(min=self.variance_floor).sqrt()], 1).to(frames.dtype)
