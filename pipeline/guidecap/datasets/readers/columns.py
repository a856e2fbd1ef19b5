"""Select the columns of a file's records that contain the image, its captions, split, group and context."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from guidecap.base.errors import UserError, format_choices
from guidecap.datasets.names import SPLIT_ALIASES, get_stem, is_image_cell, parse_split_name
from guidecap.datasets.parameter_names import CAPTION_COLUMN, CONTEXT_COLUMNS, IMAGE_COLUMN, SPLIT_COLUMN
from guidecap.datasets.readers.annotations import AnnotationFile, ReaderOptions, Record
from guidecap.datasets.readers.cells import extract_strings, is_true
from guidecap.datasets.readers.errors import NotCaptionsError
from guidecap.datasets.split_names import infer_value_splits
from guidecap.text.tokens import tokenize_terms

MAX_COLUMNS = 1_000
SAMPLE_SIZE = 200  # cells of each column, evenly spaced

# Normalized column names, in order of priority.
IMAGE_COLUMN_NAMES = [
    *["filename", "imagepath", "imagefile", "imagefilename", "imagename", "image", "images", "filepath"],
    *["path", "file", "img", "photo", "picture", "imageid", "imgid", "photoid"],
]
# Image columns only if their cells name images.
GENERIC_COLUMN_NAMES = ["key", "name", "id", "column1", "imagesrc", "imageurl", "productimageurl"]

_CAPTION_KEYWORDS = "caption|text|sentence|description|comment|raw|alt|report|conversation|message"
_CAPTION_COLUMN_NAME = re.compile(rf"(?:image)?({_CAPTION_KEYWORDS})s?(?:text|str|raw)?")
_IMAGE_CAPTION_COLUMN_NAME = re.compile("image(?:alt|description)")
_UNIQUE_ID = re.compile("[1-9a-f][0-9a-f]{7}")  # too long for a counter that restarts in each directory
_SPLIT_COLUMN_NAME = re.compile("split|set$|partition|fold$|phase")
_NON_CAPTION_COLUMN_NAME = re.compile(
    "(note|remark|feedback|question|instruction|author|credit|source|licen[cs]e|keyword)s?$"
)
_ORDINAL = re.compile(r"\d+(?:st|nd|rd|th)?|first|second|third|fourth|fifth|(?:an)?other|additional")

type ColumnSamples = dict[str, list[str]]  # by column name


def normalize_column_name(column: str) -> str:
    """Return `column` without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", column).casefold()


def is_same_column(column: str, requested_column: str | None) -> bool:
    if not requested_column:
        return False
    return normalize_column_name(column) == normalize_column_name(requested_column)


def is_any_column(column: str, requested_columns: Iterable[str | None]) -> bool:
    return any(is_same_column(column, requested_column) for requested_column in requested_columns)


def is_caption_column_name(cell: str) -> bool:
    return bool(_CAPTION_COLUMN_NAME.fullmatch(_get_base_name(cell)))


def is_non_caption_column_name(column: str) -> bool:
    return bool(_NON_CAPTION_COLUMN_NAME.search(normalize_column_name(column)))


def is_known_column_name(cell: str) -> bool:
    known_names = (*IMAGE_COLUMN_NAMES, *GENERIC_COLUMN_NAMES, "split")
    return normalize_column_name(cell) in known_names or is_caption_column_name(cell)


def index_by_position(cells: Iterable[Any]) -> dict[str, Any]:
    """Return the cells of a row that has no header, keyed by `column_1`, `column_2` and so on."""
    return {f"column_{position}": cell for position, cell in enumerate(cells, 1)}


def merge_split_flags(records: list[Record]) -> None:
    """Add a split column derived from boolean columns: `is_test`, or `train`, `val` and `test`."""
    first_record = records[0][1] if records else {}
    flag_splits = {}
    for column, cell in first_record.items():
        if str(cell).lower() not in ("true", "false", "1", "0", ""):
            continue
        if split := SPLIT_ALIASES.get(normalize_column_name(column).removeprefix("is")):
            flag_splits[column] = split
    # A single `train` column may be a class label, and `is_valid` a quality flag.
    has_explicit_flag = any(
        normalize_column_name(column) in ("istrain", "isval", "istest") for column in flag_splits
    )
    if len(flag_splits) <= 1 and not has_explicit_flag:
        return
    default_split = "test" if list(flag_splits.values()) == ["train"] else ""
    merged_column = " / ".join(flag_splits)
    for _, record in records:
        splits = (split for column, split in flag_splits.items() if is_true(record.get(column)))
        record[merged_column] = next(splits, default_split)


