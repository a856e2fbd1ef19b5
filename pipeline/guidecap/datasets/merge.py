"""Merge all annotation files into one entry per image, with the dataset's predefined splits."""

import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from string.templatelib import Template

from guidecap.base.errors import UserError
from guidecap.base.progress import log_message
from guidecap.datasets.caption_checks import validate_captions
from guidecap.datasets.context_fields import collect_contexts
from guidecap.datasets.image_resolver import ImageResolver, MissingImageError, Resolution
from guidecap.datasets.names import FLICKR8K_ORPHANED_NAME
from guidecap.datasets.parameter_names import DATASET_CAPTIONS, DATASET_PATH, GROUP_COLUMN, SIDECARS_ONLY_TRUE
from guidecap.datasets.readers.annotations import AnnotationFile, ImageEntry
from guidecap.datasets.split_sources import assign_splits
from guidecap.text.tokens import tokenize_words

MAX_LOGGED_WARNINGS = 5
MAX_LISTED_MISSING_IMAGES = 10  # for a file of which no image exists

_SHARD_NUMBER = re.compile(r"(?<![0-9a-z])[0-9a-f]{8,}(?![0-9a-z])|(?<!v)\d+")  # or a hash, but no version


@dataclass
class MergedAnnotations:
    used_files: list[AnnotationFile] = field(default_factory=list)
    images: list[ImageEntry] = field(default_factory=list)  # those with captions
    splits: dict[str, str] = field(default_factory=dict)  # by image path
    split_source: str = ""
    groups: dict[str, str] = field(default_factory=dict)  # by image path
    contexts: dict[str, dict[str, str]] = field(default_factory=dict)  # by image path and column
    errors: list[UserError] = field(default_factory=list)
    missing_image_errors: list[UserError] = field(default_factory=list)  # ignored with skip_bad_images
    missing_entries: list[ImageEntry] = field(default_factory=list)
    orphaned_caption_count: int = 0
    generated_count: int = 0


def merge_annotations(
    annotation_files: list[AnnotationFile],
    resolver: ImageResolver,
    caption_column: str | None = None,
    context_columns: Sequence[str] = (),
) -> MergedAnnotations:
    """Resolve and merge the entries of `annotation_files`.

    A file with a warning, which may contain keywords or labels, is skipped if another describes its images.
    """
    annotations = MergedAnnotations()
    entries = []
    described_images: set[str | UserError] = set()
    warnings = []
    for file in sorted(annotation_files, key=lambda file: bool(file.warning)):
        resolutions = resolver.resolve_entries(file) if file.is_used() else []
        if file.warning:
            if any(result in described_images for _, result in resolutions):
                file.has_captions = False
        elif not file.is_model_output:
            described_images.update(result for _, result in resolutions)
        if file.is_used():
            entries += _collect_entries(file, resolutions, annotations)
        elif file.warning:
            warnings.append(file.warning)
    for warning in warnings[:MAX_LOGGED_WARNINGS]:
        log_message(f"Skipping {warning}")
    validate_captions(annotations.used_files, caption_column)
    images = _merge_entries([entry for entry in entries if entry.source.has_captions], resolver.root)
    annotations.splits, annotations.split_source, split_errors = assign_splits(entries, resolver.root)
    annotations.errors += split_errors
    annotations.images = _merge_embedded_copies(images, annotations.splits, resolver)
    _assign_groups(entries, annotations)
    annotations.contexts = collect_contexts(entries, context_columns)
    return annotations


def _collect_entries(
    annotation_file: AnnotationFile, resolutions: list[Resolution], annotations: MergedAnnotations
) -> list[ImageEntry]:
    """Return the entries that have an image, and record the errors of the others in `annotations`."""
    if resolutions:
        annotations.used_files.append(annotation_file)
    annotations.errors += annotation_file.errors
    resolved_entries = []
    missing_errors: list[UserError] = []
    for entry, result in resolutions:
        if isinstance(result, str):
            entry.image_path = result
            resolved_entries.append(entry)
        elif entry.name == FLICKR8K_ORPHANED_NAME:
            annotations.orphaned_caption_count += len(entry.captions)
        elif isinstance(result, MissingImageError):
            missing_errors.append(result)
            annotations.missing_entries.append(entry)
        else:
            annotations.errors.append(result)
    if len(missing_errors) > MAX_LISTED_MISSING_IMAGES and not resolved_entries:
        summary = UserError(
            f"its other {len(missing_errors) - 1:,} images are also missing",
            location=annotation_file.path,
            hint=t"Check {DATASET_PATH}, or select another caption file with {DATASET_CAPTIONS}.",
        )
        missing_errors = [missing_errors[0], summary]
    annotations.missing_image_errors += missing_errors
    return resolved_entries


