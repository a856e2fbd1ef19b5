"""Read one annotation file of any format: a reader yields records, and their columns are then selected."""

import gzip
import re
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from guidecap.base.errors import UserError, format_choices
from guidecap.base.files import NESTING_ERROR
from guidecap.datasets import origin
from guidecap.datasets.names import get_suffix, normalize_path
from guidecap.datasets.readers.annotations import AnnotationFile, ReaderOptions, Record
from guidecap.datasets.readers.arrow import read_arrow
from guidecap.datasets.readers.cells import (
    count_texts,
    extract_strings,
    format_cell,
    is_rejected,
    split_image_names,
)
from guidecap.datasets.readers.columns import is_same_column, merge_split_flags, select_columns
from guidecap.datasets.readers.content import is_label_file, is_multiline_text
from guidecap.datasets.readers.documents import read_json, read_json_lines
from guidecap.datasets.readers.errors import (
    CREATE_TABLE_HINT,
    EncodingError,
    NotCaptionsError,
    append_hint,
    copy_without_traceback,
)
from guidecap.datasets.readers.nested import flatten_records, has_nested_request
from guidecap.datasets.readers.shards import read_shard
from guidecap.datasets.readers.summary import report_generated_captions
from guidecap.datasets.readers.tables import read_delimited, read_workbook
from guidecap.datasets.readers.variants import reject_caption_variants
from guidecap.datasets.split_names import infer_value_splits, is_negated

MAX_DECOMPRESSED_LENGTH = 200_000_000

SHARD_READERS = {".tar": read_shard, ".tgz": read_shard}
BINARY_READERS = {".xlsx": read_workbook, ".parquet": read_arrow, ".arrow": read_arrow, **SHARD_READERS}
TEXT_READERS = {
    ".json": read_json,
    **dict.fromkeys([".jsonl", ".jsonlines", ".ndjson"], read_json_lines),
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt", ".token", ".lst", ".list"], read_delimited),
}


def read_annotation_file(path: str, options: ReaderOptions, sidecar_image: str = "") -> AnnotationFile:
    """Read `path`. A file of other data has a `warning` and no entries; a malformed file has `errors`."""
    annotation_file = AnnotationFile(path, has_captions=False, sidecar_image=sidecar_image)
    try:
        records = _read_records(annotation_file, options)
        cells = (cell for _, record in records for cell in record.values())
        annotation_file.has_nested_cells = any(isinstance(cell, dict | list) for cell in cells)
        if options.flatten or has_nested_request(records, options):
            records, options = flatten_records(path, records, replace(options, flatten=True))
        merge_split_flags(records)
        select_columns(annotation_file, records, options)
        if annotation_file.has_captions and not annotation_file.warning:
            reject_caption_variants(annotation_file, records)
        _normalize_splits(annotation_file, records)
        context_names = {
            column: name
            for column in annotation_file.columns["context"]
            for name in options.context_columns
            if is_same_column(column, name)
        }
        for line, record in records:
            _add_record(annotation_file, line, record, options, context_names)
    except NotCaptionsError as error:
        return _create_skipped_file(annotation_file, copy_without_traceback(error))
    except RecursionError:
        return _create_skipped_file(annotation_file, UserError(NESTING_ERROR, location=path))
    except UserError as error:
        return AnnotationFile(path, errors=[*annotation_file.errors, copy_without_traceback(error)])
    if annotation_file.generated_count and not annotation_file.entries:
        annotation_file.has_captions = False
    return annotation_file


def read_caption_file(path: str, options: ReaderOptions) -> AnnotationFile:
    """Read a file that the user specified as the caption file. Raise `UserError` if it has no captions."""
    annotation_file = read_annotation_file(path, options)
    if not annotation_file.captions:
        annotation_file = reread_flattened(annotation_file, options)
    if not annotation_file.has_captions:
        report_generated_captions([annotation_file])
        raise append_hint(annotation_file.get_skip_reason(), CREATE_TABLE_HINT)
    return annotation_file


