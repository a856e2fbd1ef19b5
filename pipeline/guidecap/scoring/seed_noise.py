"""Add the variance between training seeds to a difference that was tested over images.

A training shifts the scores of all the images that its model captions, and the permutation test mistakes that
shift for a real difference. Each fold's models are trained independently, so the spread between seeds within
the folds estimates its variance with `fold_count * (seed_count - 1)` degrees of freedom. The squared margins
of the two sources are added (Zou and Donner's MOVER), less the per-image noise that both of them contain.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from guidecap.scoring.baseline_captions import BaselineCaptions
from guidecap.scoring.baselines import BaselineReport, compare_with_baselines
from guidecap.scoring.bootstrap import SIGNIFICANCE_LEVEL, Difference
from guidecap.scoring.groups import index_groups, sum_by_group
from guidecap.scoring.keywords import KeywordSpec
from guidecap.scoring.permutation import clip_difference
from guidecap.scoring.statistics import (
    DECIMALS,
    METRICS,
    ScoredImage,
    compute_corpus_scores,
    compute_scores,
    stack_statistics,
)

STATISTIC_FIELDS = ("cider", "rouge_l", "bleu_counts", "meteor_counts", "keyword_counts")
MIN_P_VALUE = 1e-6


@dataclass(frozen=True)
class Trainings:
    """The models behind a run's captions: one for each fold and seed."""

    images_by_seed: Sequence[Sequence[ScoredImage]]  # the same images in the same order
    folds: Sequence[int]  # of each image

    @property
    def seed_count(self) -> int:
        return len(self.images_by_seed)

    @cached_property
    def mean_images(self) -> list[ScoredImage]:
        """Each image with the first seed's caption, and the mean of the seeds' statistics."""
        if self.seed_count == 1:
            return list(self.images_by_seed[0])
        return [
            replace(images[0], **_average_fields(images, STATISTIC_FIELDS))
            for images in zip(*self.images_by_seed, strict=True)
        ]

    @cached_property
    def effective_fold_count(self) -> float:
        """The number of equal folds that would average as much noise as the actual ones."""
        _, fold_sizes = np.unique(self.folds, return_counts=True)
        return float(fold_sizes.sum() ** 2 / np.square(fold_sizes).sum())

    @property
    def degrees_of_freedom(self) -> float:
        return self.effective_fold_count * (self.seed_count - 1)

    @cached_property
    def seed_variances(self) -> dict[str, float]:
        """The variance of each metric's mean over the seeds."""
        return self._estimate_variances(np.asarray(self.folds))

    @cached_property
    def residual_variances(self) -> dict[str, float]:
        """The part of `seed_variances` that is independent between groups of images."""
        return self._estimate_variances(index_groups(self.images_by_seed[0]))

    def compare_with_baselines(
        self, baseline_captions: BaselineCaptions, keyword_spec: KeywordSpec
    ) -> BaselineReport:
        """Test each seed, since it has its own shuffle, and add the seed noise to the mean differences."""
        reports = [
            compare_with_baselines(images, baseline_captions, keyword_spec, self.folds)
            for images in self.images_by_seed
        ]
        if self.seed_count == 1:
            return reports[0]

        def combine_differences(name: str, metric: str) -> Difference:
            differences = [report.differences[name][metric] for report in reports]
            means = _average_fields(differences, ("before", "after", "low", "high"))
            # A lower bound, which `add_seed_noise` raises to agree with the interval.
            p_value = min(difference.p_value for difference in differences)
            rounded_means = {key: round(value, DECIMALS) for key, value in means.items()}
            return add_seed_noise(Difference(**rounded_means, p_value=p_value), metric, [self])

        mean_scores = compute_corpus_scores(self.mean_images)
        return replace(
            reports[0],
            scores={metric: mean_scores[metric] for metric in reports[0].scores},
            differences={
                name: {metric: combine_differences(name, metric) for metric in differences}
                for name, differences in reports[0].differences.items()
            },
        )

    def _estimate_variances(self, block_indices: np.ndarray) -> dict[str, float]:
        """Assume independent blocks, and measure how one seed's statistics in one block move the scores."""
        statistics = np.array([stack_statistics(images) for images in self.images_by_seed])
        mean_statistics = statistics.mean(axis=0)  # (image_count, statistic_count)
        deviations = np.vstack([sum_by_group(rows - mean_statistics, block_indices) for rows in statistics])
        totals = mean_statistics.sum(axis=0, keepdims=True)
        shifted_totals = (totals + deviations).clip(min=0)
        squared_shifts = np.square(compute_scores(shifted_totals) - compute_scores(totals))
        variances = squared_shifts.sum(axis=0) / (self.seed_count * (self.seed_count - 1))
        return dict(zip(METRICS, variances.tolist(), strict=True))


def _average_fields(instances: Sequence[object], field_names: Sequence[str]) -> dict[str, Any]:
    return {
        name: np.mean([getattr(instance, name) for instance in instances], axis=0).tolist()
        for name in field_names
    }


def add_seed_noise(
    difference: Difference, metric: str, runs: Sequence[Trainings], comparison_count: int = 1
) -> Difference:
    """Widen `difference` by the seed noise of `runs`, with Bonferroni's correction for `comparison_count`.

    The trainings of a run with one seed are assumed to vary as much as those of the other run. If no run has
    several seeds, `difference` is unchanged.
    """
    seeded_runs = [run for run in runs if run.seed_count > 1]
    if not any(run.seed_variances[metric] for run in seeded_runs):
        return difference
    from scipy.optimize import brentq
    from scipy.special import ndtri, stdtrit

    def sum_inverse_model_counts(runs: Sequence[Trainings]) -> float:
        return sum(1 / (run.effective_fold_count * run.seed_count) for run in runs)

    scale = sum_inverse_model_counts(runs) / sum_inverse_model_counts(seeded_runs)
    seed_variance = sum(run.seed_variances[metric] for run in seeded_runs)
    residual_variance = sum(run.residual_variances[metric] for run in seeded_runs)
    degrees_of_freedom = seed_variance**2 / sum(  # Welch and Satterthwaite
        run.seed_variances[metric] ** 2 / run.degrees_of_freedom for run in seeded_runs
    )

    def compute_margin(bound: float, level: float = SIGNIFICANCE_LEVEL) -> float:
        """Return the total margin at `level`, on the side of the interval that ends at `bound`."""
        image_margin = (difference.gain - bound) * ndtri(level / 2) / ndtri(SIGNIFICANCE_LEVEL / 2)
        tail_probability = level / 2 / comparison_count
        squared_seed_margin = (
            stdtrit(degrees_of_freedom, tail_probability) ** 2 * seed_variance
            - ndtri(tail_probability) ** 2 * residual_variance
        )
        return math.sqrt(image_margin**2 + scale * max(squared_seed_margin, 0))

    def compute_excess_gain(level: float) -> float:
        inner_bound = difference.low if difference.gain > 0 else difference.high
        return abs(difference.gain) - compute_margin(inner_bound, level)

    if compute_excess_gain(1) <= 0:
        p_value = 1.0
    elif compute_excess_gain(MIN_P_VALUE) >= 0:
        p_value = MIN_P_VALUE
    else:
        p_value = brentq(compute_excess_gain, MIN_P_VALUE, 1)
    return replace(
        difference,
        low=clip_difference(metric, difference.gain - compute_margin(difference.low)),
        high=clip_difference(metric, difference.gain + compute_margin(difference.high)),
        p_value=max(difference.p_value, round(p_value, 6)),
    )
