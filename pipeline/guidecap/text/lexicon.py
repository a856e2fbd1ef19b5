"""TF-IDF without a stemmer, for texts that contain only training words, such as generated captions."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np
from scipy import sparse

from guidecap.base.files import read_json, write_json
from guidecap.text.tokens import tokenize_terms, tokenize_words


@dataclass(frozen=True)
class Lexicon:
    """The field names are the keys of lexicon.json."""

    columns: dict[str, int]  # the TF-IDF column of each training word whose normalized form has one
    idf: list[float]

    def transform_texts(self, texts: list[str]) -> sparse.csr_array:
        """Return a (text_count, term_count) matrix. A row has unit norm, or is zero without known terms."""
        columns_by_text = list(map(self._find_columns, texts))
        rows = np.arange(len(texts)).repeat(list(map(len, columns_by_text)))
        columns = np.array([column for text_columns in columns_by_text for column in text_columns], np.int64)
        weights = np.array(self.idf, np.float32)[columns]
        tfidf = sparse.csr_array((weights, (rows, columns)), (len(texts), len(self.idf)))
        row_norms = np.sqrt(tfidf.power(2).sum(1)).clip(1e-12)
        return sparse.csr_array(tfidf / row_norms[:, None])

    def list_terms(self) -> list[str]:
        """Return the shortest word of each column."""
        word_by_column = {self.columns[word]: word for word in sorted(self.columns, key=len, reverse=True)}
        return [word_by_column[column] for column in range(len(self.idf))]

    def _find_columns(self, text: str) -> list[int]:
        terms = []
        for word in tokenize_words(text):
            terms += [word] if word in self.columns else tokenize_terms(word)
        return [self.columns[term] for term in terms if term in self.columns]

    def save(self, directory: Path) -> None:
        write_json(directory / "lexicon.json", asdict(self))

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls(**read_json(directory / "lexicon.json"))
