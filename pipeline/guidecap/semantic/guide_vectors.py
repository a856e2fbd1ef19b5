"""One guide vector per image, as the `train` and `decode` stages read them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np


@dataclass(frozen=True)
class GuideVectors:
    """Dense or sparse vectors. A bag of words stores only its nonzero entries, padded to a common length."""

    width: int
    values: np.ndarray  # (image_count, entry_count)
    columns: np.ndarray  # the column index of each value; (image_count, 0) if `values` is dense
    terms: list[str] = field(
        default_factory=list
    )  # the word of each column, if the vectors are bags of words

    @classmethod
    def from_dense(cls, vectors: np.ndarray) -> Self:
        return cls(vectors.shape[1], vectors, np.zeros((len(vectors), 0), np.int64))

    @classmethod
    def create_empty(cls, image_count: int) -> Self:
        """Return `image_count` vectors of width 0."""
        return cls.from_dense(np.zeros((image_count, 0), np.float32))

    def save(self, path: Path) -> None:
        np.savez(
            path, width=self.width, values=self.values, columns=self.columns, terms=np.array(self.terms, str)
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as arrays:
            return cls(int(arrays["width"]), arrays["values"], arrays["columns"], arrays["terms"].tolist())
