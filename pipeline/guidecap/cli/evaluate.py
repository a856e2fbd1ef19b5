"""`guidecap evaluate`."""

import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from guidecap.base.errors import UserError, exit_on_error
from guidecap.cli.options import (
    READER_OPTION_NAMES,
    CaptionColumn,
    Encoding,
    ImageColumn,
    Keywords,
    LanguageOption,
    Split,
    SplitColumn,
    parse_keyword_options,
)
from guidecap.cli.outputs import AllowStale, AsJson, HtmlFile, TrustCode, validate_html_file, write_comparison

OPTION_NAMES = READER_OPTION_NAMES | {
    "dataset.captions": "--captions",
    "dataset.sidecars_only=true": "--sidecars-only",
    "dataset.skip_bad_images=true": "--skip-bad-images",
    "dataset.path": "DIRECTORY",
    "dataset.context_columns": "the captioner's context",
}


def evaluate(
    dataset_directory: Annotated[
        Path, typer.Argument(metavar="DIRECTORY", help="Images and captions, in any layout.")
    ],
    run_names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN]...",
            help="A commit, an experiment, workspace (the default), an exported captioner or a results file.",
        ),
    ] = None,
    split: Annotated[
        Split | None,
        typer.Option(help="Only this split; val keeps a run's own val images.  [default: every image]"),
    ] = None,
    as_json: AsJson = False,
    html_file: HtmlFile = None,
    allow_stale: AllowStale = False,
    trust_code: TrustCode = False,
    captions: Annotated[Path | None, typer.Option(help="The caption file, or a directory to search.")] = None,
    sidecars_only: Annotated[bool, typer.Option("--sidecars-only", help="Read no other captions.")] = False,
    skip_bad_images: Annotated[
        bool, typer.Option("--skip-bad-images", help="Exclude missing and corrupt images.")
    ] = False,
    encoding: Encoding = "utf-8",
    caption_column: CaptionColumn = None,
    image_column: ImageColumn = None,
    split_column: SplitColumn = None,
    language: LanguageOption = None,
    keywords: Keywords = None,
) -> None:
    """Caption a dataset and score the captions. Images that a run trained or validated on are excluded.

    \b
    Examples:
      guidecap evaluate ~/new-photos
      guidecap evaluate coco/ before after theirs.json --html coco.html
    """
    if not dataset_directory.is_dir():
        raise UserError(
            f"{dataset_directory} is not a directory", hint="Name the one with the images and their captions."
        )
    options = {
        "captions": captions and _resolve_captions_path(captions, dataset_directory),
        "sidecars_only": sidecars_only,
        "skip_bad_images": skip_bad_images,
        "encoding": encoding != "utf-8" and encoding,
        "caption_column": caption_column,
        "image_column": image_column,
        "split_column": split_column,
    }
    overrides = {name: value for name, value in options.items() if value}
    validate_html_file(html_file)
    keyword_overrides = parse_keyword_options(language, keywords)

    from guidecap.compute.process import retain_freed_memory
    from guidecap.evaluation.caption_sources import resolve_caption_source
    from guidecap.evaluation.dataset_evaluation import (
        evaluate_sources,
        load_evaluation_dataset,
        resolve_keyword_spec,
    )
    from guidecap.reporting.thumbnails import ImageFile

    retain_freed_memory()
    with tempfile.TemporaryDirectory(prefix="guidecap-") as temporary_directory:
        sources = [
            resolve_caption_source(name, Path(temporary_directory, f"run-{number}"), trust_code, allow_stale)
            for number, name in enumerate(run_names or ["workspace"], 1)
        ]
        keyword_spec = resolve_keyword_spec(sources, keyword_overrides)
        unpack_directory = Path(temporary_directory, "images")
        unpack_directory.mkdir()
        with exit_on_error(OPTION_NAMES):
            dataset = load_evaluation_dataset(dataset_directory, overrides, split, sources, unpack_directory)
        image_files = (ImageFile(Path(example.path), example.sha256) for example in dataset.examples)
        comparison = evaluate_sources(dataset, split, sources, keyword_spec)
        write_comparison(comparison, image_files, as_json, html_file, with_intervals=True)


def _resolve_captions_path(captions: Path, dataset_directory: Path) -> str:
    """Return `captions` relative to `dataset_directory`. It is looked up in the working directory first."""
    for path in captions, dataset_directory / captions:
        if path.exists():
            return os.path.relpath(path, dataset_directory)
    raise UserError(f"there is no such file or directory, here or in {dataset_directory}", location=captions)
