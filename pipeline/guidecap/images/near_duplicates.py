"""Near duplicates: copies of an image, and its shifted, zoomed, mirrored, brightened or darkened variants.

Only signatures are compared, so the tables of earlier runs can be searched too. An index proposes a few
candidates per image, and `alignment` verifies them.
"""

from collections.abc import Sequence

import numpy as np

from guidecap.images import alignment
from guidecap.images.duplicates import LUMA_SIZE, has_copy, merge_labels, stack_signatures
from guidecap.images.neighbors import NeighborIndex

IDENTITY = (0.0, 0.0, 0.0, 0.0)
SHIFTS = [(x, y, 0.0, 0.0) for x in (-0.9, 0.0, 0.9) for y in (-0.9, 0.0, 0.9)]
ZOOMS = [(0.0, 0.0, scale, scale) for scale in (-0.15, 0.15)]
CORNER_ZOOMS = [(x, y, 0.15, 0.15) for x in (-1.2, 1.2) for y in (-1.2, 1.2)]
# The warps under which each image, and its mirror image, is searched for.
VIEWS = np.float32(SHIFTS + ZOOMS + CORNER_ZOOMS)
DESCRIPTOR_GRID = np.linspace(-5, 5, 7, dtype=np.float32)
MIN_COSINE = 0.88  # between the descriptors of a candidate pair
CANDIDATE_COUNT = 4  # per image
BATCH_SIZE = 1024

MIN_GRADIENT = 0.75  # 8-bit levels per cell
MAX_DETAIL_RESIDUAL = 0.24
MAX_PEAK_RESIDUAL = 0.7
MAX_CHROMA_RESIDUAL = 9.0
MAX_CONTRAST_RATIO = 1.5
MIN_DISPLACEMENT = 0.1  # cells
MIN_EXPOSURE_CHANGE = 0.02  # of the mean luma


def has_near_duplicate(signatures: Sequence[bytes], others: Sequence[bytes]) -> np.ndarray:
    """Return, for each of `signatures`, whether `others` contains a copy or a variant of it."""
    is_matched = has_copy(signatures, others)
    unmatched_indices = np.flatnonzero(~is_matched)
    search = _VariantSearch(stack_signatures(sorted(set(others))))
    query_indices, _ = search.find_pairs(stack_signatures(signatures)[unmatched_indices])
    is_matched[unmatched_indices[query_indices]] = True
    return is_matched


def group_variants(signatures: Sequence[bytes], labels: np.ndarray) -> np.ndarray:
    """Merge the groups in `labels` that contain variants of one image, and return the new labels."""
    # Sorting makes the result independent of file names.
    order = np.array(sorted(range(len(signatures)), key=signatures.__getitem__), int)
    thumbnails = stack_signatures(signatures)[order]
    search = _VariantSearch(thumbnails)
    query_indices = np.arange(len(order))
    # Variants fill each other's candidate lists, so an image with a match searches again outside its group.
    while len(query_indices):
        sorted_labels = labels[order]
        first, second = search.find_pairs(
            thumbnails[query_indices], sorted_labels[query_indices], sorted_labels
        )
        labels = merge_labels(labels, order[query_indices[first]], order[second])
        query_indices = np.union1d(query_indices[first], second)
    return labels


