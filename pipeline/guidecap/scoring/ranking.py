"""Rank several runs, and test each against the best.

One of several equivalent runs ranks first by chance, so the test covers all pairs: the t statistic of a
difference is compared with the maximum over all pairs after the runs' scores are permuted within each group
of images (the max-T method of Westfall and Young). That is exact when all runs are equivalent. A difference
must also pass the permutation test of its pair, which is exact regardless of the other runs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from guidecap.scoring import permutation
from guidecap.scoring.bootstrap import (
    SEED,
    SIGNIFICANCE_LEVEL,
    Difference,
    compute_percentile_intervals,
    resample_scores,
)
from guidecap.scoring.groups import index_groups, sum_by_group
from guidecap.scoring.ranking_metric import RankingMetric, get_image_score
from guidecap.scoring.statistics import ScoredImage, compute_corpus_scores

MIN_STANDARD_ERROR = 1e-3  # above rounding error, so that constant differences have a reproducible t
MAX_BATCH_ELEMENTS = 2**20
TIE_TOLERANCE = 10**-permutation.DIFFERENCE_DECIMALS / 2


@dataclass(frozen=True)
class RankingEntry:
    run_index: int  # in the argument of `rank_runs`
    scores: dict[str, float]
    intervals: dict[str, list[float]]
    difference_from_best: Difference  # in the ranking metric, corrected for multiple comparisons


def rank_runs(runs: Sequence[Sequence[ScoredImage]], metric: RankingMetric) -> list[RankingEntry]:
    """Return the runs sorted by `metric`, best first. They must have the same images in the same order."""
    scores = [compute_corpus_scores(run) for run in runs]
    intervals = list(map(compute_percentile_intervals, resample_scores(*runs)))
    order = sorted(range(len(runs)), key=lambda index: -scores[index][metric])
    image_scores = np.array([[get_image_score(image, metric) for image in run] for run in runs]).T
    differences = compare_with_best(image_scores, order[0], metric, index_groups(runs[-1]))
    best_score = scores[order[0]][metric]
    return [
        RankingEntry(
            index,
            scores[index],
            intervals[index],
            replace(differences[index], before=best_score, after=scores[index][metric]),
        )
        for index in order
    ]


def compare_with_best(
    image_scores: np.ndarray, best_index: int, metric: RankingMetric, group_indices: np.ndarray
) -> list[Difference]:
    """Return each run's difference from run `best_index`. `image_scores` has shape (images, runs)."""
    image_count, run_count = image_scores.shape
    means = image_scores.mean(axis=0).tolist()
    best_scores = image_scores[:, [best_index] * run_count]
    shifts = permutation.compute_critical_shifts(
        best_scores, image_scores, lambda sums: sums / image_count, group_indices
    )
    differences = [
        permutation.summarize_shifts(metric, means[best_index], mean, run_shifts)
        for mean, run_shifts in zip(means, shifts.T, strict=True)
    ]
    group_sums = sum_by_group(image_scores, group_indices)
    if run_count <= 2 or len(group_sums) < permutation.MIN_GROUP_COUNT:
        return differences

    group_scores = group_sums * (len(group_sums) / image_count)  # their mean is the mean over images
    max_statistics = np.sort(_sample_max_statistics(group_scores))[::-1]
    critical_value = max_statistics[math.ceil(SIGNIFICANCE_LEVEL * len(max_statistics)) - 1]
    standard_errors = _compute_standard_errors(group_scores[None])[0, best_index]

    def correct_difference(difference: Difference, standard_error: float) -> Difference:
        margin = critical_value * standard_error
        statistic = (abs(difference.gain) - TIE_TOLERANCE) / standard_error
        return replace(
            difference,
            low=min(difference.low, permutation.clip_difference(metric, difference.gain - margin)),
            high=max(difference.high, permutation.clip_difference(metric, difference.gain + margin)),
            p_value=max(difference.p_value, float((max_statistics >= statistic).mean())),
        )

    return list(map(correct_difference, differences, standard_errors, strict=True))


def _sample_max_statistics(group_scores: np.ndarray) -> np.ndarray:
    """Return the largest t of any pair of runs, for the identity and for seeded permutations."""
    generator = np.random.default_rng(SEED)
    batch_size = max(1, MAX_BATCH_ELEMENTS // (group_scores.shape[1] * max(group_scores.shape)))
    batches = [_compute_max_statistics(group_scores[None])]
    for start in range(1, permutation.PERMUTATION_COUNT, batch_size):
        copy_count = min(batch_size, permutation.PERMUTATION_COUNT - start)
        copies = np.tile(group_scores, (copy_count, 1, 1))
        batches.append(_compute_max_statistics(generator.permuted(copies, axis=2, out=copies)))
    return np.concatenate(batches)


def _compute_max_statistics(scores: np.ndarray) -> np.ndarray:
    """Map `scores` of shape (batch, groups, runs) to shape (batch,)."""
    means = scores.mean(axis=1, keepdims=True)
    return ((means - means.mT) / _compute_standard_errors(scores)).max(axis=(1, 2))


def _compute_standard_errors(scores: np.ndarray) -> np.ndarray:
    """Map `scores` of shape (batch, groups, runs) to each mean difference's error, (batch, runs, runs)."""
    group_count = scores.shape[1]
    centered = scores - scores.mean(axis=1, keepdims=True)
    covariances = centered.mT @ centered / (group_count * (group_count - 1))
    variances = covariances.diagonal(axis1=1, axis2=2)[:, None]
    return np.sqrt((variances + variances.mT - 2 * covariances).clip(min=MIN_STANDARD_ERROR**2))
