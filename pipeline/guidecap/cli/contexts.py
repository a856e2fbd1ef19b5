"""The context of each image of `guidecap caption`, from --context and --context-table."""

from pathlib import Path
from typing import TYPE_CHECKING

from guidecap.base.errors import UserError, exit_on_error, format_choices

if TYPE_CHECKING:
    from guidecap.api.captioner import Captioner
    from guidecap.captioner.context import Context

PARAMETER_NAMES = {"dataset.context_columns": "the captioner's context columns"}


def resolve_contexts(
    captioner: Captioner, files: list[str], assignments: list[str] | None, table: Path | None
) -> list[Context]:
    """Return a context for each of `files`. `assignments` fill the cells that `table` leaves empty."""
    from guidecap.captioner.context import encode_context, parse_context_assignments

    shared_context = parse_context_assignments(assignments)
    if shared_context or not table:
        encode_context(captioner.model, shared_context)  # validates it once, not for each image
    if not table:
        return [shared_context or {}] * len(files)
    if not captioner.context_columns:
        raise UserError(
            "--context-table is set, but this captioner was trained without context", hint="Omit it."
        )
    unset_columns = [column for column in captioner.context_columns if column not in (shared_context or {})]
    with exit_on_error(PARAMETER_NAMES):
        contexts_by_file = _read_context_table(table, files, captioner.context_columns, unset_columns)
    if not shared_context and (missing_files := [file for file in files if file not in contexts_by_file]):
        raise UserError(
            f"{len(missing_files):,} of {len(files):,} images have no row, such as {missing_files[0]}",
            location=table,
            hint=f"Add their rows, or give a default: --context {captioner.context_columns[0]}=",
        )
    return [(shared_context or {}) | contexts_by_file.get(file, {}) for file in files]


def _read_context_table(
    table: Path, files: list[str], columns: list[str], required_columns: list[str]
) -> dict[str, dict[str, str]]:
    """Return the nonblank cells of each of `files` that has a row. Rows of other images are ignored."""
    from guidecap.datasets.context_fields import collect_contexts
    from guidecap.datasets.image_resolver import ImageResolver, MissingImageError
    from guidecap.datasets.readers.annotations import ReaderOptions
    from guidecap.datasets.readers.columns import is_any_column
    from guidecap.datasets.readers.errors import append_hint, raise_if_errors
    from guidecap.datasets.readers.formats import read_annotation_file

    files_by_path = {Path(file).absolute().as_posix(): file for file in files}
    resolver = ImageResolver("", list(files_by_path))
    options = ReaderOptions(
        is_known_image=resolver.is_known_image, context_columns=columns, context_only=True
    )
    annotation_file = read_annotation_file(table.as_posix(), options)
    raise_if_errors(annotation_file.errors)
    if not annotation_file.columns:
        hint = f"--context-table needs the columns {', '.join(['image', *required_columns])}."
        raise append_hint(annotation_file.get_skip_reason(), hint)
    table_columns = annotation_file.columns["context"]
    if missing_columns := [name for name in required_columns if not is_any_column(name, table_columns)]:
        raise UserError(
            f"the table has no column {format_choices(missing_columns)}",
            location=table,
            hint=f"Add it, or give a default, which may be empty: --context {missing_columns[0]}=",
        )
    entries = []
    errors = []
    for entry, resolution in resolver.resolve_entries(annotation_file):
        if isinstance(resolution, str):
            entry.image_path = resolution
            entries.append(entry)
        elif not isinstance(resolution, MissingImageError):
            errors.append(resolution)
    raise_if_errors(errors)
    contexts = collect_contexts(entries, columns)
    return {
        files_by_path[entry.image_path]: {
            column: value for column, value in contexts.get(entry.image_path, {}).items() if value
        }
        for entry in entries
    }
