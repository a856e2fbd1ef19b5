"""Check that the text read from each source is captions, and remove caption indices from it.

A source is one table, or all the sidecars with one suffix. Each check requires a majority of the source, so
an occasional caption such as `007` is accepted.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from guidecap.base.errors import Text, UserError
from guidecap.datasets.names import get_suffix
from guidecap.datasets.parameter_names import CAPTION_COLUMN, DATASET_CAPTIONS
from guidecap.datasets.readers.annotations import AnnotationFile, ImageEntry
from guidecap.datasets.readers.content import classify_non_caption, has_mixed_scripts, has_tags_and_sentences
from guidecap.datasets.readers.errors import CREATE_TABLE_HINT

MIN_EVIDENCE_COUNT = 3
MIN_ROW_INDEX_COUNT = 10

_INDEXED_CAPTION = re.compile(r"[#\[(]?(\d{1,9})(?:[.):\],;|]| [-:|])? (.+)")
_LINE_KEY = re.compile(r"[^\W\d][\w -]{0,20}:")


def validate_captions(annotation_files: Iterable[AnnotationFile], caption_column: str | None) -> None:
    """Raise `UserError` unless `annotation_files` contain captions. `caption_column` may contain any text."""
    entries_by_source: dict[str, list[ImageEntry]] = defaultdict(list)
    for file in annotation_files:
        if file.has_captions:
            source = get_suffix(file.path) if file.sidecar_image else file.path
            entries_by_source[source] += (entry for entry in file.entries.values() if entry.captions)
    for entries in filter(None, entries_by_source.values()):
        columns = entries[0].source.columns.get("caption", [])
        if not (caption_column and columns):
            _reject_non_captions(entries, columns)
        if all(column.startswith("column_") for column in columns):
            _remove_indices(entries)
        _reject_multiline_texts(entries)
        _reject_mixed_captions(entries)
        if entries[0].source.sidecar_image:
            _reject_key_value_lines(entries)


def _reject_non_captions(entries: list[ImageEntry], columns: list[str]) -> None:
    matches = [(entry, text) for entry in entries for text in entry.captions if classify_non_caption(text)]
    is_majority = 2 * len(matches) > sum(len(entry.captions) for entry in entries)
    if not (is_majority and len(matches) >= MIN_EVIDENCE_COUNT):
        matches = [
            (entry, text) for entry, text in matches if entry.source.sidecar_image and entry.source.warning
        ]
    if not matches:
        return
    entry, text = matches[0]
    hint: Text = f"Remove such files. {CREATE_TABLE_HINT}"
    if columns:
        hint = t"Set {CAPTION_COLUMN} to the caption column, or to {columns[0]} to accept this text."
    cause = f'"{text[:60]}" is {classify_non_caption(text)}, not a caption ({len(matches):,} in total)'
    raise UserError(cause, location=entry.location, hint=hint)


def _remove_indices(entries: list[ImageEntry]) -> None:
    """Remove a leading number from each caption if it counts the captions of every image from 0 or 1."""
    matches_by_entry = []
    for entry in entries:
        matches = [match for text in entry.captions if (match := _INDEXED_CAPTION.fullmatch(text))]
        if len(matches) < len(entry.captions):
            return
        matches_by_entry.append(matches)
    indices_by_entry = [sorted(int(match[1]) for match in matches) for matches in matches_by_entry]
    all_indices = sorted(index for indices in indices_by_entry for index in indices)
    start = all_indices[0]
    has_several_captions = len(all_indices) > len(entries)
    is_per_image = start <= 1 and all(_is_consecutive(indices, start) for indices in indices_by_entry)
    if is_per_image and (start == 0 or has_several_captions):
        for entry, matches in zip(entries, matches_by_entry, strict=True):
            entry.captions = [match[2] for match in matches]
        return
    if entries[0].source.sidecar_image and not has_several_captions:
        return  # a sidecar with one line has nothing to index
    is_per_row = _is_consecutive(all_indices, start)
    has_gaps = has_several_captions and all(
        indices[0] == start and len(set(indices)) == len(indices) for indices in indices_by_entry
    )
    if len(all_indices) >= MIN_ROW_INDEX_COUNT and (is_per_image or is_per_row or has_gaps):
        raise UserError(
            f'every caption starts with a number, as in "{entries[0].captions[0][:60]}", '
            "which may be an index or part of the caption",
            location=entries[0].location,
            hint=CREATE_TABLE_HINT,
        )


def _is_consecutive(indices: list[int], start: int) -> bool:
    return indices == list(range(start, start + len(indices)))


def _reject_multiline_texts(entries: list[ImageEntry]) -> None:
    multiline_entries = [entry for entry in entries if len(entry.captions) > 1]
    matches = [entry for entry in multiline_entries if entry.name in entry.source.multiline_texts]
    if 2 * len(matches) > len(multiline_entries):
        raise UserError(
            "the lines of this text seem to be parts of one caption, but each line is read as a caption",
            location=matches[0].location,
            hint="Write each caption on one line, with no blank lines, "
            "or use a CSV with the header image,caption.",
        )


def _reject_mixed_captions(entries: list[ImageEntry]) -> None:
    checks = {"more than one language": has_mixed_scripts, "both tags and sentences": has_tags_and_sentences}
    for description, is_mixed in checks.items():
        matches = [entry for entry in entries if is_mixed(entry.captions)]
        if len(matches) >= MIN_EVIDENCE_COUNT and 2 * len(matches) > len(entries):
            raise UserError(
                f"the captions of {len(matches):,} images, including this one, have {description}",
                location=matches[0].location,
                hint=t"Keep one kind in each file, and select the file with {DATASET_CAPTIONS}.",
            )


def _reject_key_value_lines(entries: list[ImageEntry]) -> None:
    """Reject sidecars of several lines, most of which have a line with the same key, such as `Steps: 20`."""
    entries_by_key = defaultdict(list)
    for entry in entries:
        if len(entry.captions) > 1:
            for key in dict.fromkeys(match[0] for text in entry.captions if (match := _LINE_KEY.match(text))):
                entries_by_key[key].append(entry)
    for key, matches in entries_by_key.items():
        if len(matches) >= MIN_EVIDENCE_COUNT and 2 * len(matches) > len(entries):
            raise UserError(
                f'{len(matches):,} sidecars have a line that starts with "{key}", so their lines are fields',
                location=matches[0].location,
                hint="Keep only captions in them, one per line.",
            )
