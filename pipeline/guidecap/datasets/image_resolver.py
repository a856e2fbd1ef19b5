"""Resolve the image names in an annotation file to image files.

Names are only looked up among the listed files, so none can resolve to a path outside the dataset.
"""

import filecmp
import os
import posixpath
import re
from collections import defaultdict
from itertools import chain
from pathlib import Path

from guidecap.base.errors import Text, UserError
from guidecap.datasets.names import (
    decode_url,
    find_directory_split,
    get_suffix,
    is_image,
    normalize_path,
    remove_caption_tags,
    remove_suffix,
)
from guidecap.datasets.parameter_names import DATASET_CAPTIONS, DATASET_PATH
from guidecap.datasets.readers.annotations import AnnotationFile, ImageEntry
from guidecap.images.suffixes import UNSUPPORTED_SUFFIXES

MAX_NAME_LENGTH = 1_000

_EXTERNAL_PATH = re.compile(r"(?:|~|\.\.|[A-Za-z]+:)/")  # a path on another machine, or a URL
_COCO_STEM = re.compile(r"coco_[a-z]+\d{4}_(\d{12})")  # ends with the image's id

type Resolution = tuple[ImageEntry, str | UserError]  # an entry, with its image path or why it has none


class MissingImageError(UserError):
    """An entry names no image of the dataset. `dataset.skip_bad_images` suppresses this error."""


