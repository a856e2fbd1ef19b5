"""`guidecap caption`."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from guidecap.base import paths
from guidecap.base.errors import UserError, UserErrorGroup, escape_control_characters, exit_on_error
from guidecap.base.files import read_yaml
from guidecap.base.nested_keys import flatten_mapping
from guidecap.base.progress import log_message, track_progress
from guidecap.cli import decode_options
from guidecap.cli.contexts import resolve_contexts
from guidecap.cli.formats import OutputFormat, ResultWriter, assign_image_ids
from guidecap.cli.image_files import find_image_files
from guidecap.cli.options import ModelOption, find_project_captioner, load_captioner
from guidecap.cli.outputs import TrustCode
from guidecap.cli.sidecars import SidecarWriter, XmpSidecarWriter

if TYPE_CHECKING:
    from guidecap.api.captioner import Captioner
    from guidecap.api.result import CaptionResult
    from guidecap.captioner.context import Context


def caption(
    input_paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Image files or directories.")],
    model: ModelOption = None,
    trust_code: TrustCode = False,
    beam: decode_options.Beam = None,
    length_norm: decode_options.LengthNorm = None,
    max_length: decode_options.MaxLength = None,
    temperature: decode_options.Temperature = None,
    top_p: decode_options.TopP = None,
    seed: decode_options.Seed = None,
    prefix: decode_options.Prefix = None,
    context_assignments: decode_options.ContextAssignments = None,
    context_table: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A table with each image's context columns.")
    ] = None,
    n_best: Annotated[
        int | None, typer.Option(min=1, help="List this many captions or samples per image, with scores.")
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add the keywords or retrieved captions that guided it.")
    ] = False,
    min_confidence: Annotated[
        float | None, typer.Option(min=0, max=1, help="Omit captions with a lower confidence.")
    ] = None,
    output_format: Annotated[
        OutputFormat,
        typer.Option("--format", help="The output format. xmp writes dog.jpg.xmp beside dog.jpg."),
    ] = OutputFormat.text,
    sidecar: Annotated[
        bool, typer.Option("--sidecar", help="Also write dog.txt beside dog.jpg; skip images that have one.")
    ] = False,
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Replace existing sidecars; a person's is copied to .bak first."),
    ] = False,
) -> None:
    """Caption images. An invalid image is reported and skipped; the exit code is then 1.

    \b
    Example:
      guidecap caption photo.jpg holiday/ --format csv > captions.csv
    """
    if output_format is OutputFormat.coco and (n_best or explain):
        raise UserError(
            "COCO's format holds one caption per image", hint="Use --format jsonl for --n-best or --explain."
        )
    sidecar_writer = SidecarWriter(overwrite)
    if output_format is OutputFormat.xmp:
        sidecar_writer = XmpSidecarWriter(overwrite)
        sidecar = True
        output_format = OutputFormat.text
    if overwrite and not sidecar:
        raise UserError("--overwrite replaces sidecars, so it needs --sidecar or --format xmp")
    image_ids = assign_image_ids(find_image_files(input_paths))
    files = list(image_ids)
    if sidecar:
        _protect_dataset(
            files, find_project_captioner().parents[1], has_model=bool(model), writer=sidecar_writer
        )
        files = sidecar_writer.select_images(files)
    if skipped_count := len(image_ids) - len(files):
        log_message(f"Skipping {skipped_count:,} of {len(image_ids):,} images that have a caption.")
    if not files:
        with ResultWriter(output_format, include_scores=False, explanation_field=None):
            return

    _require_readable_image(files)
    captioner = _load_captioner(model, trust_code, explain, needs_confidence=min_confidence is not None)
    overrides = decode_options.collect_overrides(
        beam, length_norm, max_length, temperature, top_p, seed, prefix
    )
    option_names = decode_options.OPTION_NAMES | {"best": "--n-best"}
    with exit_on_error(option_names):
        contexts = resolve_contexts(captioner, files, context_assignments, context_table)

    explanation_field = captioner.explanation_field if explain else None
    failed_count = 0
    outlier_count = 0
    low_confidence_count = 0
    with (
        exit_on_error(option_names),
        ResultWriter(
            output_format, include_scores=bool(n_best), explanation_field=explanation_field
        ) as result_writer,
        track_progress("caption", len(files), "images") as advance,
    ):
        for result in _stream_results(captioner, files, contexts, n_best or 1, overrides):
            outlier_count += bool(result.out_of_distribution)
            result = _filter_candidates(result, min_confidence)
            if sidecar and result.candidates:
                result = _write_sidecar(sidecar_writer, result)
            if result.error:
                log_message(escape_control_characters(f"{result.image!s}: {result.error}."))
                failed_count += 1
            elif result.candidates:
                result_writer.write_result(result, image_ids[str(result.image)])
            else:
                low_confidence_count += 1
            advance(1)
    if backups := sidecar_writer.backups:
        log_message(
            f"Backed up {len(backups):,} sidecars with a person's text before replacing them, "
            f"such as {escape_control_characters(backups[0])}."
        )
    if outlier_count:
        log_message(
            f"{outlier_count:,} of {len(files):,} images are out of distribution: unlike any training image. "
            "Their captions are unreliable, and have a confidence of 0."
        )
    if low_confidence_count:
        log_message(
            f"Left out {low_confidence_count:,} of {len(files):,} images, "
            f"for a confidence under {min_confidence:g}."
        )
    if failed_count:
        raise UserError(f"{failed_count:,} of {len(files):,} images could not be captioned")


def _load_captioner(model: Path | None, trust_code: bool, explain: bool, needs_confidence: bool) -> Captioner:
    captioner = load_captioner(model, trust_code)
    if explain and not captioner.guide.explanation_field:
        log_message(f"{captioner.model.name} has no keywords or retrieved captions to show.")
    if needs_confidence and not captioner.calibration:
        raise UserError(
            "This captioner is too old to give a confidence", hint="Export it again: `dvc repro export`."
        )
    return captioner


def _stream_results(
    captioner: Captioner,
    files: list[str],
    contexts: Sequence[Context],
    candidate_count: int,
    overrides: Mapping[str, object],
) -> Iterator[CaptionResult]:
    """On a terminal, the first image is a batch of its own, so that its caption appears without delay."""
    first_count = 1 if sys.stdout.isatty() else len(files)
    for part in slice(first_count), slice(first_count, None):
        if files[part]:
            yield from captioner.stream(files[part], candidate_count, context=contexts[part], **overrides)


def _filter_candidates(result: CaptionResult, min_confidence: float | None) -> CaptionResult:
    candidates = [
        candidate for candidate in result.candidates if (candidate.confidence or 0) >= (min_confidence or 0)
    ]
    return replace(result, candidates=candidates)


def _write_sidecar(sidecar_writer: SidecarWriter, result: CaptionResult) -> CaptionResult:
    """Return `result`, with an error if its sidecar cannot be written."""
    try:
        sidecar_writer.write_captions(
            str(result.image), (candidate.caption for candidate in result.candidates)
        )
    except OSError as error:
        return replace(result, error=f"its sidecar cannot be written ({error.strerror})")
    except UserError as error:
        return replace(result, error=f"its sidecar is unchanged, because {error.cause}")
    return result


def _require_readable_image(files: list[str]) -> None:
    """Fail before the model is loaded, which takes seconds, if none of `files` can be opened."""
    from guidecap.images.inputs import open_image

    errors = []
    for file in files:
        try:
            with open_image(file, 1):
                return
        except UserError as error:
            errors.append(
                UserError(error.cause_text, location=escape_control_characters(file), hint=error.hint_text)
            )
    raise UserErrorGroup(errors, hint=f"{len(files):,} of {len(files):,} images could not be captioned.")


def _protect_dataset(
    files: Iterable[str], project_directory: Path, has_model: bool, writer: SidecarWriter
) -> None:
    """Reject sidecars that would replace the project's references, or make its captioner stale."""
    params_file = project_directory / paths.PARAMS
    if not params_file.is_file():
        return
    dataset_path = flatten_mapping(read_yaml(params_file) or {}).get("dataset.path")
    dataset_directory = (project_directory / Path(str(dataset_path)).expanduser()).resolve()
    dataset_images = [file for file in files if Path(file).parent.resolve().is_relative_to(dataset_directory)]
    if writer.overwrite and (human_sidecars := writer.find_human_sidecars(dataset_images)):
        raise UserError(
            f"{dataset_directory} is this project's dataset, and --overwrite would replace "
            f"{len(human_sidecars):,} sidecars with a person's text, such as {human_sidecars[0]}",
            hint="Omit --overwrite to caption only the images without a sidecar, or omit both it and "
            "--sidecar to print the captions.",
        )
    if dataset_images and not has_model:
        raise UserError(
            f"{dataset_directory} is this project's dataset, so new sidecars there make its captioner stale",
            hint=f"To draft captions for the images without a sidecar, add --model {paths.CAPTIONER}. "
            "A draft is not used for training or scoring until it is edited.",
        )
