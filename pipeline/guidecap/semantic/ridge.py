"""Ridge regression from image features, with closed-form predictions for held-out training images."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from guidecap.semantic.space import normalize_rows

RIDGE = 0.3  # relative to inputs of unit norm; 0.1 to 1 give about the same keyword F1


def prepare_inputs(features: np.ndarray, feature_mean: np.ndarray) -> np.ndarray:
    """Return unit vectors centered on `feature_mean`, with a constant last column for the intercept."""
    unit_vectors = normalize_rows(normalize_rows(features) - feature_mean)
    return np.pad(unit_vectors, [(0, 0), (0, 1)], constant_values=1)


@dataclass(frozen=True)
class RidgeRegression:
    """A linear smoother: `inputs @ projection` is the weight of each training image in a prediction."""

    inputs: np.ndarray  # (train_count, width)
    projection: np.ndarray  # (width, train_count)

    @classmethod
    def fit_inputs(cls, inputs: np.ndarray) -> Self:
        inputs = inputs.astype(np.float64)
        gram_matrix = inputs.T @ inputs + RIDGE * np.eye(inputs.shape[1])
        return cls(inputs, np.linalg.solve(gram_matrix, inputs.T))

    def compute_coefficients(self, targets: np.ndarray) -> np.ndarray:
        return self.projection @ targets

    def predict_held_out(self, targets: np.ndarray, group_labels: np.ndarray) -> np.ndarray:
        """Return each training image's prediction by a model fitted without its group."""
        residuals = targets - self.inputs @ self.compute_coefficients(targets)
        order = np.argsort(group_labels, stable=True)
        for rows in np.split(order, np.flatnonzero(np.diff(group_labels[order])) + 1):
            leverages = self.inputs[rows] @ self.projection[:, rows]
            residuals[rows] = np.linalg.solve(np.eye(len(rows)) - leverages, residuals[rows])
        return targets - residuals
