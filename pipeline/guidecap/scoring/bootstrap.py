"""Confidence intervals of the scores, by the percentile bootstrap over groups of images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from guidecap.scoring.groups import index_groups, sum_by_group
from guidecap.scoring.statistics import DECIMALS, METRICS, ScoredImage, compute_scores, stack_statistics

RESAMPLE_COUNT = 2000
SEED = 0
CONFIDENCE_LEVEL = 0.95
SIGNIFICANCE_LEVEL = round(1 - CONFIDENCE_LEVEL, 3)


@dataclass(frozen=True)
class Difference:
    """One metric in two runs. `low` and `high` bound `after - before`, and `p_value` is two-sided."""

    before: float
    after: float
    low: float
    high: float
    p_value: float

    @property
    def gain(self) -> float:
        return self.after - self.before

    @property
    def is_significant(self) -> bool:
        return self.p_value < SIGNIFICANCE_LEVEL

    def serialize(self) -> dict[str, float]:
        gain = round(self.gain, DECIMALS)
        return {"difference": gain, "low": self.low, "high": self.high, "p": self.p_value}


def compute_intervals(images: Sequence[ScoredImage]) -> dict[str, list[float]]:
    """Return the lower and upper bound of each metric."""
    (resampled_scores,) = resample_scores(images)
    return compute_percentile_intervals(resampled_scores)


def resample_scores(*runs: Sequence[ScoredImage]) -> list[np.ndarray]:
    """Return each run's scores, of shape (RESAMPLE_COUNT, metric_count). All runs use the same resamples."""
    statistics = sum_by_group(np.hstack([stack_statistics(run) for run in runs]), index_groups(runs[-1]))
    group_count = len(statistics)
    generator = np.random.default_rng(SEED)
    sums = []
    for _ in range(RESAMPLE_COUNT):
        group_indices = generator.integers(group_count, size=group_count)
        weights = np.bincount(group_indices, minlength=group_count).astype(float)
        # einsum, because BLAS may sum two equal columns differently and make a run differ from itself.
        sums.append(np.einsum("i,ij->j", weights, statistics))
    return [compute_scores(run_sums) for run_sums in np.hsplit(np.array(sums), len(runs))]


def compute_percentile_intervals(resampled_scores: np.ndarray) -> dict[str, list[float]]:
    """Return the lower and upper bound of each metric, given one run's result of `resample_scores`."""
    tail_probability = (1 - CONFIDENCE_LEVEL) / 2
    bounds = np.quantile(resampled_scores, [tail_probability, 1 - tail_probability], axis=0)
    return dict(zip(METRICS, bounds.T.round(DECIMALS).tolist(), strict=True))
