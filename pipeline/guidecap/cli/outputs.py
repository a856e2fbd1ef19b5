"""The output options of `compare` and `evaluate`, and writing those outputs."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from guidecap.base.atomic import write_bytes_atomically
from guidecap.base.errors import UserError
from guidecap.base.progress import log_message
from guidecap.cli.options import validate_replaceable

if TYPE_CHECKING:
    from guidecap.evaluation.comparison import Comparison
    from guidecap.reporting.thumbnails import ImageFile

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of tables.")]
HtmlFile = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Also write a page with each image's captions.")
]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Allow a captioner's custom code to run.")]
AllowStale = Annotated[bool, typer.Option("--allow-stale", help="Accept a run that is out of date.")]

COMPARISON_PAGE_PATTERN = rb'(?s)<!doctype html>.*<p class="brand">guidecap (comparison|evaluation)'


def validate_output_file(file: Path | None, option_name: str, description: str, pattern: bytes) -> None:
    """Reject a directory, or an existing file whose content does not match `pattern`."""
    if file is None:
        return
    if file.is_dir():
        raise UserError(f"{file} is a directory", hint=f"Pass a file name to {option_name}.")
    validate_replaceable(file, description, pattern)


def validate_html_file(html_file: Path | None) -> None:
    validate_output_file(html_file, "--html", "a comparison page", COMPARISON_PAGE_PATTERN)


def write_comparison(
    comparison: Comparison,
    image_files: Iterable[ImageFile],
    as_json: bool,
    html_file: Path | None,
    example_count: int = 0,
    with_intervals: bool = False,
) -> None:
    """Print `comparison`, and write its page if `html_file` is set."""
    from guidecap.cli.summary import print_json, print_summary

    for warning in comparison.warnings:
        log_message(f"Note: {warning}")
    if as_json:
        print_json(comparison)
    else:
        print_summary(comparison, example_count, with_intervals)
    if html_file:
        from guidecap.evaluation.comparison_page import render_comparison_page

        page = render_comparison_page(comparison, image_files)
        validate_html_file(html_file)  # again, since the file may have been created during captioning
        write_bytes_atomically(html_file, page)
        log_message(f"Open {html_file} in a browser.")
