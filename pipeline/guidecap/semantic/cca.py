"""Normalized CCA (Gong et al., 2014) between image features and TF-IDF, with one pair per training caption.

With Cxx = Lx Lx' and Cyy = Ly Ly', the canonical correlations rho are the singular values of
Lx^-1 Cxy Ly^-T. The eigenvalues of Gong's generalized problem, which weight the space, are 1 + rho.
"""

from collections.abc import Iterator

import numpy as np
import torch
from scipy import linalg, sparse
from torch import Tensor
from torch.linalg import solve_triangular

from guidecap.base.errors import Parameter, UserError
from guidecap.base.progress import clamp_to_available
from guidecap.compute.kernels import linear
from guidecap.semantic.params import CcaParams
from guidecap.semantic.space import IMAGE_BLOCK_SIZE, CcaSpace, normalize_rows

MIN_RELATIVE_EIGENVALUE = 1e-5  # a squared correlation below this fraction of the largest is rounding error
MIN_TOTAL_VARIANCE = 1e-6  # of unit vectors
GRAM_BLOCK_SIZE = 512


class TrainingPairs:
    """Image-caption pairs, grouped by image. Each image is stored once, weighted by its caption count."""

    def __init__(self, features: np.ndarray, caption_images: np.ndarray, tfidf: sparse.csr_array) -> None:
        """Pair each row `n` of `tfidf` with `features[caption_images[n]]`."""
        self.features = features
        self.tfidf = tfidf
        caption_count = len(caption_images)
        self.image_indices, group_indices, group_sizes = np.unique(
            caption_images, return_inverse=True, return_counts=True
        )
        self.weights = (group_sizes / caption_count).astype(np.float32)
        caption_weights = (1 / group_sizes[group_indices]).astype(np.float32)
        averaging_matrix = sparse.csr_array((caption_weights, (group_indices, np.arange(caption_count))))
        self.mean_tfidf = averaging_matrix @ tfidf  # (image_count, term_count)
        self.text_mean = self.weights @ self.mean_tfidf
        self.image_mean = np.zeros(features.shape[1], np.float32)  # so that the next pass is not centered
        self.image_mean = np.sum(
            [self.weights[rows] @ x for rows, x in self.iterate_centered_blocks()], axis=0
        )

    def iterate_centered_blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield each slice of `image_indices` with its normalized, centered features."""
        for start in range(0, len(self.image_indices), IMAGE_BLOCK_SIZE):
            rows = slice(start, start + IMAGE_BLOCK_SIZE)
            x = normalize_rows(self.features[self.image_indices[rows]])
            x -= self.image_mean
            yield rows, x

    def compute_covariances(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Return Cxx (only its lower triangle is valid), Cyy and Cyx."""
        feature_count = len(self.image_mean)
        c_xx = torch.zeros(feature_count, feature_count, device=device)
        c_yx = np.zeros((len(self.text_mean), feature_count), np.float32)
        for rows, x in self.iterate_centered_blocks():
            weights = self.weights[rows, None]
            c_yx += (self.mean_tfidf[rows] * weights).T.tocsr() @ x  # x is centered, so y need not be
            x *= np.sqrt(weights)
            _add_gram_matrix(c_xx, torch.from_numpy(x).to(device).T)
        c_yy = torch.from_numpy((self.tfidf.T @ self.tfidf).toarray()).to(device) / self.tfidf.shape[0]
        text_mean = torch.from_numpy(self.text_mean).to(device)
        c_yy.addr_(text_mean, text_mean, alpha=-1)
        return c_xx, c_yy, torch.from_numpy(c_yx).to(device)


