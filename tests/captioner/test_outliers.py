"""The outlier detector flags other distributions, and keeps its stated false positive rate."""

import numpy as np
import pytest

from guidecap.captioner.outliers import MAX_IMAGES_PER_SPLIT, OutlierDetector, sample_indices

WIDTH = 48
CENTER, OTHER_CENTER = np.random.default_rng(0).normal(size=(2, WIDTH))


def draw_features(row_count, seed, center=CENTER, deviation=0.2):
    return center + deviation * np.random.default_rng(seed).normal(size=(row_count, WIDTH))


def fit_detector(features, groups=None):
    groups = range(len(features)) if groups is None else groups
    return OutlierDetector.fit_features(features, np.ones(len(features), bool), groups)


def test_stored_detector_flags_another_distribution_and_2_percent_of_its_own(tmp_path):
    features = draw_features(1000, seed=1)
    fit_detector(features).save(tmp_path)
    detector = OutlierDetector.load(tmp_path)
    assert not any(detector.flag_features(features))
    assert np.mean(detector.flag_features(draw_features(3000, seed=2))) == pytest.approx(0.02, abs=0.012)
    assert all(detector.flag_features(draw_features(100, seed=3, center=OTHER_CENTER)))


def test_near_duplicates_do_not_raise_the_false_positive_rate():
    groups = np.arange(200).repeat(3)
    features = draw_features(600, seed=1, center=draw_features(200, seed=2)[groups], deviation=0.01)
    new_features = draw_features(500, seed=3)
    assert np.mean(fit_detector(features, groups).flag_features(new_features)) < 0.06
    assert np.mean(fit_detector(features).flag_features(new_features)) > 0.9


def test_sparse_cluster_does_not_hide_outliers_near_a_dense_one():
    sparse_features = draw_features(30, seed=1, center=OTHER_CENTER, deviation=1)
    detector = fit_detector(np.concatenate([draw_features(200, seed=2, deviation=0.05), sparse_features]))
    assert all(detector.flag_features(draw_features(50, seed=3)))


def test_val_images_calibrate_the_threshold_and_are_not_stored():
    features = np.concatenate([draw_features(200, seed=1), draw_features(50, seed=2, deviation=0.4)])
    detector = OutlierDetector.fit_features(features, np.arange(250) < 200, range(250))
    assert len(detector.points) == 200
    assert np.mean(detector.flag_features(draw_features(200, seed=3, deviation=0.4))) < 0.3


@pytest.mark.parametrize("groups", [np.arange(18), np.arange(100) % 5])
def test_too_few_images_or_groups_give_no_detector(groups):
    assert fit_detector(draw_features(len(groups), seed=1), groups) is None


def test_sample_is_bounded_and_covers_the_whole_split():
    indices = sample_indices(np.arange(100_000))
    assert len(set(indices)) == MAX_IMAGES_PER_SPLIT
    assert indices.mean() == pytest.approx(50_000, rel=0.05)
