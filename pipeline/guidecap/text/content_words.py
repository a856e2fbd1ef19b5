"""Reduce text in any script to the stems of its content words."""

import itertools
from functools import cache, lru_cache

import snowballstemmer

from guidecap.text.function_words import FUNCTION_CHARACTERS, FUNCTION_WORDS
from guidecap.text.params import Language
from guidecap.text.tokens import tokenize_words

# Unspaced scripts in which a character is a sound, not a morpheme, as the content of a character class.
_PHONETIC_SCRIPTS = r"\p{Hiragana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_SEGMENT_PATTERN = (
    rf"([{_PHONETIC_SCRIPTS}]+)"
    rf"|(\p{{Han}}|\p{{scx=Katakana}}+|[^\p{{Han}}\p{{scx=Katakana}}{_PHONETIC_SCRIPTS} ]+)"
)


def extract_content_stems(text: str, language: Language) -> list[str]:
    """Return the stem of each content word of `text`, in order."""
    return [stem for stem, _ in extract_content_words(text, language)]


def extract_content_words(text: str, language: Language) -> list[tuple[str, str]]:
    """Return (stem, lowercase word) for each word of `text` that is not a function word of `language`."""
    function_words = _get_function_words(language)
    return [(stem_word(word, language), word) for word in _segment_words(text) if word not in function_words]


@lru_cache(maxsize=2**17)
def stem_word(word: str, language: Language) -> str:
    return snowballstemmer.stemmer(language).stemWord(word)  # a stemmer has state, so threads cannot share it


@cache
def _get_function_words(language: Language) -> frozenset[str]:
    return frozenset(tokenize_words(f"{FUNCTION_WORDS[language]} {FUNCTION_CHARACTERS}"))


def _segment_words(text: str) -> list[str]:
    """Approximate the words of unspaced scripts without a dictionary.

    A Han character or a run of katakana is a word. A run of `_PHONETIC_SCRIPTS` yields its character bigrams,
    so a Japanese particle of one character yields nothing.
    """
    if text.isascii():
        return tokenize_words(text)
    import regex

    words = []
    for phonetic_run, word in regex.findall(_SEGMENT_PATTERN, " ".join(tokenize_words(text))):
        if word:
            words.append(word)
        else:
            words += map("".join, itertools.pairwise(regex.findall(r".\p{M}*", phonetic_run)))
    return words