class Cca:
    def __init__(self, pairs: TrainingPairs, params: CcaParams, device: torch.device) -> None:
        self.pairs = pairs
        c_xx, c_yy, c_yx = pairs.compute_covariances(device)
        self.image_factor = _compute_cholesky_factor(c_xx, params.ridge)
        text_factor = _compute_cholesky_factor(c_yy, params.ridge)
        del c_xx, c_yy

        whitened = solve_triangular(self.image_factor, c_yx.T, upper=False)
        del c_yx
        whitened = solve_triangular(text_factor, whitened.T, upper=False)  # (term_count, feature_count)
        max_rank = min(params.dim, len(pairs.image_indices) - 1)
        text_directions, rho, image_directions = _compute_truncated_svd(whitened, max_rank)
        clamp_to_available("cca.dim", params.dim, len(rho))

        def compute_projection(factor: Tensor, directions: Tensor) -> np.ndarray:
            projection = solve_triangular(factor.T, directions, upper=True) * (1 + rho) ** params.power
            return projection.contiguous().cpu().numpy()

        self.space = CcaSpace(
            image_mean=pairs.image_mean,
            image_projection=compute_projection(self.image_factor, image_directions),
            text_mean=pairs.text_mean,
            text_projection=compute_projection(text_factor, text_directions),
            correlations=rho.cpu().numpy(),
        )

    def embed_leave_one_out(self) -> np.ndarray:
        """Embed each training image as if it and its captions had been excluded from the fit.

        The image projection is the ridge regression of (text variates / rho) on the features, so the
        leave-one-out identity holds: (fitted - leverage * target) / (1 - leverage). Normalization cancels
        the divisor.
        """
        embeddings = []
        for rows, x in self.pairs.iterate_centered_blocks():
            whitened = solve_triangular(
                self.image_factor, torch.from_numpy(x).to(self.image_factor).T, upper=False
            )
            squared_norms = whitened.square_().sum(0).cpu().numpy()
            leverages = self.pairs.weights[rows] * (1 + squared_norms)  # 1 is the intercept's term
            targets = self.space.compute_text_variates(self.pairs.mean_tfidf[rows]) / self.space.correlations
            embeddings.append(normalize_rows(x @ self.space.image_projection - leverages[:, None] * targets))
        return np.concatenate(embeddings)


def _add_gram_matrix(total: Tensor, matrix: Tensor) -> None:
    """Add `matrix @ matrix.T` to the lower triangle of `total`: half the work, and all that LAPACK reads."""
    matrix = matrix.contiguous()
    for start in range(0, len(matrix), GRAM_BLOCK_SIZE):
        end = start + GRAM_BLOCK_SIZE
        total[start:, start:end] += linear(matrix[start:], matrix[start:end])


def _compute_cholesky_factor(covariance: Tensor, ridge: float) -> Tensor:
    """Add `ridge` times the mean variance to the diagonal of `covariance`, in place, and factorize it."""
    variances = covariance.diagonal()
    if not variances.sum() > MIN_TOTAL_VARIANCE:
        raise UserError("CCA needs training images that differ, with captions that differ")
    variances += ridge * variances.mean()
    factor, error_code = torch.linalg.cholesky_ex(covariance)
    if error_code:
        raise UserError(
            t"{Parameter('cca.ridge')}={ridge} is too small for this data: the covariance matrix is singular",
            hint="Increase it.",
        )
    return factor


def _compute_truncated_svd(matrix: Tensor, max_rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the left vectors, singular values and right vectors, from the smaller Gram matrix."""
    row_count, column_count = matrix.shape
    if row_count > column_count:
        return _compute_truncated_svd(matrix.T, max_rank)[::-1]
    gram_matrix = matrix.new_zeros(row_count, row_count)
    _add_gram_matrix(gram_matrix, matrix)
    index_range = (max(row_count - max_rank, 0), row_count - 1)
    eigenvalues, eigenvectors = linalg.eigh(
        gram_matrix.cpu().numpy().T, lower=False, subset_by_index=index_range, overwrite_a=True
    )
    min_eigenvalue = max(MIN_RELATIVE_EIGENVALUE * eigenvalues[-1], 1e-12)
    component_indices = np.flatnonzero(eigenvalues > min_eigenvalue)[::-1]
    if not len(component_indices):
        raise UserError("CCA found no correlation between the training images and their captions")
    singular_values = torch.from_numpy(eigenvalues[component_indices]).sqrt().to(matrix)
    left_vectors = torch.from_numpy(eigenvectors[:, component_indices]).to(matrix)
    return left_vectors, singular_values, matrix.T @ left_vectors / singular_values
