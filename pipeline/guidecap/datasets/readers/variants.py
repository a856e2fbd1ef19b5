"""Reject a table that gives one image captions in several languages, or from both people and models."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from guidecap.base.errors import UserError
from guidecap.datasets.names import remove_caption_tags
from guidecap.datasets.parameter_names import DATASET_CAPTIONS
from guidecap.datasets.readers.annotations import AnnotationFile, Record
from guidecap.datasets.readers.columns import normalize_column_name

MAX_VALUE_LENGTH = 40

is_language = re.compile(
    r"(?:ar|bn|cs|da|de|el|en|es|fa|fi|fr|he|hi|hu|id|it|ja|jp|ko|nl|pl|pt|ro|ru|sv|th|tr|uk|vi|zh|cn"
    r"|eng|deu|ger|fra|fre|spa|ita|por|rus|jpn|kor|zho|ara|hin)(?:[-_][a-z]{2,4})?"
    r"|english|german|deutsch|french|français|spanish|español|italian|portuguese|dutch|russian|chinese"
    r"|japanese|korean|arabic|hindi|turkish",
    re.IGNORECASE,
).fullmatch

_VARIANT_COLUMN_NAME = re.compile(
    r"(?:caption|text)?(?:lang|language|locale|lng|model|generator|captioner)(?:code|id|name)?"
    r"|caption(?:type|style)|is(?:generated|synthetic|human)"
)
_ORIGIN_COLUMN_NAME = re.compile("source|origin|author|annotator|method|type|kind|by$")
_ORIGIN_VALUE = re.compile(
    r"(?:human|manual|machine|model|synthetic|generated|auto|ai|blip|gpt|llava|gemini|florence)(?![a-z])",
    re.IGNORECASE,
)
_LANGUAGE_TAG = re.compile(r"#([A-Za-z]\w{0,8})#\d+$")  # `name.jpg#enc#0` and `name.jpg#zhc#0`


def reject_caption_variants(annotation_file: AnnotationFile, records: list[Record]) -> None:
    """Raise `UserError` if a language or origin column has two values for one image."""
    image_column = annotation_file.columns["image"][0]
    first_values: dict[tuple[str, str], str] = {}
    conflicts: dict[str, tuple[int, str, str]] = {}
    values = defaultdict(set)
    for line, record in records:
        image = remove_caption_tags(str(record.get(image_column)))
        for column, value in _iterate_attributes(annotation_file, record):
            values[column].add(value)
            first_value = first_values.setdefault((image, column), value)
            if first_value != value:
                conflicts.setdefault(column, (line, first_value, value))
    for column, (line, first_value, value) in conflicts.items():
        name = normalize_column_name(column)
        is_origin = _ORIGIN_COLUMN_NAME.search(name) and any(map(_ORIGIN_VALUE.match, (first_value, value)))
        if is_origin or _VARIANT_COLUMN_NAME.fullmatch(name) or all(map(is_language, values[column])):
            raise UserError(
                f'one image has captions with `{column}` "{first_value}" and "{value}"',
                location=annotation_file.format_location(line),
                hint=t"Keep one language or source in each file, and select it with {DATASET_CAPTIONS}. "
                t"To train on all of them, remove `{column}`.",
            )


def _iterate_attributes(annotation_file: AnnotationFile, record: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the short values that describe a record's captions, including those in nested records."""
    for column, cell in record.items():
        if column in annotation_file.columns["image"]:
            if isinstance(cell, str) and (match := _LANGUAGE_TAG.search(cell.strip())):
                yield "language", match[1]
        elif column in annotation_file.columns["caption"]:
            if isinstance(cell, list):
                yield from _iterate_nested_attributes(cell)
        elif isinstance(cell, str | bool):
            text = str(cell).strip()
            if 0 < len(text) <= MAX_VALUE_LENGTH:
                yield column, text.casefold()


def _iterate_nested_attributes(captions: list[Any]) -> Iterator[tuple[str, str]]:
    for caption in captions:
        if isinstance(caption, dict):
            for key, value in caption.items():
                if _VARIANT_COLUMN_NAME.fullmatch(normalize_column_name(key)):
                    yield key, str(value)