class _VariantSearch:
    def __init__(self, thumbnails: np.ndarray) -> None:
        self.thumbnails = thumbnails
        self.limits = compute_residual_limits(thumbnails)
        self.textured_indices = np.flatnonzero(self.limits)
        self.neighbor_index = NeighborIndex(
            _compute_descriptors(thumbnails[self.textured_indices], np.float32(IDENTITY))
        )

    def find_pairs(
        self, queries: np.ndarray, query_labels: np.ndarray | None = None, labels: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the query index and thumbnail index of each verified pair whose labels differ."""
        query_limits = compute_residual_limits(queries)
        textured_rows = np.flatnonzero(query_limits)
        if not (len(textured_rows) and len(self.textured_indices)):
            return np.empty(0, int), np.empty(0, int)
        if query_labels is None or labels is None:
            query_labels = np.zeros(len(queries), int)
            labels = np.ones(len(self.thumbnails), int)
        oriented_queries = np.stack(
            [queries[textured_rows], alignment.mirror_signatures(queries[textured_rows])]
        )
        rows, matches, views = self._propose_pairs(
            oriented_queries, query_labels[textured_rows], labels[self.textured_indices]
        )
        orientations, warp_indices = np.divmod(views, len(VIEWS))
        limits = np.minimum(query_limits[textured_rows[rows]], self.limits[matches])
        is_variant = np.zeros(len(rows), bool)
        for start in range(0, len(rows), BATCH_SIZE):
            batch = slice(start, start + BATCH_SIZE)
            is_variant[batch] = _verify_pairs(
                oriented_queries[orientations[batch], rows[batch]],
                self.thumbnails[matches[batch]],
                VIEWS[warp_indices[batch]],
                orientations[batch] == 1,
                limits[batch],
            )
        return textured_rows[rows[is_variant]], matches[is_variant]

    def _propose_pairs(
        self, oriented_queries: np.ndarray, query_labels: np.ndarray, labels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the query row, thumbnail index and view index of each query's best candidates."""
        results = [
            self.neighbor_index.find_nearest(_compute_descriptors(queries, warp), query_labels, labels)
            for queries in oriented_queries
            for warp in VIEWS
        ]
        neighbors, cosines = (np.stack(columns, axis=1) for columns in zip(*results, strict=True))
        rows = np.arange(len(neighbors))
        proposals = []
        for _ in range(CANDIDATE_COUNT):
            views = cosines.argmax(1)
            best_neighbors = neighbors[rows, views]
            is_similar = cosines[rows, views] >= MIN_COSINE
            proposals.append(np.stack([rows, self.textured_indices[best_neighbors], views])[:, is_similar])
            same_orientation = np.arange(2 * len(VIEWS)) // len(VIEWS) == views[:, None] // len(VIEWS)
            cosines[(neighbors == best_neighbors[:, None]) & same_orientation] = -1
        rows, matches, views = np.hstack(proposals)
        return rows, matches, views


def compute_residual_limits(thumbnails: np.ndarray) -> np.ndarray:
    """Return each image's maximum `Residuals.gradient_ratio`, or 0 if too little of it has texture.

    Distinct drawings, and products on a plain background, often share their outline. So the limit grows with
    the evenness of the gradients, which is high where detail is spread over the whole image.
    """
    limits = np.zeros(len(thumbnails), np.float32)
    for start in range(0, len(thumbnails), BATCH_SIZE):
        luma, _ = alignment.split_planes(thumbnails[start : start + BATCH_SIZE])
        gradients = alignment.compute_gradient_magnitudes(luma[:, 0])
        low_gradient = np.quantile(gradients, 0.3, axis=1)
        evenness = low_gradient / (gradients.mean(1) + 1e-6)
        limit = np.minimum(0.03 + 0.6 * evenness, MAX_DETAIL_RESIDUAL)
        limits[start : start + BATCH_SIZE] = np.where(low_gradient < MIN_GRADIENT, 0, limit)
    return limits


def _compute_descriptors(thumbnails: np.ndarray, warp: np.ndarray) -> np.ndarray:
    """Return unit vectors of band-passed luma and coarse chroma, which tolerate an error in `warp`."""
    chroma_grid = DESCRIPTOR_GRID[1::2]
    descriptor_size = DESCRIPTOR_GRID.size**2 + 2 * chroma_grid.size**2
    descriptors = np.empty((len(thumbnails), descriptor_size), np.float32)
    for start in range(0, len(thumbnails), BATCH_SIZE):
        luma, chroma = alignment.split_planes(thumbnails[start : start + BATCH_SIZE])
        fine = alignment.resample_planes(luma, warp[None], DESCRIPTOR_GRID, 1.0)
        coarse = alignment.resample_planes(luma, warp[None], DESCRIPTOR_GRID, 2.5)
        band = (fine - 0.8 * coarse).reshape(len(luma), -1)
        color = alignment.resample_planes(chroma, warp[None], chroma_grid, 1.0).reshape(len(luma), -1)
        vectors = np.hstack([band - band.mean(1, keepdims=True), color / 2])
        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        descriptors[start : start + BATCH_SIZE] = vectors / (norms + 1e-6)
    return descriptors


def _verify_pairs(
    first: np.ndarray, second: np.ndarray, warps: np.ndarray, is_mirrored: np.ndarray, limits: np.ndarray
) -> np.ndarray:
    residuals = alignment.measure_residuals(first, second, warps)
    exposure_change = np.abs(np.log(first[:, :LUMA_SIZE].mean(1) / second[:, :LUMA_SIZE].mean(1)))
    # With equal framing and exposure, the stricter test in `duplicates` applies: a fixed camera's images
    # differ only in a small object.
    is_transformed = (
        is_mirrored | (residuals.displacement >= MIN_DISPLACEMENT) | (exposure_change >= MIN_EXPOSURE_CHANGE)
    )
    return (
        is_transformed
        & (residuals.gradient_ratio <= limits)
        & (residuals.max_luma_error <= MAX_PEAK_RESIDUAL)
        & (residuals.chroma_rms <= MAX_CHROMA_RESIDUAL)
        & (residuals.contrast_ratio <= MAX_CONTRAST_RATIO)
    )
