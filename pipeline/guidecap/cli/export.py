"""`guidecap export`."""

import signal
import sys
import textwrap
from contextlib import ExitStack
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from guidecap.base.errors import UserError, escape_control_characters, exit_on_error
from guidecap.cli.options import ModelOption, find_project_captioner, load_captioner
from guidecap.cli.outputs import TrustCode
from guidecap.export.directory import validate_output_directory


class ExportFormat(StrEnum):
    peft = "peft"
    transformers = "transformers"
    onnx = "onnx"


def export_captioner(
    output_directory: Annotated[
        Path, typer.Argument(metavar="OUTPUT_DIRECTORY", help="A directory that is new or empty.")
    ],
    export_format: Annotated[
        ExportFormat,
        typer.Option("--format", help="A LoRA adapter, a merged checkpoint, or graphs for ONNX Runtime."),
    ],
    model: ModelOption = None,
    trust_code: TrustCode = False,
    dataset_directory: Annotated[
        Path | None,
        typer.Option(
            "--data",
            metavar="DIRECTORY",
            exists=True,
            file_okay=False,
            help="Captioned images to validate the export on.  [default: the project's val split]",
        ),
    ] = None,
    max_images: Annotated[int, typer.Option(min=2, help="Validate on at most this many images.")] = 50,
) -> None:
    """Write a captioner in a format that runs without guidecap, and measure how well it agrees.

    \b
    Example:
      guidecap export --format transformers ~/my-captioner
    """
    captioner_directory = model or find_project_captioner()
    validate_output_directory(output_directory, captioner_directory)

    from guidecap.export.workflow import write_validated_export
    from guidecap.scoring.table import TERMINAL_WIDTH, format_table

    with ExitStack() as stack, exit_on_error({"dataset.path": "--data"}):
        # By default, SIGTERM would skip the removal of the incomplete directory.
        previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        load_bundle = partial(load_captioner, model, trust_code)
        report = write_validated_export(
            captioner_directory,
            load_bundle,
            export_format.value,
            output_directory,
            dataset_directory,
            max_images,
        )
    print(f"On {report.title}:", format_table(report.rows), sep="\n")
    for note in report.notes:
        print(textwrap.fill(note, TERMINAL_WIDTH))
    if report.has_low_agreement:
        raise UserError(
            "the export was written, but does not reproduce guidecap's captions", location=output_directory
        )
    print(f"Wrote {escape_control_characters(output_directory)}. Its README.md shows how to run it.")
