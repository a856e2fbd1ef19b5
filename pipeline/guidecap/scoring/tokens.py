"""Select the scorer's tokenizer. As in sacreBLEU, it depends on the language, and the signature names it."""

from collections.abc import Callable, Iterable

from guidecap.scoring.ptb import tokenize_ptb
from guidecap.text.tokens import tokenize_terms

PTB = "ptb-3.4.1"
UNICODE = "unicode"
TOKENIZERS: dict[str, Callable[[str], list[str]]] = {PTB: tokenize_ptb, UNICODE: tokenize_terms}
MAX_UNSUPPORTED_LETTER_FRACTION = 0.1


def select_tokenizer_name(references: Iterable[Iterable[str]]) -> str:
    """Return `PTB`, or `UNICODE` if too many letters of `references` are in unsupported scripts.

    PTB supports Latin, Greek and Cyrillic. In other scripts it drops vowel signs, or finds no words.
    """
    text = "".join(reference for image_references in references for reference in image_references)
    if text.isascii():
        return PTB
    letters = list(filter(str.isalpha, text))
    unsupported_count = sum(letter > "\u052f" and not "\u1e00" <= letter <= "\u1fff" for letter in letters)
    return UNICODE if unsupported_count > MAX_UNSUPPORTED_LETTER_FRACTION * len(letters) else PTB