def select_columns(annotation_file: AnnotationFile, records: list[Record], options: ReaderOptions) -> None:
    """Set `annotation_file.columns` from the column names and a sample of the cells of `records`."""
    path = annotation_file.path
    nonempty_cells: dict[str, list[Any]] = defaultdict(list)
    for _, record in records:
        for column, cell in record.items():
            nonempty_cells[column] += () if cell in ("", None) else (cell,)
    if not 0 < len(nonempty_cells) <= MAX_COLUMNS:
        raise NotCaptionsError("the file is empty, or contains no captions of these images", location=path)
    samples = {column: _sample_cells(cells) for column, cells in nonempty_cells.items()}
    embedded_samples = {
        column: samples[column]
        for column, cells in nonempty_cells.items()
        if cells and isinstance(cells[0], Path)
    }

    image_columns = _match_requested_columns(samples, options.image_column)
    image_columns = image_columns or _infer_image_columns(path, embedded_samples or samples, options)
    annotation_file.column_names = list(samples)
    group_columns = [column for column in samples if is_same_column(column, options.group_column)][:1]
    context_columns = [column for column in samples if is_any_column(column, options.context_columns)]
    del samples[image_columns[0]]
    if options.context_only:
        samples = {}

    split_columns = _match_requested_columns(samples, options.split_column)
    split_columns = split_columns or _infer_split_columns(path, samples)
    caption_samples = {column: cells for column, cells in samples.items() if column not in split_columns}
    if group_columns and not is_caption_column_name(group_columns[0]):
        is_requested_caption = _match_requested_columns(samples, options.caption_column) == group_columns
        if not is_requested_caption:
            caption_samples.pop(group_columns[0], None)
    for column in context_columns:
        _reject_caption_as_context(path, column, samples, options.caption_column)
        caption_samples.pop(column, None)
    caption_columns = _select_caption_columns(annotation_file, caption_samples, options.caption_column)
    if not caption_columns and (named_columns := list(filter(is_caption_column_name, context_columns))):
        annotation_file.warning = UserError(
            t"`{named_columns[0]}` is in {CONTEXT_COLUMNS}, so it is not read as the caption column",
            location=path,
        )

    annotation_file.columns = {
        "image": image_columns[:1],
        "caption": caption_columns,
        "split": split_columns[:1],
        "group": group_columns,
        "context": context_columns,
    }
    annotation_file.has_captions = bool(caption_columns)
    annotation_file.column_count = len(nonempty_cells)


def _reject_caption_as_context(
    path: str, context_column: str, samples: ColumnSamples, caption_column: str | None
) -> None:
    is_default_caption = not caption_column and _get_base_name(context_column) == "caption"
    if is_default_caption or context_column in _match_requested_columns(samples, caption_column):
        raise UserError(
            t"{CONTEXT_COLUMNS} includes the caption column `{context_column}`, "
            t"so the prompt would contain the expected output",
            location=path,
            hint=t"Remove it, or set {CAPTION_COLUMN} to another column.",
        )


def _sample_cells(cells: list[Any]) -> list[str]:
    stride = len(cells) // SAMPLE_SIZE + 1
    with suppress(TypeError):
        return [text for cell in cells[::stride] for text in extract_strings(cell) if text.strip()]
    return []


def _is_majority(predicate: Callable[[str], object], cells: list[str]) -> bool:
    """Return whether `predicate` is true of at least half of `cells`, and of at least one."""
    return 2 * sum(map(bool, map(predicate, cells))) >= max(len(cells), 1)


def _get_base_name(column: str) -> str:
    """Return the name that numbered columns share: `caption` for `Captions 2` and `second caption`."""
    name = normalize_column_name(column)
    if not column.startswith("column_"):
        name = _ORDINAL.sub("", name)
    match = _CAPTION_COLUMN_NAME.fullmatch(name)
    return match[1] if match else name


def _match_requested_columns(columns: ColumnSamples, requested_column: str | None) -> list[str]:
    """Return the columns named `requested_column`, or else those that add an ordinal to that name."""
    if not requested_column:
        return []
    if exact_matches := [column for column in columns if is_same_column(column, requested_column)]:
        return exact_matches
    name = normalize_column_name(requested_column)
    return [column for column in columns if _ORDINAL.sub("", normalize_column_name(column)) == name]


def _is_local_image(cell: str) -> bool:
    return is_image_cell(cell) and "://" not in cell


def _infer_image_columns(path: str, samples: ColumnSamples, options: ReaderOptions) -> list[str]:
    """Return the image columns by priority: file names before ids, and known column names before others."""
    ranked_columns = [
        column
        for name in IMAGE_COLUMN_NAMES + GENERIC_COLUMN_NAMES
        for column in samples
        if normalize_column_name(column) == name
    ]
    file_name_columns = [column for column in samples if _is_majority(_is_local_image, samples[column])]
    id_columns = [column for column in samples if _is_majority(options.is_known_image, samples[column])]
    named_columns = [name for name in ranked_columns if normalize_column_name(name) in IMAGE_COLUMN_NAMES]
    named_id_columns = [column for column in id_columns if column in named_columns]
    candidates = file_name_columns or named_id_columns or named_columns or id_columns
    if ranked_candidates := [column for column in ranked_columns if column in candidates]:
        names = samples[ranked_candidates[0]]
        if not any(map(options.is_known_image, names)):  # their directory was renamed
            stems = list(map(get_stem, names))
            stem_columns = [column for column in named_id_columns if samples[column] == stems]
            if stem_columns and _is_majority(_UNIQUE_ID.search, stems):
                return stem_columns
        return ranked_candidates
    # A nested record may name its image twice, with and without the directory.
    is_repeated = options.flatten and len({tuple(map(get_stem, samples[name])) for name in candidates}) == 1
    if len(candidates) == 1 or is_repeated:
        return sorted(candidates, key=lambda name: (name not in id_columns, -len("".join(samples[name]))))
    raise NotCaptionsError(
        "the image column cannot be inferred",
        location=path,
        hint=t"Set {IMAGE_COLUMN} to {format_choices(candidates or samples)}.",
    )