class ImageResolver:
    def __init__(self, root: str, dataset_paths: list[str]) -> None:
        self.root = root
        self.images: dict[str, str] = {}  # by absolute path
        self._working_directory = Path.cwd().as_posix()
        # Keyed by the case-folded trailing components of a path, with and without the file suffix.
        self._by_tail: dict[str, list[str]] = defaultdict(list)
        # Spreadsheets remove the leading zeros from the stem of 00042.jpg.
        self._by_number: dict[str, list[str]] = defaultdict(list)
        for image_path in filter(is_image, dataset_paths):
            self.add_image(image_path)

    def add_image(self, image_path: str) -> None:
        absolute_path = self._make_absolute(image_path)
        if absolute_path in self.images:
            return
        self.images[absolute_path] = image_path
        components = normalize_path(image_path.removeprefix(f"{self.root}/")).casefold().split("/")
        for start in range(len(components)):
            tail = "/".join(components[start:])
            self._by_tail[tail].append(image_path)
            self._by_tail[remove_suffix(tail)].append(image_path)
        stem = remove_suffix(components[-1])
        if stem.startswith("0") and stem.isdigit():
            self._by_number[stem.lstrip("0") or "0"].append(image_path)
        elif match := _COCO_STEM.fullmatch(stem):
            self._by_number[str(int(match[1]))].append(image_path)

    def is_known_image(self, cell: str) -> bool:
        if len(cell) >= MAX_NAME_LENGTH:
            return False
        return bool(self._find_candidates(normalize_path(remove_caption_tags(cell))))

    def resolve_entries(self, annotation_file: AnnotationFile) -> list[Resolution]:
        directory = posixpath.dirname(annotation_file.path) or "."
        entries = list(annotation_file.entries.values())
        exact_paths = {}
        for entry in entries:
            if image_path := self.images.get(self._make_absolute(directory, entry.name)):
                exact_paths[entry.name] = image_path
        if len(exact_paths) == len(entries):
            return [(entry, exact_paths[entry.name]) for entry in entries]
        candidates = {
            entry.name: self._find_candidates(entry.name)
            for entry in entries
            if entry.name not in exact_paths and ("/" in entry.name or not annotation_file.sidecar_image)
        }

        # If test/metadata.csv has images in test/, a name that is missing there must not match in train/.
        prefix = f"{directory}/"
        if any(path.startswith(prefix) for path in chain(exact_paths.values(), *candidates.values())):
            for name, paths in candidates.items():
                candidates[name] = [path for path in paths if path.startswith(prefix)]

        file_split = annotation_file.file_split or find_directory_split(annotation_file.path, self.root)
        results = [
            exact_paths.get(entry.name)
            or self._select_candidate(entry, entry.split or file_split, candidates.get(entry.name, []))
            for entry in entries
        ]

        # A missing `1.jpg` must not match the `dogs/1.jpg` that another row names.
        names_by_result = defaultdict(set)
        for entry, result in zip(entries, results, strict=True):
            names_by_result[result].add(entry.name)
        for index, entry in enumerate(entries):
            other_names = names_by_result[results[index]] - {entry.name}
            if other_names and entry.name not in exact_paths:
                hint = f'If it is "{min(other_names)}", use that name in both rows.'
                results[index] = self._create_not_found_error(entry, hint)
        return list(zip(entries, results, strict=True))

    def _make_absolute(self, *components: str) -> str:
        return normalize_path(posixpath.join(self._working_directory, *components))

    def _find_candidates(self, name: str) -> list[str]:
        """Return the images that match `name` as it is written, or else as a decoded URL."""
        if candidates := self._match_path(name):
            return candidates
        return next(filter(None, map(self._match_path, map(normalize_path, decode_url(name)))), [])

    def _match_path(self, name: str) -> list[str]:
        """Return the images whose path ends with `name`, or else with its longest matching tail."""
        if image_path := self.images.get(self._make_absolute(self.root, name)):
            return [image_path]
        if candidates := self._by_tail.get(name.casefold()) or self._by_number.get(name):
            return candidates
        is_external = _EXTERNAL_PATH.match(name)
        if is_external and self._is_file_outside_root(name):  # a different file, despite the equal name
            return []
        tail = name
        while tail := tail.partition("/")[2]:
            if image_path := self.images.get(self._make_absolute(self.root, tail)):
                return [image_path]
            if is_external and (candidates := self._by_tail.get(tail.casefold())):
                return candidates
        return []

    def _is_file_outside_root(self, name: str) -> bool:
        path = Path(self.root, name)
        return os.path.lexists(path) and not path.parent.resolve().is_relative_to(Path(self.root).resolve())

    def _select_candidate(self, entry: ImageEntry, split: str | None, paths: list[str]) -> str | UserError:
        """Return the one of `paths` that `entry` names, preferring an exact name and then `split`."""
        if not paths:
            return self._create_missing_error(entry)
        if len(paths) > 1:
            paths = [path for path in paths if normalize_path(path).endswith(f"/{entry.name}")] or paths
            paths = [
                path for path in paths if split and find_directory_split(path, self.root) == split
            ] or paths
        shortest_path, *other_paths = sorted(paths, key=len)
        for other_path in other_paths:
            # Identical files are not ambiguous: Kaggle's Flickr30k contains every image twice.
            if not filecmp.cmp(shortest_path, other_path, shallow=False):
                return UserError(
                    f'"{entry.name}" could be {shortest_path} or {other_path}',
                    location=entry.location,
                    hint=t"Add its directory to the name, or set {DATASET_PATH} to one directory and "
                    t"{DATASET_CAPTIONS} to the caption file.",
                )
        return shortest_path

    def _create_missing_error(self, entry: ImageEntry) -> MissingImageError:
        if _EXTERNAL_PATH.match(entry.name):
            return self._create_not_found_error(entry, t"Files outside {DATASET_PATH} are not read.")
        if get_suffix(entry.name) in UNSUPPORTED_SUFFIXES:
            cause = f'image "{entry.name}" has an unsupported format'
            return MissingImageError(cause, location=entry.location, hint="Convert it to JPEG or PNG.")
        return self._create_not_found_error(entry)

    def _create_not_found_error(self, entry: ImageEntry, hint: Text | None = None) -> MissingImageError:
        cause = f'image "{entry.name}" was not found in {self.root}/'
        return MissingImageError(cause, location=entry.location, hint=hint)
