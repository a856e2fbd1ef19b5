"""Which uncaptioned images would teach most, and which captions are most likely to be wrong."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import sparse

from guidecap.scoring.keywords import KeywordSpec
from guidecap.semantic.keyword_probe import KeywordProbe
from guidecap.semantic.ridge import prepare_inputs
from guidecap.semantic.space import normalize_rows
from guidecap.server.review.messages import Suspicion
from guidecap.text.params import Language

MAX_CANDIDATE_COUNT = 2000  # the kernel is quadratic in it, and each one costs an embedding
MAX_CONDITIONING_COUNT = 1000  # captioned images in the Gaussian process, which is cubic in it
NOISE_VARIANCE = 1.0  # equal to the prior variance: one caption says little about an image's neighbors
MAX_CONTRAST_IMAGE_COUNT = 256
MIN_PROBE_IMAGE_COUNT = 10
ZERO_SHOT_WEIGHT = 2 / 3  # against the keywords; chosen on swapped captions
MAX_LISTED_WORD_COUNT = 5
EPSILON = 1e-5


def select_informative_images(
    candidate_features: np.ndarray, captioned_features: np.ndarray, count: int
) -> list[int]:
    """Return the indices of up to `count` candidates to caption, in order.

    Each is chosen greedily, as if the earlier ones had been captioned, by the sum of two standardized terms:
    how much it reduces a Gaussian process's uncertainty about the other candidates, and kernel herding
    (Chen et al., 2010), which keeps the captioned images distributed like all images. Without herding, a
    model trained on the selection is miscalibrated. The keyword probe's own uncertainty adds nothing.
    """
    if not len(candidate_features):
        return []
    inputs = _center_features(np.concatenate([candidate_features, captioned_features]))
    candidates, captioned = np.split(inputs, [len(candidate_features)])
    covariance = _compute_posterior_covariance(candidates, _sample_rows(captioned, MAX_CONDITIONING_COUNT))
    mean_input = inputs.mean(0)
    herding_residual = (len(captioned) + 1) * mean_input - captioned.sum(0)
    indices: list[int] = []
    for _ in range(min(count, len(candidates))):
        variances = covariance.diagonal().copy()
        squared_covariances = np.einsum("ij,ij->i", covariance, covariance) - variances**2
        variance_reductions = squared_covariances / (variances + NOISE_VARIANCE)
        gains = _standardize_values(variance_reductions) + _standardize_values(candidates @ herding_residual)
        gains[indices] = -np.inf
        index = int(gains.argmax())
        indices.append(index)
        covariance -= np.outer(covariance[index], covariance[index] / (variances[index] + NOISE_VARIANCE))
        herding_residual += mean_input - candidates[index]
    return indices


def rank_suspicious_images(
    features: np.ndarray,
    references: list[list[str]],
    language: Language,
    text_embeddings: Mapping[str, np.ndarray],
) -> dict[int, Suspicion]:
    """Return the index of each image with its least likely caption, the least likely first.

    A caption is scored by how much better it fits its image than other images, in standard deviations, since
    its likelihood alone mostly measures how rare its words are. The fit is the likelihood of its keywords
    under a probe that holds the image out and, if it is in `text_embeddings`, its zero-shot cosine.
    """
    captions = list(itertools.chain.from_iterable(references))
    image_indices = np.repeat(np.arange(len(references)), list(map(len, references)))
    stem_sets = list(map(KeywordSpec(language).extract_keywords, captions))
    words: dict[str, str] = {}
    probabilities = np.zeros((len(references), 0), np.float32)
    if len(references) >= MIN_PROBE_IMAGE_COUNT and any(stem_sets):
        group_labels = np.arange(len(references))
        probe, probabilities = KeywordProbe.fit_images(features, references, group_labels, language)
        words = probe.words
    column_by_stem = {stem: column for column, stem in enumerate(words)}
    keyword_columns = [[column_by_stem[stem] for stem in stems if stem in words] for stems in stem_sets]
    scores = _score_keywords(keyword_columns, probabilities, image_indices)

    rows = [row for row, caption in enumerate(captions) if caption in text_embeddings]
    if rows:
        texts = _center_features(np.stack([text_embeddings[captions[row]] for row in rows]))
        images = _center_features(features)
        cosines = np.einsum("ij,ij->i", texts, images[image_indices[rows]])
        contrast_cosines = texts @ _sample_rows(images, MAX_CONTRAST_IMAGE_COUNT).T
        scores[rows] += ZERO_SHOT_WEIGHT * (_compute_z_scores(cosines, contrast_cosines) - scores[rows])

    spellings = list(words.values())
    is_unlikely = probabilities < probabilities.mean(0) / 2
    is_missing = probabilities > 0.5
    for image_index, columns in zip(image_indices.tolist(), keyword_columns, strict=True):
        is_missing[image_index, columns] = False
    suspicions: dict[int, Suspicion] = {}
    for row in np.argsort(scores, stable=True):
        image_index = int(image_indices[row])
        if image_index not in suspicions:
            unlikely_columns = [column for column in keyword_columns[row] if is_unlikely[image_index, column]]
            word_lists = (
                [spellings[column] for column in columns[:MAX_LISTED_WORD_COUNT]]
                for columns in (unlikely_columns, np.flatnonzero(is_missing[image_index]).tolist())
            )
            suspicions[image_index] = Suspicion(captions[row], *word_lists)
    return suspicions


def _score_keywords(
    keyword_columns: Sequence[list[int]], probabilities: np.ndarray, image_indices: np.ndarray
) -> np.ndarray:
    """Return the z-score of each caption's Bernoulli log-likelihood for its image, among other images."""
    rows = np.repeat(np.arange(len(keyword_columns)), list(map(len, keyword_columns)))
    columns = np.fromiter(itertools.chain.from_iterable(keyword_columns), int)
    shape = (len(keyword_columns), probabilities.shape[1])
    has_keyword = sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape)
    probabilities = probabilities.clip(EPSILON, 1 - EPSILON)
    logits = np.log(probabilities / (1 - probabilities))
    absence_terms = np.log1p(-probabilities).sum(1)  # the log-likelihood of a caption without keywords
    keyword_terms = np.bincount(rows, logits[image_indices[rows], columns], len(keyword_columns))
    contrast_indices = _sample_rows(np.arange(len(probabilities)), MAX_CONTRAST_IMAGE_COUNT)
    contrast_values = has_keyword @ logits[contrast_indices].T + absence_terms[contrast_indices]
    return _compute_z_scores(keyword_terms + absence_terms[image_indices], contrast_values)


