"""Exact nearest neighbors in the CCA space, computed one block of the similarity matrix at a time."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from guidecap.compute.kernels import linear

QUERY_BLOCK_SIZE = 512
KEY_BLOCK_SIZE = 8192  # a block of similarities takes 16 MB
RECALL_CUTOFFS = (1, 5, 10)
TIE_TOLERANCE = 1e-5  # cosines closer than this may differ by rounding error alone


def find_nearest_keys(
    queries: Tensor, keys: Tensor, top_k: int, key_query_indices: Tensor | None = None
) -> Tensor:
    """Return the indices of the keys nearest to each query, best first, with shape (query_count, top_k).

    If `key_query_indices` is passed, key `n` is excluded from the results of query `key_query_indices[n]`.

    Ties for the last positions are broken by key index. If rounding error broke them, the result would depend
    on the batch, and a captioner's guide vector for an image could differ from the pipeline's.
    """
    query_indices = torch.arange(len(queries), device=queries.device)[:, None]
    max_excluded_count = 0 if key_query_indices is None else int(key_query_indices.cpu().bincount().max())
    candidate_count = top_k + 1 + max_excluded_count  # the additional key detects a tie
    cosines, key_indices = _select_top_keys(
        queries, keys, candidate_count, lambda block, rows, columns: block
    )
    if key_query_indices is not None:
        is_excluded = key_query_indices[key_indices] == query_indices
        cosines, positions = cosines.masked_fill(is_excluded, -torch.inf).topk(top_k + 1)
        key_indices = key_indices.gather(1, positions)
    has_tie = cosines[:, top_k] >= cosines[:, top_k - 1] - TIE_TOLERANCE
    (tied_queries,) = torch.nonzero(has_tie, as_tuple=True)

    def break_ties_by_index(block: Tensor, rows: slice, columns: slice) -> Tensor:
        margins = block - cosines[tied_queries[rows], top_k - 1, None]
        if key_query_indices is not None:
            margins.masked_fill_(key_query_indices[columns] == query_indices[tied_queries[rows]], -torch.inf)
        negated_key_indices = -torch.arange(block.shape[1], device=block.device) - columns.start
        scores = torch.where(margins > TIE_TOLERANCE, margins, negated_key_indices)
        return scores.masked_fill_(margins < -TIE_TOLERANCE, -torch.inf)

    _, tie_broken_indices = _select_top_keys(queries[tied_queries], keys, top_k, break_ties_by_index)
    key_indices[tied_queries, :top_k] = tie_broken_indices
    return key_indices[:, :top_k]


def compute_cross_modal_recall(
    images: Tensor, captions: Tensor, caption_image_indices: Tensor
) -> dict[str, dict[str, float]]:
    """Return recall at 1, 5 and 10 and the median rank, in both directions, for two sets of embeddings."""
    image_indices = torch.arange(len(images), device=caption_image_indices.device)
    caption_ranks = _compute_ranks(images, image_indices, captions, caption_image_indices)
    image_ranks = _compute_ranks(captions, caption_image_indices, images, image_indices)
    return {
        "image_to_caption": _summarize_ranks(caption_ranks),
        "caption_to_image": _summarize_ranks(image_ranks),
    }


def compute_chance_recall(caption_image_indices: np.ndarray) -> dict[str, dict[str, float]]:
    """Return the expected recalls of `compute_cross_modal_recall` if the rankings were random."""
    caption_counts = np.bincount(caption_image_indices)
    return {
        "image_to_caption": _summarize_random_ranks(caption_counts, len(caption_image_indices)),
        "caption_to_image": _summarize_random_ranks(np.ones(1), len(caption_counts)),
    }


def _summarize_random_ranks(positive_counts: np.ndarray, key_count: int) -> dict[str, float]:
    """Return the mean probability that the first k of `key_count` keys include a query's positive key."""
    recalls = {}
    for k in RECALL_CUTOFFS:
        remaining_counts = key_count - np.arange(min(k, key_count))
        miss_probabilities = (1 - positive_counts[:, None] / remaining_counts).clip(min=0).prod(axis=1)
        recalls[f"r{k}"] = round(100 * float(1 - miss_probabilities.mean()), 2)
    return recalls


def _iterate_cosine_blocks(queries: Tensor, keys: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    for row_start in range(0, len(queries), QUERY_BLOCK_SIZE):
        rows = slice(row_start, row_start + QUERY_BLOCK_SIZE)
        for column_start in range(0, len(keys), KEY_BLOCK_SIZE):
            columns = slice(column_start, column_start + KEY_BLOCK_SIZE)
            yield rows, columns, linear(queries[rows], keys[columns])


def _select_top_keys(
    queries: Tensor, keys: Tensor, top_k: int, score_block: Callable[[Tensor, slice, slice], Tensor]
) -> tuple[Tensor, Tensor]:
    """Return each query's `top_k` scores and their key indices. `score_block` maps cosines to scores."""
    scores = queries.new_full((len(queries), top_k), -torch.inf)
    key_indices = torch.zeros_like(scores, dtype=torch.long)
    for rows, columns, block in _iterate_cosine_blocks(queries, keys):
        block_scores, block_indices = score_block(block, rows, columns).topk(min(top_k, block.shape[1]))
        scores[rows], positions = torch.cat([scores[rows], block_scores], 1).topk(top_k)
        merged_indices = torch.cat([key_indices[rows], block_indices + columns.start], 1)
        key_indices[rows] = merged_indices.gather(1, positions)
    return scores, key_indices


def _compute_ranks(queries: Tensor, query_labels: Tensor, keys: Tensor, key_labels: Tensor) -> np.ndarray:
    """Return the rank of each query's nearest key with the same label.

    Ties count against that key; otherwise constant embeddings would have perfect recall.
    """
    positive_cosines = queries.new_full((len(queries),), -torch.inf)
    for rows, columns, block in _iterate_cosine_blocks(queries, keys):
        is_negative = query_labels[rows, None] != key_labels[columns]
        block_maxima = block.masked_fill_(is_negative, -torch.inf).amax(1)
        positive_cosines[rows] = positive_cosines[rows].maximum(block_maxima)
    ranks = torch.ones_like(query_labels)
    for rows, columns, block in _iterate_cosine_blocks(queries, keys):
        is_negative = query_labels[rows, None] != key_labels[columns]
        ranks[rows] += (is_negative & (block >= positive_cosines[rows, None])).sum(1)
    return ranks.cpu().numpy()


def _summarize_ranks(ranks: np.ndarray) -> dict[str, float]:
    recalls = {f"r{k}": round(100 * float(np.mean(ranks <= k)), 2) for k in RECALL_CUTOFFS}
    return recalls | {"median_rank": float(np.median(ranks))}
