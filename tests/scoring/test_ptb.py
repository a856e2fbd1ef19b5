import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guidecap.scoring.ptb import tokenize_ptb


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A heron waits, then STRIKES.", "a heron waits then strikes"),
        ("The cook's pans aren't the cooks' pans", "the cook 's pans are n't the cooks pans"),
        ("He cannot; she’s gonna", "he can not she 's gon na"),
        ('A sign (red) says "Stop!"', "a sign -lrb- red -rrb- says stop"),
        ("a blue-green T-shirt -- black/white too...", "a blue-green t-shirt black/white too"),
        ("Dr. Lee of the U.S. at 10:30 p.m.", "dr. lee of the u.s. at 10:30 p.m."),
        ("£3,000.50 or 5% at AT&T, b&w", "# 3,000.50 or 5 % at at&t b & w"),
        ("Café naïve собака 😀", "café naïve собака"),
        ("one\ntwo\rthree\u2028four\x0bfive\x85six", "one two three four five six"),
        ("left ||| right", "left | | | right"),
        ("a 2 1/2 inch nail", "a 2\xa01/2 inch nail"),
        ("a@b\ud800", "a@b"),
        ("... , ! -", ""),
        ("", ""),
    ],
)
def test_tokenizer_follows_ptb_conventions(text, expected):
    assert " ".join(tokenize_ptb(text)) == expected


@given(st.text())
@settings(derandomize=True, deadline=None, database=None)
def test_tokens_never_contain_spaces_or_line_breaks(text):
    assert all(len(token.replace("\xa0", "_").split()) == 1 for token in tokenize_ptb(text))
