"""Compare runs, whose datasets may differ, on the images that all of them held out.

The last run is the reference run: it defines the split, the image ids, the reference captions, the groups and
the keywords. Every run contributes its stored captions.
"""

import itertools
import shlex
from collections.abc import Sequence
from dataclasses import replace

from guidecap.base.errors import UserError
from guidecap.evaluation.comparison import Comparison, RankedRun
from guidecap.evaluation.image_matching import (
    SPLIT_USAGE_PHRASES,
    ImageRecord,
    format_exclusion_notes,
    get_excluded_splits,
    label_image_groups,
    match_images,
    match_split,
    select_split,
)
from guidecap.evaluation.scored_run import ScoredRun, has_same_references
from guidecap.runs.crossval import HELD_OUT
from guidecap.scoring.seed_noise import Trainings

MIN_COMMON_IMAGE_COUNT = 10  # or half of the split, if that is fewer


class InsufficientOverlapError(UserError):
    """The runs share too few held-out images to be compared."""


def get_reference_run(runs: Sequence[ScoredRun]) -> ScoredRun:
    """Prefer an ordinary run: with a cross-validation's images, a comparison on val would include test."""
    return next((run for run in reversed(runs) if not run.folds), runs[-1])


def has_sufficient_overlap(common_count: int, split_size: int) -> bool:
    return common_count > 0 and common_count >= min(MIN_COMMON_IMAGE_COUNT, split_size / 2)


def compare_runs(runs: Sequence[ScoredRun], split: str) -> Comparison:
    reference_run = get_reference_run(runs)
    split_images = select_split(reference_run.held_out_images, split)
    matches_by_run = [match_images(split_images, run.held_out_images) for run in runs]
    exclusion_reasons = _find_exclusions(runs, matches_by_run, split)
    common_images = [image for image in split_images if image not in exclusion_reasons]
    notes = format_exclusion_notes(exclusion_reasons.values(), len(common_images))
    if not has_sufficient_overlap(len(common_images), len(split_images)):
        cause = f"These runs share {len(common_images)} held-out {split} images, too few to compare."
        run_names = shlex.join(run.name for run in runs)
        raise InsufficientOverlapError(
            " ".join([cause, *notes]).removesuffix("."),
            hint=f"Score them on one dataset: guidecap evaluate DIRECTORY {run_names}",
        )

    targets = [reference_run.scored_images[image.id] for image in common_images]
    if targets[0].group_label is None:  # the run predates the labels
        labels = label_image_groups(common_images)
        targets = [replace(target, group_label=label) for target, label in zip(targets, labels, strict=True)]
    ranked_runs = []
    changed_ids = set()
    for run, matches in zip(runs, matches_by_run, strict=True):
        matched_images = [matches[image] for image in common_images]
        trainings = Trainings(
            run.score_captions(matched_images, targets, reference_run.keyword_spec),
            [run.folds.get(image.id, 1) for image in matched_images],
        )
        baseline_captions = {
            name: {target.id: captions[matches[target].id] for target in common_images}
            for name, captions in run.baseline_captions.items()
        }
        ranked_runs.append(
            RankedRun(
                run.name,
                trainings.mean_images,
                run.params,
                run.hardware,
                baseline_captions,
                trainings if run.folds else None,
            )
        )
        for image, target in zip(matched_images, targets, strict=True):
            if not has_same_references(run.scored_images[image.id], target):
                changed_ids.add(target.image_id)
    if changed_ids:
        notes.append(
            f"The references differ for {len(changed_ids):,} of the images, "
            f"and {reference_run.name}'s are used."
        )
    if len({run.keyword_spec.signature for run in runs}) > 1:
        notes.append(f"score.keywords or bow.language differs, and {reference_run.name}'s is used.")
    if notes:
        source = "`guidecap crossval`" if reference_run.folds else "`dvc metrics`"
        notes.append(f"So these scores may differ from the ones that {source} shows.")
    return Comparison(
        ranked_runs,
        f"{HELD_OUT if reference_run.folds else split} images",
        [image.sha256 for image in common_images],
        notes,
        keyword_spec=reference_run.keyword_spec,
    )


def _find_exclusions(
    runs: Sequence[ScoredRun], matches_by_run: Sequence[dict[ImageRecord, ImageRecord]], split: str
) -> dict[ImageRecord, str]:
    """Return the reason for each image that is in `split` of some run and is excluded from the comparison."""
    reference_run = get_reference_run(runs)
    split_images = select_split(reference_run.held_out_images, split)
    unmatched_by_hash: dict[str, ImageRecord] = {}
    for run, matches in zip(runs, matches_by_run, strict=True):
        matched_images = set(matches.values())
        for image in select_split(run.held_out_images, split):
            if image not in matched_images:
                unmatched_by_hash[image.sha256] = image
    split_hashes = {image.sha256 for image in split_images}
    extra_images = [image for sha256, image in unmatched_by_hash.items() if sha256 not in split_hashes]
    queries = split_images + extra_images

    # Runs with the same dataset share one list, so each dataset is searched once.
    runs_by_dataset = {id(run.images): run for run in reversed(runs)}
    reasons: dict[ImageRecord, str] = {}
    for excluded_split in get_excluded_splits(split):
        for run in runs_by_dataset.values():
            used_images = itertools.compress(queries, match_split(run.images, excluded_split, queries))
            reasons |= dict.fromkeys(used_images, f"that {run.name} {SPLIT_USAGE_PHRASES[excluded_split]}")
    for run, matches in zip(runs, matches_by_run, strict=True):
        missing_images = [image for image in split_images if image not in matches]
        reasons = dict.fromkeys(missing_images, f"not in {run.name}'s data") | reasons
    return dict.fromkeys(extra_images, f"not in {reference_run.name}'s {split} split") | reasons
