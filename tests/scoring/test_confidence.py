import numpy as np
import pytest
from scipy.special import expit

from guidecap.scoring.confidence import Calibration, cross_fit_confidences


def test_calibration_recovers_true_probability_of_exceeding_median():
    rng = np.random.default_rng(0)
    evidence = rng.normal([-1.5, 0.4], [0.3, 0.1], (5000, 2))
    logits = (evidence - [-1.5, 0.4]) @ [4, 9]
    cider_scores = 50 * np.exp((logits + rng.logistic(size=len(logits))) / 3)
    calibration = Calibration.fit_to_scores(evidence.tolist(), cider_scores.tolist())
    assert list(map(calibration, evidence.tolist())) == pytest.approx(expit(logits), abs=0.04)
    assert calibration([-1.0, None]) == pytest.approx(expit(2), abs=0.03)


@pytest.mark.parametrize(
    ("mean_log_probabilities", "cider_scores"),
    [([-1], [0]), ([-1, -1], [5, 5]), ([-1, -2, -3, -4], [1, 2, 3, 4]), ([-1, -2, -1e29], [3, 2, 1])],
    ids=["one image", "all equal", "negative correlation", "forced end token"],
)
def test_confidence_increases_with_log_probability_for_any_val_split(mean_log_probabilities, cider_scores):
    calibration = Calibration.fit_to_scores([[value, None] for value in mean_log_probabilities], cider_scores)
    low, medium, high = (calibration([value, 0.9]) for value in (-1e30, -2, -1))
    assert 0 <= low <= medium < high < 0.9


def test_cross_fitted_confidence_is_independent_of_own_score():
    rng = np.random.default_rng(0)
    evidence = rng.normal(-2, 1, (30, 2)).tolist()
    other_scores = rng.uniform(1, 99, 29).tolist()
    with_low_score = cross_fit_confidences(evidence, [0, *other_scores])
    with_high_score = cross_fit_confidences(evidence, [100, *other_scores])
    assert with_low_score[0] == with_high_score[0]
    assert with_low_score[1] != with_high_score[1]


def test_all_zero_scores_give_low_confidence():
    calibration = Calibration.fit_to_scores([[-1, None]] * 100, [0] * 100)
    assert calibration([-1, None]) < 0.15


def test_single_val_image_gives_moderate_confidence():
    calibration = Calibration.fit_to_scores([[-1.0, 0.5]], [0.0])
    assert 0.1 < calibration([-1.2, 0.4]) < 0.5
