import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binom, ttest_rel

from guidecap.scoring import bootstrap, permutation
from guidecap.scoring.ranking import compare_with_best, rank_runs
from guidecap.scoring.statistics import score_images

IMAGE_COUNT = 100


@pytest.fixture(scope="module")
def run_factory(corpus_factory):
    images = score_images(*corpus_factory(IMAGE_COUNT))

    def create_run(cider_scores):
        return [replace(image, cider=score) for image, score in zip(images, cider_scores, strict=True)]

    return create_run


def test_runs_are_sorted_best_first_and_only_large_differences_are_significant(run_factory):
    rng = np.random.default_rng(0)
    base_scores = rng.normal(100, 50, IMAGE_COUNT)
    noise_by_run = rng.normal(0, 10, (4, IMAGE_COUNT))
    runs = [
        run_factory(base_scores + gain + noise - noise.mean())
        for gain, noise in zip([0, 30, 29.5, -20], noise_by_run, strict=True)
    ]
    ranked_runs = rank_runs(runs, "cider")
    differences = [run.difference_from_best for run in ranked_runs]
    assert [run.run_index for run in ranked_runs] == [1, 2, 0, 3]
    assert [difference.is_significant for difference in differences] == [False, False, True, True]
    assert [difference.gain for difference in differences] == pytest.approx([0, -0.5, -30, -50], abs=0.01)
    assert ranked_runs[2].intervals == bootstrap.compute_intervals(runs[0])


# The critical values have 99 degrees of freedom.
@pytest.mark.parametrize(("run_count", "studentized_range"), [(2, 2.806), (8, 4.380)])
def test_margin_matches_tukey_range_test(run_factory, run_count, studentized_range):
    orthonormal_columns, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(IMAGE_COUNT, run_count)))
    noise_by_run = orthonormal_columns.T * IMAGE_COUNT  # each mean has a standard error of 1
    ranked_runs = rank_runs([run_factory(100 + noise) for noise in noise_by_run], "cider")
    difference = ranked_runs[1].difference_from_best
    assert (difference.high - difference.low) / 2 == pytest.approx(studentized_range, rel=0.05)


def find_worse_runs(image_scores):
    differences = compare_with_best(
        image_scores, image_scores.mean(axis=0).argmax(), "cider", np.arange(len(image_scores))
    )
    assert [difference.is_significant for difference in differences] == [
        difference.high < 0 for difference in differences
    ]
    return [index for index, difference in enumerate(differences) if difference.is_significant]


@pytest.mark.parametrize("run_count", [2, 3, 8])
@pytest.mark.parametrize(
    ("image_count", "trial_count"), [(3, 200), (6, 200), (15, 200), (100, 200), (1000, 40)]
)
def test_false_worse_rate_is_at_most_5_percent(image_count, trial_count, run_count, monkeypatch):
    monkeypatch.setattr(permutation, "PERMUTATION_COUNT", 100)
    generator = np.random.default_rng(0)
    base_scores = generator.exponential(50, (trial_count, image_count, 1))
    trials = base_scores * generator.exponential(1, (trial_count, image_count, run_count))
    error_count = sum(bool(find_worse_runs(image_scores)) for image_scores in trials)
    assert error_count <= binom.ppf(0.995, trial_count, 0.05)


def test_poor_run_neither_hides_a_difference_nor_separates_equal_runs(monkeypatch):
    monkeypatch.setattr(permutation, "PERMUTATION_COUNT", 200)
    trials = np.random.default_rng(0).normal([100, 100, 93, 10], [10, 10, 10, 1], (100, 100, 4))
    worse_runs = [find_worse_runs(image_scores) for image_scores in trials]
    assert sum(0 in indices or 1 in indices for indices in worse_runs) <= 5
    assert sum(2 in indices for indices in worse_runs) >= 95


def test_corrected_p_value_matches_exhaustive_enumeration():
    image_scores = np.random.default_rng(3).normal([60, 50, 45], 10, (6, 3))
    permuted = np.array(list(itertools.product(*map(itertools.permutations, image_scores))))
    pair_statistics = [
        abs(ttest_rel(permuted[..., first], permuted[..., second], axis=1).statistic)
        for first, second in [(0, 1), (0, 2), (1, 2)]
    ]
    max_statistics = np.max(pair_statistics, axis=0)
    differences = compare_with_best(image_scores, 0, "cider", np.arange(6))
    for index in 1, 2:
        max_t_p_value = (max_statistics >= pair_statistics[index - 1][0] - 1e-9).mean()
        pair_p_value = compare_with_best(image_scores[:, [0, index]], 0, "cider", np.arange(6))[1].p_value
        assert differences[index].p_value == pytest.approx(max(max_t_p_value, pair_p_value), abs=0.03)


def test_constant_differences_are_significant_from_six_images():
    assert find_worse_runs(np.tile([90.0, 40.0, 10.0], (5, 1))) == []
    assert find_worse_runs(np.tile([90.0, 40.0, 10.0], (6, 1))) == [1, 2]
