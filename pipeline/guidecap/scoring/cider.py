"""CIDEr-D (Vedantam et al., 2015), with document frequencies that are fixed once and then reused."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from guidecap.scoring.ngrams import MAX_ORDER, Ngram, Tokens, count_ngrams

SIGMA = 6.0  # of the Gaussian penalty on a difference in length
LONG_REFERENCE_LENGTH = 30  # above it, the penalty takes over half the score of a caption that is 25% short
MAX_LONG_REFERENCE_FRACTION = 0.25


def has_long_references(reference_lengths: Sequence[int]) -> bool:
    """Return whether `SIGMA`, which suits one sentence, is too small for `reference_lengths` (in tokens)."""
    long_count = sum(length > LONG_REFERENCE_LENGTH for length in reference_lengths)
    return long_count > MAX_LONG_REFERENCE_FRACTION * len(reference_lengths)


def select_reward_sigma(reference_lengths: Sequence[int]) -> float:
    """Return `SIGMA`, or for long references half their mean length, as `SIGMA` is for COCO's."""
    if not has_long_references(reference_lengths):
        return SIGMA
    return max(SIGMA, sum(reference_lengths) / len(reference_lengths) / 2)


class TfidfVector(NamedTuple):
    weights: dict[Ngram, float]
    norms: list[float]  # one per n-gram order
    token_count: int


class Cider:
    """Computes scores on the metric's native scale, 0 to 10. Papers report them multiplied by 100."""

    def __init__(self, corpus: Iterable[Sequence[Tokens]], sigma: float = SIGMA) -> None:
        """Compute the document frequencies of `corpus`, in which a document is one image's references."""
        self._sigma = sigma
        document_frequencies: Counter[Ngram] = Counter()
        image_count = 0
        for references in corpus:
            document_frequencies.update(set().union(*map(count_ngrams, references)))
            image_count += 1
        self._default_idf = math.log(image_count)  # for document frequencies 0 and 1
        self._idf = {
            ngram: self._default_idf - math.log(frequency)
            for ngram, frequency in document_frequencies.items()
            if frequency > 1
        }

    def score_captions(self, captions: Iterable[Tokens], references: Sequence[Tokens]) -> list[float]:
        """Return the score of each of `captions`, which all describe the image of `references`."""
        reference_vectors = list(map(self.compute_vector, references))
        return [self.score_vector(self.compute_vector(caption), reference_vectors) for caption in captions]

    def score_vector(self, caption: TfidfVector, references: Sequence[TfidfVector]) -> float:
        total = sum(_compute_similarity(caption, reference, self._sigma) for reference in references)
        return 10 * total / len(references)

    def compute_vector(self, tokens: Tokens) -> TfidfVector:
        get_idf = self._idf.get
        default_idf = self._default_idf
        weights = {
            ngram: count * get_idf(ngram, default_idf) for ngram, count in count_ngrams(tokens).items()
        }
        squared_norms = [0.0] * MAX_ORDER
        for ngram, weight in weights.items():
            squared_norms[len(ngram) - 1] += weight * weight
        return TfidfVector(weights, list(map(math.sqrt, squared_norms)), len(tokens))


def _compute_similarity(caption: TfidfVector, reference: TfidfVector, sigma: float) -> float:
    """Return the mean cosine over orders times the length penalty. Clipping prevents gains by repetition."""
    cosine_sum = 0.0
    for ngram, weight in caption.weights.items():
        if reference_weight := reference.weights.get(ngram):
            order_index = len(ngram) - 1
            norm_product = caption.norms[order_index] * reference.norms[order_index]
            cosine_sum += min(weight, reference_weight) * reference_weight / norm_product
    length_penalty = math.exp(-((caption.token_count - reference.token_count) ** 2) / (2 * sigma**2))
    return cosine_sum / MAX_ORDER * length_penalty
