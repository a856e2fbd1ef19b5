"""METEOR's English language resources: function words, abbreviations, stems, synsets and paraphrases."""

import sqlite3
from functools import cache, lru_cache

from snowballstemmer.english_stemmer import EnglishStemmer

# WordNet's (suffix, replacement) rules for regular inflections, in order of priority.
SUFFIX_RULES = [
    *[("s", ""), ("ses", "s"), ("xes", "x"), ("zes", "z"), ("ches", "ch"), ("shes", "sh")],  # nouns
    *[("men", "man"), ("ies", "y")],
    *[("es", "e"), ("es", ""), ("ed", "e"), ("ed", ""), ("ing", "e"), ("ing", "")],  # verbs
    *[("er", ""), ("est", ""), ("er", "e"), ("est", "e")],  # adjectives
]


class Thesaurus:
    """Lookups in the METEOR index. They are cached, because captions repeat a small set of words."""

    def __init__(self, index: sqlite3.Connection) -> None:
        self._index = index
        self.function_words = frozenset(word for (word,) in index.execute("SELECT key FROM function_words"))
        self.abbreviations: dict[str, str] = dict(index.execute("SELECT key, value FROM abbreviations"))
        self.get_stem = cache(EnglishStemmer().stemWord)
        self.get_synsets = cache(self._query_synsets)
        self.get_paraphrases = lru_cache(maxsize=200_000)(self._query_paraphrases)

    def _query_values(self, table_name: str, key: str) -> list[str]:
        row = self._index.execute(f"SELECT value FROM {table_name} WHERE key = ?", (key,)).fetchone()
        return row[0].split() if row else []

    def _query_synsets(self, word: str) -> frozenset[str]:
        """Return the WordNet synsets of `word` and of its base forms."""
        base_forms = self._query_values("bases", word) or self._find_regular_base_forms(word)
        return frozenset(
            synset for form in (word, *base_forms) for synset in self._query_values("synsets", form)
        )

    def _find_regular_base_forms(self, word: str) -> list[str]:
        """Return the first result of `SUFFIX_RULES` that is in WordNet, or an empty list."""
        if len(word) <= 2 or word.endswith("ss"):
            return []
        for suffix, replacement in SUFFIX_RULES:
            if word.endswith(suffix):
                base_form = word.removesuffix(suffix) + replacement
                if self._query_values("synsets", base_form):
                    return [base_form]
        return []

    def _query_paraphrases(self, phrase: str) -> frozenset[str] | None:
        """Return the paraphrases of `phrase`, or None if neither it nor any extension of it has any."""
        query = "SELECT key, value FROM paraphrases WHERE key >= ? LIMIT 1"
        key, value = self._index.execute(query, (phrase,)).fetchone() or ("", "")
        if key == phrase:
            return frozenset(value.split("\n"))
        return frozenset() if key.startswith(phrase + " ") else None
