"""Word tokenization in any script."""

import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guidecap.text.tokens import tokenize_words

deterministic_settings = settings(derandomize=True, database=None, deadline=None)


@pytest.mark.parametrize(
    ("text", "expected_words"),
    [
        ("A dog, running.", ["a", "dog", "running"]),
        ("Un CAFÉ à Noël", ["un", "café", "à", "noël"]),
        ("Собака бежит!", ["собака", "бежит"]),
        ("कुत्ता दौड़ता है।", ["कुत्ता", "दौड़ता", "है"]),
        ("犬 が 走る。", ["犬", "が", "走る"]),
        ("NA null 007", ["na", "null", "007"]),
        (" ... ", []),
    ],
)
def test_words_are_extracted_in_any_script(text, expected_words):
    assert tokenize_words(text) == expected_words


@deterministic_settings
@given(st.text())
def test_tokenization_is_idempotent(text):
    assert tokenize_words(" ".join(tokenize_words(text))) == tokenize_words(text)


@deterministic_settings
@given(st.text())
def test_nfc_and_nfd_text_have_equal_tokens(text):
    assert tokenize_words(unicodedata.normalize("NFD", text)) == tokenize_words(
        unicodedata.normalize("NFC", text)
    )


@deterministic_settings
@given(st.text(), st.text(), st.sampled_from([" ", "\n", "\u00a0", ", "]))
def test_separator_is_a_word_boundary(left, right, separator):
    assert tokenize_words(left + separator + right) == tokenize_words(left) + tokenize_words(right)
