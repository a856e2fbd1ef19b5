"""TF-IDF bags of normalized words: the text view of the CCA."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from nltk.stem import SnowballStemmer, WordNetLemmatizer
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer

from guidecap.base.errors import Parameter, UserError
from guidecap.base.files import read_json, write_json
from guidecap.base.progress import clamp_to_available
from guidecap.text.corpus import sort_by_frequency
from guidecap.text.lexicon import Lexicon
from guidecap.text.params import BowParams
from guidecap.text.tokens import tokenize_terms


@dataclass(frozen=True)
class BagOfWords:
    params: BowParams
    vectorizer: TfidfVectorizer

    @classmethod
    def fit_texts(cls, texts: list[str], params: BowParams) -> Self:
        analyzer = _create_analyzer(params)
        term_counts = Counter(term for text in texts for term in analyzer(text))
        vocabulary_size = clamp_to_available("bow.size", params.size, len(term_counts))
        terms = sort_by_frequency(term_counts)[:vocabulary_size]
        return cls(params, _create_vectorizer(analyzer, terms).fit(texts))

    def transform_texts(self, texts: Iterable[str]) -> sparse.csr_array:
        """Return a (text_count, term_count) matrix. A row has unit norm, or is zero without known terms."""
        return sparse.csr_array(self.vectorizer.transform(texts))

    def build_lexicon(self, texts: list[str]) -> Lexicon:
        normalize_word = _create_normalizer(self.params)
        column_by_term = self.vectorizer.vocabulary_
        words = sorted({word for text in texts for word in tokenize_terms(text)})
        term_by_word = {word: normalize_word(word) for word in words}
        columns = {
            word: column_by_term[term] for word, term in term_by_word.items() if term in column_by_term
        }
        return Lexicon(columns, self.vectorizer.idf_.tolist())

    def save(self, directory: Path) -> None:
        idf_by_term = dict(zip(self.vectorizer.vocabulary, self.vectorizer.idf_.tolist(), strict=True))
        write_json(directory / "words.json", {"params": self.params.model_dump(), "idf": idf_by_term})

    @classmethod
    def load(cls, directory: Path) -> Self:
        record = read_json(directory / "words.json")
        params = BowParams(**record["params"])
        vectorizer = _create_vectorizer(_create_analyzer(params), list(record["idf"]))
        vectorizer.idf_ = np.array(list(record["idf"].values()), np.float32)
        return cls(params, vectorizer)


def _create_vectorizer(analyzer: Callable[[str], list[str]], terms: list[str]) -> TfidfVectorizer:
    return TfidfVectorizer(analyzer=analyzer, vocabulary=terms, dtype=np.float32)


def _create_analyzer(params: BowParams) -> Callable[[str], list[str]]:
    normalize_word = functools.cache(_create_normalizer(params))
    return functools.cache(lambda text: list(map(normalize_word, tokenize_terms(text))))


def _create_normalizer(params: BowParams) -> Callable[[str], str]:
    if params.normalise == "none":
        return str
    if params.normalise == "stem":
        return SnowballStemmer(params.language).stem
    lemmatizer = WordNetLemmatizer()
    try:
        lemmatizer.lemmatize("dogs")  # the first call loads WordNet
    except LookupError:
        raise UserError(
            t"{Parameter('bow.normalise')}=lemma needs WordNet",
            hint="Run `python -m nltk.downloader wordnet`, or choose stem.",
        ) from None
    return lemmatizer.lemmatize
