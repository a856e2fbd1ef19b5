"""Validate and summarize the set of annotation files that were read."""

from collections import defaultdict
from collections.abc import Callable

from guidecap.base.errors import UserError, format_choices
from guidecap.datasets.parameter_names import CONTEXT_COLUMNS, GROUP_COLUMN, IMAGE_COLUMN, SPLIT_COLUMN
from guidecap.datasets.readers.annotations import AnnotationFile, ReaderOptions
from guidecap.datasets.readers.columns import is_any_column, is_same_column
from guidecap.datasets.readers.errors import NoCaptionsError

MAX_LISTED_PATHS = 3


def report_generated_captions(
    annotation_files: list[AnnotationFile],
    log: Callable[[str], object] = str,
    allow_uncaptioned: bool = False,
) -> int:
    """Log and return the count of unedited generated captions.

    Without `allow_uncaptioned`, raise `UserError` if there are no others.
    """
    generated_count = sum(file.generated_count for file in annotation_files)
    if not generated_count:
        return 0
    path = next(file.path for file in annotation_files if file.generated_count)
    summary = f"{generated_count:,} unedited model-generated captions, such as those in {path}"
    has_other_content = any(file.errors or (file.has_captions and file.captions) for file in annotation_files)
    if not (has_other_content or allow_uncaptioned):
        raise NoCaptionsError(
            [UserError(f"The dataset has nothing but {summary}")],
            hint="Edit them, add human-written captions, or rename a backup (dog.txt.1.bak to dog.txt).",
        )
    log(f"Excluded {summary}.")
    return generated_count


def validate_requested_columns(annotation_files: list[AnnotationFile], options: ReaderOptions) -> None:
    """Raise `UserError` if no file has a column that `options` requests."""
    requests = [("image", IMAGE_COLUMN, options.image_column), ("split", SPLIT_COLUMN, options.split_column)]
    for role, parameter, requested_column in requests:
        columns = (column for file in annotation_files for column in file.columns.get(role, []))
        if requested_column and not any(is_same_column(column, requested_column) for column in columns):
            cause = f"No caption file has the column `{requested_column}`"
            raise UserError(cause, hint=t"Correct {parameter}.")
    column_names = dict.fromkeys(name for file in annotation_files for name in file.column_names)
    metadata_requests = [(GROUP_COLUMN, options.group_column)]
    metadata_requests += ((CONTEXT_COLUMNS, column) for column in options.context_columns)
    for parameter, requested_column in metadata_requests:
        if requested_column and not is_any_column(requested_column, column_names):
            hint = t"Add a CSV with an image column and that column, or unset {parameter}."
            if column_names:
                hint = t"Set {parameter} to {format_choices(column_names)}."
            raise UserError(f"No caption file has the column `{requested_column}`", hint=hint)


def format_read_summary(annotation_files: list[AnnotationFile]) -> str:
    """Return one line that lists the files and columns that were read."""
    paths_by_layout = defaultdict(list)
    for file in annotation_files:
        columns = [f"{role}: {' + '.join(names)}" for role, names in file.columns.items() if names]
        paths_by_layout[", ".join(columns) or "one caption per line"].append(file.path)
    summaries = [f"{_format_paths(paths)} ({layout})" for layout, paths in paths_by_layout.items()]
    return f"Read {'; '.join(summaries)}."


def _format_paths(paths: list[str]) -> str:
    omitted_count = len(paths) - MAX_LISTED_PATHS
    if omitted_count > 1:
        paths = [*paths[:MAX_LISTED_PATHS], f"{omitted_count:,} more"]
    return ", ".join(paths)