def _compute_posterior_covariance(candidates: np.ndarray, captioned: np.ndarray) -> np.ndarray:
    cross_kernel = _compute_kernel(captioned, candidates)
    noisy_kernel = _compute_kernel(captioned, captioned) + NOISE_VARIANCE * np.eye(len(captioned), dtype="f4")
    explained = cross_kernel.T @ np.linalg.solve(noisy_kernel, cross_kernel)
    return _compute_kernel(candidates, candidates) - explained


def _compute_kernel(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return squared positive cosines, so that only similar images inform each other."""
    return (first @ second.T).clip(min=0) ** 2


def _center_features(features: np.ndarray) -> np.ndarray:
    """Return the keyword probe's inputs, without the intercept."""
    return prepare_inputs(features, normalize_rows(features).mean(0))[:, :-1].astype(np.float32)


def _sample_rows(matrix: np.ndarray, max_count: int) -> np.ndarray:
    return matrix[:: max(1, -(-len(matrix) // max_count))]


def _standardize_values(values: np.ndarray) -> np.ndarray:
    return _compute_z_scores(values, values[None])


def _compute_z_scores(values: np.ndarray, populations: np.ndarray) -> np.ndarray:
    """Standardize `values[n]` by the row `populations[n]`."""
    return (values - populations.mean(1)) / populations.std(1).clip(min=EPSILON)
