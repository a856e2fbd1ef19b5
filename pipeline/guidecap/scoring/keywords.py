"""Keyword F1: the weighted precision and recall of the content words, or of the user's terms.

A caption's keyword is correct if any reference has it. Recall is averaged over the references. A keyword's
weight is 1 minus the fraction of references that have it, so a word in most of them counts little.
"""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self, get_args

import numpy as np

from guidecap.base.errors import Parameter, UserError, format_choices
from guidecap.base.schema import parse_params
from guidecap.scoring.params import ScoreParams
from guidecap.text.content_words import extract_content_words, stem_word
from guidecap.text.params import Language
from guidecap.text.tokens import tokenize_terms

type KeywordFractions = dict[str, float]  # the fraction of an image's references that have each keyword

MIN_MISSED_FRACTION = 0.5  # of an image's references, for an omitted keyword to be listed as missed
KEYWORDS_PARAMETER = Parameter("score.keywords")


@dataclass(frozen=True)
class KeywordSpec:
    """Defines the keywords of a text: its content words, or, if `terms` is not empty, those terms only."""

    language: Language = "english"
    # Each is a term, or synonyms of which the first is displayed. Lists are not hashable.
    terms: Sequence[str | Sequence[str]] = field(default=(), hash=False)

    @classmethod
    def from_params(cls, flat_params: Mapping[str, Any]) -> Self:
        """Validate `bow.language` and `score.keywords`, which may be absent from `flat_params`."""
        language = flat_params.get("bow.language", "english")
        if language not in get_args(Language):
            raise UserError(
                t'{Parameter("bow.language")} "{language}" is unknown',
                hint=f"Choose {format_choices(get_args(Language))}.",
            )
        params = parse_params(ScoreParams, {"keywords": flat_params.get("score.keywords")}, section="score")
        spec = cls(language, params.keywords or ())
        spec.validate_terms()
        return spec

    @cached_property
    def signature(self) -> str:
        """Equal for specs that give equal scores, regardless of the order of the terms."""
        if not self.terms:
            return self.language
        synonyms_by_name = defaultdict(list)
        for stems, name in sorted(self._name_by_stems.items()):
            synonyms_by_name[name].append(stems)
        digest = hashlib.sha256(json.dumps(list(synonyms_by_name.values())).encode()).hexdigest()
        return f"{self.language}-{digest[:8]}"

    def validate_terms(self) -> None:
        """Raise `UserError` if a term has no word, or belongs to two keywords."""
        _ = self._name_by_stems

    def extract_keywords(self, text: str) -> dict[str, str]:
        """Map each keyword of `text` to its display form. The first, longest term wins an overlap."""
        if not self.terms:
            return dict(extract_content_words(text, self.language))
        stems = self._stem_text(text)
        names = {}
        start = 0
        while start < len(stems):
            for length in self._term_lengths:
                if name := self._name_by_stems.get(stems[start : start + length]):
                    names[name] = name
                    start += length
                    break
            else:
                start += 1
        return names

    def find_absent_terms(self, texts: Iterable[str]) -> list[str]:
        """Return the names of the listed keywords that none of `texts` has, such as misspelled ones."""
        absent_names = dict.fromkeys(self._name_by_stems.values())
        for text in texts:
            if not absent_names:
                break
            for name in self.extract_keywords(text):
                absent_names.pop(name, None)
        return list(absent_names)

    def compute_fractions(self, references: Sequence[str]) -> KeywordFractions:
        counts = Counter(keyword for text in references for keyword in self.extract_keywords(text))
        return {keyword: count / len(references) for keyword, count in counts.items()}

    def _stem_text(self, text: str) -> tuple[str, ...]:
        return tuple(stem_word(word, self.language) for word in tokenize_terms(text))

    @cached_property
    def _name_by_stems(self) -> dict[tuple[str, ...], str]:
        name_by_stems: dict[tuple[str, ...], str] = {}
        for entry in self.terms:
            synonyms = [entry] if isinstance(entry, str) else entry
            for synonym in synonyms:
                stems = self._stem_text(synonym)
                if not stems:
                    raise UserError(t'{KEYWORDS_PARAMETER} has the term "{synonym}", which contains no word')
                name = name_by_stems.setdefault(stems, synonyms[0])
                if name != synonyms[0]:
                    raise UserError(
                        t'{KEYWORDS_PARAMETER} has "{synonym}", which also matches the keyword "{name}"',
                        hint="Remove one, or list them as synonyms.",
                    )
        return name_by_stems

    @cached_property
    def _term_lengths(self) -> list[int]:
        return sorted(set(map(len, self._name_by_stems)), reverse=True)


DEFAULT_KEYWORD_SPEC = KeywordSpec()


