"""`guidecap score`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from guidecap.base.errors import UserError, exit_on_error, format_choices
from guidecap.base.progress import log_message
from guidecap.cli.options import (
    READER_OPTION_NAMES,
    CaptionColumn,
    Encoding,
    ImageColumn,
    Keywords,
    LanguageOption,
    SplitColumn,
    parse_keyword_options,
)
from guidecap.cli.score_output import ScoreGroup, validate_per_image_file, write_per_image_scores
from guidecap.pretrained.hub import SIGLIP, SIGLIP2, SIGLIP_MODELS, split_revision

if TYPE_CHECKING:
    from guidecap.datasets.names import ImageId
    from guidecap.datasets.readers.annotations import ReaderOptions
    from guidecap.scoring.keywords import KeywordSpec

IMAGE_OPTION_NAMES = {
    "dataset.path": "--images",
    "dataset.captions": "RESULTS",
    "model_reference": "--image-text-model",
}


def _validate_model(reference: str | None) -> str | None:
    try:
        if reference is None or split_revision(reference)[0] in SIGLIP_MODELS:
            return reference
    except ValueError as error:
        raise UserError(f"--image-text-model {error}") from None
    raise UserError(
        f'--image-text-model "{reference}" is unknown', hint=f"Choose {format_choices(SIGLIP_MODELS)}."
    )


def score(
    results_file: Annotated[
        Path, typer.Argument(metavar="RESULTS", help="Captions in COCO's results format.")
    ],
    references_file: Annotated[
        Path | None,
        typer.Argument(
            metavar="[REFERENCES]", help="Any caption file that the pipeline reads. Optional with --images."
        ),
    ] = None,
    image_directory: Annotated[
        Path | None,
        typer.Option(
            "--images", metavar="DIRECTORY", help="Also score each caption against its image, with SigLIP."
        ),
    ] = None,
    image_text_model: Annotated[
        str | None,
        typer.Option(callback=_validate_model, help=f"For other languages, {SIGLIP2}.  [default: {SIGLIP}]"),
    ] = None,
    per_image_file: Annotated[
        Path | None,
        typer.Option(
            "--per-image", metavar="FILE", help="Also write each image's scores as CSV, worst first."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only the scores, as one object.")] = False,
    encoding: Encoding = "utf-8",
    caption_column: CaptionColumn = None,
    image_column: ImageColumn = None,
    split_column: SplitColumn = None,
    language: LanguageOption = None,
    keywords: Keywords = None,
) -> None:
    """Score captions against references as coco-caption does, or against their images, or both.

    \b
    Examples:
      guidecap score results.json captions_val2017.json --json
      guidecap caption photos/ --format coco > results.json
      guidecap score results.json --images photos/ --per-image scores.csv
    """
    if not (references_file or image_directory):
        raise UserError("There is nothing to score against", hint="Pass REFERENCES, --images, or both.")
    if image_text_model and not image_directory:
        raise UserError("--image-text-model needs --images")
    if image_directory and not image_directory.is_dir():
        raise UserError(f"--images {image_directory} is not a directory")
    validate_per_image_file(per_image_file)

    from guidecap.datasets.readers.annotations import ReaderOptions
    from guidecap.scoring.keywords import KeywordSpec

    keyword_spec = KeywordSpec.from_params(parse_keyword_options(language, keywords))
    options = ReaderOptions(encoding, caption_column, image_column, split_column)
    captions, references = _read_captions(results_file, references_file, options, is_quiet=as_json)
    score_groups = []
    if image_directory:
        from guidecap.cli.result_images import find_result_images, is_reranked_by, read_coco_file_names

        has_coco_ids = isinstance(next(iter(captions)), int)
        file_names = (
            read_coco_file_names(references_file, options) if references_file and has_coco_ids else {}
        )
        model_reference = image_text_model or SIGLIP
        with exit_on_error(IMAGE_OPTION_NAMES):
            image_paths = find_result_images(results_file, captions, image_directory, file_names)
            score_groups.append(_score_against_images(image_paths, captions, references, model_reference))
        model_name, _ = split_revision(model_reference)
        if is_reranked_by(results_file, model_name):
            log_message(
                f"Note: {model_name} also reranked these captions, so their image-text score is inflated. "
                "Do not compare it with that of a run that this model did not rerank."
            )
    if references:
        score_groups.append(_score_against_references(captions, references, keyword_spec))

    if as_json:
        print(json.dumps({metric: value for group in score_groups for metric, value in group.scores.items()}))
    else:
        print(*(group.format_report() for group in score_groups), sep="\n\n")
    if per_image_file:
        write_per_image_scores(per_image_file, captions, score_groups)


def _read_captions(
    results_file: Path, references_file: Path | None, options: ReaderOptions, is_quiet: bool
) -> tuple[dict[ImageId, str], dict[ImageId, list[str]]]:
    """Return the results and the references, which are empty without `references_file`."""
    from guidecap.datasets.references import read_references
    from guidecap.scoring.results import read_results

    if not references_file:
        from guidecap.cli.result_images import read_result_ids

        return read_results(results_file, read_result_ids(results_file)), {}
    reader_messages: list[str] = []
    with exit_on_error(READER_OPTION_NAMES):
        references = read_references(references_file, options, reader_messages.append)
    captions = read_results(results_file, references)
    if not is_quiet:
        log_message("\n".join(reader_messages))
    if len(captions) < len(references):
        log_message(f"Scoring the {len(captions):,} of {len(references):,} images that have a result.")
    return captions, references


def _score_against_references(
    captions: Mapping[ImageId, str], references: Mapping[ImageId, list[str]], keyword_spec: KeywordSpec
) -> ScoreGroup:
    from guidecap.scoring.bootstrap import compute_intervals
    from guidecap.scoring.record import compute_signature
    from guidecap.scoring.statistics import compute_corpus_scores, score_images, warn_if_few_images
    from guidecap.scoring.table import format_intervals_table

    warn_if_few_images(len(captions), "Note")
    images = score_images(captions, references, keyword_spec)
    scores = compute_corpus_scores(images)
    return ScoreGroup(
        scores,
        {"cider": [image.cider for image in images], "rouge_l": [image.rouge_l for image in images]},
        lambda: f"{format_intervals_table(scores, compute_intervals(images))}\n\n{compute_signature(images)}",
    )


def _score_against_images(
    image_paths: list[str],
    captions: Mapping[ImageId, str],
    references: Mapping[ImageId, list[str]],
    model_reference: str,
) -> ScoreGroup:
    from guidecap.compute.process import retain_freed_memory
    from guidecap.evaluation.image_text import score_image_text

    retain_freed_memory()
    reference_lists = [references[image_id] for image_id in captions] if references else None
    result = score_image_text(image_paths, list(captions.values()), reference_lists, model_reference)
    return ScoreGroup(result.compute_means(), result.scores_by_metric, result.format_report)