def _merge_entries(entries: list[ImageEntry], root: str) -> list[ImageEntry]:
    """Return one entry per image. Files may partition the images or repeat captions, but not conflict."""
    entries_by_source: dict[tuple[str, str], ImageEntry] = {}
    for entry in entries:
        if not entry.captions:
            continue
        first_entry = entries_by_source.setdefault((entry.source.path, entry.image_path), entry)
        if first_entry is not entry:
            first_entry.captions += entry.captions

    images: dict[str, ImageEntry] = {}
    conflicts: list[ImageEntry] = []
    for entry in sorted(entries_by_source.values(), key=lambda entry: entry.source.is_model_output):
        first_entry = images.setdefault(entry.image_path, entry)
        if first_entry is entry:
            continue
        if entry.source.is_model_output:  # edited model output is an additional reference
            first_entry.captions += [text for text in entry.captions if text not in first_entry.captions]
        elif not _has_same_captions(first_entry, entry):
            conflicts += first_entry, entry
    if conflicts:
        raise _create_conflict_error(conflicts, root)
    return list(images.values())


def _merge_embedded_copies(
    images: list[ImageEntry], splits: dict[str, str], resolver: ImageResolver
) -> list[ImageEntry]:
    """Merge the rows of an embedded image that are in several shards of one table."""
    merged_images: dict[tuple[str, str | None], ImageEntry] = {}
    for image in images:
        key = image.source.embedded_keys.get(image.name, image.image_path)
        first_image = merged_images.setdefault((key, splits.get(image.image_path)), image)
        if first_image is image:
            continue
        if not _has_same_captions(first_image, image):
            if _SHARD_NUMBER.sub("", first_image.source.path) != _SHARD_NUMBER.sub("", image.source.path):
                raise _create_conflict_error([first_image, image], resolver.root)
            first_image.captions += image.captions
        resolver.images.pop(image.name, None)
        image.image_path = first_image.image_path
    return list(merged_images.values())


def _has_same_captions(entry: ImageEntry, other_entry: ImageEntry) -> bool:
    """Compare captions, ignoring their order, quotes and spaces, which differ between copies of a dataset."""
    return sorted(map(tokenize_words, entry.captions)) == sorted(map(tokenize_words, other_entry.captions))


def _create_conflict_error(conflicts: list[ImageEntry], root: str) -> UserError:
    image_name = posixpath.basename(conflicts[0].image_path)
    cause = f"{conflicts[0].location} and {conflicts[1].location} assign different captions to {image_name}"
    table_paths = {
        os.path.relpath(entry.source.path, root) for entry in conflicts if not entry.source.sidecar_image
    }
    if not table_paths:
        return UserError(cause, hint=t"Keep one set of sidecars, and move the other out of {DATASET_PATH}.")
    choices = [t"{DATASET_CAPTIONS}={path}" for path in sorted(table_paths)]
    if any(entry.source.sidecar_image for entry in conflicts):
        choices.append(t"{SIDECARS_ONLY_TRUE}")
    return UserError(cause, hint=t"Select one source with " + _join_choices(choices))


def _join_choices(choices: list[Template]) -> Template:
    """Join `choices` as `a, b or c`, preserving the parameters in them."""
    result = choices[0]
    for position, choice in enumerate(choices[1:], 2):
        result += (t" or " if position == len(choices) else t", ") + choice
    return result


def _assign_groups(entries: list[ImageEntry], annotations: MergedAnnotations) -> None:
    for entry in entries:
        for group in entry.groups:
            first_group = annotations.groups.setdefault(entry.image_path, group)
            if first_group != group:
                error = UserError(
                    t'"{entry.name}" has two values of {GROUP_COLUMN}, "{first_group}" and "{group}"',
                    location=entry.location,
                    hint="Assign each image to one group.",
                )
                annotations.errors.append(error)
