"""Test a model's captions against a constant caption, the nearest training image's, and their own shuffle."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from guidecap.scoring import permutation
from guidecap.scoring.baseline_captions import BaselineCaptions
from guidecap.scoring.bootstrap import SEED, Difference
from guidecap.scoring.groups import index_groups
from guidecap.scoring.keywords import KeywordSpec
from guidecap.scoring.ranking_metric import RankingMetric, select_ranking_metric
from guidecap.scoring.statistics import (
    DECIMALS,
    FAST_METRICS,
    METRICS,
    MIN_RELIABLE_IMAGE_COUNT,
    ScoredImage,
    compute_fast_scores,
    get_scorer,
    stack_fast_statistics,
)
from guidecap.scoring.table import classify_difference

BASELINE_LABELS = {
    "constant": "the best constant caption",
    "nearest": "the nearest training image's caption",
    "shuffled": "its own captions, shuffled among the images",
}
VERDICT_PHRASES = {"better": "beats", "worse": "is worse than", "unclear": "is not clearly better than"}
# A model trained on shuffled captions still maps kinds of images to captions, and some match by chance. That
# gain does not shrink with more scored images, so significance alone does not show that the model learned it.
MIN_SHUFFLED_EFFECT_SIZE = 0.4  # in standard deviations of one group's gain
INTERVAL_WIDTH = 2 * 1.96  # in standard errors
SHUFFLED_PAIR_COUNT = 1000  # divided by the image count, it gives the number of shuffles


@dataclass(frozen=True)
class BaselineReport:
    scores: dict[str, float]  # the model's, in `FAST_METRICS`
    differences: dict[str, dict[str, Difference]]  # by baseline and metric; `before` is the baseline's score
    ranking_metric: RankingMetric
    group_count: int

    def classify_model(self, baseline_name: str) -> str:
        """Return "better", "worse" or "unclear", by the ranking metric and keyword F1.

        One of the two must differ significantly, and the other must not do so in the opposite direction.
        Each test errs in a given direction with probability 2.5%, so the two together do with at most 5%.
        A gain over `shuffled` must also reach `MIN_SHUFFLED_EFFECT_SIZE`.
        """
        differences = [self.differences[baseline_name][name] for name in (self.ranking_metric, "keyword_f1")]
        outcomes = set(map(classify_difference, differences))
        if baseline_name == "shuffled" and not any(map(self._is_large_gain, differences)):
            outcomes.discard("better")
        outcomes &= {"better", "worse"}
        return outcomes.pop() if len(outcomes) == 1 else "unclear"

    def _is_large_gain(self, difference: Difference) -> bool:
        standard_deviation = (difference.high - difference.low) / INTERVAL_WIDTH * self.group_count**0.5
        return difference.is_significant and difference.gain >= MIN_SHUFFLED_EFFECT_SIZE * standard_deviation

    @property
    def uses_image(self) -> bool | None:
        """Whether the model beats its shuffled captions, or None if no result could be significant."""
        if self.group_count < permutation.MIN_GROUP_COUNT:
            return None
        return self.classify_model("shuffled") == "better"

    def format_verdict(self) -> str:
        """Return one sentence on the model's use of the image, and on the other baselines."""
        if self.uses_image is None:
            return (
                "There are too few images to tell whether the model uses the image: the test needs "
                f"{permutation.MIN_GROUP_COUNT} independent ones, and has {self.group_count}."
            )
        labels_by_outcome: dict[str, list[str]] = {}
        for name in self.differences:
            if name != "shuffled":
                labels_by_outcome.setdefault(self.classify_model(name), []).append(BASELINE_LABELS[name])
        if not self.uses_image:  # beating a baseline then shows only that the baseline is poor
            labels_by_outcome.pop("better", None)
        clauses = ["uses the image" if self.uses_image else "shows no clear sign of using the image"]
        for outcome, labels in labels_by_outcome.items():
            conjunction = " or " if outcome == "unclear" else " and "
            clauses.append(f"{VERDICT_PHRASES[outcome]} {conjunction.join(labels)}")
        if len(clauses) > 1:
            clauses[-1] = f"and {clauses[-1]}"
        sentence = f"The model {', '.join(clauses)}"
        is_inconclusive = "unclear" in map(self.classify_model, self.differences)
        if is_inconclusive and self.group_count < MIN_RELIABLE_IMAGE_COUNT:
            sentence += f"; {self.group_count} independent images are too few to detect a small gain"
        return f"{sentence}."

    def build_rows(self) -> list[list[str]]:
        """Return a header row, the model's row, and a row per baseline."""
        rows = [
            ["", *(METRICS[metric] for metric in FAST_METRICS), ""],
            ["model", *(f"{score:.2f}" for score in self.scores.values()), ""],
        ]
        for name, differences in self.differences.items():
            outcome = self.classify_model(name)
            scores = [f"{difference.before:.2f}" for difference in differences.values()]
            rows.append([name, *scores, outcome if outcome == "unclear" else f"model is {outcome}"])
        return rows

    def serialize(self) -> dict[str, Any]:
        """Return one split's entry of metrics/baselines.json."""
        baselines = {
            name: {metric: difference.before for metric, difference in differences.items()}
            | {"model_is": self.classify_model(name)}
            for name, differences in self.differences.items()
        }
        return {**baselines, "uses_image": self.uses_image, "verdict": self.format_verdict()}

    def serialize_differences(self) -> dict[str, Any]:
        return {
            name: {metric: difference.serialize() for metric, difference in differences.items()}
            for name, differences in self.differences.items()
        }


