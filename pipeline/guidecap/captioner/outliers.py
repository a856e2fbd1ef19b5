"""Detect out-of-distribution images: those that are unlike any training image, in the backbone's features.

An image's outlier score is its distance to the nearest training image, divided by the typical distance
between the training images around it, as in the local outlier factor (Breunig et al., 2000). With one global
distance limit instead, a few isolated training images raise the limit until nothing is flagged.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np
from safetensors.numpy import load_file, save

from guidecap.captioner.training_sketches import create_sign_matrix

OUTLIER_FILE = "outliers.safetensors"
FALSE_POSITIVE_RATE = 0.02
MAX_IMAGES_PER_SPLIT = 2048
PROJECTION_SIZE = 256  # a random projection, which preserves a distance to within about 5%
NEIGHBOR_COUNT = 5
# With n calibration images, the lowest attainable false positive rate is 1 / (n + 1).
MIN_CALIBRATION_IMAGE_COUNT = 19
MIN_RADIUS = 1e-6


@dataclass(frozen=True)
class OutlierDetector:
    """The field names are the keys of `OUTLIER_FILE`."""

    points: np.ndarray  # (training images, PROJECTION_SIZE)
    radii: np.ndarray  # (training images,): the mean distance to the nearest points of other groups
    threshold: np.ndarray  # a scalar: the maximum outlier score that is not flagged

    @classmethod
    def fit_features(cls, features: np.ndarray, is_train: np.ndarray, groups: Sequence[int]) -> Self | None:
        """Fit to the rows with `is_train`, and calibrate on all rows. Return None if there are too few.

        Each row is scored without the training images that share its label in `groups`. Otherwise near
        duplicates would lower the threshold, and most new images would be flagged.
        """
        labels = np.array(groups)
        if len(labels) < MIN_CALIBRATION_IMAGE_COUNT or len(set(labels[is_train])) <= NEIGHBOR_COUNT:
            return None
        points = _project_features(features)
        distances = _compute_distances(points, points[is_train])
        distances[labels[:, None] == labels[is_train]] = np.inf
        radii = np.sort(distances[is_train])[:, :NEIGHBOR_COUNT].mean(1).clip(min=MIN_RADIUS)
        scores = np.sort(_compute_outlier_scores(distances, radii))
        rank = math.ceil((len(scores) + 1) * (1 - FALSE_POSITIVE_RATE))  # the conformal quantile
        return cls(points[is_train], radii, np.array(scores[min(rank, len(scores)) - 1]))

    def flag_features(self, features: np.ndarray) -> list[bool]:
        """Return, for each row of `features`, whether its image is out of distribution."""
        distances = _compute_distances(_project_features(features), self.points)
        return (_compute_outlier_scores(distances, self.radii) > self.threshold).tolist()

    def save(self, directory: Path) -> None:
        (directory / OUTLIER_FILE).write_bytes(save(asdict(self)))

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls(**load_file(directory / OUTLIER_FILE))


def sample_indices(image_indices: np.ndarray) -> np.ndarray:
    """Return at most `MAX_IMAGES_PER_SPLIT` of `image_indices`, sorted. The sample is seeded."""
    return np.sort(np.random.default_rng(0).permutation(image_indices)[:MAX_IMAGES_PER_SPLIT])


def _project_features(features: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(features, axis=1, keepdims=True).clip(min=np.finfo(np.float32).tiny)
    return (features / norms).astype(np.float32) @ _create_projection(features.shape[1])


@cache
def _create_projection(feature_width: int) -> np.ndarray:
    return create_sign_matrix(b"outliers", feature_width, PROJECTION_SIZE).astype(np.float32)


def _compute_distances(queries: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return Euclidean distances. In float32, the subtraction would cancel those between similar images."""
    queries = queries.astype(np.float64)
    points = points.astype(np.float64)
    squared_distances = (queries**2).sum(1)[:, None] + (points**2).sum(1) - 2 * queries @ points.T
    return np.sqrt(squared_distances.clip(min=0))


def _compute_outlier_scores(distances: np.ndarray, radii: np.ndarray) -> np.ndarray:
    neighbor_indices = np.argpartition(distances, NEIGHBOR_COUNT - 1)[:, :NEIGHBOR_COUNT]
    return distances.min(1) / np.median(radii[neighbor_indices], axis=1)
