"""Rank many runs. A run that cannot be ranked is listed with its error, and the others are still ranked."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress

from guidecap.base.errors import UserError, UserErrorGroup
from guidecap.evaluation.comparison import Comparison, UnrankedRun
from guidecap.evaluation.image_matching import get_excluded_splits, match_images, match_split, select_split
from guidecap.evaluation.run_comparison import (
    InsufficientOverlapError,
    compare_runs,
    get_reference_run,
    has_sufficient_overlap,
)
from guidecap.evaluation.scored_run import ScoredRun
from guidecap.runs.crossval import CrossValidation
from guidecap.runs.experiments import Experiment
from guidecap.runs.run import Run
from guidecap.runs.staleness import check_freshness


def build_leaderboard(
    runs: Sequence[Run | CrossValidation],
    failed_experiments: Sequence[Experiment],
    split: str,
    allow_stale: bool,
) -> Comparison:
    scored_runs = []
    warnings = []
    unranked_runs = list(map(_describe_failed_experiment, failed_experiments))
    for run in runs:
        try:
            warnings += check_freshness(run, "score", allow_stale)
        except UserError as error:
            unranked_runs.append(UnrankedRun(run.name, "stale", error))
            continue
        try:
            scored_runs.append(ScoredRun.read_run(run, split))
        except UserError as error:
            unranked_runs.append(UnrankedRun(run.name, "no scores", error))
    if not scored_runs:
        raise UserErrorGroup([UserError("No run can be ranked"), *(run.error for run in unranked_runs)])

    try:
        comparison = compare_runs(scored_runs, split)
    except InsufficientOverlapError:
        groups = (_find_comparable_runs(scored_runs[:end], split) for end in range(len(scored_runs), 0, -1))
        largest_group = max(groups, key=len)
        if not largest_group:
            raise
        comparison = compare_runs(largest_group, split)
        unranked_runs += (_describe_incomparable_run(run) for run in scored_runs if run not in largest_group)
    return replace(comparison, warnings=warnings, unranked_runs=unranked_runs, is_leaderboard=True)


def _find_comparable_runs(runs: Sequence[ScoredRun], split: str) -> list[ScoredRun]:
    """Return the reference run of `runs`, and those that `compare_runs` accepts together with it.

    Runs are added by decreasing overlap, while the images that all held out and none trained on suffice.
    The result is empty if that run alone has too few such images.
    """
    reference_run = get_reference_run(runs)
    images = select_split(reference_run.held_out_images, split)
    usable_images = {run: set(match_images(images, run.held_out_images)) for run in runs}
    for run in runs:
        for excluded_split in get_excluded_splits(split):
            usable_images[run] -= set(compress(images, match_split(run.images, excluded_split, images)))
    common_images = usable_images[reference_run]
    comparable_runs = set()
    for run in sorted(runs, key=lambda run: -len(usable_images[run] & usable_images[reference_run])):
        if has_sufficient_overlap(len(common_images & usable_images[run]), len(images)):
            common_images = common_images & usable_images[run]
            comparable_runs.add(run)
    return [run for run in runs if run in comparable_runs]


def _describe_incomparable_run(run: ScoredRun) -> UnrankedRun:
    error = UserError(
        f"{run.name} shares too few held-out images with the ranked runs",
        hint="Compare them with `guidecap evaluate`.",
    )
    return UnrankedRun(run.name, "other data", error, run.params)


def _describe_failed_experiment(experiment: Experiment) -> UnrankedRun:
    params = {}
    with suppress(UserError):  # git may have garbage-collected the commit
        params = Run(experiment.name, revision=experiment.revision).flat_params
    hint = f"Run `dvc queue logs {experiment.name}` for the cause." if experiment.was_queued else None
    return UnrankedRun(experiment.name, "failed", UserError(f"{experiment.name} failed", hint=hint), params)
