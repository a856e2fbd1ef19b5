import random
from collections import Counter

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from guidecap.scoring import baseline_captions, permutation
from guidecap.scoring.baselines import BaselineReport, compare_with_baselines, select_donors
from guidecap.scoring.bootstrap import Difference
from guidecap.scoring.keywords import KeywordSpec
from guidecap.scoring.statistics import FAST_METRICS, compute_corpus_scores, score_images
from tests.scoring.factories import generate_clause

SPEC = KeywordSpec()
GAIN = Difference(10, 20, 5, 15, 0.001)
LOSS = Difference(20, 10, -15, -5, 0.001)
SMALL_GAIN = Difference(10, 11, -5, 5, 0.5)
SMALL_LOSS = Difference(11, 10, -5, 5, 0.5)


def generate_texts(generator, count):
    return {index: generate_clause(generator) for index in range(count)}


def compare_texts(captions, texts, baselines=None, group_labels=None):
    images = score_images(captions, {index: [text] for index, text in texts.items()}, SPEC, group_labels)
    return compare_with_baselines(images, baselines or {}, SPEC)


def test_nearest_row_has_the_highest_centered_cosine(monkeypatch):
    monkeypatch.setattr(baseline_captions, "BLOCK_SIZE", 7)
    features = np.random.default_rng(0).normal(5, 1, (60, 6)).astype(np.float32)
    original_features = features.copy()
    train_rows = list(range(1, 60, 2))
    centered = features - features[train_rows].mean(axis=0)
    expected = 1 + 2 * cdist(centered[::2], centered[train_rows], "cosine").argmin(axis=1)
    assert baseline_captions.find_nearest_rows(features, list(range(0, 60, 2)), train_rows) == list(expected)
    assert (features == original_features).all()


def test_baseline_captions_are_the_typical_and_the_nearest_consensus_caption():
    train_references = {
        0: ["blurry photo", "a boat at sea", "a white boat at sea", "a boat"],
        1: ["a black dog runs on grass"],
        2: ["a dog runs on grass"],
        3: ["a brown dog runs on sand"],
        4: ["a small dog sits on grass"],
    }
    features = np.eye(5, dtype=np.float32)[[0, 1, 2, 3, 4, 3, 0]]
    assert baseline_captions.select_baseline_captions(train_references, {"x": 5, 7: 6}, features, SPEC) == {
        "constant": {"x": "a dog runs on grass", "7": "a dog runs on grass"},
        "nearest": {"x": "a brown dog runs on sand", "7": "a boat at sea"},
    }


def test_baseline_scores_equal_those_of_the_scorer():
    generator = random.Random(0)
    texts = generate_texts(generator, 8)
    captions = generate_texts(generator, 8)
    nearest = generate_texts(generator, 8)
    report = compare_texts(captions, texts, {"nearest": {str(key): text for key, text in nearest.items()}})
    references = {index: [text] for index, text in texts.items()}
    expected = permutation.compute_differences(
        score_images(nearest, references), score_images(captions, references)
    )
    assert report.differences["nearest"] == {metric: expected[metric] for metric in FAST_METRICS}
    rotations = [{index: captions[(index + shift) % 8] for index in captions} for shift in range(1, 8)]
    rotation_scores = [compute_corpus_scores(score_images(rotation, references)) for rotation in rotations]
    expected_cider = np.mean([scores["cider"] for scores in rotation_scores])
    assert report.differences["shuffled"]["cider"].before == pytest.approx(expected_cider, abs=0.002)


@pytest.mark.parametrize("image_count", [2, 30, 120, 3000])
def test_shuffles_use_each_caption_equally_and_have_no_fixed_point(image_count):
    donors = select_donors(np.arange(image_count))
    assert all(index not in indices for index, indices in enumerate(donors))
    assert Counter(np.ravel(donors)) == dict.fromkeys(range(image_count), len(donors[0]))


