"""The error rate and the power of verdicts that include seed noise, on simulated scores."""

import numpy as np
import pytest

from guidecap.scoring.bootstrap import Difference
from guidecap.scoring.permutation import PERMUTATION_COUNT, summarize_shifts
from guidecap.scoring.seed_noise import Trainings, add_seed_noise
from guidecap.scoring.statistics import ScoredImage, compute_corpus_scores, score_images
from tests.scoring.factories import generate_corpus

IMAGE_COUNT = 100
SWAP_MASKS = np.random.default_rng(0).integers(2, size=(PERMUTATION_COUNT - 1, IMAGE_COUNT))
SUBSET_WEIGHTS = SWAP_MASKS / SWAP_MASKS.sum(axis=1, keepdims=True)


def create_trainings(scores, folds):
    """`scores` is the CIDEr of each seed and image."""
    images_by_seed = [
        [ScoredImage(index, "", [], score, 0, [1] * 9, [1] * 6, [1] * 4) for index, score in enumerate(row)]
        for row in scores.tolist()
    ]
    return Trainings(images_by_seed, folds)


def simulate_verdicts(
    trial_count, seed_counts, fold_count, training_deviation, gain=0, residual_deviation=30
):
    """Return the fraction of significant differences, without and with the seed noise.

    Each system suits each image differently, each training shifts its whole fold, and each caption is noisy.
    """
    rng = np.random.default_rng(0)
    folds = np.arange(IMAGE_COUNT) % fold_count
    verdicts = []
    for _ in range(trial_count):
        before, after = (
            mean
            + rng.normal(0, 15, IMAGE_COUNT)
            + rng.normal(0, training_deviation, (seed_count, fold_count))[:, folds]
            + rng.normal(0, residual_deviation, (seed_count, IMAGE_COUNT))
            for seed_count, mean in zip(seed_counts, (200, 200 + gain), strict=True)
        )
        # For a mean, a permutation's critical shift is the mean difference of the swapped images.
        shifts = np.append(np.nan, SUBSET_WEIGHTS @ (after.mean(axis=0) - before.mean(axis=0)))
        difference = summarize_shifts("cider", before.mean(), after.mean(), shifts)
        runs = [create_trainings(scores, folds) for scores in (before, after)]
        widened = add_seed_noise(difference, "cider", runs)
        assert widened.is_significant == (widened.low > 0 or widened.high < 0) or (
            min(abs(widened.low), abs(widened.high)) < 0.02
        )
        verdicts.append([difference.is_significant, widened.is_significant])
    return np.mean(verdicts, axis=0)


@pytest.mark.parametrize(("seed_counts", "fold_count"), [((2, 2), 5), ((1, 3), 3)])
def test_equal_systems_are_rarely_called_different(seed_counts, fold_count):
    rate_without_noise, rate_with_noise = simulate_verdicts(
        300, seed_counts, fold_count, training_deviation=20
    )
    assert rate_without_noise > 0.25
    assert rate_with_noise < 0.075  # 5% and two standard errors


def test_real_gain_is_detected():
    _, power = simulate_verdicts(50, (3, 3), 5, training_deviation=5, gain=18)
    assert power > 0.9


def test_seed_variance_of_one_fold_is_the_squared_standard_error():
    scores = np.array([[10.0, 30.0], [20.0, 40.0], [60.0, 80.0]])
    expected_variance = scores.mean(axis=1).var(ddof=1) / 3
    assert create_trainings(scores, [1, 1]).seed_variances["cider"] == pytest.approx(expected_variance)


def test_single_or_identical_seeds_add_no_noise():
    difference = Difference(10, 20, 5, 15, 0.001)
    for seed_count in 1, 3:
        trainings = create_trainings(np.tile([10.0, 30.0], (seed_count, 1)), [1, 2])
        assert add_seed_noise(difference, "cider", [trainings, trainings]) == difference


def test_more_comparisons_widen_the_interval():
    trainings = create_trainings(np.array([[10.0] * 4, [14.0] * 4, [18.0] * 4]), [1, 1, 2, 2])
    pair, leaderboard = (
        add_seed_noise(Difference(10, 20, 8, 12, 0.001), "cider", [trainings] * 2, count) for count in (1, 10)
    )
    assert leaderboard.low < pair.low < 8
    assert leaderboard.p_value > pair.p_value > 0.001


def test_mean_images_have_the_scores_of_all_seeds_pooled():
    _, references = generate_corpus(12)
    images_by_seed = [score_images(generate_corpus(12, seed)[0], references) for seed in (1, 2)]
    mean_images = Trainings(images_by_seed, [1] * 12).mean_images
    expected_scores = compute_corpus_scores([*images_by_seed[0], *images_by_seed[1]])
    assert compute_corpus_scores(mean_images) == pytest.approx(expected_scores, abs=0.002)
