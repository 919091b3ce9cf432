"""Layers that separators, cue encoders and fusions share. Hidden states have their features on the last axis."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .kernels import LSTMState, Pointwise, SlicedLSTM, attention, can_use_onednn, linear, map_frames

StreamingCache = dict[nn.Module | str, Any]
"""The state of each causal layer between the chunks of a stream (`Mixture.carry`), keyed by the layer."""

LOOKAHEAD_KEY = "lookahead frames"
"""The `StreamingCache` entry that counts the trailing frames of this chunk that the next chunk repeats."""


def pad_time(
    owner: nn.Module | str, frames: Tensor, past: int, future: int, carry: StreamingCache | None, dim: int
) -> Tensor:
    """Pad `frames` along `dim` with `past` and `future` zeros. In a stream, the past comes from `carry[owner]`."""
    later_axes = (0, 0) * (frames.ndim - 1 - dim % frames.ndim)
    if carry is not None and owner in carry:
        padded = torch.cat([carry[owner], frames], dim)
        padded = F.pad(padded, (*later_axes, 0, future)) if future else padded
    else:
        padded = F.pad(frames, (*later_axes, past, future))
    if carry is not None:
        context = padded.narrow(dim, frames.shape[dim] - carry.get(LOOKAHEAD_KEY, 0), past)
        # A view would keep all of a long chunk in memory, for every layer.
        carry[owner] = context.clone() if frames.shape[dim] > past else context
    return padded


def delay_frames(owner: nn.Module | str, frames: Tensor, cache: StreamingCache | None) -> Tensor:
    """Delay (batch, frames, ...) by one frame."""
    return pad_time(owner, frames, 1, 0, cache, dim=1)[:, :-1]


def compute_power(spectrum: Tensor) -> Tensor:
    """Return the squared magnitude of a complex tensor, without the square root that `abs` would take."""
    return spectrum.real.square() + spectrum.imag.square()


class ZeroLinear(nn.Linear):
    """A linear layer initialized to zero, so that its branch has no effect until it is trained."""

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)


class BandLinear(nn.Module):
    """One linear layer per band: (batch, bands or 1, frames, in_features) to (batch, bands, frames, out_features)."""

    def __init__(self, num_bands: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(num_bands, out_features, in_features))
        self.bias = nn.Parameter(torch.empty(num_bands, out_features))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[-1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, hidden: Tensor) -> Tensor:
        batch_size, _, num_frames, _ = hidden.shape
        if can_use_onednn(hidden[:, 0]):
            bands = hidden.expand(-1, len(self.weight), -1, -1).unbind(1)
            return torch.stack([layer(band) for layer, band in zip(self.get_band_layers(), bands, strict=True)], 1)
        by_band = hidden.transpose(0, 1).flatten(1, 2).expand(len(self.weight), -1, -1)
        projected = torch.baddbmm(self.bias[:, None], by_band, self.weight.mT)
        return projected.unflatten(1, (batch_size, num_frames)).transpose(0, 1)

    def get_band_layers(self) -> list[Callable[[Tensor], Tensor]]:
        return [partial(linear, weight=weight, bias=bias) for weight, bias in zip(self.weight, self.bias, strict=True)]


class SequenceNorm(nn.Module):
    """Normalizes (..., steps, features) over both axes, or `per_step`. `shape` is the shape of the gain and bias."""

    def __init__(self, shape: int | tuple[int, ...], per_step: bool = False, eps: float = 1e-5) -> None:
        super().__init__()
        self.num_axes = 1 if per_step else 2
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(shape))
        self.bias = nn.Parameter(torch.zeros(shape))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.addcmul(self.bias, F.layer_norm(hidden, hidden.shape[-self.num_axes :], eps=self.eps), self.weight)


class ResidualLSTM(nn.Module):
    """A norm, an LSTM and a projection with a residual connection, on (sequences, steps, width)."""

    def __init__(self, width: int, lstm_width: int, causal: bool = False, norm_each_step: bool = False) -> None:
        super().__init__()
        self.norm = SequenceNorm(width, per_step=causal or norm_each_step)
        self.lstm = SlicedLSTM(width, lstm_width, bidirectional=not causal)
        self.projection = nn.Linear(lstm_width * (1 if causal else 2), width)

    def forward(self, hidden: Tensor, carry: StreamingCache | None = None, state: LSTMState | None = None) -> Tensor:
        if carry is not None:
            state = carry.get(self, state)
        hidden, state = self.lstm.map_groups(self._forward_group, hidden, state)
        if carry is not None:
            carry[self] = state
        return hidden

    def _forward_group(self, hidden: Tensor, state: LSTMState | None) -> tuple[Tensor, LSTMState]:
        update, state = self.lstm.forward_projected(self.norm(hidden).transpose(0, 1), self.projection.weight, state)
        return (hidden + update.transpose(0, 1)).add_(self.projection.bias), state


class HeadProjection(nn.Module):
    """A projection with a PReLU and a norm per head. Returns (batch, frames, heads, bins * head_dim)."""

    def __init__(self, hidden_size: int, num_bins: int, num_heads: int, head_dim: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.linear = Pointwise(hidden_size, num_heads * head_dim)
        self.activation = nn.PReLU(num_heads)
        self.norm = SequenceNorm((num_heads, num_bins, head_dim))

    def forward(self, hidden: Tensor) -> Tensor:
        by_head = self.linear(hidden).flatten(0, 1).unflatten(-1, (self.num_heads, -1)).transpose(1, 2)
        return self.norm(self.activation(by_head)).flatten(2).unflatten(0, hidden.shape[:2])


class FrameAttention(nn.Module):
    """Attention between entire time-frequency frames (Wang et al., 2023), on (batch, frames, bins, hidden_size)."""

    def __init__(self, hidden_size: int, num_bins: int, num_heads: int, key_dim: int) -> None:
        super().__init__()
        self.query = HeadProjection(hidden_size, num_bins, num_heads, key_dim)
        self.key = HeadProjection(hidden_size, num_bins, num_heads, key_dim)
        self.value = HeadProjection(hidden_size, num_bins, num_heads, hidden_size // num_heads)
        self.output = HeadProjection(hidden_size, num_bins, 1, hidden_size)

    def project_keys_and_values(self, hidden: Tensor) -> Tensor:
        """Return the keys and values, concatenated on the last axis of (batch, frames, heads, size)."""
        return map_frames(lambda frames: torch.cat([self.key(frames), self.value(frames)], -1), hidden)

    def forward(self, hidden: Tensor, keys_and_values: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask`, (batch, key frames), is False on padding."""
        queries = map_frames(self.query, hidden).transpose(1, 2)
        keys, values = keys_and_values.to(queries.dtype).transpose(1, 2).tensor_split([queries.shape[-1]], -1)
        attended = attention(queries, keys, values, mask).unflatten(-1, (hidden.shape[2], -1)).permute(0, 2, 3, 1, 4)
        return map_frames(lambda frames: self.output(frames.flatten(3)), attended).reshape(hidden.shape)


class StridedShortcut(nn.Conv2d):
    """A 1×1 convolution that strides by slicing: oneDNN's stride corrupts memory on AVX2 below 8 channels."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__(in_channels, out_channels, 1, bias=False)
        self.step = stride

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input[..., :: self.step, :: self.step])


class SmallBatchNorm1d(nn.BatchNorm1d):
    """Uses its running statistics for a single vector, to which cue dropout can reduce any batch."""

    def forward(self, input: Tensor) -> Tensor:
        if input.numel() == self.num_features:
            return F.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return super().forward(input)
