"""Decide whether two signatures show one image after a shift, zoom, mirroring or change of exposure.

Each pair is registered by Lucas-Kanade iterations, and then its gradients are compared: unrelated photographs
often share a coarse layout, but not the detail. Coordinates are in signature cells, from the image center.
"""

from typing import NamedTuple

import numpy as np

from guidecap.images.duplicates import LUMA_SIZE, THUMBNAIL_SIDE

# Excludes the border, which a shift or zoom moves out of view.
SAMPLE_GRID = np.arange(-5.5, 6, dtype=np.float32)
KERNEL_SIGMA = 0.6  # standard deviation of the interpolation kernel
ITERATION_COUNT = 4
WARP_LIMITS = np.float32([2.5, 2.5, 0.35, 0.35])  # a warp is (shift x, shift y, log scale x, log scale y)


class Residuals(NamedTuple):
    """The differences that remain after registration, with one value per pair."""

    gradient_ratio: np.ndarray  # mean gradient of the luma residual, relative to that of the images
    max_luma_error: np.ndarray  # largest luma residual, relative to the standard deviation of the images
    chroma_rms: np.ndarray  # RMS, in 8-bit levels
    contrast_ratio: np.ndarray  # at least 1
    displacement: np.ndarray  # maximum, in cells, of the fitted warp and rotation over `SAMPLE_GRID`


def split_planes(signatures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return luma of shape (n, 1, 16, 16) and zero-centered chroma of shape (n, 2, 8, 8)."""
    luma = signatures[:, :LUMA_SIZE].reshape(-1, 1, THUMBNAIL_SIDE, THUMBNAIL_SIDE).astype(np.float32)
    chroma = (
        signatures[:, LUMA_SIZE:].reshape(-1, 2, THUMBNAIL_SIDE // 2, THUMBNAIL_SIDE // 2).astype(np.float32)
    )
    return luma, chroma - 128


def mirror_signatures(signatures: np.ndarray) -> np.ndarray:
    luma_indices = np.arange(LUMA_SIZE).reshape(-1, THUMBNAIL_SIDE)[:, ::-1]
    chroma_indices = np.arange(LUMA_SIZE, signatures.shape[1]).reshape(-1, THUMBNAIL_SIDE // 2)[:, ::-1]
    return signatures[:, np.concatenate([luma_indices, chroma_indices], axis=None)]


def resample_planes(
    planes: np.ndarray, warps: np.ndarray, grid: np.ndarray = SAMPLE_GRID, sigma: float = KERNEL_SIGMA
) -> np.ndarray:
    """Sample `planes` at `grid` under `warps`, of shape (n, 4) or (1, 4), with a Gaussian kernel."""
    side = planes.shape[-1]
    positions = (warps[:, :2, None] + np.exp(warps[:, 2:, None]) * grid) * (side / THUMBNAIL_SIDE)
    distances = positions[..., None] - (np.arange(side, dtype=np.float32) - (side - 1) / 2)
    weights = np.exp(-np.minimum(np.square(distances / sigma) / 2, 30))  # the limit avoids subnormal floats
    weights /= weights.sum(-1, keepdims=True)
    return weights[:, 1:] @ planes @ weights[:, :1].mT


def measure_residuals(
    first_signatures: np.ndarray, second_signatures: np.ndarray, warps: np.ndarray
) -> Residuals:
    """Register the pairs row by row, starting from `warps`, which map the second image into the first."""
    first_luma, first_chroma = split_planes(first_signatures)
    second_luma, second_chroma = split_planes(second_signatures)
    for _ in range(ITERATION_COUNT):
        # Each image takes half of the warp, so that the comparison is symmetric.
        first_patch, first_contrast = _standardize_patches(resample_planes(first_luma, warps / 2))
        second_patch, second_contrast = _standardize_patches(resample_planes(second_luma, -warps / 2))
        mean_patch = (first_patch + second_patch) / 2
        warp_update, residual = _fit_difference(mean_patch, second_patch - first_patch)
        warps = np.clip(warps + warp_update[:, :4], -WARP_LIMITS, WARP_LIMITS)

    contrast_ratio = first_contrast / second_contrast
    chroma_difference = resample_planes(first_chroma, warps / 2) - resample_planes(second_chroma, -warps / 2)
    residual_gradient = compute_gradient_magnitudes(residual).mean(1)
    image_gradient = compute_gradient_magnitudes(mean_patch).mean(1)
    scale_and_rotation = np.abs(warps[:, 2:]) + np.abs(warp_update[:, 4:])
    return Residuals(
        gradient_ratio=residual_gradient / (image_gradient + 1e-6),
        max_luma_error=np.abs(residual).max((1, 2)),
        chroma_rms=np.sqrt(np.square(chroma_difference).mean((1, 2, 3))),
        contrast_ratio=np.maximum(contrast_ratio, 1 / contrast_ratio),
        displacement=(np.abs(warps[:, :2]) + SAMPLE_GRID[-1] * scale_and_rotation).max(1),
    )


def compute_gradient_magnitudes(patches: np.ndarray) -> np.ndarray:
    """Return the gradient magnitude at each interior corner of `patches`, flattened per patch."""
    diagonal = patches[:, 1:, 1:] - patches[:, :-1, :-1]
    antidiagonal = patches[:, 1:, :-1] - patches[:, :-1, 1:]
    return np.sqrt((np.square(diagonal) + np.square(antidiagonal)) / 2).reshape(len(patches), -1)


def _standardize_patches(luma: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    patches = luma[:, 0] - luma.mean((2, 3))[..., None]
    contrast = patches.std((1, 2)) + 1e-3
    return patches / contrast[:, None, None], contrast


def _fit_difference(patches: np.ndarray, difference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Regress `difference` on a warp, rotation, tone curve and blur.

    Return the coefficients of the warp and the rotation, of shape (n, 5), and the residual.
    """
    dy, dx = np.gradient(patches, axis=(1, 2))
    x = SAMPLE_GRID
    y = SAMPLE_GRID[:, None]
    squares = np.square(patches)
    warp_terms = [dx, dy, x * dx, y * dy, y * dx - x * dy]
    tone_terms = [np.ones_like(patches), patches, squares, squares * patches]
    blur_term = np.gradient(dx, axis=2) + np.gradient(dy, axis=1)  # a zoomed image is sharper
    terms = [*warp_terms, *tone_terms, blur_term]
    basis = np.stack(terms, axis=1).reshape(len(patches), len(terms), -1)
    target = difference.reshape(len(patches), -1, 1)
    ridge = 0.01 * np.eye(len(terms), dtype=np.float32)
    coefficients = np.linalg.solve(basis @ basis.mT + ridge, basis @ target)
    residual = target - basis.mT @ coefficients
    return coefficients[:, :5, 0], residual.reshape(difference.shape)
