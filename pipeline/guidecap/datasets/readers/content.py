"""Recognize text that is not a caption, or whose lines are not separate captions."""

import re
from itertools import pairwise

from guidecap.datasets.names import IMAGE_SUFFIX_PATTERN
from guidecap.text.tokens import tokenize_terms

COORDINATES = "a list of coordinates"
MIN_PARAGRAPH_WORDS = 25
MIN_PROSE_WORDS = 3
MIN_TAG_COUNT = 4
MIN_WRAP_WIDTH = 30

_NUMBER = r"[-+]?(?:\d++(?:\.\d++)?|\.\d++)(?:e[-+]?\d++)?"
_SEPARATOR = r"[\s,;()\[\]]"
_NON_CAPTIONS = {
    # YOLO, KITTI, DOTA and ICDAR: a box or a polygon, with at most a short label before or after it.
    COORDINATES: rf"(?:\S+ ){{0,2}}{_SEPARATOR}*+{_NUMBER}(?:{_SEPARATOR}++{_NUMBER}){{3,}}+"
    rf"{_SEPARATOR}*+(?:\S+(?: \S+)?)?",
    "numeric": rf"(?:{_NUMBER}|[\s,;:/()\[\]%-])++",
    "JSON": r"""\[? ?\{ ?["'].*|"[^"]+" ?: ?["\[{\d].*""",
    "a URL": r"(?:[a-z][a-z0-9]*://|www\.|data:\w+/)\S+",
    "a file name": rf"\S+{IMAGE_SUFFIX_PATTERN}",
    "a hash": r"[0-9a-f-]{32,}(?: \S+)?",
    "HTML or XML": r"<[a-z?!].*>",
    "RTF": r"\{?\\[a-z]+\d*[\\ ].*",
    "a Python bytes literal": r"""b['"].*['"]""",
    "a camera's file name": r"(?:img|dsc[fn]?|pxl|_mg)[-_]?\d{3,}[\w-]*",
}
_NON_CAPTION = re.compile("|".join(f"({pattern})" for pattern in _NON_CAPTIONS.values()), re.IGNORECASE)
_SENTENCE_BOUNDARY = re.compile(r"\w{2}[.!?] +[^\W\da-z]|[。！？]\w")  # noqa: RUF001
_MARKDOWN_LINE = re.compile(r"#+ .*|\*\*.*|.*:")
_CONTINUATION = re.compile(r"(?:Overall|Additionally|In addition|Furthermore|Moreover|However|Finally),")
_DANGLING_WORD = re.compile(r" (?:an?|the|of|with|and)$")
_LATIN_LETTER = re.compile("[A-Za-z]")

# The error values of Excel (in English, German, French, Spanish and others), Google Sheets and LibreOffice.
is_spreadsheet_error = re.compile(
    r"#(?:N/[ADB]|N/A N/A|NV|N\.D\.|Н/Д|GETTING_DATA|[¡¿]?[^\W\d_a-z]{3,}(?:/0)?[!?])"  # noqa: RUF001
    r"|Err:\d{3}|=[A-Z.]+\(.*\)"
).fullmatch

# What cameras write into the EXIF description, from where it is exported as a caption.
is_camera_default = re.compile(
    r"[A-Z ]+ DIGITAL (?:STILL )?CAMERA|SONY DSC|SAMSUNG CAMERA PICTURES"
).fullmatch


def classify_non_caption(text: str) -> str | None:
    """Return what `text` is, such as "a URL", or None if it may be a caption."""
    match = _NON_CAPTION.fullmatch(text)
    return list(_NON_CAPTIONS)[match.lastindex - 1] if match and match.lastindex else None


def is_label_file(lines: list[str]) -> bool:
    """Return whether `lines` are bounding boxes. Integers alone may be a caption: `Seats 1, 2, 3, 4`."""
    has_decimals = any(re.search(r"\d\.\d", line) for line in lines)
    return has_decimals and all(classify_non_caption(line) == COORDINATES for line in lines)


def is_prose(text: str) -> bool:
    return len(tokenize_terms(text)) >= MIN_PROSE_WORDS and not classify_non_caption(text)


def is_multiline_text(lines: list[str]) -> bool:
    """Return whether `lines` are paragraphs, Markdown or hard-wrapped prose, rather than one caption each."""
    stripped_lines = "\n".join(map(str.strip, lines)).strip().split("\n")
    nonempty_lines = list(filter(None, stripped_lines))
    if len(nonempty_lines) <= 1:
        return False
    has_paragraph = any(
        _SENTENCE_BOUNDARY.search(line) or len(line.split()) >= MIN_PARAGRAPH_WORDS for line in nonempty_lines
    )
    is_wrapped = (
        nonempty_lines[0][0].isupper()
        and nonempty_lines[-1].endswith((".", "!", "?"))
        and all(len(line) >= MIN_WRAP_WIDTH or line.endswith(".") for line in nonempty_lines[:-1])
        and any(
            not line.endswith((".", "!", "?")) and next_line[0].islower()
            for line, next_line in pairwise(nonempty_lines)
        )
    )
    is_wrapped |= any(
        _DANGLING_WORD.search(line) and next_line[0].islower() for line, next_line in pairwise(nonempty_lines)
    )
    is_markdown = any(map(_MARKDOWN_LINE.fullmatch, nonempty_lines[:-1]))
    is_continued = any(map(_CONTINUATION.match, nonempty_lines[1:]))
    return (has_paragraph and "" in stripped_lines) or is_wrapped or is_markdown or is_continued


def has_tags_and_sentences(captions: list[str]) -> bool:
    """Return whether some of `captions`, but not all, are comma-separated tags."""
    tag_lists = [text for text in captions if len(text.split()) <= 2 * text.count(",") + 2]
    return len(tag_lists) < len(captions) and any(text.count(",") + 1 >= MIN_TAG_COUNT for text in tag_lists)


def has_mixed_scripts(captions: list[str]) -> bool:
    """Return whether one caption is a sentence in ASCII, and another has letters but no Latin ones."""
    non_latin_texts = (text for text in captions if not text.isascii() and not _LATIN_LETTER.search(text))
    has_non_latin = any(character.isalpha() for text in non_latin_texts for character in text)
    return has_non_latin and any(text.isascii() and text.count(" ") > 1 for text in captions)
