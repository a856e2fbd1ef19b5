"""Read records from JSON and JSON Lines."""

import json
import re
from collections.abc import Iterator
from typing import Any

from guidecap.base.errors import UserError
from guidecap.base.files import format_parse_error, parse_json
from guidecap.datasets.names import IMAGE_SUFFIX_PATTERN, find_file_split, is_image_cell, parse_split_name
from guidecap.datasets.readers.annotations import AnnotationFile, ReaderOptions, Record
from guidecap.datasets.readers.cells import is_chat
from guidecap.datasets.readers.columns import index_by_position, is_any_column, is_known_column_name
from guidecap.datasets.readers.errors import CREATE_TABLE_HINT, NotCaptionsError
from guidecap.datasets.readers.variants import is_language

_REMOVE_VALUE_HINT = "Remove that value."
_WRAPPER_KEY = re.compile(
    "(annotation|image|caption|reference|record|item|row|sample|split)s?|data(set)?", re.IGNORECASE
)
_QUOTED_IMAGE = re.compile(rf'(?:"|<img>)([^"<>]+{IMAGE_SUFFIX_PATTERN})(?:"|</img>)', re.IGNORECASE)


def read_json(annotation_file: AnnotationFile, text: str, options: ReaderOptions) -> Iterator[Record]:
    path = annotation_file.path
    try:
        return enumerate(_iterate_records(annotation_file, parse_json(text), options), 1)
    except json.JSONDecodeError as error:
        # Hugging Face's `to_json` writes JSON Lines to a .json file.
        if error.msg == "Extra data" and "\n" not in text[: error.pos].strip():
            return read_json_lines(annotation_file, text, options)
        location = f"{path}, line {error.lineno}"
        raise UserError(_format_syntax_error(error), location=location, hint=CREATE_TABLE_HINT) from None
    except ValueError as error:
        raise NotCaptionsError(format_parse_error(error), location=path, hint=_REMOVE_VALUE_HINT) from None


def read_json_lines(annotation_file: AnnotationFile, text: str, options: ReaderOptions) -> Iterator[Record]:
    for line_number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            yield line_number, _convert_to_record(parse_json(line))
        except json.JSONDecodeError as error:
            annotation_file.add_error(line_number, _format_syntax_error(error))
        except ValueError as error:
            annotation_file.add_error(line_number, format_parse_error(error), _REMOVE_VALUE_HINT)


def _format_syntax_error(error: json.JSONDecodeError) -> str:
    return f"invalid JSON ({error.msg}: column {error.colno})"


def _iterate_records(
    annotation_file: AnnotationFile, document: Any, options: ReaderOptions
) -> Iterator[dict[str, Any]]:
    match document:
        case _ if annotation_file.sidecar_image:
            cells = document if isinstance(document, dict) else {"caption": document}
            yield cells | {"filename": annotation_file.sidecar_image}
        case {"images": [dict(), *_], "annotations": [{"image_id": _}, *_]}:
            yield from _join_coco_tables(
                annotation_file, document["images"], document["annotations"], options
            )
        case {"images": [{"id": _}, *_], "captions": [{"image_id": _}, *_]}:
            yield from _join_coco_tables(annotation_file, document["images"], document["captions"], options)
        case list():
            yield from map(_convert_to_record, document)
        case dict() if _is_columnar(document):
            columns = [cells.values() if isinstance(cells, dict) else cells for cells in document.values()]
            yield from (dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True))
        case dict() if section_keys := [key for key in document if _is_section(document, key)]:
            # If one section is a split, all must be: any other would otherwise be used as training data.
            has_splits = any(map(find_file_split, section_keys))
            for key in section_keys:
                split_cell = {"part": find_file_split(key) or key} if has_splits else {}
                language_cell = {"language": key} if is_language(key) else {}
                for record in _iterate_records(annotation_file, document[key], options):
                    yield record | split_cell | language_cell
        case dict():  # maps image names to captions, splits or records
            for name, value in document.items():
                if isinstance(value, dict) and all(map(str.isdigit, value)):
                    value = list(value.values())
                yield {"key": name} | value if isinstance(value, dict) else index_by_position([name, value])


def _convert_to_record(item: Any) -> dict[str, Any]:
    match item:
        case {"filename": str(name), "filepath": str(parent)} if parent and not is_image_cell(parent):
            return item if "cocoid" in item else item | {"filename": f"{parent}/{name}"}  # Karpathy's format
        case {"messages": chat} | {"conversations": chat} if not item.keys() & {"image", "images"}:
            return item | {"image in chat": _QUOTED_IMAGE.findall(json.dumps(chat, ensure_ascii=False))}
        case dict():
            return item
        case list() if is_chat(item):
            return _convert_to_record({"messages": item})
    return index_by_position(item if isinstance(item, list) else [item])


def _is_columnar(document: dict[str, Any]) -> bool:
    """Return whether `document` is a table as pandas writes it: `{"image": [...], "caption": [...]}`."""
    lengths = {len(value) if isinstance(value, list | dict) else 0 for value in document.values()}
    return len(lengths) == 1 and 0 not in lengths and sum(map(is_known_column_name, document)) > 1


def _is_section(document: dict[str, Any], key: str) -> bool:
    """Return whether `document[key]` contains records or image names, rather than one image's captions."""
    value = document[key]
    if is_image_cell(key) or not isinstance(value, list | dict):
        return False
    first_record = _convert_to_record(value[0]) if value and isinstance(value, list) else {}
    has_section_name = _WRAPPER_KEY.fullmatch(key) or (find_file_split(key) and not re.search(r"\d", key))
    if has_section_name and len(document) < 20:
        return True
    return bool(_QUOTED_IMAGE.search(json.dumps(first_record)))


def _join_coco_tables(
    annotation_file: AnnotationFile, images: list[Any], annotations: list[Any], options: ReaderOptions
) -> Iterator[dict[str, Any]]:
    """Yield each of `annotations` with the name, split and group of its entry in `images`."""
    cells_by_id: dict[str, dict[str, Any]] = {}
    for record_number, image in enumerate(map(_convert_to_record, images), 1):
        image_id = str(image.get("id")).removesuffix(".0")
        cells = _select_image_cells(image, image_id, options)
        if cells_by_id.setdefault(image_id, cells) != cells:
            cause = f"two entries of `images` have the id {image_id}"
            annotation_file.add_error(record_number, cause, "Assign a unique id to each image.")
    for record_number, annotation in enumerate(map(_convert_to_record, annotations), 1):
        image_id = str(annotation.get("image_id")).removesuffix(".0")
        if image_id in cells_by_id:
            yield annotation | cells_by_id[image_id]
        else:
            annotation_file.add_error(record_number, f"no entry of `images` has the id {image_id}")


def _select_image_cells(image: dict[str, Any], image_id: str, options: ReaderOptions) -> dict[str, Any]:
    split_cells = {
        key: value
        for key, value in image.items()
        if isinstance(value, str) and (key == "split" or parse_split_name(value))
    }
    requested_columns = options.group_column, *options.context_columns
    requested_cells = {key: value for key, value in image.items() if is_any_column(key, requested_columns)}
    names = image.get("file_name"), image.get("filename"), *filter(is_image_cell, map(str, image.values()))
    file_name = next(filter(None, names), image_id)
    return split_cells | requested_cells | {"file_name": file_name, "cocoid": image_id}
