"""Approximate nearest neighbors among unit vectors, by an inverted file index."""

import numpy as np

MAX_EXHAUSTIVE_SIZE = 1024  # vectors; a larger index is partitioned into lists
LISTS_PER_VECTOR = 4
KMEANS_ITERATION_COUNT = 3
BATCH_SIZE = 1024


class NeighborIndex:
    """A query is compared with O(sqrt(n)) of the n vectors. Vectors with the query's label are skipped."""

    def __init__(self, vectors: np.ndarray) -> None:
        self.vectors = vectors
        self.centroids = vectors[:1]
        if len(vectors) > MAX_EXHAUSTIVE_SIZE:
            self.centroids = vectors[:: int(len(vectors) ** 0.5 / 2)]
            for _ in range(KMEANS_ITERATION_COUNT):
                sums = self.centroids.copy()
                np.add.at(sums, self._assign_lists(vectors, 1)[:, 0], vectors)
                self.centroids = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        assignments = self._assign_lists(vectors, min(LISTS_PER_VECTOR, len(self.centroids)))
        self.lists = [indices // assignments.shape[1] for indices in self._invert_assignments(assignments)]

    def find_nearest(
        self, queries: np.ndarray, query_labels: np.ndarray, vector_labels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of each query's neighbor and their cosine, which is -1 if there is no neighbor."""
        neighbors = np.zeros(len(queries), int)
        cosines = np.full(len(queries), -1, np.float32)
        query_lists = self._invert_assignments(self._assign_lists(queries, 1))
        for members, query_indices in zip(self.lists, query_lists, strict=True):
            if not len(members):
                continue
            for start in range(0, len(query_indices), BATCH_SIZE):
                batch = query_indices[start : start + BATCH_SIZE]
                similarities = queries[batch] @ self.vectors[members].T
                similarities[query_labels[batch, None] == vector_labels[members]] = -1
                neighbors[batch] = members[similarities.argmax(1)]
                cosines[batch] = similarities.max(1)
        return neighbors, cosines

    def _assign_lists(self, vectors: np.ndarray, list_count: int) -> np.ndarray:
        assignments = np.empty((len(vectors), list_count), int)
        for start in range(0, len(vectors), BATCH_SIZE):
            similarities = vectors[start : start + BATCH_SIZE] @ self.centroids.T
            for rank in range(list_count):
                nearest = similarities.argmax(1)
                assignments[start : start + BATCH_SIZE, rank] = nearest
                similarities[np.arange(len(nearest)), nearest] = -np.inf
        return assignments

    def _invert_assignments(self, assignments: np.ndarray) -> list[np.ndarray]:
        """Return, for each list, its flat indices in `assignments`."""
        sizes = np.bincount(assignments.ravel(), minlength=len(self.centroids))
        return np.split(np.argsort(assignments.ravel(), kind="stable"), np.cumsum(sizes)[:-1])
