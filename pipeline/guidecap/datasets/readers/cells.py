"""Extract image names or captions from a cell, which may contain any JSON or Arrow value."""

import ast
import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from guidecap.base.files import parse_json
from guidecap.datasets.names import IMAGE_SUFFIX_PATTERN, is_image_cell

_NAME_SEPARATOR = re.compile(
    rf"({IMAGE_SUFFIX_PATTERN})(?:\?[^\s,;|]*)?(?:\s*[,;|\n]\s*| +(?=\S*/))", re.IGNORECASE
)
_OOXML_ESCAPE = re.compile("_x(00[01][0-9A-Fa-f]|0020)_")  # Excel stores a carriage return as _x000D_
_TERMINAL_COLOR = re.compile(r"\x1b\[[\d;]*m")
_TEXT_KEYS = "raw", "caption", "text", "sentence", "description", "path", "file_name"
_TURN_KEYS = "assistant", "content", "value"
_REJECTION_KEYS = "is_rejected", "is_precanned", "was_cancelled"
_ROLE_KEYS = "role", "from", "speaker"
_ASSISTANT_ROLE = re.compile("assistant|gpt|model|bot", re.IGNORECASE)
_STRING_LITERAL = r"""(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')"""
_LIST_LITERAL = re.compile(rf"\s*\[\s*(?:(?:{_STRING_LITERAL}[\s,]*)*|\{{.*\}}\s*)\]\s*", re.DOTALL)


def extract_strings(value: Any) -> list[str]:
    """Return the texts in `value`; for a chat, those of the first answer.

    Raise `TypeError` if the structure of `value` is not recognized.
    """
    match value:
        case str():
            return _parse_list_literal(value) if "[" in value and _LIST_LITERAL.fullmatch(value) else [value]
        case [dict() as first_turn, *_] if role_key := _find_key(first_turn, _ROLE_KEYS):
            answers = (turn for turn in value if _is_answer(turn, role_key))
            return extract_strings(next(answers, None))
        case {"from": list(roles), "value": list(texts)} | {"role": list(roles), "content": list(texts)}:
            turns = [{"role": role, "value": text} for role, text in zip(roles, texts, strict=False)]
            return extract_strings(turns)
        case list():
            return [text for item in value for text in extract_strings(item)]
        case dict() if text_key := _find_key(value, _TEXT_KEYS + _TURN_KEYS):
            return [] if is_rejected(value) else extract_strings(value[text_key])
        case {"tokens": list(tokens)}:
            return [" ".join(tokens)]
        case Path():
            return [value.as_posix()]
        case None:
            return [""]
        case float() if math.isnan(value):  # pandas writes an empty cell as NaN
            return [""]
        case int() | float() if not isinstance(value, bool):
            return [str(value).removesuffix(".0")]
    raise TypeError


def remove_escapes(text: str) -> str:
    """Remove the terminal color codes and Excel's escapes that exported text may contain."""
    return _OOXML_ESCAPE.sub(" ", _TERMINAL_COLOR.sub("", text))


def format_cell(value: Any) -> str:
    """Return any cell as one line of text, with commas between the items of a list."""
    try:
        texts = extract_strings(value)
    except TypeError:  # such as a boolean or a date
        texts = [str(value)]
    text = remove_escapes(", ".join(filter(str.strip, texts)))
    return " ".join(text.encode(errors="replace").decode().split())  # replaces unpaired surrogates


def is_chat(value: Any) -> bool:
    match value:
        case [dict() as first_turn, *_]:
            return bool(_find_key(first_turn, _ROLE_KEYS) and _find_key(first_turn, _TURN_KEYS))
    return False


def count_texts(value: Any) -> int:
    """Return the number of answers in a chat, or else the number of texts in `value`."""
    match value:
        case [dict() as first_turn, *_] if role_key := _find_key(first_turn, _ROLE_KEYS):
            return sum(_is_answer(turn, role_key) for turn in value)
        case {"from": list(roles)} | {"role": list(roles)}:
            return sum(bool(_ASSISTANT_ROLE.search(str(role))) for role in roles)
        case str() if _LIST_LITERAL.fullmatch(value):
            with suppress(ValueError):
                return count_texts(parse_json(value))
    return len(extract_strings(value))


def split_image_names(cell: str) -> list[str]:
    """Split a cell such as `a.jpg, b.jpg`, the format of a product's images in e-commerce exports."""
    names = _NAME_SEPARATOR.sub("\\1\0", cell.strip(" ,;|\n")).split("\0")
    return names if len(names) > 1 and all(map(is_image_cell, names)) else [cell]


def is_rejected(record: dict[str, Any]) -> bool:
    """Return whether VizWiz or Label Studio flags `record` as unusable, or img2dataset as failed."""
    has_failed = str(record.get("status")).startswith("failed_to_")
    return has_failed or any(is_true(record.get(key)) for key in _REJECTION_KEYS)


def is_true(cell: Any) -> bool:
    return cell in (1, "1", "true", "True", "TRUE")


def _find_key(record: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if key in record), None)


def _is_answer(turn: Any, role_key: str) -> bool:
    return isinstance(turn, dict) and bool(_ASSISTANT_ROLE.search(str(turn.get(role_key))))


def _parse_list_literal(cell: str) -> list[str]:
    """Parse a list in JSON, Python or NumPy syntax. Return `[cell]` if it is invalid."""
    with suppress(ValueError):
        return extract_strings(json.loads(cell))
    with suppress(ValueError, SyntaxError):
        is_object_list = re.match(r"\s*\[\s*\{", cell)
        literals = [cell.strip()] if is_object_list else re.findall(_STRING_LITERAL, cell)
        return extract_strings(list(map(ast.literal_eval, literals)))
    return [cell]
