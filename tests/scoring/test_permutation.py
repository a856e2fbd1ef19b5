import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import permutation_test

from guidecap.scoring import bootstrap, permutation
from guidecap.scoring.permutation import compute_differences
from guidecap.scoring.statistics import METRICS, compute_corpus_scores, score_images


@pytest.fixture(scope="module")
def runs(corpus_factory, caption_factory):
    """Six runs of one captioner on the same 200 images."""
    _, references = corpus_factory(200)
    generator = random.Random(1)
    return [
        score_images({image: caption_factory(generator) for image in references}, references)
        for _ in range(6)
    ]


def generate_swapped_runs(before, after):
    """Yield both runs under every swap of images, starting with the identity."""
    orders = [(pair, pair[::-1]) for pair in zip(before, after, strict=True)]
    for pairs in itertools.product(*orders):
        yield tuple(zip(*pairs, strict=True))


def test_run_does_not_differ_from_itself(runs):
    for difference in compute_differences(runs[0], runs[0]).values():
        assert (difference.low, difference.high, difference.p_value) == (0, 0, 1)


def test_pairing_detects_a_gain_despite_overlapping_intervals(runs):
    before = runs[0]
    best_images = [max(images, key=lambda image: image.rouge_l) for images in zip(*runs, strict=True)]
    after = best_images[:15] + before[15:]
    assert (
        bootstrap.compute_intervals(after)["rouge_l"][0] < bootstrap.compute_intervals(before)["rouge_l"][1]
    )
    gain = compute_differences(before, after)["rouge_l"]
    loss = compute_differences(after, before)["rouge_l"]
    assert gain.low > 0
    assert gain.p_value < 0.01
    assert (loss.low, loss.high, loss.p_value) == (-gain.high, -gain.low, gain.p_value)


@pytest.mark.parametrize("image_count", [3, 6, 8])
def test_p_value_matches_exhaustive_rescoring(runs, image_count):
    before = runs[0][:image_count]
    after = runs[1][:image_count]
    scores = [[*map(compute_corpus_scores, swapped)] for swapped in generate_swapped_runs(before, after)]
    for metric, difference in compute_differences(before, after).items():
        gains = np.array([second[metric] - first[metric] for first, second in scores])
        expected = (abs(gains) >= abs(gains[0]) - 0.002).mean()
        assert difference.p_value == pytest.approx(expected), metric


def test_sampled_p_value_matches_scipy_exhaustive_test(runs):
    before = runs[0][:14]
    after = [replace(image, cider=image.cider + 20) for image in runs[1][:14]]
    samples = [[image.cider for image in run] for run in (before, after)]
    expected = permutation_test(
        samples,
        lambda first, second, axis: (second - first).mean(axis),
        permutation_type="samples",
        n_resamples=np.inf,
    )
    difference = compute_differences(before, after)["cider"]
    tail = expected.pvalue / 2
    standard_error = 2 * np.sqrt(tail * (1 - tail) / permutation.PERMUTATION_COUNT)
    assert difference.p_value == pytest.approx(expected.pvalue, abs=3 * standard_error + 0.001)


@pytest.mark.parametrize("image_count", [3, 6, 7])
def test_at_most_5_percent_of_all_swaps_are_significant(runs, image_count):
    rejections = []
    for swapped in generate_swapped_runs(runs[0][:image_count], runs[1][:image_count]):
        differences = compute_differences(*swapped).values()
        rejections.append([difference.is_significant for difference in differences])
        assert rejections[-1] == [not difference.low <= 0 <= difference.high for difference in differences]
    assert np.mean(rejections, axis=0).max() <= 0.05
    assert np.any(rejections) == (image_count >= permutation.MIN_GROUP_COUNT)


def test_false_positive_rate_of_sampled_test_is_5_percent(runs, monkeypatch):
    monkeypatch.setattr(permutation, "PERMUTATION_COUNT", 250)
    generator = random.Random(0)
    candidates = list(zip(*runs, strict=True))[:100]
    rejections = []
    for _ in range(400):
        before, after = zip(*(generator.sample(images, 2) for images in candidates), strict=True)
        rejections.append(
            [difference.is_significant for difference in compute_differences(before, after).values()]
        )
    assert np.mean(rejections, axis=0) == pytest.approx([0.05] * len(METRICS), abs=0.033)  # 3 standard errors


def test_interval_contains_exactly_the_shifts_that_are_not_rejected(runs):
    before = runs[0][:9]
    after = runs[1][:9]
    difference = compute_differences(before, after)["cider"]
    shifts = [difference.low - 0.02, difference.low + 0.02, difference.high - 0.02, difference.high + 0.02]
    shifted_runs = [[replace(image, cider=image.cider + shift) for image in before] for shift in shifts]
    rejections = [compute_differences(run, after)["cider"].is_significant for run in shifted_runs]
    assert rejections == [True, False, False, True]


@pytest.mark.parametrize(("image_count", "expected_p_value"), [(1, 1), (4, 0.125)])
def test_interval_is_the_full_range_below_six_images(image_count, expected_p_value):
    references = {index: [f"a dog runs past house {index}"] for index in range(image_count)}
    truncated = score_images(dict.fromkeys(references, "a dog"), references)
    perfect = score_images({index: texts[0] for index, texts in references.items()}, references)
    difference = compute_differences(truncated, perfect)["bleu1"]
    assert (difference.low, difference.high, difference.p_value) == (-100, 100, expected_p_value)
    assert difference.gain > 50
