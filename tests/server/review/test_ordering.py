import numpy as np
import pytest

from guidecap.server.review.ordering import rank_suspicious_images, select_informative_images

ANIMALS = ["cat", "dog", "gull", "horse", "trout", "wasp"]


def create_clusters(labels, seed=0):
    return np.eye(32)[labels] + np.random.default_rng(seed).normal(0, 0.05, (len(labels), 32))


def test_selection_covers_every_cluster_before_repeating_one():
    labels = np.repeat(range(6), 15)
    indices = select_informative_images(create_clusters(labels), np.zeros((0, 32)), 12)
    assert sorted(labels[indices[:6]]) == sorted(labels[indices[6:]]) == list(range(6))


def test_selection_avoids_captioned_clusters_and_isolated_images():
    labels = np.array([31, *np.repeat(range(4), 15)])
    indices = select_informative_images(create_clusters(labels), create_clusters([0, 0, 1, 1], seed=1), 2)
    assert sorted(labels[indices]) == [2, 3]


@pytest.mark.parametrize("count", [0, 1, 3])
def test_selection_handles_few_identical_images(count):
    assert select_informative_images(np.ones((count, 4)), np.ones((0, 4)), 5) == list(range(count))


def test_wrong_caption_is_first_even_among_correct_ones_and_rare_words():
    labels = np.repeat(range(6), 10)
    references = [[f"A {ANIMALS[label]}."] for label in labels]
    references[3] = ["A cat.", "A trout.", "The cat."]
    references[20] = ["A cat."]
    references[30] = ["A piebald Andalusian horse gallops across moorland."]
    suspicions = rank_suspicious_images(create_clusters(labels), references, "english", {})
    assert len(suspicions) == len(labels)
    assert set(list(suspicions)[:2]) == {3, 20}
    assert suspicions[3].caption == "A trout."
    assert suspicions[20] == ("A cat.", ["cat"], ["gull"])


def test_zero_shot_embeddings_rank_captions_that_share_no_word():
    features = create_clusters(range(6))
    text_embeddings = dict(zip(ANIMALS, create_clusters([0, 1, 2, 3, 5, 4], seed=1), strict=True))
    suspicions = rank_suspicious_images(features, [[text] for text in ANIMALS], "english", text_embeddings)
    assert set(list(suspicions)[:2]) == {4, 5}


def test_captions_without_content_words_are_ranked():
    assert len(rank_suspicious_images(create_clusters(range(12)), [["the"]] * 12, "english", {})) == 12
