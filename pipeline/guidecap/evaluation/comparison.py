"""Runs that were scored on the same images: their differences in parameters and in scores."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from guidecap.base.errors import UserError
from guidecap.scoring import ranking
from guidecap.scoring.baseline_captions import BaselineCaptions
from guidecap.scoring.baselines import BaselineReport
from guidecap.scoring.bootstrap import Difference
from guidecap.scoring.cider import LONG_REFERENCE_LENGTH, MAX_LONG_REFERENCE_FRACTION
from guidecap.scoring.groups import count_groups
from guidecap.scoring.keywords import DEFAULT_KEYWORD_SPEC, KeywordSpec
from guidecap.scoring.permutation import MIN_GROUP_COUNT, compute_differences
from guidecap.scoring.ranking_metric import RankingMetric, get_image_score, select_ranking_metric
from guidecap.scoring.seed_noise import Trainings, add_seed_noise
from guidecap.scoring.statistics import METRICS, MIN_RELIABLE_IMAGE_COUNT, ScoredImage

# The sample size hint is shown if at least this fraction of the differences is not significant.
MIN_INCONCLUSIVE_FRACTION = 0.75
SUFFICIENT_IMAGE_COUNT = 1000  # the size of the val split in the standard datasets


@dataclass(frozen=True)
class RankedRun:
    name: str
    images: list[ScoredImage]
    params: Mapping[str, Any] = field(default_factory=dict)  # by dotted name; empty for a results file
    hardware: Mapping[str, Any] = field(default_factory=dict)  # the resolved precision and device
    baseline_captions: BaselineCaptions = field(default_factory=dict)  # empty if the run stored none
    fold_trainings: Trainings | None = None  # for a cross-validation, whose `images` are their mean

    @property
    def trainings(self) -> Trainings:
        return self.fold_trainings or Trainings([self.images], [1] * len(self.images))


@dataclass(frozen=True)
class UnrankedRun:
    name: str
    state: str  # one or two words, for a table cell
    error: UserError
    params: Mapping[str, Any] = field(default_factory=dict)
    hardware: Mapping[str, Any] = field(default_factory=dict)

    @property
    def reason(self) -> str:
        return self.error.format_message()


class ImagePair(NamedTuple):
    """One image as scored in run A (`before`) and in run B (`after`). Scores are in the ranking metric."""

    before: ScoredImage
    after: ScoredImage
    before_score: float
    after_score: float

    @property
    def gain(self) -> float:
        return self.after_score - self.before_score


@dataclass(frozen=True)
class Comparison:
    ranked_runs: list[RankedRun]  # in input order; all have the same images in the same order
    image_description: str  # such as "val images"
    image_hashes: list[str]  # the SHA-256 of each image file
    notes: list[str]  # excluded images, and other facts that affect the scores
    warnings: list[str] = field(default_factory=list)  # about stale runs
    unranked_runs: list[UnrankedRun] = field(default_factory=list)
    is_leaderboard: bool = False
    keyword_spec: KeywordSpec = DEFAULT_KEYWORD_SPEC  # with which every run was scored
    _baseline_reports: dict[int, BaselineReport] = field(default_factory=dict, init=False)

    @property
    def image_count(self) -> int:
        return len(self.ranked_runs[0].images)

    @cached_property
    def group_count(self) -> int:
        return count_groups(self.ranked_runs[-1].images)

    @property
    def is_pair(self) -> bool:
        return len(self.ranked_runs) == 2 and not self.is_leaderboard

    @property
    def listed_runs(self) -> list[RankedRun | UnrankedRun]:
        """The runs in display order: A and B for a pair, otherwise by rank, followed by the unranked runs."""
        if self.is_pair:
            return [*self.ranked_runs, *self.unranked_runs]
        runs_by_rank = [self.ranked_runs[standing.run_index] for standing in self.standings]
        return [*runs_by_rank, *self.unranked_runs]

    @property
    def has_parameters(self) -> bool:
        return all(run.params for run in self.ranked_runs)

    @cached_property
    def ranking_metric(self) -> RankingMetric:
        return select_ranking_metric(self.ranked_runs[0].images)

    @property
    def metric_label(self) -> str:
        return METRICS[self.ranking_metric]

    @cached_property
    def standings(self) -> list[ranking.RankingEntry]:
        runs = self.ranked_runs
        best, *others = ranking.rank_runs([run.images for run in runs], self.ranking_metric)
        standings = [best]
        for standing in others:
            trainings = [runs[best.run_index].trainings, runs[standing.run_index].trainings]
            difference = add_seed_noise(
                standing.difference_from_best, self.ranking_metric, trainings, math.comb(len(runs), 2)
            )
            standings.append(replace(standing, difference_from_best=difference))
        return standings

    @cached_property
    def differences(self) -> dict[str, Difference]:
        """B minus A in each metric. Requires `is_pair`."""
        return self.compute_differences_from_first(1)

    def compute_differences_from_first(self, run_index: int) -> dict[str, Difference]:
        runs = [self.ranked_runs[0], self.ranked_runs[run_index]]
        return {
            metric: add_seed_noise(difference, metric, [run.trainings for run in runs])
            for metric, difference in compute_differences(*(run.images for run in runs)).items()
        }

    @property
    def seed_counts(self) -> list[int]:
        return [run.trainings.seed_count for run in self.ranked_runs]

    @cached_property
    def image_pairs(self) -> list[ImagePair]:
        """Every image, by decreasing gain in the ranking metric. Requires `is_pair`."""
        metric = self.ranking_metric
        image_pairs = [
            ImagePair(before, after, get_image_score(before, metric), get_image_score(after, metric))
            for before, after in zip(*(run.images for run in self.ranked_runs), strict=True)
        ]
        return sorted(image_pairs, key=lambda pair: -pair.gain)

    @cached_property
    def differing_parameters(self) -> dict[str, list[Any]]:
        """The parameters and hardware entries that differ, with their value in each of `listed_runs`."""
        if not self.has_parameters:
            return {}
        runs = self.listed_runs
        used_decoder_prefixes = tuple(f"decoders.{run.params.get('decoder')}." for run in runs)
        parameters = {
            name: values
            for name, values in _find_differing_values([run.params for run in runs]).items()
            # An upgrade may add the block of a decoder that no run uses, which is not a difference.
            if name.startswith(used_decoder_prefixes)
            or not name.startswith("decoders.")
            or None not in values
        }
        return parameters | _find_differing_values([run.hardware for run in runs])

    def get_baseline_report(self, run_index: int) -> BaselineReport:
        """Test one of `ranked_runs` against its baselines on the compared images. The result is cached."""
        if run_index not in self._baseline_reports:
            run = self.ranked_runs[run_index]
            self._baseline_reports[run_index] = run.trainings.compare_with_baselines(
                run.baseline_captions, self.keyword_spec
            )
        return self._baseline_reports[run_index]

    def format_caveats(self) -> list[str]:
        """Return sentences on the limits of the confidence intervals and on how to narrow them."""
        run_count = len(self.ranked_runs)
        caveats = ["Scores are times 100. The intervals cover the choice of images, not the training seed."]
        if max(self.seed_counts) > 1:
            caveats = [
                "Scores are times 100, and are means over a run's seeds. Captions are the first seed's.",
                "Differences cover the choice of images and the training seed, and scores only the images.",
            ]
            if min(self.seed_counts) == 1:
                caveats.append(
                    "A run with one seed is assumed to vary as much as the run that it is compared with. "
                    "Between two such runs, seed noise is not covered."
                )
        if self.ranking_metric != "cider":
            caveats.append(
                f"Use {self.metric_label}, not CIDEr: over {MAX_LONG_REFERENCE_FRACTION:.0%} of the "
                f"references exceed {LONG_REFERENCE_LENGTH} words, where CIDEr's length penalty dominates."
            )
        units = "images"
        if self.group_count < self.image_count:
            units = "groups"
            caveats.append(
                f"The images form {self.group_count:,} groups of near duplicates or related images, "
                "and each group counts as one observation."
            )
        if self.group_count < MIN_RELIABLE_IMAGE_COUNT:
            caveats.append(
                f"With under {MIN_RELIABLE_IMAGE_COUNT} {units}, a single score's interval is too narrow."
            )
        if run_count > 1 and self.group_count < MIN_GROUP_COUNT:
            caveats.append(f"No difference can be significant on under {MIN_GROUP_COUNT} {units}.")
        if self.is_pair:
            caveats.append(f"Each p is for one metric alone: decide by {self.metric_label}.")
        if self.is_leaderboard and run_count > 1:
            caveats.append(
                f'"unclear" means not significantly worse than the best. p is corrected for {run_count} runs.'
            )
        if sample_size_hint := self._format_sample_size_hint():
            caveats.append(sample_size_hint)
        return caveats

    def _format_sample_size_hint(self) -> str | None:
        """Estimate the image count that a significant result requires, if most results are inconclusive."""
        if self.is_pair:
            differences = list(self.differences.values())
            ranking_differences = [self.differences[self.ranking_metric]]
        else:
            differences = [standing.difference_from_best for standing in self.standings[1:]]
            ranking_differences = differences
        inconclusive_differences = [
            difference
            for difference in ranking_differences
            if difference.gain and not difference.is_significant
        ]
        inconclusive_count = sum(not difference.is_significant for difference in differences)
        if not inconclusive_differences or inconclusive_count < MIN_INCONCLUSIVE_FRACTION * len(differences):
            return None
        if self.group_count < MIN_GROUP_COUNT or self.image_count >= SUFFICIENT_IMAGE_COUNT:
            return None
        if any(run.fold_trainings for run in self.ranked_runs):  # the margin also depends on the seeds
            return None

        median_difference = inconclusive_differences[len(inconclusive_differences) // 2]
        median_gain = abs(median_difference.gain)
        mean_margin = statistics.fmean(map(_compute_margin, inconclusive_differences))
        # The margin is inversely proportional to the square root of the image count. Twice the count at which
        # it equals the difference gives a statistical power of 0.8.
        required_count = 2 * self.image_count * max(_compute_margin(median_difference) / median_gain, 1) ** 2
        rounded_count = float(f"{required_count:.2g}")
        return (
            f"{self.image_count:,} images can detect a difference of about {mean_margin:.1f} "
            f"{self.metric_label}. Detecting {median_gain:.2g} requires about {rounded_count:,.0f} images: "
            "use all images with `guidecap crossval`, or caption more and pass them to `guidecap evaluate`."
        )


def _compute_margin(difference: Difference) -> float:
    """Return half the width of the confidence interval."""
    return (difference.high - difference.low) / 2


def _find_differing_values(mappings: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Return the keys whose values differ, with the value in each of `mappings`.

    An empty mapping, such as the hardware of a guidecap 0.1 run, is not compared and has the value "?".
    """
    nonempty_mappings = [mapping for mapping in mappings if mapping]
    keys = dict.fromkeys(key for mapping in nonempty_mappings for key in mapping)
    return {
        key: [mapping.get(key) if mapping else "?" for mapping in mappings]
        for key in keys
        if any(mapping.get(key) != nonempty_mappings[0].get(key) for mapping in nonempty_mappings)
    }
