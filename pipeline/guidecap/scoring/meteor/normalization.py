"""METEOR's `-norm` for English: a second tokenization, applied to text that PTB has already tokenized."""

import re
from collections.abc import Mapping

LETTER = "a-zA-ZŠŽšžŸÀ-ÖØ-öø-žЀ-ԧꙀ-ꙮ꙾-ꚗᴀ-ᵿ"  # Latin and Cyrillic
ALPHANUMERIC = LETTER + "0-9"

NORMALIZED_TEXT = re.compile(r"[a-z0-9 ]*")
SUBSTITUTIONS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (rf"([^{ALPHANUMERIC} .'`,\-\u2018\u2019])", r" \1 "),
        (r"\.{2,}", r" \g<0> "),
        # A comma stays inside a number.
        (r"([^0-9]),([^0-9])", r"\1 , \2"),
        (r"([0-9]),([^0-9])", r"\1 , \2"),
        (r"([^0-9]),([0-9])", r"\1 , \2"),
        (r"[`\u2018\u2019]", "'"),
        (r"[“”]|''", ' " '),
        (r"\u2013", "-"),
        (r"--", "-"),
        (rf"([{ALPHANUMERIC}.])-([{ALPHANUMERIC}])", r"\1 \2"),
        # An apostrophe is a separate token, unless it starts the second half of a contraction.
        (rf"([^{LETTER}])'([^{LETTER}])", r"\1 ' \2"),
        (rf"([^{ALPHANUMERIC}])'([{LETTER}])", r"\1 ' \2"),
        (rf"([{LETTER}])'([^{LETTER}])", r"\1 ' \2"),
        (rf"([{LETTER}])'([{LETTER}])", r"\1 '\2"),
        (r"([0-9])'(s)", r"\1 '\2"),
    ]
]
ANY_LETTER = re.compile(f"[{LETTER}]")


def normalize_text(text: str, abbreviations: Mapping[str, str]) -> list[str]:
    """Return the normalized words of `text`.

    A key of `abbreviations` keeps its period: always if its value is empty, otherwise only before a digit.
    """
    if NORMALIZED_TEXT.fullmatch(text):
        return text.split()
    text = f" {text} "
    for pattern, replacement in SUBSTITUTIONS:
        text = pattern.sub(replacement, text)

    words = text.split()
    for index, (word, next_word) in enumerate(zip(words, [*words[1:], " "], strict=False)):
        if word.endswith(".") and word.strip("."):
            prefix = word[:-1]
            if "." in prefix and ANY_LETTER.search(prefix):
                words[index] = prefix.replace(".", "")  # "u.s." becomes "us"
            elif not _should_keep_period(abbreviations.get(prefix), next_word[0]):
                words[index] = f"{prefix} ."
    return " ".join(words).split()


def _should_keep_period(numeric_only_marker: str | None, next_character: str) -> bool:
    """Return whether the period stays attached. `numeric_only_marker` is None for a non-abbreviation."""
    if "a" <= next_character <= "z":
        return True
    if numeric_only_marker is None:
        return False
    return not numeric_only_marker or "0" <= next_character <= "9"
