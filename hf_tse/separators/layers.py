"""Layers that several separators share. Hidden states have their channels on the last axis."""

import torch
from torch import Tensor, nn

from ..conditioning import Conditioner, Site
from ..kernels import LSTMState
from ..layers import StreamingCache, pad_time


class GlobalNorm(nn.GroupNorm):
    """Normalizes (batch, bands, frames, channels) over all axes except the batch."""

    def __init__(self, channels: int, eps: float = 1e-5) -> None:
        super().__init__(1, channels, eps)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(-1, 1)).movedim(1, -1)


class DepthwiseConv(nn.Conv1d):
    """Convolves (..., frames, channels) over frames, as a sum of shifted slices: faster than torch's kernel."""

    def __init__(self, channels: int, kernel_size: int, dilation: int, causal: bool = False) -> None:
        super().__init__(channels, channels, kernel_size, dilation=dilation, groups=channels)
        self.future = 0 if causal else dilation * (kernel_size // 2)
        self.past = dilation * (kernel_size - 1) - self.future

    def forward(self, input: Tensor, cache: StreamingCache | None = None) -> Tensor:
        assert self.bias is not None
        padded = pad_time(self, input, self.past, self.future, cache, dim=-2)
        taps = self.weight[:, 0].T.contiguous().to(input.dtype)
        shifted = [padded.narrow(-2, index * self.dilation[0], input.shape[-2]) for index in range(len(taps))]
        output = torch.addcmul(self.bias.to(input.dtype), shifted[0], taps[0])
        for frames, tap in zip(shifted[1:], taps[1:], strict=True):
            output.addcmul_(frames, tap)
        return output


class GridConv(nn.Conv2d):
    """A convolution that keeps the frames and bins of (batch, frames, bins, channels)."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: tuple[int, int] = (3, 3), groups: int = 1
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, padding="same", groups=groups)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(-1, 1)).movedim(1, -1)


def make_band_state_site(lstm_size: int, hop: int) -> Site:
    """Return the `state` site: per frame, the initial hidden and cell states of a bidirectional LSTM over bands."""
    return Site(4 * lstm_size, hop)


def compute_band_state(condition: Conditioner, hidden: Tensor, lstm_size: int) -> LSTMState | None:
    """Return the initial state for `hidden`, (batch, bands, frames, channels), or None if nothing is injected."""
    if not condition.uses_site("state"):
        return None
    batch_size, _, num_frames, _ = hidden.shape
    state = condition("state", hidden.new_zeros(batch_size, 1, num_frames, 4 * lstm_size))
    output, cell = state.reshape(batch_size * num_frames, 2, 2, -1).permute(1, 2, 0, 3).contiguous()
    return output, cell
