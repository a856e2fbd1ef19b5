"""The units of resampling. Near duplicates and the images of one group are not independent observations."""

from collections.abc import Sequence

import numpy as np

from guidecap.scoring.statistics import ScoredImage


def index_groups(images: Sequence[ScoredImage]) -> np.ndarray:
    """Return each image's group index, in order of first appearance. An unlabeled image is its own group."""
    keys = [
        (index,) if image.group_label is None else image.group_label for index, image in enumerate(images)
    ]
    index_by_key: dict[object, int] = {}
    return np.array([index_by_key.setdefault(key, len(index_by_key)) for key in keys])


def count_groups(images: Sequence[ScoredImage]) -> int:
    return int(index_groups(images).max()) + 1


def sum_by_group(rows: np.ndarray, group_indices: np.ndarray) -> np.ndarray:
    """Map `rows` of shape (image_count, width) to shape (group_count, width)."""
    sums = np.zeros((group_indices.max() + 1, rows.shape[1]))
    np.add.at(sums, group_indices, rows)
    return sums
