"""The images that an export is validated on, and the project's record of the captioner."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from guidecap.api.staleness import find_captioner_stale_reason
from guidecap.base import paths
from guidecap.base.errors import UserError
from guidecap.base.files import read_json, read_yaml
from guidecap.base.nested_keys import flatten_mapping
from guidecap.captioner.training_sketches import ImageSketches
from guidecap.datasets.dataset import Example
from guidecap.evaluation.caption_sources import find_store_directory
from guidecap.evaluation.dataset_evaluation import load_evaluation_dataset
from guidecap.export.directory import get_project_directory
from guidecap.images.decoding import BadImageError, read_verified_bytes
from guidecap.scoring.keywords import KeywordSpec

DATA_HINT = "Pass --data DIRECTORY, with captioned images that the captioner was not trained on."


@dataclass(frozen=True)
class ValidationData:
    examples: list[Example]
    description: str  # of the images, after their count
    keyword_spec: KeywordSpec
    store_directory: Path
    is_local: bool  # whether the store is that of the project that exported the captioner
    metrics: dict[str, Any] | None  # the project's `dataset`, `scores` and `baselines`, if they are current


def load_validation_data(
    captioner_directory: Path,
    context_columns: list[str],
    dataset_directory: Path | None,
    max_image_count: int,
    temporary_directory: Path,
) -> ValidationData:
    """Select images from `dataset_directory`, or else from the val split of the captioner's project."""
    project_directory = _find_project(captioner_directory)
    is_current = project_directory and not find_captioner_stale_reason(captioner_directory)
    if dataset_directory:
        overrides = {"context_columns": context_columns} if context_columns else {}
        dataset = load_evaluation_dataset(dataset_directory, overrides, "val", [], temporary_directory)
        examples = [example for example in dataset.examples if example.split == "val"] or dataset.examples
    elif project_directory:
        examples = _read_val_examples(project_directory, context_columns)
    else:
        raise UserError(
            "this captioner is not in a project, so it has no val images to validate an export on",
            location=captioner_directory,
            hint=DATA_HINT,
        )
    if (dataset_directory or not is_current) and (sketches := ImageSketches.load(captioner_directory)):
        is_trained_on = sketches.match_signatures([example.signature for example in examples])
        examples = list(itertools.compress(examples, np.logical_not(is_trained_on)))
    examples = [example for example in examples if example.references]
    if not examples:
        raise UserError("The captioner was trained on every image that could validate it", hint=DATA_HINT)

    params = flatten_mapping(read_yaml(project_directory / paths.PARAMS)) if project_directory else {}
    return ValidationData(
        examples=_select_examples(examples, max_image_count),
        description="held-out images" if dataset_directory else "val images",
        keyword_spec=KeywordSpec.from_params(params),
        store_directory=(
            paths.get_store_directory(project_directory) if project_directory else find_store_directory()
        ),
        is_local=bool(is_current),
        metrics=_read_metrics(project_directory) if project_directory and is_current else None,
    )


def _find_project(captioner_directory: Path) -> Path | None:
    directory = get_project_directory(captioner_directory)
    is_own_captioner = (directory / paths.CAPTIONER).resolve() == captioner_directory.resolve()
    has_tables = all((directory / path).is_file() for path in (paths.PARAMS, paths.IMAGES, paths.CAPTIONS))
    return directory if is_own_captioner and has_tables else None


def _read_val_examples(project_directory: Path, context_columns: list[str]) -> list[Example]:
    images = pd.read_parquet(project_directory / paths.IMAGES).to_dict("records")
    captions = pd.read_parquet(project_directory / paths.CAPTIONS).query("split == 'val'")
    examples = []
    for index, rows in captions.groupby("image"):
        image = images[index]
        path = str(project_directory / image["path"])
        example = Example(image["id"], path, image["sha256"], "val", rows.text.tolist(), image["signature"])
        if "context" in rows and isinstance(text := rows.context.iloc[0], str):
            example = example._replace(context=_wrap_context(text, context_columns))
        examples.append(example)
    return examples


def _wrap_context(text: str, columns: list[str]) -> dict[str, str]:
    """Return one field that `format_context` formats as `text`, since the table stores only that text."""
    for column in columns:
        if text.startswith(f"{column}: "):
            return {column: text.removeprefix(f"{column}: ")}
    return {}


def _select_examples(examples: Sequence[Example], max_count: int) -> list[Example]:
    """Return evenly spaced examples, because files that are adjacent by name tend to be similar."""
    indices = np.linspace(0, len(examples) - 1, min(max_count, len(examples))).round().astype(int)
    selected_examples = [examples[index] for index in indices]
    for example in selected_examples:
        try:
            read_verified_bytes(Path(example.path), example.sha256)
        except FileNotFoundError, BadImageError:
            raise UserError(
                "this val image is missing or has changed", location=example.path, hint=DATA_HINT
            ) from None
    return selected_examples


def _read_metrics(project_directory: Path) -> dict[str, Any]:
    names = "dataset", "scores", "baselines"
    return {name: read_json(project_directory / paths.METRICS / f"{name}.json") for name in names}
