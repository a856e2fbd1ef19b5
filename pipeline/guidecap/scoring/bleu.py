"""BLEU-1..4 (Papineni et al., 2002) from per-image counts, with coco-caption's conventions."""

from collections.abc import Sequence

import numpy as np

from guidecap.scoring.ngrams import MAX_ORDER, Tokens, count_ngrams


def compute_bleu_counts(caption: Tokens, references: Sequence[Tokens]) -> list[int]:
    """Return the clipped matches per order, the n-gram count per order and the closest reference length."""
    reference_counts = [count_ngrams(reference) for reference in references]
    match_counts = [0] * MAX_ORDER
    for ngram, count in count_ngrams(caption).items():
        max_reference_count = max([counts.get(ngram, 0) for counts in reference_counts])
        match_counts[len(ngram) - 1] += min(count, max_reference_count)
    ngram_counts = [max(len(caption) - order_index, 0) for order_index in range(MAX_ORDER)]
    closest_length = min(map(len, references), key=lambda length: (abs(length - len(caption)), length))
    return [*match_counts, *ngram_counts, closest_length]


def compute_bleu(counts: np.ndarray) -> np.ndarray:
    """Map summed `counts` of shape (..., 9) to scores of shape (..., 4)."""
    match_counts, ngram_counts, reference_length = np.split(counts, [MAX_ORDER, 2 * MAX_ORDER], axis=-1)
    precisions = _divide_smoothed(match_counts, ngram_counts)
    geometric_means = precisions.cumprod(axis=-1) ** (1 / np.arange(1, MAX_ORDER + 1))
    length_ratio = _divide_smoothed(ngram_counts[..., :1], reference_length)
    brevity_penalty = np.exp(np.minimum(1 - 1 / length_ratio, 0))
    return geometric_means * brevity_penalty


def _divide_smoothed(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return (numerator + 1e-15) / (denominator + 1e-9)  # coco-caption's epsilons, which avoid zeros