class KeywordWeights:
    """The weights of a corpus of references. They do not depend on the captions that are scored."""

    def __init__(self, corpus: Iterable[KeywordFractions]) -> None:
        self._frequencies: dict[str, float] = defaultdict(float)  # the sum of the fractions over images
        self._image_counts: Counter[str] = Counter()
        self._image_count = 0
        for fractions in corpus:
            self._image_count += 1
            self._image_counts.update(fractions.keys())
            for keyword, fraction in fractions.items():
                self._frequencies[keyword] += fraction

    def get_weight(self, keyword: str) -> float:
        """Return a weight in (0, 1]. It is never 0, so that a single image has a score."""
        return 1 - self._frequencies.get(keyword, 0) / (self._image_count + 1)

    def compute_counts(self, keywords: Iterable[str], fractions: KeywordFractions) -> list[float]:
        """Return the numerator and denominator of a caption's precision, then those of its recall."""
        weights = {keyword: self.get_weight(keyword) for keyword in keywords}
        return [
            sum(weight for keyword, weight in weights.items() if keyword in fractions),
            sum(weights.values()),
            sum(weight * fractions.get(keyword, 0) for keyword, weight in weights.items()),
            sum(self.get_weight(keyword) * fraction for keyword, fraction in fractions.items()),
        ]

    def sum_constant_counts(self, keywords: Iterable[str]) -> list[float]:
        """Return the sum of `compute_counts` over the corpus, in time that is independent of its size."""
        weights = {keyword: self.get_weight(keyword) for keyword in keywords}
        return [
            sum(weight * self._image_counts[keyword] for keyword, weight in weights.items()),
            sum(weights.values()) * self._image_count,
            sum(weight * self._frequencies.get(keyword, 0) for keyword, weight in weights.items()),
            self._reference_weight,
        ]

    @cached_property
    def _reference_weight(self) -> float:
        return sum(self.get_weight(keyword) * frequency for keyword, frequency in self._frequencies.items())


def compute_precision_and_recall(counts: np.ndarray) -> np.ndarray:
    """Map summed `counts` of shape (..., 4) to shape (..., 2). A ratio without keywords is 0."""
    return counts[..., 0::2] / counts[..., 1::2].clip(min=1e-9)


def compute_keyword_f1(counts: np.ndarray) -> np.ndarray:
    """Map summed `counts` of shape (..., 4) to scores, 0 to 1, of shape (...)."""
    ratios = compute_precision_and_recall(counts)
    return 2 * ratios.prod(axis=-1) / ratios.sum(axis=-1).clip(min=1e-9)


def select_frequent_forms(form_counts: Counter[tuple[str, str]]) -> dict[str, str]:
    """Map each keyword to its most frequent form, given the counts of (keyword, form) pairs."""
    return dict(pair for pair, _ in reversed(form_counts.most_common()))


def summarize_keywords[Id](
    captions: Mapping[Id, str], references: Mapping[Id, list[str]], spec: KeywordSpec
) -> dict[str, Any]:
    """Return precision and recall, times 100, and each keyword's image ids, by decreasing weighted errors."""
    fractions_by_id = {image_id: spec.compute_fractions(references[image_id]) for image_id in captions}
    weights = KeywordWeights(fractions_by_id.values())
    ids_by_keyword: dict[str, dict[str, list[Id]]] = defaultdict(
        lambda: {"correct": [], "missed": [], "invented": []}
    )
    form_counts: Counter[tuple[str, str]] = Counter()
    counts = np.zeros(4)
    for image_id, fractions in fractions_by_id.items():
        keywords = spec.extract_keywords(captions[image_id])
        counts += weights.compute_counts(keywords, fractions)
        for keyword in keywords:
            ids_by_keyword[keyword]["correct" if keyword in fractions else "invented"].append(image_id)
        for keyword, fraction in fractions.items():
            if fraction >= MIN_MISSED_FRACTION and keyword not in keywords:
                ids_by_keyword[keyword]["missed"].append(image_id)
        for text in captions[image_id], *references[image_id]:
            form_counts.update(spec.extract_keywords(text).items())

    form_by_keyword = select_frequent_forms(form_counts)
    rows: list[dict[str, Any]] = [
        {"keyword": form_by_keyword[keyword], "weight": round(weights.get_weight(keyword), 3), **image_ids}
        for keyword, image_ids in ids_by_keyword.items()
    ]
    rows.sort(key=lambda row: (-row["weight"] * (len(row["missed"]) + len(row["invented"])), row["keyword"]))
    precision, recall = (100 * compute_precision_and_recall(counts)).round(3).tolist()
    return {"precision": precision, "recall": recall, "keywords": rows}