def reread_flattened(file: AnnotationFile, options: ReaderOptions) -> AnnotationFile:
    """Read the nested fields of `file`, whose top-level fields have no captions. Return the better result."""
    if not file.has_nested_cells or file.generated_count or (file.sidecar_image and file.errors):
        return file
    flattened_file = read_annotation_file(file.path, replace(options, flatten=True), file.sidecar_image)
    is_informative = file.errors or file.has_split_assignments()
    return file if is_informative and not flattened_file.has_captions else flattened_file


def read_sidecar(path: str, image_names: list[str], options: ReaderOptions) -> AnnotationFile:
    """Read one caption per line, or one JSON record. `image_names` are the images that `path` matches."""
    image_name = image_names[0]
    if get_suffix(path) == ".json":
        sidecar = read_annotation_file(path, options, image_name)
        if sidecar.warning:  # one cell is too small a sample from which to infer the caption column
            sidecar.has_captions = False
    else:
        sidecar = _read_text_sidecar(path, image_name, options)
    if len(image_names) > 1:
        cause = f"the sidecar may describe {format_choices(image_names)}"
        sidecar.add_error(1, cause, f"Rename it to {image_name}{get_suffix(path)}.")
    return sidecar


def _read_text_sidecar(path: str, image_name: str, options: ReaderOptions) -> AnnotationFile:
    sidecar = AnnotationFile(path, sidecar_image=image_name)
    text = read_text(sidecar, options.encoding)
    image = Path(path).with_name(Path(image_name).name)
    hashes = origin.find_generated_hashes(text, image, options.generated_index)
    text, generated_count = origin.remove_generated_lines(text, hashes)
    sidecar.generated_count += generated_count
    sidecar.is_model_output |= bool(hashes)
    lines = text.split("\n")
    for line_number, line in enumerate(lines, 1):
        if line.strip():
            sidecar.add_entry(line_number, image_name, [line])
    if is_multiline_text(lines):
        sidecar.multiline_texts.add(normalize_path(image_name))
    if is_label_file(sidecar.captions):
        sidecar.warning = UserError("the file contains coordinates, not captions", location=path)
    return sidecar


def _create_skipped_file(annotation_file: AnnotationFile, reason: UserError) -> AnnotationFile:
    """Return an empty copy of `annotation_file` whose warning is its first error, or else `reason`."""
    return AnnotationFile(
        annotation_file.path,
        has_captions=False,
        warning=annotation_file.errors[0] if annotation_file.errors else reason,
        generated_count=annotation_file.generated_count,
        has_nested_cells=annotation_file.has_nested_cells,
    )


def _read_records(annotation_file: AnnotationFile, options: ReaderOptions) -> list[Record]:
    suffix = get_suffix(annotation_file.path)
    if suffix not in BINARY_READERS:
        text = read_text(annotation_file, options.encoding)
        return list(TEXT_READERS.get(suffix, read_delimited)(annotation_file, text, options))
    try:
        return list(BINARY_READERS[suffix](annotation_file, options))
    except UserError:
        raise
    except Exception as error:  # each library raises many exception types for a corrupt file
        detail = str(error).partition("\n")[0].rstrip(".:")
        cause = f"the file cannot be read ({detail})"
        raise UserError(cause, location=annotation_file.path, hint=CREATE_TABLE_HINT) from None


