"""Which images a captioner was trained and validated on, so that an evaluation can exclude them.

A captioner gets shared, and a signature is a thumbnail of someone's photograph. So the captioner stores a
sketch of each: 32 sums of the signature under random signs. These preserve the distance between two images to
within about an eighth (Johnson and Lindenstrauss), and are too few to reconstruct an image.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from safetensors.numpy import load_file, save

from guidecap.images.alignment import mirror_signatures
from guidecap.images.duplicates import (
    LUMA_SIZE,
    MAX_TOLERANCE,
    SIGNATURE_SIZE,
    THUMBNAIL_SIDE,
    compute_tolerance,
    stack_signatures,
)
from guidecap.images.near_duplicates import compute_residual_limits

SKETCH_FILES = {"train": "trained_on.safetensors", "val": "validated_on.safetensors"}  # by split
EXPOSURE_GAINS = np.geomspace(1 / 1.35, 1.35, 41)  # the step is within a copy's tolerance
SKETCH_SIZE = 32
# Widens a copy's tolerance: excluding a similar image does less harm than scoring a training image.
TOLERANCE_FACTOR = 1.5


@dataclass(frozen=True)
class ImageSketches:
    sketches: np.ndarray  # (images, SKETCH_SIZE), sorted

    @classmethod
    def from_signatures(cls, signatures: Sequence[bytes]) -> Self:
        return cls(np.unique(_compute_sketches(stack_signatures(signatures)), axis=0))

    def match_signatures(self, signatures: Sequence[bytes]) -> list[bool]:
        """Return, for each signature, whether it matches a sketch as a copy, mirrored or at another exposure.

        A sketch has too little information to register a shifted or zoomed image.
        """
        from scipy.spatial import KDTree

        tree = KDTree(self.sketches)
        thumbnails = stack_signatures(signatures)
        distance_per_gray_level = TOLERANCE_FACTOR * np.sqrt(SKETCH_SIZE * LUMA_SIZE)
        luma = thumbnails[:, :LUMA_SIZE].reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE).astype(np.float32)
        max_distances = distance_per_gray_level * compute_tolerance(luma)

        def measure_distances(sketches: np.ndarray) -> np.ndarray:
            return tree.query(sketches, distance_upper_bound=distance_per_gray_level * MAX_TOLERANCE)[0]

        sketches = _compute_sketches(thumbnails)
        is_matched = measure_distances(sketches) <= max_distances
        textured_indices = np.flatnonzero(compute_residual_limits(thumbnails))
        mirrored_sketches = _compute_sketches(mirror_signatures(thumbnails[textured_indices]))
        is_matched[textured_indices] |= (
            measure_distances(mirrored_sketches) <= max_distances[textured_indices]
        )
        black_sketch = _compute_sketches(
            np.repeat([[0, 128]], [LUMA_SIZE, SIGNATURE_SIZE - LUMA_SIZE], axis=1)
        )
        for gain in EXPOSURE_GAINS:  # a sketch is linear in the pixel values
            indices = textured_indices[~is_matched[textured_indices]]
            distances = measure_distances(black_sketch + gain * (sketches[indices] - black_sketch))
            is_matched[indices] = distances <= max_distances[indices]
        return is_matched.tolist()

    def save(self, directory: Path, split: str = "train") -> None:
        (directory / SKETCH_FILES[split]).write_bytes(save({"sketches": self.sketches}))

    @classmethod
    def load(cls, directory: Path, split: str = "train") -> Self | None:
        """Return None if `split` is not recorded: train before format 4, val before format 5."""
        path = directory / SKETCH_FILES[split]
        return cls(**load_file(path)) if path.is_file() else None


def create_sign_matrix(seed: bytes, row_count: int, column_count: int) -> np.ndarray:
    """Return random signs. They are part of the format, so they come from a hash and not from numpy."""
    sign_bytes = hashlib.shake_128(seed).digest(row_count * column_count // 8)
    bits = np.unpackbits(np.frombuffer(sign_bytes, np.uint8))
    return 2 * bits.reshape(row_count, column_count).astype(np.int32) - 1


def _compute_sketches(thumbnails: np.ndarray) -> np.ndarray:
    signs = create_sign_matrix(b"sketch", SIGNATURE_SIZE, SKETCH_SIZE)
    # Compression distorts chroma far more than luma, and the tolerance is luma's.
    return thumbnails[:, :LUMA_SIZE] @ signs[:LUMA_SIZE] + thumbnails[:, LUMA_SIZE:] @ signs[LUMA_SIZE:] // 4
