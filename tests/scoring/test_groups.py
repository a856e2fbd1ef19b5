"""Intervals and tests treat a group of images as one observation."""

from dataclasses import replace

import numpy as np
import pytest

from guidecap.scoring import permutation
from guidecap.scoring.bootstrap import compute_intervals
from guidecap.scoring.ranking import compare_with_best, rank_runs
from guidecap.scoring.statistics import score_images


@pytest.fixture(scope="module")
def runs(corpus_factory):
    _, references = corpus_factory(14)
    return [score_images(corpus_factory(14, seed)[0], references) for seed in range(3)]


def duplicate_images(images):
    return [replace(image, group_label=image.image_id) for _ in range(8) for image in images]


def list_results(difference):
    return pytest.approx([difference.low, difference.high, difference.p_value], abs=0.011)


def test_copies_of_images_change_no_interval_or_p_value(runs):
    grouped_runs = list(map(duplicate_images, runs))
    assert compute_intervals(grouped_runs[0])["cider"] == pytest.approx(compute_intervals(runs[0])["cider"])
    differences = [
        [
            *permutation.compute_differences(*candidates[:2]).values(),
            *(entry.difference_from_best for entry in rank_runs(candidates, "cider")),
        ]
        for candidates in (runs, grouped_runs)
    ]
    for expected, actual in zip(*differences, strict=True):
        assert [actual.low, actual.high, actual.p_value] == list_results(expected)


@pytest.mark.parametrize("run_count", [2, 3])
def test_false_positive_rate_is_5_percent_with_unequal_groups(run_count, monkeypatch):
    monkeypatch.setattr(permutation, "PERMUTATION_COUNT", 100)
    generator = np.random.default_rng(0)
    group_indices = np.arange(15).repeat(generator.integers(1, 16, 15))
    grouped_count = 0
    ungrouped_count = 0
    for _ in range(100):
        scores = generator.exponential(50, (15, run_count))[group_indices]
        scores += generator.exponential(10, scores.shape)
        arguments = (scores, scores.mean(axis=0).argmax(), "cider")
        grouped_count += any(item.is_significant for item in compare_with_best(*arguments, group_indices))
        ungrouped_count += any(
            item.is_significant for item in compare_with_best(*arguments, np.arange(len(scores)))
        )
    assert grouped_count <= 10
    assert ungrouped_count >= 30
