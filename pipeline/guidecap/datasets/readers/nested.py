"""Flatten nested records into columns that are named by dotted paths, such as `data.image`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from guidecap.base.errors import UserError, format_choices
from guidecap.datasets.names import find_file_split
from guidecap.datasets.parameter_names import CAPTION_COLUMN
from guidecap.datasets.readers.annotations import ReaderOptions, Record
from guidecap.datasets.readers.cells import is_chat, is_rejected
from guidecap.datasets.readers.columns import (
    is_any_column,
    is_caption_column_name,
    is_non_caption_column_name,
    is_same_column,
)
from guidecap.datasets.readers.content import is_prose
from guidecap.datasets.readers.errors import NotCaptionsError

# Keys that distinguish the items of a list: the fields of a form, or the languages of a text.
_ITEM_NAME_KEYS = "from_name", "name", "lang", "language", "locale"
_ITEM_NAME = re.compile(r"\[[^\]]*\]")
_GENERIC_LEAF_KEYS = "content", "value", "answer"
_UNREVIEWED_PATH = re.compile(r"predict|suggest|draft|generated", re.IGNORECASE)


def has_nested_request(records: list[Record], options: ReaderOptions) -> bool:
    """Return whether a column that `options` requests is a dotted path into a cell of `records`."""
    requests = [options.image_column, options.caption_column, options.split_column, options.group_column]
    requests += options.context_columns
    keys = {re.split(r"[.\[]", column)[0] for column in requests if column and "." in column}
    return any(isinstance(record.get(key), dict | list) for key in keys for _, record in records)


def flatten_records(
    path: str, records: list[Record], options: ReaderOptions
) -> tuple[list[Record], ReaderOptions]:
    """Return the flattened `records`, and `options` with their caption column.

    A path passes through lists, so its cell is a list of all the values that it matches.
    """
    rows = [(line, _collect_cells(record)) for line, record in _expand_image_lists(records, options)]
    qualified_paths = dict.fromkeys(column for _, cells in rows for column in cells)
    variants = defaultdict(list)
    for qualified_path in qualified_paths:
        variants[_ITEM_NAME.sub("", qualified_path)].append(qualified_path)
    columns = {
        qualified_path: plain_path if len(paths) == 1 else qualified_path
        for plain_path, paths in variants.items()
        for qualified_path in paths
    }
    if options.caption_column:
        matches = (column for column in columns.values() if is_same_column(column, options.caption_column))
        caption_column = next(matches, None)
    else:
        caption_candidates = {
            key: column
            for key, column in columns.items()
            if not is_any_column(column, options.context_columns)
        }
        caption_column = _infer_caption_column(path, rows, caption_candidates)
    blank_cells = {caption_column: ""} if caption_column else {}  # for a record that is not annotated yet
    flat_records = [
        (line, blank_cells | {columns[key]: _unwrap_single(values) for key, values in cells.items()})
        for line, cells in rows
    ]
    return flat_records, replace(options, caption_column=caption_column or options.caption_column)


def _unwrap_single(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values


def _expand_image_lists(records: list[Record], options: ReaderOptions) -> list[Record]:
    """Replace a record that lists objects with an image each by one record per object."""

    def has_images(cell: Any) -> bool:
        if not isinstance(cell, list) or is_chat(cell) or not all(isinstance(item, dict) for item in cell):
            return False
        texts = (value for item in cell for value in item.values() if isinstance(value, str))
        return any("." in text and options.is_known_image(text) for text in texts)

    keys = {key for _, record in records for key, cell in record.items() if has_images(cell)}
    if not keys:
        return records
    # Several keys name sections, such as archives or splits, and are not part of a path.
    section_column = "split" if any(map(find_file_split, keys)) else "section"
    expanded_records = []
    for line, record in records:
        parent = {key: cell for key, cell in record.items() if key not in keys}
        for key in filter(keys.__contains__, record):
            for item in record[key] if isinstance(record[key], list) else []:
                is_section = len(keys) > 1 and isinstance(item, dict)
                child = {section_column: key} | item if is_section else {key: item}
                expanded_records.append((line, parent | child))
    return expanded_records


def _collect_cells(record: dict[str, Any]) -> dict[str, list[Any]]:
    cells = defaultdict(list)
    for key, cell in record.items():
        for leaf_path, value in _iterate_leaves(key, cell):
            cells[leaf_path].append(value)
    return cells


def _iterate_leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the scalars and chats in `value`. A named list item adds `[name]` to its path."""
    if isinstance(value, dict):
        if not is_rejected(value):
            for key, child in value.items():
                yield from _iterate_leaves(f"{path}.{key}", child)
    elif isinstance(value, list) and not is_chat(value):
        for item in value:
            names = [item.get(key) for key in _ITEM_NAME_KEYS] if isinstance(item, dict) else []
            qualifier = next((f"[{name}]" for name in names if isinstance(name, str)), "")
            yield from _iterate_leaves(path + qualifier, item)
    else:
        yield path, value


def _infer_caption_column(
    path: str, rows: list[tuple[int, dict[str, list[Any]]]], columns: dict[str, str]
) -> str:
    """Return the only column of text with a caption's name. `columns` maps qualified paths to names."""
    prose_paths = dict.fromkeys(
        key
        for _, cells in rows
        for key, values in cells.items()
        if key in columns
        and any(is_chat(value) or (isinstance(value, str) and is_prose(value)) for value in values)
    )
    candidates = list(filter(_is_caption_path, prose_paths))
    candidates = [key for key in candidates if "caption" in key.lower()] or candidates
    if len(candidates) == 1:
        return columns[candidates[0]]
    choices = format_choices([columns[key] for key in candidates or prose_paths] or ["a dotted path"])
    hint = t"Set {CAPTION_COLUMN} to {choices}."
    if candidates:
        raise UserError("several fields may contain captions", location=path, hint=hint)
    raise NotCaptionsError("no field is named `caption`", location=path, hint=hint if prose_paths else None)


def _is_caption_path(path: str) -> bool:
    keys = re.split(r"[.\[\]]+", path.rstrip("]"))
    if _UNREVIEWED_PATH.search(path) or any(map(is_non_caption_column_name, keys)):
        return False
    return is_caption_column_name(keys[-1]) or (
        keys[-1] in _GENERIC_LEAF_KEYS and any(map(is_caption_column_name, keys))
    )
