"""Caption confidence: the probability that a caption outscores the model's median val caption.

It is a logistic regression on the caption's mean log-probability per token and, if it was reranked, on its
cosine similarity to the image. Neither depends on the beam size or the length normalization, so the fit stays
valid when those change.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import compress
from pathlib import Path
from typing import Self

import numpy as np

from guidecap.base.files import read_json, write_json

type Evidence = Sequence[float | None]  # the mean log-probability per token, and the cosine or None

MIN_TOKEN_LOG_PROBABILITY = -10.0  # a forced end token can be far lower, and would dominate the fit
# A val split may have only ten images, so the weights have a Gaussian prior and are constrained to be
# positive, as they are on any large split. They apply to the standardized evidence.
PRIOR_MEAN = 0.6
PRIOR_VARIANCE = 0.25
MIN_WEIGHT = 0.05
# Lower bounds of the standard deviation, which may be near 0 for a few images and is 0 for one.
MIN_DEVIATION = 0.01
SINGLE_IMAGE_DEVIATION = 0.3
FOLD_COUNT = 10


@dataclass(frozen=True)
class Calibration:
    """The field names are the keys of calibration.json."""

    bias: float
    means: list[float]
    weights: list[float]

    def __call__(self, evidence: Evidence) -> float:
        """Return the confidence. A missing value in `evidence` is imputed with the val mean."""
        logit = self.bias + sum(
            weight * (max(value, MIN_TOKEN_LOG_PROBABILITY) - mean)
            for value, mean, weight in zip(evidence, self.means, self.weights, strict=False)
            if value is not None
        )
        return round((1 + math.tanh(logit / 2)) / 2, 3)

    @classmethod
    def fit_to_scores(cls, evidence: Sequence[Evidence], scores: Sequence[float]) -> Self:
        """Fit to `scores` in the ranking metric. A tie with the median has label 0.5, unless it is 0."""
        from scipy.optimize import minimize
        from scipy.special import expit

        values = np.array(
            [
                [max(value, MIN_TOKEN_LOG_PROBABILITY) for value in row if value is not None]
                for row in evidence
            ]
        )
        image_count, feature_count = values.shape
        score_array = np.array(scores)
        labels = (1 + np.sign(score_array - np.median(score_array))) / 2 * (score_array > 0)
        means = values.mean(0)
        deviations = values.std(0).clip(min=max(MIN_DEVIATION, SINGLE_IMAGE_DEVIATION / image_count))
        inputs = np.column_stack([np.ones(image_count), (values - means) / deviations])
        prior_means = np.array([0, *[PRIOR_MEAN] * feature_count])

        def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
            logits = inputs @ weights
            offsets = weights - prior_means
            cross_entropy = (np.logaddexp(0, logits) - labels * logits).sum()
            loss = cross_entropy + offsets @ offsets / (2 * PRIOR_VARIANCE)
            gradient = (expit(logits) - labels) @ inputs + offsets / PRIOR_VARIANCE
            return loss, gradient

        bounds = [(None, None), *[(MIN_WEIGHT, None)] * feature_count]
        bias, *weights = minimize(compute_loss_and_gradient, prior_means, jac=True, bounds=bounds).x
        return cls(round(float(bias), 4), means.round(4).tolist(), (weights / deviations).round(4).tolist())

    def save(self, path: Path) -> None:
        write_json(path, asdict(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**read_json(path))


def cross_fit_confidences(evidence: Sequence[Evidence], scores: Sequence[float]) -> list[float]:
    """Return each caption's confidence under a calibration that was fitted without its fold.

    `evidence` and `scores` must have at least 2 entries.
    """
    calibrations = []
    for fold_index in range(min(FOLD_COUNT, len(scores))):
        is_training = [index % FOLD_COUNT != fold_index for index in range(len(scores))]
        calibrations.append(
            Calibration.fit_to_scores(
                list(compress(evidence, is_training)), list(compress(scores, is_training))
            )
        )
    return [calibrations[index % FOLD_COUNT](row) for index, row in enumerate(evidence)]
