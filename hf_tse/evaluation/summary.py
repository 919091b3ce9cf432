"""Means and confidence intervals from running sums, so that memory does not grow with the data."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit

CONFIDENCE = 0.95
# A corpus's word error rate is its errors divided by its words.
_WEIGHT_NAMES = {"wer": "word_count", "mixture_wer": "word_count"}


class RunningMean:
    """A weighted mean whose interval takes the mixture as the unit, since the targets of a mixture are not independent.

    Consecutive samples with the same `mixture_id` form a cluster.
    """

    def __init__(self) -> None:
        self._mixture_id: str | None = None
        self._mixture_count = 0
        self.count = 0
        # Vectors of (weighted sum, total weight), and the sum of their outer products over finished mixtures.
        self._current = np.zeros(2)
        self._totals = np.zeros(2)
        self._products = np.zeros((2, 2))

    def add_value(self, value: float, mixture_id: str, weight: float = 1) -> None:
        if mixture_id != self._mixture_id:
            self._products += np.outer(self._current, self._current)
            self._mixture_id, self._current = mixture_id, np.zeros(2)
            self._mixture_count += 1
        self._current += (weight * value, weight)
        self._totals += (weight * value, weight)
        self.count += 1

    @property
    def mean(self) -> float:
        return float(self._totals[0] / self._totals[1])

    def compute_interval(self, is_proportion: bool = False) -> list[float] | None:
        """Return Student's interval from the cluster-robust variance, or Wilson's for a proportion.

        The result is None for a single mixture.
        """
        mixture_count, mean = self._mixture_count, self.mean
        if mixture_count < 2:
            return None
        residual = np.array([1, -mean])
        squares = float(residual @ (self._products + np.outer(self._current, self._current)) @ residual)
        variance = max(squares, 0) * mixture_count / (mixture_count - 1) / float(self._totals[1]) ** 2
        quantile = float(stdtrit(mixture_count - 1, (1 + CONFIDENCE) / 2))
        if not is_proportion:
            return [mean - quantile * math.sqrt(variance), mean + quantile * math.sqrt(variance)]
        # Wilson's interval, with the effective number of independent samples.
        effective_count = min(mean * (1 - mean) / variance, self.count) if variance > 1e-15 else mixture_count
        correction = quantile**2 / effective_count
        center, half_width = mean + correction / 2, math.sqrt(correction * mean * (1 - mean) + correction**2 / 4)
        return [max((center - half_width) / (1 + correction), 0.0), min((center + half_width) / (1 + correction), 1.0)]


class Summary:
    def __init__(self) -> None:
        self._sample_count = 0
        self._means: dict[str, RunningMean] = defaultdict(RunningMean)

    def add_scores(self, scores: Mapping[str, float], mixture_id: str) -> None:
        self._sample_count += 1
        for name, value in scores.items():
            self._means[name].add_value(value, mixture_id, scores[_WEIGHT_NAMES[name]] if name in _WEIGHT_NAMES else 1)

    def to_dict(self, names: Sequence[str]) -> dict[str, Any]:
        """Return each score's mean, their `intervals`, and the `counts` of those that only some samples have."""
        means = {name: self._means[name] for name in names if name in self._means}
        summary: dict[str, Any] = {"samples": self._sample_count} | {name: mean.mean for name, mean in means.items()}
        summary["intervals"] = {
            name: mean.compute_interval(is_proportion=name == "accuracy") for name, mean in means.items()
        }
        if counts := {name: mean.count for name, mean in means.items() if mean.count != self._sample_count}:
            summary["counts"] = counts
        return summary
