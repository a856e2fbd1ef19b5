"""A linear probe that predicts which content words an image's caption has."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from safetensors.numpy import load_file, save

from guidecap.base.errors import UserError
from guidecap.base.files import read_json, write_json
from guidecap.scoring.keywords import KeywordSpec, select_frequent_forms
from guidecap.semantic.ridge import RidgeRegression, prepare_inputs
from guidecap.semantic.space import normalize_rows
from guidecap.text.corpus import sort_by_frequency
from guidecap.text.params import Language

type WordEmbedder = Callable[[list[str]], np.ndarray]  # into the space of the image features

MIN_KEYWORD_IMAGE_COUNT = 2  # a held-out prediction needs another image with the word
MAX_KEYWORD_COUNT = 500
MAX_CALIBRATION_IMAGE_COUNT = 1000
CALIBRATION_PENALTY = 0.1
METADATA_FILE = "keywords.json"
ARRAYS_FILE = "keywords.safetensors"


@dataclass(frozen=True)
class KeywordProbe:
    language: Language
    words: dict[str, str]  # each keyword's stem, and its most frequent spelling
    references: list[list[str]]  # of each training image
    feature_mean: np.ndarray  # (feature_count,)
    coefficients: np.ndarray  # (feature_count + 1, keyword_count), of the logits
    projection: np.ndarray  # (feature_count + 1, train_count), as in `RidgeRegression`

    @classmethod
    def fit_images(
        cls,
        features: np.ndarray,
        references: list[list[str]],
        group_labels: np.ndarray,
        language: Language,
        embed_words: WordEmbedder | None = None,
    ) -> tuple[Self, np.ndarray]:
        """Return the probe, and each training image's probabilities with its group held out.

        A keyword's logit combines its ridge prediction, its frequency and, with `embed_words`, its zero-shot
        cosine. All keywords share the weights of that combination, so a rare one is calibrated too.
        """
        fractions_by_image = list(map(KeywordSpec(language).compute_fractions, references))
        words = _select_keywords(fractions_by_image, references, language)
        targets = _stack_fractions(fractions_by_image, words)
        feature_mean = normalize_rows(features).mean(0)
        regression = RidgeRegression.fit_inputs(prepare_inputs(features, feature_mean))

        # Each predictor is linear in the inputs: a pair of its held-out values and its coefficients.
        frequencies = (targets.sum(0) + 0.5) / (len(targets) + 1)
        deviations = np.sqrt(frequencies * (1 - frequencies))
        intercept = np.eye(regression.inputs.shape[1])[:, -1:]
        predictions = regression.predict_held_out(targets, group_labels)
        ridge_coefficients = regression.compute_coefficients(targets)
        predictors = [
            (predictions, ridge_coefficients),
            (
                (predictions - frequencies) / deviations,
                (ridge_coefficients - intercept * frequencies) / deviations,
            ),
        ]
        fixed_coefficients = [
            intercept * np.ones_like(frequencies),
            intercept * np.log(frequencies / (1 - frequencies)),
        ]
        if embed_words:
            word_embeddings = embed_words(list(words.values()))
            fixed_coefficients.append(_standardize_zero_shot(word_embeddings, regression.inputs))
        predictors += [(regression.inputs @ matrix, matrix) for matrix in fixed_coefficients]

        held_out_values, coefficient_stack = (
            np.stack(arrays, -1) for arrays in zip(*predictors, strict=True)
        )
        weights = _fit_logistic_weights(held_out_values, targets)
        arrays = (feature_mean, coefficient_stack @ weights, regression.projection)
        probe = cls(
            language, words, references, *(np.ascontiguousarray(array, np.float32) for array in arrays)
        )
        return probe, _apply_sigmoid(held_out_values @ weights).astype(np.float32)

    def compute_fractions(self, references: list[list[str]]) -> np.ndarray:
        """Return shape (image_count, keyword_count): the fraction of the references with each keyword."""
        return _stack_fractions(map(KeywordSpec(self.language).compute_fractions, references), self.words)

    def predict_probabilities(self, features: np.ndarray) -> np.ndarray:
        """Return shape (image_count, keyword_count)."""
        return _apply_sigmoid(prepare_inputs(features, self.feature_mean) @ self.coefficients)

    def compute_neighbor_weights(self, features: np.ndarray) -> np.ndarray:
        """Return shape (image_count, train_count): each training image's weight in the ridge prediction."""
        return prepare_inputs(features, self.feature_mean) @ self.projection

    def save(self, directory: Path) -> None:
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        metadata = {name: value for name, value in vars(self).items() if name not in arrays}
        write_json(directory / METADATA_FILE, metadata)
        (directory / ARRAYS_FILE).write_bytes(save(arrays))

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls(**read_json(directory / METADATA_FILE) | load_file(directory / ARRAYS_FILE))


def _apply_sigmoid(logits: np.ndarray) -> np.ndarray:
    """Importing scipy's `expit` would add a warning filter to a program that uses the API."""
    return (1 + np.tanh(logits / 2)) / 2


def _stack_fractions(fractions_by_image: Iterable[dict[str, float]], stems: Iterable[str]) -> np.ndarray:
    return np.array([[fractions.get(stem, 0) for stem in stems] for fractions in fractions_by_image])


def _select_keywords(
    fractions_by_image: list[dict[str, float]], references: list[list[str]], language: Language
) -> dict[str, str]:
    """Map the most frequent stems to their most frequent spellings, including capitals."""
    image_counts = Counter(stem for fractions in fractions_by_image for stem in fractions)
    if not image_counts:
        raise UserError("The training captions have no content word", hint="Set the decoder's guide to none.")
    min_count = min(MIN_KEYWORD_IMAGE_COUNT, max(image_counts.values()))
    stems = [stem for stem in sort_by_frequency(image_counts) if image_counts[stem] >= min_count]
    spec = KeywordSpec(language)
    spelling_counts: Counter[tuple[str, str]] = Counter()
    for captions in references:
        for caption in captions:
            spellings = {word.lower(): word for word in re.findall(r"\w+", caption)}
            keywords = spec.extract_keywords(caption)
            spelling_counts.update((stem, spellings.get(word, word)) for stem, word in keywords.items())
    spelling_by_stem = select_frequent_forms(spelling_counts)
    return {stem: spelling_by_stem[stem] for stem in stems[:MAX_KEYWORD_COUNT]}


def _standardize_zero_shot(word_embeddings: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Return the coefficients of each word's cosine, standardized over the training `inputs`."""
    coefficients = np.pad((word_embeddings - word_embeddings.mean(0)).T, [(0, 1), (0, 0)])
    cosines = inputs @ coefficients
    coefficients[-1] = -cosines.mean(0)
    return coefficients / cosines.std(0).clip(min=1e-6)


def _fit_logistic_weights(values: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Regress fractional `targets`, (images, keywords), on `values`, (images, keywords, predictors)."""
    from sklearn.linear_model import LogisticRegression

    stride = -(-len(targets) // MAX_CALIBRATION_IMAGE_COUNT)
    rows = values[::stride].reshape(-1, values.shape[2])
    fractions = targets[::stride].ravel()
    # Each row occurs once per label, weighted by that label's fraction. The offset keeps both labels present.
    sample_weights = np.concatenate([1 - fractions, fractions]) + 1e-9
    labels = np.repeat([0, 1], len(rows))
    model = LogisticRegression(alpha=CALIBRATION_PENALTY, fit_intercept=False, solver="newton-cholesky")
    return model.fit(np.tile(rows, (2, 1)), labels, sample_weights).coef_[0]
