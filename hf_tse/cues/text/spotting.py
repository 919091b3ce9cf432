"""Keyword spotting: the search for a phoneme sequence among frames."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# The cost of each frame between two phonemes of the keywords, which favors compact matches.
_GAP_COST = 0.5
_MASKED_SCORE = -1e4


def split_windows(start: float, end: float, window: float) -> list[tuple[float, float]]:
    """Return equal windows that overlap by at least half, so that one of them contains any short phrase."""
    if end - start <= window:
        return [(start, end)]
    hop_count = math.ceil((end - start - window) / (window / 2))
    starts = [start + (end - start - window) * index / hop_count for index in range(hop_count + 1)]
    return [(first, first + window) for first in starts]


def spot_keywords(evidence: Tensor, frame_mask: Tensor, phoneme_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Sum over all monotonic alignments that assign one frame to each phoneme.

    Args:
        evidence: The log probability that a frame is a phoneme, (batch, frames, phonemes).

    Returns:
        The log match score, (batch,), and each frame's weight in the match, (batch, frames).
    """
    evidence = evidence.masked_fill(~frame_mask[..., None], _MASKED_SCORE)
    forward_scores = _compute_path_scores(evidence, phoneme_mask)
    backward_scores = _compute_path_scores(evidence.flip(1, 2), phoneme_mask.flip(1)).flip(1, 2)
    scores = (forward_scores + evidence + backward_scores).masked_fill(~frame_mask[..., None], -torch.inf)
    weights = (scores.softmax(1) * phoneme_mask[:, None]).sum(2) / phoneme_mask.sum(1, keepdim=True)
    return scores[..., 0].logsumexp(1), weights


def _compute_path_scores(evidence: Tensor, phoneme_mask: Tensor) -> Tensor:
    """Return, for each frame and phoneme, the log weight of all alignments of the earlier phonemes."""
    ramp = _GAP_COST * torch.arange(evidence.shape[1], device=evidence.device)
    paths = [torch.zeros_like(evidence[..., 0])]
    for phoneme in range(1, evidence.shape[2]):
        cumulative = (paths[-1] + evidence[..., phoneme - 1] + ramp).logcumsumexp(1) - ramp
        is_transition = phoneme_mask[:, phoneme - 1, None] & phoneme_mask[:, phoneme, None]
        paths.append(torch.where(is_transition, F.pad(cumulative[:, :-1], (1, 0), value=_MASKED_SCORE), 0))
    return torch.stack(paths, 2)
