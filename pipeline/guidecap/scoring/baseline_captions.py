"""Captions that need no model: the best constant caption, and that of the nearest training image."""

import random
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from guidecap.scoring.bootstrap import SEED
from guidecap.scoring.keywords import KeywordSpec, KeywordWeights, compute_keyword_f1
from guidecap.scoring.ranking_metric import select_metric_for_references
from guidecap.scoring.statistics import FAST_METRICS, ImageId, Scorer, compute_fast_scores
from guidecap.text.tokens import tokenize_terms

type BaselineCaptions = Mapping[str, Mapping[str, str]]  # by baseline name, then by image id as a string

CONSTANT_SAMPLE_SIZE = 200  # training images, which supply the candidates and the references
CONSTANT_SHORTLIST_SIZE = 20
BLOCK_SIZE = 1024  # feature rows


def select_baseline_captions(
    train_references: Mapping[int, list[str]],
    feature_rows: Mapping[ImageId, int],
    features: np.ndarray,
    keyword_spec: KeywordSpec,
) -> BaselineCaptions:
    """Return the `constant` and `nearest` caption of each image in `feature_rows`.

    The keys of `train_references` and the values of `feature_rows` are row indices of `features`.
    """
    image_ids = list(map(str, feature_rows))
    nearest_rows = find_nearest_rows(features, list(feature_rows.values()), sorted(train_references))
    caption_by_row = {row: select_consensus_caption(train_references[row]) for row in set(nearest_rows)}
    constant_caption = select_constant_caption(list(train_references.values()), keyword_spec)
    return {
        "constant": dict.fromkeys(image_ids, constant_caption),
        "nearest": dict(zip(image_ids, map(caption_by_row.__getitem__, nearest_rows), strict=True)),
    }


def select_constant_caption(train_references: Sequence[list[str]], keyword_spec: KeywordSpec) -> str:
    """Return the training caption that scores best as the caption of every image in a training sample.

    Keyword F1 selects a shortlist. Of it, the best has the highest product with the ranking metric.
    """
    sample = random.Random(SEED).sample(train_references, min(len(train_references), CONSTANT_SAMPLE_SIZE))
    shortlist = _sort_by_keyword_f1(sample, keyword_spec)[:CONSTANT_SHORTLIST_SIZE]
    scorer = Scorer(dict(enumerate(sample)), keyword_spec)
    statistics = np.sum([scorer.score_captions(index, shortlist) for index in range(len(sample))], axis=0)
    scores = dict(zip(FAST_METRICS, compute_fast_scores(statistics).T, strict=True))
    # With the offset, one metric still decides if the other is 0 for every candidate.
    products = (scores[select_metric_for_references(sample)] + 1e-3) * (scores["keyword_f1"] + 1e-3)
    return shortlist[products.argmax()]


def _sort_by_keyword_f1(corpus: Sequence[list[str]], keyword_spec: KeywordSpec) -> list[str]:
    """Return the distinct captions of `corpus`, by decreasing keyword F1 as the caption of every image."""
    fractions_by_image = list(map(keyword_spec.compute_fractions, corpus))
    weights = KeywordWeights(fractions_by_image)
    captions = sorted({caption for references in corpus for caption in references})
    counts = [weights.sum_constant_counts(keyword_spec.extract_keywords(caption)) for caption in captions]
    return [captions[index] for index in np.argsort(-compute_keyword_f1(np.array(counts)), kind="stable")]


def select_consensus_caption(captions: Sequence[str]) -> str:
    """Return the one of an image's `captions` whose words overlap most with the others', by Jaccard index."""
    word_sets = [set(tokenize_terms(caption)) for caption in captions]
    overlaps = [
        sum(len(words & others) / max(len(words | others), 1) for others in word_sets) for words in word_sets
    ]
    return captions[overlaps.index(max(overlaps))]


def find_nearest_rows(features: np.ndarray, query_rows: list[int], train_rows: list[int]) -> list[int]:
    """Return each query's nearest of `train_rows`, by the cosine of features minus their training mean."""

    def iterate_blocks(rows: list[int]) -> Iterator[tuple[slice, np.ndarray]]:
        for start in range(0, len(rows), BLOCK_SIZE):
            block = slice(start, start + BLOCK_SIZE)
            yield block, features[rows[block]].astype(np.float32, copy=False)

    mean = sum(vectors.sum(axis=0) for _, vectors in iterate_blocks(train_rows)) / len(train_rows)
    nearest_indices = np.zeros(len(query_rows), int)
    max_similarities = np.full(len(query_rows), -np.inf, np.float32)
    for train_block, keys in iterate_blocks(train_rows):
        keys -= mean
        keys /= np.sqrt(np.einsum("ij,ij->i", keys, keys)).clip(min=1e-12)[:, None]
        for query_block, queries in iterate_blocks(query_rows):
            queries -= mean  # a query's norm does not affect which key is nearest
            similarities = queries @ keys.T
            block_maxima = similarities.max(axis=1)
            is_nearer = block_maxima > max_similarities[query_block]
            nearest_indices[query_block][is_nearer] = (
                similarities.argmax(axis=1)[is_nearer] + train_block.start
            )
            max_similarities[query_block][is_nearer] = block_maxima[is_nearer]
    return [train_rows[index] for index in nearest_indices]
