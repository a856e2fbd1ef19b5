"""Select the source of a dataset's predefined splits: a column, split lists, or the names of its files."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from guidecap.base.errors import UserError
from guidecap.datasets.names import SPLIT_ALIASES, find_file_split, get_stem, parse_split_name
from guidecap.datasets.parameter_names import DATASET_CAPTIONS, SIDECARS_ONLY_TRUE
from guidecap.datasets.readers.annotations import ImageEntry
from guidecap.datasets.split_names import has_train_and_held_out, infer_directory_splits

MIN_TRAIN_SHARE = 0.6  # above it, `train` with no held-out sibling is more likely a split than a class
MAX_SPLIT_DIRECTORIES = 3
RANDOM_SPLITS_HINT = (
    t"To use random splits, select the captions with {DATASET_CAPTIONS} or {SIDECARS_ONLY_TRUE}"
)


class _SplitSource(NamedTuple):
    name: str  # stored in metrics/dataset.json
    assignments: list[tuple[ImageEntry, str | None]]
    is_inferred: bool = False  # from file or directory names


def assign_splits(entries: list[ImageEntry], root: str) -> tuple[dict[str, str], str, list[UserError]]:
    """Return the split of each image path, a description of the source, and any errors.

    The most explicit source has priority. If it has no train split, the next ones assign the other images.
    """
    unassigned_paths = {entry.image_path for entry in entries if entry.captions and entry.source.has_captions}
    splits: dict[str, str] = {}
    source_names = []
    errors: list[UserError] = []
    for source in _iterate_sources(entries, root):
        new_splits, errors = _collect_new_splits(source, splits)
        split_names = set(new_splits.values())
        # One name is no evidence: train/ may be a sibling of bus/, and COCO's val2017 may be the only data.
        is_single_name = split_names == {"train"} or (
            len(split_names) == 1 and unassigned_paths <= new_splits.keys()
        )
        if errors or (split_names and not (is_single_name and source.is_inferred)):
            splits |= new_splits
            source_names.append(source.name)
            unassigned_paths -= new_splits.keys()
            if errors or "train" in split_names or not unassigned_paths:
                break
    return splits, " and ".join(source_names), errors


def reject_ambiguous_splits(images: list[ImageEntry], root: str) -> None:
    """Raise `UserError` if no splits were assigned, although names suggest that some images are held out."""
    image_paths = [image.image_path for image in images]
    directories = [posixpath.dirname(path) for path in image_paths if path.startswith(f"{root}/")]
    table_paths = [image.source.path for image in images if not image.source.sidecar_image]
    for paths in directories, table_paths, image_paths:
        counts = Counter(path.removeprefix(root) for path in paths)
        train_paths = {path for path in counts if _has_train_component(path)}
        train_count = sum(counts[path] for path in train_paths)
        if MIN_TRAIN_SHARE * len(paths) < train_count < len(paths):
            other_path = min(counts.keys() - train_paths)
            raise _create_ambiguity_error(
                f"{root}{min(train_paths)} is named as the train split, but {root}{other_path} has no split"
            )
    distinct_directories = set(directories)
    if 1 < len(distinct_directories) <= MAX_SPLIT_DIRECTORIES:
        for directory in sorted(distinct_directories - {root}):
            last_word = re.split("[-_. /]", directory.lower())[-1]
            if SPLIT_ALIASES.get(last_word) in ("val", "test") and not parse_split_name(get_stem(directory)):
                cause = f"{directory} may be a held-out split, but there is no train split"
                raise _create_ambiguity_error(cause)


def _collect_new_splits(
    source: _SplitSource, existing_splits: dict[str, str]
) -> tuple[dict[str, str], list[UserError]]:
    """Return the splits of the images that are not in `existing_splits`, and an error for each conflict."""
    splits: dict[str, str] = {}
    first_entries: dict[str, ImageEntry] = {}
    errors = []
    for entry, split in source.assignments:
        if not split or entry.image_path in existing_splits:
            continue
        first_split = splits.setdefault(entry.image_path, split)
        first_entry = first_entries.setdefault(entry.image_path, entry)
        if first_split != split:
            cause = f'"{entry.name}" is in {split}, but in {first_split} at {first_entry.location}'
            errors.append(UserError(cause, location=entry.location, hint="Assign each image to one split."))
    return splits, errors


def _has_train_component(path: str) -> bool:
    return any(find_file_split(name) == "train" for name in path.split("/"))


def _create_ambiguity_error(cause: str) -> UserError:
    hint = t"Name the splits train, val and test, or add a CSV with the header image,split.\n"
    return UserError(cause, hint=hint + RANDOM_SPLITS_HINT)


def _iterate_sources(entries: list[ImageEntry], root: str) -> Iterator[_SplitSource]:
    """Yield the sources of splits, the most explicit first."""
    caption_entries = [entry for entry in entries if entry.source.has_captions]
    yield _SplitSource("caption file", [(entry, entry.split) for entry in caption_entries])

    assignments = [
        (entry, entry.split or entry.source.file_split)
        for entry in entries
        if not entry.source.has_captions and entry.source.has_split_assignments()
    ]
    yield _SplitSource("split lists", assignments)

    table_entries = [entry for entry in caption_entries if not entry.source.sidecar_image]
    table_splits = infer_directory_splits({entry.source.path for entry in table_entries}, root)
    assignments = [
        (entry, entry.source.file_split or table_splits.get(entry.source.path)) for entry in table_entries
    ]
    yield _SplitSource("caption file names", assignments, is_inferred=True)

    image_splits = infer_directory_splits({entry.image_path for entry in caption_entries}, root)
    assignments = [(entry, image_splits.get(entry.image_path)) for entry in caption_entries]
    yield _SplitSource("directory names", assignments, is_inferred=True)

    assignments = [(entry, find_file_split(entry.image_path)) for entry in caption_entries if entry.captions]
    splits = [split for _, split in assignments]
    if all(splits) and has_train_and_held_out(splits):
        yield _SplitSource("image names", assignments, is_inferred=True)
