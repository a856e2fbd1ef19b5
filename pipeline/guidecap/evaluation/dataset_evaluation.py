"""Score caption sources on any dataset, excluding the images that one of them trained or validated on."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

from guidecap.base import paths
from guidecap.base.errors import UserError
from guidecap.base.files import read_yaml
from guidecap.base.nested_keys import flatten_mapping
from guidecap.base.schema import parse_params
from guidecap.datasets.corrections import read_corrections
from guidecap.datasets.dataset import Dataset, Example
from guidecap.datasets.grouping import label_groups
from guidecap.datasets.loading import load_dataset, read_dataset
from guidecap.datasets.parameter_names import CONTEXT_COLUMNS
from guidecap.datasets.params import DatasetParams
from guidecap.evaluation.caption_sources import CaptionSource, ResultsFileSource
from guidecap.evaluation.comparison import Comparison, RankedRun
from guidecap.evaluation.image_matching import SPLIT_USAGE_PHRASES, format_exclusion_notes
from guidecap.scoring.keywords import KeywordSpec
from guidecap.scoring.statistics import ImageId, score_images, warn_if_few_images


def load_evaluation_dataset(
    dataset_directory: Path,
    overrides: Mapping[str, Any],
    split: str | None,
    sources: Sequence[CaptionSource],
    temporary_directory: Path,
) -> Dataset:
    """Load `dataset_directory` with `overrides` applied to the `dataset` parameters.

    The current project's dataset uses the project's parameters and gets the splits that the pipeline assigns.
    """
    project_values = _read_project_dataset_params(dataset_directory)
    base_values = project_values or read_yaml(paths.BUNDLE / paths.PARAMS)["dataset"]
    values = base_values | {"path": str(dataset_directory), **overrides}
    if source_columns := [column for source in sources for column in source.context_columns]:
        values["context_columns"] = list(
            dict.fromkeys([*(values.get("context_columns") or ()), *source_columns])
        )
    params = parse_params(DatasetParams, values, section="dataset")
    if project_values and split:
        project_directory = paths.find_project_directory()
        stage_params = params.model_copy(update={"path": str(project_directory / project_values["path"])})
        with chdir(project_directory):  # the working directory of a stage
            return load_dataset(stage_params, temporary_directory)
    # A results file is validated against the ids of every split.
    has_results_file = any(isinstance(source, ResultsFileSource) for source in sources)
    corrections = read_corrections(paths.find_project_directory()) if project_values else None
    try:
        return read_dataset(params, temporary_directory, None if has_results_file else split, corrections)
    except UserError as error:
        if source_columns and error.parameter == CONTEXT_COLUMNS:  # the user cannot change that parameter
            names = ", ".join(dict.fromkeys(source_columns))
            error.hint_text = f"The dataset needs the context that the captioner was trained with: {names}."
        raise


def _read_project_dataset_params(dataset_directory: Path) -> dict[str, Any] | None:
    """Return the current project's `dataset` section if its path is `dataset_directory`."""
    with suppress(UserError, OSError, LookupError, TypeError):  # no project, or a project without a dataset
        project_directory = paths.find_project_directory()
        values = read_yaml(project_directory / paths.PARAMS)["dataset"]
        return values if dataset_directory.samefile(project_directory / values["path"]) else None
    return None


def resolve_keyword_spec(sources: Sequence[CaptionSource], overrides: Mapping[str, Any]) -> KeywordSpec:
    """Return the keywords of the last source that is a run, or else of the current project.

    `overrides` has dotted parameter names, and takes precedence.
    """
    params = next((source.params for source in reversed(sources) if source.params), {})
    if not params:
        with suppress(UserError, OSError, ValueError):  # no project, or an empty params.yaml
            params = flatten_mapping(read_yaml(paths.find_project_directory() / paths.PARAMS))
    return KeywordSpec.from_params({**params, **overrides})


def evaluate_sources(
    dataset: Dataset, split: str | None, sources: Sequence[CaptionSource], keyword_spec: KeywordSpec
) -> Comparison:
    examples = [
        example for example in dataset.examples if split in (None, example.split) and example.references
    ]
    if not examples:
        raise UserError(f"{dataset.name} has no {split} split", hint="Omit --split to use all its images.")

    exclusion_reasons, caveats = _find_exclusions(dataset, examples, split, sources)
    examples = [example for example in examples if example.id not in exclusion_reasons]
    exclusion_notes = format_exclusion_notes(exclusion_reasons.values(), len(examples))
    if not examples:
        raise UserError(f"No image of {dataset.name} is left to score", hint=exclusion_notes[0])
    warn_if_few_images(len(examples), "Note")

    references = {example.id: example.references for example in examples}
    group_labels = {example.id: example.group_label for example in examples}
    if None in group_labels.values():  # only the pipeline's splits assign labels
        group_labels = dict(zip(references, label_groups(examples), strict=True))
    runs = []
    for source in sources:
        images = score_images(source.produce_captions(examples), references, keyword_spec, group_labels)
        runs.append(RankedRun(source.name, images, source.params))
    if keyword_spec.terms:
        caveats.append("Keyword F1 counts only the listed keywords.")
    return Comparison(
        ranked_runs=runs,
        image_description=" ".join(filter(None, [split, "images of", dataset.name])),
        image_hashes=[example.sha256 for example in examples],
        notes=exclusion_notes + caveats,
        warnings=[warning for source in sources for warning in source.warnings],
        is_leaderboard=len(sources) > 2,
        keyword_spec=keyword_spec,
    )


def _find_exclusions(
    dataset: Dataset, examples: Sequence[Example], split: str | None, sources: Sequence[CaptionSource]
) -> tuple[dict[ImageId, str], list[str]]:
    """Return the reason for each of `examples` that must not be scored, and caveats about the others."""
    image_ids = [example.id for example in examples]
    train_masks = [source.match_split("train", examples) for source in sources]
    val_masks = [source.match_split("val", examples) for source in sources]
    # `--split val` requests a run's val split if most of the images match it, at any dataset path.
    includes_val = split == "val" and any(2 * sum(mask or ()) > len(image_ids) for mask in val_masks)

    reasons: dict[ImageId, str] = {}
    caveats = []
    for source, train_mask, val_mask in zip(sources, train_masks, val_masks, strict=True):
        missing_ids = source.find_missing_ids(dataset.examples)
        excluded_ids_by_phrase = {
            SPLIT_USAGE_PHRASES["train"]: itertools.compress(image_ids, train_mask or ()),
            SPLIT_USAGE_PHRASES["val"]: () if includes_val else itertools.compress(image_ids, val_mask or ()),
            "has no caption for": (image_id for image_id in image_ids if image_id in missing_ids),
        }
        for phrase, excluded_ids in excluded_ids_by_phrase.items():
            for image_id in excluded_ids:
                reasons.setdefault(image_id, f"that {source.name} {phrase}")
        if train_mask is None:
            caveats.append(f"{source.name} does not record its train images, so they may be included.")
        elif val_mask is None:
            caveats.append(f"{source.name} does not record its val images, so they may be included.")
        elif includes_val and any(val_mask):
            caveats.append(
                f"{source.name} selected its epoch on val images, so its scores here are optimistic."
            )
    return reasons, caveats
