"""Collect each image's values of `dataset.context_columns` from the annotation files, and validate them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from guidecap.base.errors import UserError
from guidecap.datasets.context import MAX_CONTEXT_LENGTH, format_context
from guidecap.datasets.parameter_names import CONTEXT_COLUMNS
from guidecap.datasets.readers.annotations import ImageEntry
from guidecap.datasets.readers.errors import raise_if_errors
from guidecap.text.tokens import tokenize_terms


def collect_contexts(entries: Sequence[ImageEntry], columns: Sequence[str]) -> dict[str, dict[str, str]]:
    """Return the values of `columns` for each image that has one, by image path. A blank value is ""."""
    fields_by_path: dict[str, dict[str, str]] = defaultdict(lambda: dict.fromkeys(columns, ""))
    locations = {}
    errors = []
    for entry in entries:
        for column, value in entry.context_fields:
            fields = fields_by_path[entry.image_path]
            if fields[column] not in ("", value):
                cause = f'"{entry.name}" has two values of {column}, "{fields[column]}" and "{value}"'
                hint = t"Give each image one value, or remove {column} from {CONTEXT_COLUMNS}."
                errors.append(UserError(cause, location=entry.location, hint=hint))
            fields[column] = value
            locations[entry.image_path] = entry.location
    contexts = {path: format_context(fields) for path, fields in fields_by_path.items()}
    errors += (
        UserError(
            f"the context has {len(context):,} characters, and the limit is {MAX_CONTEXT_LENGTH}",
            location=locations[path],
            hint=t"Shorten its cells, or remove a column from {CONTEXT_COLUMNS}.",
        )
        for path, context in contexts.items()
        if len(context) > MAX_CONTEXT_LENGTH
    )
    raise_if_errors(errors)
    for column in columns:
        _reject_caption_copies(entries, column, fields_by_path)
    return dict(fields_by_path)


def _reject_caption_copies(
    entries: Iterable[ImageEntry], column: str, fields_by_path: Mapping[str, Mapping[str, str]]
) -> None:
    """Raise `UserError` if `column` repeats a caption for most of the captioned images that have a value."""
    is_copy = [
        tokenize_terms(value) in map(tokenize_terms, entry.captions)
        for entry in entries
        if entry.captions and (value := fields_by_path.get(entry.image_path, {}).get(column))
    ]
    if 2 * sum(is_copy) > len(is_copy):
        raise UserError(
            f"The context column `{column}` repeats the captions of {sum(is_copy):,} images, so the prompt "
            "would contain the expected output",
            hint=t"Remove it from {CONTEXT_COLUMNS}.",
        )
