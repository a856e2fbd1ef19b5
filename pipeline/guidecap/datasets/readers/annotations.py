"""The contents of one annotation file. All formats produce an `AnnotationFile`, which normalizes them."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from guidecap.base.errors import Text, UserError
from guidecap.datasets.names import (
    find_file_split,
    get_stem,
    get_suffix,
    is_image,
    is_possible_stem,
    normalize_path,
    parse_split_name,
    remove_caption_tags,
)
from guidecap.datasets.readers.cells import remove_escapes
from guidecap.datasets.readers.content import is_camera_default, is_spreadsheet_error
from guidecap.text.tokens import tokenize_terms

MAX_CAPTION_WORDS = 1_000
LOCATION_UNITS = {".json": "record", ".tar": "sample", ".xlsx": "row", ".parquet": "row", ".arrow": "row"}

_INTEGER = re.compile(r"(0|[1-9][0-9]{0,17})(?:\.0)?")
_SURROGATE = re.compile("[\ud800-\udfff]")

type Record = tuple[int, dict[str, Any]]  # what readers yield: a line or row number, and cells by column name
type ContextField = tuple[str, str]  # one of dataset.context_columns, and a nonblank value


@dataclass(frozen=True)
class ReaderOptions:
    encoding: str = "utf-8"
    caption_column: str | None = None
    image_column: str | None = None
    split_column: str | None = None
    is_known_image: Callable[[str], bool] = is_possible_stem  # whether a cell names an image of the dataset
    extraction_directory: Path | None = None  # for embedded images; None does not write them
    on_extracted: Callable[[str], object] = str  # called with the path of each extracted image
    group_column: str | None = None
    context_columns: Sequence[str] = ()
    context_only: bool = False  # whether to ignore the columns that may have captions or splits
    generated_index: dict[str, set[str]] = field(default_factory=dict)  # image SHA-256s by text hash
    flatten: bool = False  # whether nested fields become columns


@dataclass(slots=True)
class ImageEntry:
    """One image in an annotation file."""

    name: str  # as written in `source`, normalized
    source: AnnotationFile
    line: int
    split: str | None
    coco_id: int | None
    captions: list[str] = field(default_factory=list)
    image_path: str = ""  # set once `name` is resolved
    groups: tuple[str, ...] = ()  # its distinct values of dataset.group_column; more than one is an error
    context_fields: tuple[ContextField, ...] = ()  # distinct

    @property
    def location(self) -> str:
        return self.source.format_location(self.line)


@dataclass(slots=True)
class AnnotationFile:
    path: str
    has_captions: bool = True  # False for a split list
    sidecar_image: str = ""  # the image's name, if this file is a sidecar
    warning: UserError | None = None  # why its text may not be captions, or why the file is unusable
    columns: dict[str, list[str]] = field(
        default_factory=dict
    )  # by role: image, caption, split, group, context
    column_count: int = 0
    has_nested_cells: bool = False
    blank_count: int = 0
    rejected_count: int = 0
    generated_count: int = 0  # unedited model output, which is excluded
    is_model_output: bool = False  # if so, its remaining captions are human edits
    errors: list[UserError] = field(default_factory=list)
    entries: dict[tuple[str, str | None], ImageEntry] = field(default_factory=dict)  # by name and split
    column_names: list[str] = field(default_factory=list)
    inferred_split: str | None = None  # from comparing its file name with those of other files
    multiline_texts: set[str] = field(default_factory=set)  # entries whose lines seem to be one caption
    embedded_keys: dict[str, str] = field(default_factory=dict)  # hash and stored name, by entry name

    @property
    def file_split(self) -> str | None:
        return find_file_split(self.path) or self.inferred_split

    @property
    def captions(self) -> list[str]:
        return [caption for entry in self.entries.values() for caption in entry.captions]

    def format_location(self, line: int) -> str:
        if is_image(self.path) or get_suffix(self.path) == ".xmp":
            return self.path
        return f"{self.path}, {LOCATION_UNITS.get(get_suffix(self.path), 'line')} {line}"

    def get_skip_reason(self) -> UserError:
        """Return why no captions are read from this file."""
        if self.errors:
            return self.errors[0]
        return self.warning or UserError("no captions can be read from the file", location=self.path)

    def has_split_assignments(self) -> bool:
        """Return whether the file assigns splits: `train.csv` always does, `test_predictions.csv` not."""
        has_split_name = parse_split_name(get_stem(self.path)) or (self.file_split and self.column_count == 1)
        return bool(self.entries and (self.columns.get("split") or (has_split_name and self.columns)))

    def is_used(self) -> bool:
        return self.has_captions or self.has_split_assignments() or self.has_metadata_columns()

    def has_metadata_columns(self) -> bool:
        return bool(self.columns.get("group") or self.columns.get("context"))

    def add_error(self, line: int, cause: str, hint: Text | None = None) -> None:
        self.errors.append(UserError(cause, location=self.format_location(line), hint=hint))

    def add_entry(
        self,
        line: int,
        name: str,
        captions: list[str],
        split: str = "",
        coco_id: Any = None,
        group: str = "",
        context_fields: Sequence[ContextField] = (),
    ) -> None:
        """Add `captions` to the entry of `name` and `split`, or record an error if a value is invalid."""
        if not name.strip():
            self.add_error(line, "the image name is empty", "Name an image in every row.")
            return
        parsed_split = parse_split_name(split)
        if split.strip() and not parsed_split:
            self.add_error(line, f'the split "{split.strip()}" is unknown', "Use train, val or test.")
            return
        name = normalize_path(remove_caption_tags(name))
        if (name, parsed_split) not in self.entries:
            self.entries[name, parsed_split] = ImageEntry(name, self, line, parsed_split, _parse_id(coco_id))
        entry = self.entries[name, parsed_split]
        if group and group not in entry.groups:
            entry.groups += (group,)
        if context_fields:
            entry.context_fields = tuple(dict.fromkeys([*entry.context_fields, *context_fields]))
        for caption in captions:
            self._add_caption(line, entry, caption)

    def _add_caption(self, line: int, entry: ImageEntry, caption: str) -> None:
        caption = remove_escapes(caption)
        word_count = len(tokenize_terms(caption))
        if is_spreadsheet_error(caption.strip()):
            cause = f'"{caption.strip()[:60]}" is a spreadsheet error or formula'
            self.add_error(line, cause, "Correct or clear the cell.")
        elif word_count > MAX_CAPTION_WORDS:
            cause = f"a caption has {word_count:,} words, and the limit is {MAX_CAPTION_WORDS:,}"
            self.add_error(line, cause, "Shorten it.")
        elif not caption.isascii() and _SURROGATE.search(caption):
            self.add_error(line, "a caption contains an unpaired surrogate, such as \\ud83d", "Remove it.")
        elif word_count and not is_camera_default(caption.strip()):
            entry.captions.append(" ".join(unicodedata.normalize("NFC", caption).split()))
        else:
            self.blank_count += 1


def _parse_id(coco_id: Any) -> int | None:
    match = _INTEGER.fullmatch(str(coco_id))
    return int(match[1]) if match else None
