"""Export a captioner: caption with guidecap, write the format, run it, and only then give it its name."""

import gc
import tempfile
from collections.abc import Callable
from pathlib import Path

from guidecap.captioner.bundle import Bundle
from guidecap.captioner.manifest import Manifest
from guidecap.export.directory import create_directory_atomically
from guidecap.export.formats import WRITERS, validate_format
from guidecap.export.model_card import write_model_card
from guidecap.export.report import ValidationReport, build_report
from guidecap.export.source import ExportSource, StoredCaptioner
from guidecap.export.validation import generate_reference_captions, run_export
from guidecap.export.validation_data import load_validation_data


def write_validated_export(
    captioner_directory: Path,
    load_bundle: Callable[[], Bundle],
    format_name: str,
    output_directory: Path,
    dataset_directory: Path | None,
    max_image_count: int,
) -> ValidationReport:
    """`load_bundle` loads `captioner_directory`. It is a function so that this one can free the result."""
    with (
        create_directory_atomically(output_directory) as directory,
        tempfile.TemporaryDirectory(prefix="guidecap-") as temporary_directory,
    ):
        bundle = load_bundle()
        captioner = StoredCaptioner(captioner_directory, Manifest.load(captioner_directory))
        validate_format(format_name, captioner, bundle)
        context_columns = bundle.model.vocabulary.context_columns
        data = load_validation_data(
            captioner_directory,
            context_columns,
            dataset_directory,
            max_image_count,
            Path(temporary_directory),
        )
        reference_captions = generate_reference_captions(captioner, bundle, data)
        guide_kind = bundle.guide.kind

        del bundle  # each of the three steps has its own copy of the model
        gc.collect()
        WRITERS[format_name](directory, ExportSource.load(captioner))
        gc.collect()
        export_captions = run_export(directory, data.examples)

        is_guided = guide_kind != "none"
        report = build_report(data, captioner.manifest.decode, is_guided, reference_captions, export_captions)
        write_model_card(directory, format_name, captioner_directory, guide_kind, data.metrics, report)
    return report
