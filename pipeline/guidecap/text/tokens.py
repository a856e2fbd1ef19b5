"""Split text in any script into lowercase words."""

import unicodedata

# Scripts that do not separate words with spaces, as the content of a `regex` character class.
UNSPACED_SCRIPTS = r"\p{Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"


class _WordCharacterTable(dict[int, str]):
    """A lazily filled table for `str.translate` that preserves only letters, marks and digits."""

    def __missing__(self, code_point: int) -> str:
        character = chr(code_point)
        category = unicodedata.category(character)
        is_format_character = category == "Cf" and character != "\N{ZERO WIDTH SPACE}"
        is_variation_selector = 0xFE00 <= code_point <= 0xFE0F
        if is_format_character or is_variation_selector:
            replacement = ""  # a soft hyphen or a joiner is neither part of a word nor a word boundary
        elif category[0] in "LMN":
            replacement = character
        else:
            replacement = " "
        self[code_point] = replacement
        return replacement


_WORD_CHARACTER_TABLE = _WordCharacterTable()


def tokenize_words(text: str) -> list[str]:
    """Return lowercase words in NFC. Any character other than a letter, mark or digit separates words."""
    filtered_text = unicodedata.normalize("NFC", text.lower()).translate(_WORD_CHARACTER_TABLE)
    return unicodedata.normalize("NFC", filtered_text).split()  # a deleted character can enable a composition


def tokenize_terms(text: str) -> list[str]:
    """Tokenize like `tokenize_words`, but split `UNSPACED_SCRIPTS` into characters with their marks."""
    words = tokenize_words(text)
    if text.isascii():
        return words
    import regex

    return regex.findall(rf"[{UNSPACED_SCRIPTS}]\p{{M}}*|[^{UNSPACED_SCRIPTS} ]+", " ".join(words))
