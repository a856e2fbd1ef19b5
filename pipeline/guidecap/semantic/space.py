"""The joint embedding space of images and captions (Jia et al., eq. 9)."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from safetensors.numpy import load_file, save
from scipy import sparse

IMAGE_BLOCK_SIZE = 4096  # feature rows in memory at a time
SPACE_FILE = "space.safetensors"


def normalize_rows(matrix: np.ndarray) -> np.ndarray:
    """Return `matrix` with each row scaled to unit L2 norm. A zero row stays zero."""
    norms = np.sqrt(np.einsum("ij,ij->i", matrix, matrix))
    return matrix / np.maximum(norms, 1e-12)[:, None]


@dataclass(frozen=True)
class CcaSpace:
    """The field names are the keys of `SPACE_FILE`, which exported captioners contain."""

    image_mean: np.ndarray  # (feature_count,), of normalized features
    image_projection: np.ndarray  # (feature_count, dim): U1 D^p
    text_mean: np.ndarray  # (term_count,)
    text_projection: np.ndarray  # (term_count, dim): U2 D^p
    correlations: np.ndarray  # (dim,), descending

    def embed_images(self, features: np.ndarray) -> np.ndarray:
        embeddings = []
        for start in range(0, len(features), IMAGE_BLOCK_SIZE):
            centered_features = normalize_rows(features[start : start + IMAGE_BLOCK_SIZE]) - self.image_mean
            embeddings.append(normalize_rows(centered_features @ self.image_projection))
        return np.concatenate(embeddings)

    def embed_texts(self, tfidf: sparse.csr_array) -> np.ndarray:
        return normalize_rows(self.compute_text_variates(tfidf))

    def compute_text_variates(self, tfidf: sparse.csr_array) -> np.ndarray:
        variates = tfidf @ self.text_projection  # centered after the projection, so that `tfidf` stays sparse
        variates -= self.text_mean @ self.text_projection
        return variates

    def save(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        arrays = {name: np.ascontiguousarray(array) for name, array in vars(self).items()}
        (directory / SPACE_FILE).write_bytes(save(arrays))

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls(**load_file(directory / SPACE_FILE))
