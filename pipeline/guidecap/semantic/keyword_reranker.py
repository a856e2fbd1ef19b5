"""Minimum Bayes risk reranking: the expected score of a caption against the image's unknown references."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from guidecap.scoring.cider import Cider, select_reward_sigma
from guidecap.scoring.keywords import KeywordSpec
from guidecap.semantic.keyword_probe import KeywordProbe
from guidecap.text.content_words import extract_content_stems
from guidecap.text.tokens import tokenize_terms

NEIGHBOR_COUNT = 30  # with fewer, a retrieved caption wins too often by matching itself
PROPOSAL_NEIGHBOR_COUNT = 10
MIN_START_PROBABILITY = 0.5
MAX_CIDER = 10
UTILITY_SCALE = 10  # so that it suits the same `decode.rerank` as a cosine


class ImagePrediction(NamedTuple):
    probabilities: dict[str, float]  # by keyword stem
    neighbors: np.ndarray  # the indices of the nearest training images, nearest first
    neighbor_weights: np.ndarray


@dataclass(frozen=True)
class KeywordReranker:
    """The utility is the expected keyword F1, plus CIDEr against the nearest training images' captions."""

    probe: KeywordProbe

    def compute_similarities(self, features: np.ndarray, captions: list[list[str]]) -> list[list[float]]:
        """Return the scaled utility of each caption in `captions[n]` for image `features[n]`."""
        predictions = self._predict_images(features)
        return [
            (UTILITY_SCALE * self._compute_utilities(image_captions, prediction)).tolist()
            for image_captions, prediction in zip(captions, predictions, strict=True)
        ]

    def propose_captions(self, features: np.ndarray, captions: list[list[str]]) -> list[list[str]]:
        """Return the captions with a higher utility for image `features[n]` than any of `captions[n]`.

        They are the nearest training images' captions, and any caption without its unlikely first words.
        """
        proposals_by_image = []
        for searched, prediction in zip(captions, self._predict_images(features), strict=True):
            retrieved = [
                " ".join(text.split())
                for index in prediction.neighbors[:PROPOSAL_NEIGHBOR_COUNT]
                for text in self.probe.references[index]
            ]
            trimmed = [self._trim_unlikely_start(text, prediction) for text in (*searched, *retrieved)]
            proposals = [text for text in dict.fromkeys([*retrieved, *trimmed]) if text not in searched]
            utilities = self._compute_utilities([*proposals, *searched], prediction)
            min_utility = utilities[len(proposals) :].max(initial=0)
            order = np.argsort(-utilities, stable=True)
            proposals_by_image.append([proposals[index] for index in order if utilities[index] > min_utility])
        return proposals_by_image

    def _predict_images(self, features: np.ndarray) -> Iterator[ImagePrediction]:
        probabilities = self.probe.predict_probabilities(features).tolist()
        for row, weights in zip(probabilities, self.probe.compute_neighbor_weights(features), strict=True):
            neighbors = np.argsort(-weights, stable=True)[:NEIGHBOR_COUNT]
            yield ImagePrediction(
                dict(zip(self.probe.words, row, strict=True)), neighbors, weights[neighbors].clip(min=1e-9)
            )

    def _trim_unlikely_start(self, caption: str, prediction: ImagePrediction) -> str:
        """Remove the leading content words that are unlikely, such as a guessed brand, or that occur again.

        Return `caption` if a function word follows them, or if the case of the first letter would change.
        """
        words = caption.split()
        for index, word in enumerate(words):
            stems = set(extract_content_stems(word, self.probe.language))
            if not stems:
                break
            is_likely = any(prediction.probabilities.get(stem, 0) >= MIN_START_PROBABILITY for stem in stems)
            if is_likely and not stems <= set(
                extract_content_stems(" ".join(words[index + 1 :]), self.probe.language)
            ):
                return " ".join(words[index:]) if word[0].islower() == caption[0].islower() else caption
        return caption

    def _compute_utilities(self, captions: list[str], prediction: ImagePrediction) -> np.ndarray:
        expected_cider = self._compute_expected_cider(captions, prediction)
        return self._compute_expected_f1(captions, prediction.probabilities) + expected_cider / MAX_CIDER

    def _compute_expected_f1(self, captions: list[str], probability_by_stem: dict[str, float]) -> np.ndarray:
        """A repeat of a stem counts as a wrong stem, less the rate at which training captions repeat it."""
        scores = []
        for caption in captions:
            stem_counts = Counter(extract_content_stems(caption, self.probe.language))
            match_count = sum(probability_by_stem.get(stem, 0) for stem in stem_counts)
            total_count = sum(
                count - (count - 1) * self._repeat_rates.get(stem, 0) for stem, count in stem_counts.items()
            )
            scores.append(2 * match_count / (total_count + self._mean_keyword_count))
        return np.array(scores)

    def _compute_expected_cider(self, captions: list[str], prediction: ImagePrediction) -> np.ndarray:
        vectors = [self._cider.compute_vector(tokenize_terms(caption)) for caption in captions]
        scores = []
        for index in prediction.neighbors:
            reference_vectors = list(map(self._cider.compute_vector, self._reference_tokens[index]))
            scores.append([self._cider.score_vector(vector, reference_vectors) for vector in vectors])
        return np.average(scores, axis=0, weights=prediction.neighbor_weights)

    @cached_property
    def _reference_tokens(self) -> list[list[list[str]]]:
        return [list(map(tokenize_terms, references)) for references in self.probe.references]

    @cached_property
    def _cider(self) -> Cider:
        lengths = [len(tokens) for references in self._reference_tokens for tokens in references]
        return Cider(self._reference_tokens, select_reward_sigma(lengths))

    @cached_property
    def _mean_keyword_count(self) -> float:
        spec = KeywordSpec(self.probe.language)
        return float(
            np.mean([sum(spec.compute_fractions(texts).values()) for texts in self.probe.references])
        )

    @cached_property
    def _repeat_rates(self) -> dict[str, float]:
        """Of the training captions with each stem, the fraction that have it more than once."""
        caption_counts: Counter[str] = Counter()
        repeat_counts: Counter[str] = Counter()
        for text in itertools.chain.from_iterable(self.probe.references):
            stem_counts = Counter(extract_content_stems(text, self.probe.language))
            caption_counts.update(stem_counts.keys())
            repeat_counts.update(stem for stem, count in stem_counts.items() if count > 1)
        return {stem: count / caption_counts[stem] for stem, count in repeat_counts.items()}
