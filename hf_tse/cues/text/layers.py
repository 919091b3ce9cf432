"""DAE-TSE's Transformer and Conformer layers, on (batch, steps, hidden_size). Masks are false on padding."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ...kernels import Pointwise
from ...layers import SmallBatchNorm1d
from .configuration import TextConfig


class FeedForward(nn.Module):
    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.expand = Pointwise(hidden_size, intermediate_size)
        self.output = Pointwise(intermediate_size, hidden_size)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.output(F.relu(self.expand(hidden)))


class InputProjection(FeedForward):
    """Also adds sinusoidal positions."""

    def forward(self, hidden: Tensor) -> Tensor:
        _, steps, hidden_size = hidden.shape
        rates = torch.exp(torch.arange(0, hidden_size, 2, device=hidden.device) * (-math.log(10000) / hidden_size))
        angles = torch.arange(steps, device=hidden.device)[:, None] * rates
        positions = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
        return super().forward(hidden) * math.sqrt(hidden_size) + positions.to(self.output.weight.dtype)


class Attention(nn.Module):
    def __init__(self, hidden_size: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.query = Pointwise(hidden_size, hidden_size)
        self.key = Pointwise(hidden_size, hidden_size)
        self.value = Pointwise(hidden_size, hidden_size)
        self.output = Pointwise(hidden_size, hidden_size)

    def split_heads(self, hidden: Tensor) -> Tensor:
        return hidden.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)

    def merge_heads(self, attended: Tensor) -> Tensor:
        return self.output(attended.transpose(1, 2).flatten(2))


class SelfAttention(Attention):
    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        queries, keys, values = (self.split_heads(project(hidden)) for project in (self.query, self.key, self.value))
        return self.merge_heads(F.scaled_dot_product_attention(queries, keys, values, mask[:, None, None]))


class KeywordAttention(Attention):
    """Frames attend to phonemes. Also returns the weights, (batch, frames, phonemes), which locate the phonemes."""

    def __init__(self, hidden_size: int, num_heads: int) -> None:
        super().__init__(hidden_size, num_heads)
        self.query_norm = nn.LayerNorm(hidden_size)
        self.key_norm = nn.LayerNorm(hidden_size)
        self.value_norm = nn.LayerNorm(hidden_size)

    def forward(self, hidden: Tensor, keywords: Tensor, keyword_mask: Tensor) -> tuple[Tensor, Tensor]:
        queries = self.split_heads(self.query(self.query_norm(hidden)))
        keys = self.split_heads(self.key(self.key_norm(keywords)))
        values = self.split_heads(self.value(self.value_norm(keywords)))
        scores = (queries / math.sqrt(queries.shape[-1]) @ keys.mT).float()
        weights = scores.masked_fill(~keyword_mask[:, None, None], -torch.inf).softmax(-1)
        return self.merge_heads(weights.to(values.dtype) @ values), weights.mean(1)


class Convolution(nn.Module):
    def __init__(self, hidden_size: int, kernel_size: int) -> None:
        super().__init__()
        self.expand = Pointwise(hidden_size, 2 * hidden_size)
        self.depthwise = nn.Conv1d(hidden_size, hidden_size, kernel_size, padding=kernel_size // 2, groups=hidden_size)
        self.norm = SmallBatchNorm1d(hidden_size)
        self.output = Pointwise(hidden_size, hidden_size)

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        hidden = self.depthwise((F.glu(self.expand(hidden)) * mask[..., None]).mT).mT
        # Padding must stay out of the batch statistics.
        return self.output(F.relu(hidden.index_put((mask,), self.norm(hidden[mask]).to(hidden.dtype))))


class KeywordLayer(GradientCheckpointingLayer):
    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.hidden_size)
        self.attention = SelfAttention(config.hidden_size, config.attention_heads)
        self.feed_forward_norm = nn.LayerNorm(config.hidden_size)
        self.feed_forward = FeedForward(config.hidden_size, config.feed_forward_size)

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        hidden = hidden + self.attention(self.attention_norm(hidden), mask)
        return hidden + self.feed_forward(self.feed_forward_norm(hidden))


class AudioLayer(KeywordLayer):
    def __init__(self, config: TextConfig) -> None:
        super().__init__(config)
        self.macaron_norm = nn.LayerNorm(config.hidden_size)
        self.macaron = FeedForward(config.hidden_size, config.feed_forward_size)
        self.keyword_attention = KeywordAttention(config.hidden_size, config.cross_attention_heads)
        self.convolution_norm = nn.LayerNorm(config.hidden_size)
        self.convolution = Convolution(config.hidden_size, config.conv_kernel_size)

    def forward(  # type: ignore[override]
        self, hidden: Tensor, mask: Tensor, keywords: Tensor, keyword_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        hidden = hidden + 0.5 * self.macaron(self.macaron_norm(hidden))
        hidden = hidden + self.attention(self.attention_norm(hidden), mask)
        attended, weights = self.keyword_attention(hidden, keywords, keyword_mask)
        hidden = hidden + attended
        hidden = hidden + self.convolution(self.convolution_norm(hidden), mask)
        return hidden + self.feed_forward(self.feed_forward_norm(hidden)), weights