def compare_with_baselines(
    images: Sequence[ScoredImage],
    baseline_captions: BaselineCaptions,
    keyword_spec: KeywordSpec,
    folds: Sequence[int] | None = None,
) -> BaselineReport:
    """Test `images`, which one call of `score_images` scored with `keyword_spec`, against each baseline.

    `folds` has each image's cross-validation fold. Captions are then shuffled only within a fold, since the
    model of one fold was trained on the references of the others.
    """
    group_indices = index_groups(images)
    scorer = get_scorer({image.image_id: image.references for image in images}, keyword_spec)
    names = [*baseline_captions, "shuffled"] if group_indices.any() else list(baseline_captions)
    baseline_statistics = []
    for image, donor_indices in zip(images, select_donors(group_indices, folds), strict=True):
        captions = [captions_by_id[str(image.image_id)] for captions_by_id in baseline_captions.values()]
        rows = scorer.score_captions(
            image.image_id, captions + [images[index].caption for index in donor_indices]
        )
        if donor_indices:
            rows[len(captions) :] = [np.mean(rows[len(captions) :], axis=0).tolist()]
        baseline_statistics.append(rows)

    model_statistics = stack_fast_statistics(images)
    scores = _compute_corpus_scores(model_statistics)
    differences = {}
    for index, name in enumerate(names):
        statistics = np.array([rows[index] for rows in baseline_statistics])
        baseline_scores = _compute_corpus_scores(statistics)
        shifts = permutation.compute_critical_shifts(
            statistics, model_statistics, compute_fast_scores, group_indices
        )
        differences[name] = {
            metric: permutation.summarize_shifts(
                metric, baseline_scores[metric], scores[metric], metric_shifts
            )
            for metric, metric_shifts in zip(FAST_METRICS, shifts.T, strict=True)
        }
    return BaselineReport(scores, differences, select_ranking_metric(images), int(group_indices.max()) + 1)


def _compute_corpus_scores(statistics: np.ndarray) -> dict[str, float]:
    (scores,) = compute_fast_scores(statistics.sum(axis=0, keepdims=True))
    return dict(zip(FAST_METRICS, scores.round(DECIMALS).tolist(), strict=True))


def select_donors(group_indices: np.ndarray, folds: Sequence[int] | None = None) -> list[list[int]]:
    """Return, for each image, the indices of the images of other groups whose captions it receives.

    The groups of a fold lie on a circle in a seeded order, and an image's donors are evenly spaced on it.
    With groups of one image, each spacing is a permutation with no fixed point. If a fold has only one group,
    its images receive captions from the other folds.
    """
    image_count = len(group_indices)
    fold_labels = np.zeros(image_count) if folds is None else np.asarray(folds)
    shuffle_count = max(1, SHUFFLED_PAIR_COUNT // image_count)
    group_ranks = np.random.default_rng(SEED).permutation(image_count)[group_indices]
    order = np.argsort(group_ranks, kind="stable")
    donors: list[list[int]] = [[] for _ in range(image_count)]
    for fold in np.unique(fold_labels):
        circle = order[fold_labels[order] == fold]
        if len(set(group_ranks[circle])) == 1:
            circle = order
        starts = np.searchsorted(group_ranks[circle], group_ranks[circle], "left").tolist()
        ends = np.searchsorted(group_ranks[circle], group_ranks[circle], "right").tolist()
        for position, (image_index, start, end) in enumerate(zip(circle, starts, ends, strict=True)):
            candidate_count = len(circle) - (end - start)
            donor_count = min(shuffle_count, candidate_count)
            if donor_count and fold_labels[image_index] == fold:
                offsets = position - start + np.arange(donor_count) * candidate_count // donor_count
                donors[image_index] = circle[(end + offsets % candidate_count) % len(circle)].tolist()
    return donors
