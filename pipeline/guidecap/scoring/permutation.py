"""The paired permutation test of two runs, and the confidence interval that inverts it.

If two runs are equivalent, swapping their captions of any subset of the images leaves the distribution of
the score difference unchanged, so the test has its nominal level at every sample size. Each subset gives a
critical shift: the true difference at which the swapped and the observed statistic would tie. For a mean, it
is the subset's mean difference (Hartigan, 1969). The p-value and the interval both come from these shifts, so
the interval excludes 0 exactly when p is below `SIGNIFICANCE_LEVEL`. A group of images is swapped whole.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from guidecap.scoring.bootstrap import SEED, SIGNIFICANCE_LEVEL, Difference
from guidecap.scoring.groups import index_groups, sum_by_group
from guidecap.scoring.statistics import (
    METRICS,
    ScoredImage,
    compute_corpus_scores,
    compute_scores,
    stack_statistics,
)

PERMUTATION_COUNT = 2000  # including the identity
MAX_EXHAUSTIVE_GROUP_COUNT = 11  # 2,048 subsets
MIN_GROUP_COUNT = 6  # the smallest p-value is 2 ** (1 - group_count)
DIFFERENCE_DECIMALS = 2  # as printed: a shift that prints as 0.00 counts as a tie


def compute_differences(before: Sequence[ScoredImage], after: Sequence[ScoredImage]) -> dict[str, Difference]:
    """Test each metric. `before` and `after` have the same images in the same order."""
    shifts = compute_critical_shifts(
        stack_statistics(before), stack_statistics(after), compute_scores, index_groups(after)
    )
    before_scores = compute_corpus_scores(before)
    after_scores = compute_corpus_scores(after)
    return {
        metric: summarize_shifts(metric, before_scores[metric], after_scores[metric], metric_shifts)
        for metric, metric_shifts in zip(METRICS, shifts.T, strict=True)
    }


def compute_critical_shifts(
    before: np.ndarray,
    after: np.ndarray,
    score_sums: Callable[[np.ndarray], np.ndarray],
    group_indices: np.ndarray,
) -> np.ndarray:
    """Return shape (permutations, scores), with NaN for a permutation that swaps no image.

    `before` and `after` have shape (images, statistics). `score_sums` maps summed statistics to scores.
    """
    rows = sum_by_group(np.column_stack([before, after, np.ones(len(before))]), group_indices)
    # einsum, because BLAS may sum two equal columns differently and make a run differ from itself.
    swapped_sums = np.array([np.einsum("i,ij->j", mask, rows) for mask in _generate_swap_masks(len(rows))])
    swapped_before, swapped_after = np.hsplit(swapped_sums[:, :-1], 2)
    transfers = swapped_after - swapped_before
    after_sums = (after.sum(axis=0) - transfers).clip(min=0)  # rounding can leave a count below 0
    before_sums = (before.sum(axis=0) + transfers).clip(min=0)
    gains = score_sums(after_sums) - score_sums(before_sums)
    swapped_fractions = swapped_sums[:, -1:] / len(before)
    return (gains[0] - gains) / np.where(swapped_fractions > 0, 2 * swapped_fractions, np.nan)


def summarize_shifts(metric: str, before: float, after: float, shifts: np.ndarray) -> Difference:
    """Return the two-sided p-value and the interval of `after - before`, given its critical `shifts`."""
    shifts = shifts.round(DIFFERENCE_DECIMALS)
    # The identity ties with the observed statistic at every shift, so it counts in both tails.
    lower_shifts = np.sort(np.nan_to_num(shifts, nan=-np.inf))
    upper_shifts = np.sort(np.nan_to_num(shifts, nan=np.inf))[::-1]
    tail_count = int(min((lower_shifts <= 0).sum(), (upper_shifts >= 0).sum()))
    index = math.ceil(SIGNIFICANCE_LEVEL / 2 * len(shifts)) - 1
    return Difference(
        before,
        after,
        low=clip_difference(metric, lower_shifts[index]),
        high=clip_difference(metric, upper_shifts[index]),
        p_value=min(2 * tail_count / len(shifts), 1.0),
    )


def clip_difference(metric: str, difference: float) -> float:
    """Round `difference`, and limit it to the range that `metric` allows."""
    max_score = 1000.0 if metric == "cider" else 100.0
    return float(np.clip(difference, -max_score, max_score).round(DIFFERENCE_DECIMALS)) + 0  # never -0.0


def _generate_swap_masks(group_count: int) -> Iterator[np.ndarray]:
    """Yield the empty subset, then every other subset or a seeded sample of subsets."""
    if group_count <= MAX_EXHAUSTIVE_GROUP_COUNT:
        yield from np.array(list(itertools.product([0.0, 1.0], repeat=group_count)))
        return
    generator = np.random.default_rng(SEED)
    yield np.zeros(group_count)
    for _ in range(PERMUTATION_COUNT - 1):
        yield generator.random(group_count).round()
