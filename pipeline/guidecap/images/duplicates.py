"""Detect copies: images that differ only by resizing, recompression, format or metadata.

An image's signature is a thumbnail, 16x16 in luma and 8x8 in chroma. 64-bit perceptual hashes retain less,
so they collide on low-contrast images such as aerial farmland, and on shapes that differ only in color.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from guidecap.images import decoding

THUMBNAIL_SIDE = 16
LUMA_SIZE = THUMBNAIL_SIDE**2  # bytes
SIGNATURE_SIZE = LUMA_SIZE * 3 // 2  # bytes
NEIGHBOR_COUNT = 8  # each signature is compared with this many of the nearest ones
MAX_TOLERANCE = 4.0  # RMS, in 8-bit levels
PAIR_BATCH_SIZE = 4096


class SignedImage(NamedTuple):
    signature: bytes
    pixel_count: int  # at full size


def compute_signature(data: bytes) -> SignedImage:
    """Decode the image file in `data`, or raise `BadImageError`."""
    thumbnail, pixel_count = decoding.decode_thumbnail(data, THUMBNAIL_SIDE)
    luma, *chroma = thumbnail.convert("YCbCr").split()
    planes = [luma, *(plane.reduce(2) for plane in chroma)]
    return SignedImage(b"".join(map(Image.Image.tobytes, planes)), pixel_count)


def has_copy(signatures: Sequence[bytes], others: Sequence[bytes]) -> np.ndarray:
    """Return, for each of `signatures`, whether `others` contains a copy of it."""
    is_matched = np.zeros(len(signatures), bool)
    if len(signatures) and len(others):
        candidates = stack_signatures(sorted(set(others)))
        query_indices, _ = _find_copy_pairs(stack_signatures(signatures), candidates)
        is_matched[query_indices] = True
    return is_matched


def group_copies(signatures: Sequence[bytes]) -> list[int]:
    """Return a label for each signature. Copies share a label, transitively."""
    row_by_signature = {signature: row for row, signature in enumerate(sorted(set(signatures)))}
    thumbnails = stack_signatures(list(row_by_signature))
    labels = np.arange(len(row_by_signature))
    representatives = labels
    queries = labels
    # Numerous copies fill each other's neighbor lists, so a representative of each new group queries again.
    while len(queries):
        query_indices, match_indices = _find_copy_pairs(thumbnails[queries], thumbnails[representatives])
        labels = merge_labels(labels, queries[query_indices], representatives[match_indices])
        _, first_indices, sizes = np.unique(labels[representatives], return_index=True, return_counts=True)
        representatives = representatives[first_indices]
        queries = representatives[sizes > 1]
    return labels[[row_by_signature[signature] for signature in signatures]].tolist()


def merge_labels(labels: np.ndarray, first_indices: np.ndarray, second_indices: np.ndarray) -> np.ndarray:
    """Return labels in which the groups of each pair of indices are one group."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = (labels[first_indices], labels[second_indices])
    label_count = labels.max(initial=0) + 1
    graph = coo_array((np.ones(len(first_indices)), edges), shape=(label_count, label_count))
    _, components = connected_components(graph, directed=False)
    return components[labels]


def stack_signatures(signatures: Sequence[bytes]) -> np.ndarray:
    """Return a uint8 array of shape (n, `SIGNATURE_SIZE`)."""
    return np.frombuffer(b"".join(signatures), np.uint8).reshape(-1, SIGNATURE_SIZE)


def _find_copy_pairs(queries: np.ndarray, candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the query index and the candidate index of each pair of copies.

    A k-d tree proposes up to `NEIGHBOR_COUNT` pairs per query, in O(n log n) in total.
    """
    from scipy.spatial import KDTree

    radius = 4 * MAX_TOLERANCE  # the Euclidean distance of that RMS over 16 blocks
    tree = KDTree(_compute_block_means(candidates), leafsize=32)
    query_means = _compute_block_means(queries)
    _, neighbors = tree.query(query_means, NEIGHBOR_COUNT, eps=2, distance_upper_bound=radius)
    query_indices, ranks = np.nonzero(neighbors < len(candidates))
    candidate_indices = neighbors[query_indices, ranks]
    is_copy = np.zeros(len(query_indices), bool)
    for start in range(0, len(query_indices), PAIR_BATCH_SIZE):
        batch = slice(start, start + PAIR_BATCH_SIZE)
        is_copy[batch] = _are_copies(queries[query_indices[batch]], candidates[candidate_indices[batch]])
    return query_indices[is_copy], candidate_indices[is_copy]


def _compute_block_means(thumbnails: np.ndarray) -> np.ndarray:
    """Return an array of shape (n, 18): the mean luma of 4x4 blocks, and the mean of each chroma plane."""
    block_side = THUMBNAIL_SIDE // 4
    blocks = thumbnails[:, :LUMA_SIZE].reshape(-1, 4, block_side, 4, block_side)
    luma_means = blocks.mean((2, 4)).reshape(-1, 16)
    chroma_means = thumbnails[:, LUMA_SIZE:].reshape(len(thumbnails), 2, -1).mean(2)
    return np.hstack([luma_means, chroma_means])


def _are_copies(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compare thumbnails row by row. The per-cell limit separates scenes that differ in a small object."""
    difference = np.abs(first.astype(np.float32) - second)
    luma_rms = np.sqrt(np.square(difference[:, :LUMA_SIZE]).mean(1))
    error = np.maximum(luma_rms, difference.max(1) / 6)
    is_copy = error == 0
    is_undecided = (error > 0) & (error <= MAX_TOLERANCE)
    mean_luma = (first[is_undecided, :LUMA_SIZE].astype(np.float32) + second[is_undecided, :LUMA_SIZE]) / 2
    tolerance = compute_tolerance(mean_luma.reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    is_copy[is_undecided] = error[is_undecided] <= tolerance
    return is_copy


def compute_tolerance(luma: np.ndarray) -> np.ndarray:
    """Return the maximum RMS difference, in 8-bit levels, between each thumbnail in `luma` and a copy of it.

    Rounding and compression change any image by up to one level, and resampling by more where adjacent cells
    differ. Widespread texture, which the median gradient measures, also makes a chance match improbable,
    whereas drawings have a few strong edges and often match. A uniform image has a tolerance of 0.
    """
    differences = [np.diff(luma, axis=axis).reshape(-1, LUMA_SIZE - THUMBNAIL_SIDE) for axis in (1, 2)]
    gradients = np.abs(np.hstack(differences))
    rms_gradient = np.sqrt(np.square(gradients).mean(1))
    median_gradient = np.median(gradients, axis=1)
    tolerance = np.minimum(0.9 + 0.02 * rms_gradient + 0.12 * median_gradient, MAX_TOLERANCE)
    return np.where(rms_gradient < 0.5, 0, tolerance)
