"""ECAPA-TDNN (Desplanques et al., 2020), as implemented in WeSpeaker."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels import PointwiseConv
from ...layers import SmallBatchNorm1d
from .configuration import SpeakerConfig
from .pooling import AttentivePooling, StatisticsPooling

_RES2_GROUPS = 8
_EXCITATION_SIZE = 128


class TimeDelay(nn.Module):
    """Convolution, ReLU and batch norm on (batch, channels, frames)."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 1, dilation: int = 1) -> None:
        super().__init__()
        self.conv = (
            PointwiseConv(in_channels, out_channels)
            if kernel_size == 1
            else nn.Conv1d(in_channels, out_channels, kernel_size, dilation=dilation, padding="same")
        )
        self.norm = nn.BatchNorm1d(out_channels)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.norm(F.relu(self.conv(hidden)))


class SqueezeExciteRes2Block(nn.Module):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        group = channels // _RES2_GROUPS
        self.enter = TimeDelay(channels, channels)
        self.chain = nn.ModuleList(TimeDelay(group, group, 3, dilation) for _ in range(_RES2_GROUPS - 1))
        self.leave = TimeDelay(channels, channels)
        self.squeeze = nn.Linear(channels, _EXCITATION_SIZE)
        self.excite = nn.Linear(_EXCITATION_SIZE, channels)

    def forward(self, hidden: Tensor) -> Tensor:
        *groups, identity = self.enter(hidden).chunk(_RES2_GROUPS, 1)
        outputs: list[Tensor] = []
        for layer, group in zip(self.chain, groups, strict=True):
            outputs.append(layer(group + outputs[-1] if outputs else group))
        update = self.leave(torch.cat([*outputs, identity], 1))
        gate = self.excite(F.relu(self.squeeze(update.mean(-1)))).sigmoid()
        return hidden + update * gate[..., None]


class EcapaTDNN(nn.Module):
    def __init__(self, config: SpeakerConfig) -> None:
        super().__init__()
        self.stem = TimeDelay(config.mel_bins, config.channels, 5)
        self.blocks = nn.ModuleList(SqueezeExciteRes2Block(config.channels, dilation) for dilation in (2, 3, 4))
        self.aggregate = PointwiseConv(3 * config.channels, config.ecapa_pooled_width)
        self.pooling = (
            AttentivePooling(config.ecapa_pooled_width, config.ecapa_global_context)
            if config.uses_attentive_pooling
            else StatisticsPooling()
        )
        self.norm = SmallBatchNorm1d(2 * config.ecapa_pooled_width)
        self.embedding = nn.Linear(2 * config.ecapa_pooled_width, config.embedding_size)

    def forward(self, fbank: Tensor, embed: bool) -> tuple[Tensor, Tensor | None]:
        stages = [self.stem(fbank.mT)]
        for block in self.blocks:
            stages.append(block(stages[-1]))
        if not embed:
            return stages[-1].mT, None
        pooled = self.pooling(F.relu(self.aggregate(torch.cat(stages[1:], 1))))
        return stages[-1].mT, self.embedding(self.norm(pooled))