def read_text(annotation_file: AnnotationFile, encoding: str) -> str:
    """Return the file's text without the lines that a model generated.

    If decoding fails, record an error and return the text as Latin-1. That approximation only determines
    whether the error is in a caption file, or in an unrelated file that can be skipped.
    """
    path = Path(annotation_file.path)
    try:
        text = _decode_file(path, encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        line = 1
        if isinstance(error, UnicodeDecodeError):
            line += error.object.count(b"\n", 0, error.start)
        annotation_file.errors.append(EncodingError(encoding, annotation_file.format_location(line)))
        return re.sub("\0|^\xff\xfe|^\xfe\xff", "", _decode_file(path, "latin-1"))
    except (OSError, EOFError, zlib.error) as error:
        cause = f"the file cannot be read ({getattr(error, 'strerror', None) or error})"
        annotation_file.errors.append(UserError(cause, location=path))
        return ""
    if encoding != "utf-8" and _is_misdecoded_utf8(path, text):
        cause = f"the file is UTF-8, which {encoding} would decode incorrectly"
        annotation_file.errors.append(UserError(cause, location=path, hint="Save all files as UTF-8."))
    hashes = origin.read_generated_hashes(path)
    annotation_file.is_model_output = bool(hashes)
    text, annotation_file.generated_count = origin.remove_generated_lines(text, hashes)
    return text


def _decode_file(path: Path, encoding: str, errors: str = "strict") -> str:
    if path.suffix != ".gz":
        return path.read_text(encoding, errors)
    with gzip.open(path, "rt", encoding=encoding, errors=errors) as stream:
        text = stream.read(MAX_DECOMPRESSED_LENGTH + 1)
    if len(text) > MAX_DECOMPRESSED_LENGTH:
        raise OSError(f"it decompresses to more than {MAX_DECOMPRESSED_LENGTH:,} characters")
    return text


def _is_misdecoded_utf8(path: Path, text: str) -> bool:
    """Return whether `path` is valid non-ASCII UTF-8 that differs from the decoded `text`."""
    if text.isascii():
        return False
    utf8_text = _decode_file(path, "utf-8-sig", errors="replace")
    return utf8_text != text and not utf8_text.isascii() and "\ufffd" not in utf8_text


def _normalize_splits(annotation_file: AnnotationFile, records: list[Record]) -> None:
    """Replace each qualified value of the split column, such as `qual_dev`, with its split."""
    for column in annotation_file.columns["split"]:
        rows = [record for _, record in records if isinstance(record.get(column), str)]
        splits = infer_value_splits({record[column].strip() for record in rows} - {""})
        if splits and not any(map(is_negated, splits)):
            for record in rows:
                record[column] = splits.get(record[column].strip(), "")


def _add_record(
    annotation_file: AnnotationFile,
    line: int,
    record: dict[str, Any],
    options: ReaderOptions,
    context_names: dict[str, str],
) -> None:
    """Add `record`. `context_names` maps columns to their spelling in `options.context_columns`."""
    [image_column] = annotation_file.columns["image"]
    caption_columns = annotation_file.columns["caption"]
    split_columns = annotation_file.columns["split"]
    group_columns = annotation_file.columns["group"]
    try:
        names = extract_strings(record.get(image_column)) or [""]
        caption_cells = [record[column] for column in caption_columns if column in record]
        captions = [text for cell in caption_cells for text in extract_strings(cell)]
        split = "".join(extract_strings(record.get(split_columns[0]))) if split_columns else ""
        group = ", ".join(extract_strings(record.get(group_columns[0]))).strip() if group_columns else ""
    except TypeError:
        annotation_file.add_error(line, "a caption or image name must be a string or a list of strings")
        return
    if caption_columns and not split and not caption_cells:
        annotation_file.add_error(line, f"a record requires the keys {image_column} and {caption_columns[0]}")
    if caption_columns and not "".join([*names, *captions]).strip():  # such as a product variant's row
        return
    if is_rejected(record):
        annotation_file.rejected_count += len(captions)
        return

    hashes = origin.find_row_hashes(record)
    human_captions = origin.remove_generated_captions(captions, hashes)
    annotation_file.is_model_output |= bool(hashes)
    annotation_file.generated_count += len(captions) - len(human_captions)
    context_fields = [
        (name, value) for column, name in context_names.items() if (value := format_cell(record.get(column)))
    ]
    if captions and not (human_captions or split or group or context_fields):
        return

    if len(names) == 1:
        names = _expand_image_names(names[0], options)
    has_several_images = len(names) > 1 and not annotation_file.warning
    if has_several_images and any(count_texts(cell) > 1 for cell in caption_cells):
        cause = f"this record has {len(names)} images and several captions or answers, which is ambiguous"
        annotation_file.add_error(line, cause, "Write one record per image.")
        return
    for name in names:
        coco_id = record.get("cocoid", name if image_column == "image_id" else None)
        annotation_file.add_entry(line, name, human_captions, split, coco_id, group, context_fields)


def _expand_image_names(cell: str, options: ReaderOptions) -> list[str]:
    """Split `cell` into image names, unless the whole cell is the file name of an image."""
    names = split_image_names(cell)
    if len(names) > 1 and "/" not in cell and options.is_known_image(cell):
        return [cell]
    return names