def _is_split_column(column: str, cells: list[str]) -> bool:
    """Return whether `cells` are splits, under any column name.

    Class labels may include `train`, but then they are not all splits, and not two different splits.
    """
    if infer_value_splits(set(cells)):
        return True
    splits = set(map(parse_split_name, cells))
    has_split_values = None not in splits or (len(splits) > 2 and _is_majority(parse_split_name, cells))
    has_split_name = bool(_SPLIT_COLUMN_NAME.search(normalize_column_name(column)))
    return any(splits) and (has_split_values or has_split_name)


def _infer_split_columns(path: str, samples: ColumnSamples) -> list[str]:
    candidates = [column for column in samples if normalize_column_name(column) == "split"]
    candidates = candidates or [column for column in samples if _is_split_column(column, samples[column])]
    distinct_assignments = {tuple(map(parse_split_name, samples[column])) for column in candidates}
    if len(distinct_assignments) > 1:
        raise UserError(
            "several columns contain splits",
            location=path,
            hint=t"Set {SPLIT_COLUMN} to {format_choices(candidates)}.",
        )
    return candidates


def _select_caption_columns(
    annotation_file: AnnotationFile, samples: ColumnSamples, requested_column: str | None
) -> list[str]:
    """Return the caption columns, and set `annotation_file.warning` if they may contain other text."""
    path = annotation_file.path
    word_counts = {column: fmean(map(_count_words, cells)) for column, cells in samples.items() if cells}
    if requested_column:
        named_columns = _match_requested_columns(samples, requested_column)
        columns = named_columns
    else:
        named_columns = list(filter(is_caption_column_name, samples))
        columns = _infer_caption_columns(path, samples, named_columns, word_counts)
    has_sentences = columns and columns[0].startswith("column_") and word_counts.get(columns[0], 0) >= 4
    has_caption_file_name = columns and "caption" in Path(path).name.lower()
    if not (named_columns or has_sentences or has_caption_file_name):
        annotation_file.warning = UserError(
            f"no column is named `{requested_column or 'caption'}`",
            location=path,
            hint=t"Set {CAPTION_COLUMN} to {format_choices(samples or ['the name of the caption column'])}.",
        )
    return columns


def _infer_caption_columns(
    path: str, samples: ColumnSamples, named_columns: list[str], word_counts: dict[str, float]
) -> list[str]:
    """Return the columns that have a caption's name or contain prose, which must share one base name.

    `word_counts` has the mean word count of each nonempty column. The base name `caption` has priority.
    """
    base_names = set(map(_get_base_name, named_columns))
    # A `comment` is often not the caption, so a column of shorter texts competes with it.
    default_min_words = 1.5 if "comment" in base_names else 3

    def is_prose_column(column: str) -> bool:
        name = normalize_column_name(column)
        is_varied = len(set(samples[column])) >= min(5, len(samples[column]) / 2)
        min_words = 1.5 if "caption" in name else default_min_words
        return is_varied and word_counts[column] >= min_words and not is_non_caption_column_name(name)

    prose_columns = list(filter(is_prose_column, word_counts))
    columns = [column for column in samples if column in named_columns + prose_columns]
    if not columns and len(samples) <= 2:
        columns = [name for name, count in word_counts.items() if name.startswith("column_") and count >= 0.5]
    if "caption" in base_names:
        columns = [name for name in columns if re.search("caption|^column", normalize_column_name(name))]
    elif image_captions := [
        column
        for column in named_columns
        if column in word_counts and _IMAGE_CAPTION_COLUMN_NAME.match(normalize_column_name(column))
    ]:  # the other texts describe a product or a page
        is_single_source = len(set(map(_get_base_name, columns))) == 1
        columns = columns if is_single_source else image_captions
    if len(set(map(_get_base_name, columns))) > 1:
        error_type = UserError if named_columns else NotCaptionsError
        raise error_type(
            "several columns may contain captions",
            location=path,
            hint=t"Set {CAPTION_COLUMN} to {format_choices(columns)}.",
        )
    return columns


def _count_words(cell: str) -> int:
    """Count the words of prose in `cell`. A path, a date or a URL has many terms, but at most one word."""
    if "://" in cell:
        return 0
    word_count = sum(not term[0].isdigit() for term in tokenize_terms(cell))
    is_text = (" " in cell.strip() or not cell.isascii()) and not is_image_cell(cell)
    return word_count if is_text else min(word_count, 1)
