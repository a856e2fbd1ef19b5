import numpy as np
import pytest

from guidecap.scoring.bootstrap import compute_intervals
from guidecap.scoring.statistics import compute_corpus_scores, score_images

IMAGE_COUNT = 200


@pytest.fixture(scope="module")
def scored_images(corpus_factory):
    return score_images(*corpus_factory(IMAGE_COUNT))


def test_interval_of_mean_matches_normal_approximation(scored_images):
    scores = np.array([image.rouge_l for image in scored_images])
    margin = 1.96 * scores.std() / np.sqrt(IMAGE_COUNT)
    expected = [scores.mean() - margin, scores.mean() + margin]
    assert compute_intervals(scored_images)["rouge_l"] == pytest.approx(expected, abs=margin / 10)


def test_intervals_contain_corpus_scores(scored_images):
    scores = compute_corpus_scores(scored_images)
    for metric, (low, high) in compute_intervals(scored_images).items():
        assert low < scores[metric] < high