def test_donors_are_outside_the_group_and_inside_the_fold():
    group_indices = np.array([0] * 90 + list(range(1, 11)) * 3 + [11, 11])
    folds = np.array([0, *[0, 1] * 5, 2])[group_indices]
    for index, indices in enumerate(select_donors(group_indices, folds)):
        assert indices
        assert group_indices[index] not in group_indices[indices]
        assert folds[index] == 2 or set(folds[indices]) == {folds[index]}  # fold 2 is a single group


@pytest.mark.parametrize("group_size", [1, 4])
def test_image_use_is_detected_only_in_a_model_that_uses_the_image(group_size, monkeypatch):
    monkeypatch.setattr(permutation, "PERMUTATION_COUNT", 200)
    generator = random.Random(0)
    group_labels = {index: index // group_size for index in range(12 * group_size)}
    detections = Counter()
    for _ in range(30):
        texts = generate_texts(generator, 12)
        unrelated = generate_texts(generator, 12)
        truncated = {index: " ".join(text.split()[:3]) for index, text in texts.items()}
        for name, captions in ("unrelated", unrelated), ("truncated", truncated):
            by_image = [
                {key: items[label] for key, label in group_labels.items()} for items in (captions, texts)
            ]
            detections[name] += compare_texts(*by_image, group_labels=group_labels).uses_image
    assert detections["unrelated"] <= 2
    assert detections["truncated"] >= 28


def test_constant_model_does_not_use_the_image():
    texts = generate_texts(random.Random(0), 60)
    report = compare_texts(dict.fromkeys(texts, texts[0]), texts)
    assert report.format_verdict() == "The model shows no clear sign of using the image."


@pytest.mark.parametrize("group_count", [1, 5])
def test_verdict_is_withheld_below_six_groups(group_count):
    texts = generate_texts(random.Random(0), 20)
    result = compare_texts(texts, texts, group_labels={key: key % group_count for key in texts}).serialize()
    assert result["uses_image"] is None
    assert "too few images" in result["verdict"]
    assert ("shuffled" in result) == (group_count > 1)


@pytest.mark.parametrize(
    ("cider", "keyword_f1", "expected_outcome"),
    [
        (GAIN, SMALL_GAIN, "better"),
        (SMALL_GAIN, GAIN, "better"),
        (GAIN, SMALL_LOSS, "better"),
        (GAIN, LOSS, "unclear"),
        (SMALL_GAIN, SMALL_GAIN, "unclear"),
        (SMALL_LOSS, LOSS, "worse"),
    ],
)
def test_outcome_needs_one_significant_metric_and_no_significant_contradiction(
    cider, keyword_f1, expected_outcome
):
    report = BaselineReport({}, {"constant": {"cider": cider, "keyword_f1": keyword_f1}}, "cider", 100)
    assert report.classify_model("constant") == expected_outcome


@pytest.mark.parametrize(("group_count", "expected"), [(30, True), (1000, False)])
def test_significant_gain_over_shuffled_needs_a_minimum_effect_size(group_count, expected):
    differences = {"cider": GAIN, "keyword_f1": GAIN}  # 0.72 or 0.12 standard deviations
    report = BaselineReport({}, {"constant": differences, "shuffled": differences}, "cider", group_count)
    assert report.uses_image is expected
    assert report.classify_model("constant") == "better"


def test_verdict_does_not_credit_a_model_that_ignores_the_image():
    differences = {
        name: {"cider": difference, "keyword_f1": difference}
        for name, difference in {"nearest": GAIN, "shuffled": SMALL_GAIN}.items()
    }
    verdict = BaselineReport({}, differences, "cider", 100).format_verdict()
    assert verdict == "The model shows no clear sign of using the image."


def test_verdict_names_each_outcome_and_a_small_sample():
    differences = {
        name: {"rouge_l": difference, "keyword_f1": difference}
        for name, difference in {"constant": SMALL_GAIN, "nearest": LOSS, "shuffled": GAIN}.items()
    }
    assert BaselineReport({}, differences, "rouge_l", 15).format_verdict() == (
        "The model uses the image, is not clearly better than the best constant caption, and is worse than "
        "the nearest training image's caption; 15 independent images are too few to detect a small gain."
    )
