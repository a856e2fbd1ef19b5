"""Find and read the caption files and split lists among a dataset's files."""

import posixpath
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from guidecap.base.errors import UserError, UserErrorGroup
from guidecap.datasets.fallback_sources import add_fallback_sources
from guidecap.datasets.file_listing import list_files, resolve_location
from guidecap.datasets.names import (
    IMAGE_SUFFIX_PATTERN,
    SPLIT_ALIASES,
    find_file_split,
    get_stem,
    get_suffix,
    is_image,
    normalize_path,
    parse_split_name,
    remove_suffix,
)
from guidecap.datasets.parameter_names import DATASET_CAPTIONS
from guidecap.datasets.params import DatasetParams
from guidecap.datasets.readers.annotations import AnnotationFile, ReaderOptions
from guidecap.datasets.readers.content import is_prose
from guidecap.datasets.readers.errors import (
    CREATE_TABLE_HINT,
    SAVE_AS_UTF8_HINT,
    EncodingError,
    NoCaptionsError,
)
from guidecap.datasets.readers.formats import (
    BINARY_READERS,
    SHARD_READERS,
    TEXT_READERS,
    read_annotation_file,
    read_caption_file,
    read_sidecar,
)
from guidecap.datasets.readers.indexed_splits import read_indexed_splits
from guidecap.datasets.split_names import has_train_and_held_out, match_parallel_names
from guidecap.datasets.split_sources import RANDOM_SPLITS_HINT

MAX_LISTED_FILES = 20
MIN_STEM_WORDS = 4
TAKEOUT_STEM_LENGTH = 46  # Google Takeout truncates a sidecar's name to this length

# Auxiliary files of the standard datasets. Flickr8k's lemmas would be misread as captions.
_IGNORED_FILE_NAME = re.compile(
    r"(readme|licen[cs]e|copying|citation|.*\.lemma\.token|expertannotations|crowdflowerannotations)\.txt"
    r"|(instances|person_keypoints|stuff|panoptic|image_info)_(train|val|test|unlabeled).*\.json"
    r"|(dataset_infos?|dataset_dict|state)\.json",
    re.IGNORECASE,
)
_SPLIT_LIST_SUFFIXES = {*TEXT_READERS, ".xlsx", ".yaml", ".yml", ".pkl", ".pickle", ".npy", ".mat", ""}
_TEXT_SIDECAR_SUFFIXES = ".txt", ".caption", ".captions", ".cap"
_SPLIT_TABLE_STEM = re.compile("(?<![a-z])(splits?|partition)$", re.IGNORECASE)
# Google Takeout names the sidecar of `dog(1).jpg` `dog.jpg.supplemental-metadata(1).json`.
_QUALIFIED_JSON_SIDECAR = re.compile(
    rf"(.+)({IMAGE_SUFFIX_PATTERN})(?:\.[\w-]*)?(\(\d+\))?\.json", re.IGNORECASE
)
_WORD = re.compile(r"[^\W\d_]{2,}")
_NOTES_STEM = re.compile("notes?|todo|classes", re.IGNORECASE)


def find_annotation_files(
    params: DatasetParams, dataset_paths: list[str], options: ReaderOptions, allow_uncaptioned: bool
) -> list[AnnotationFile]:
    """Read the caption files and split lists. One that cannot be read is returned with its `errors`.

    `dataset_paths` are all the files under `dataset.path`.
    """
    root = resolve_location(params.path)
    captions_location = resolve_location(params.path, params.captions)
    if Path(captions_location).is_file():
        annotation_files = [read_caption_file(captions_location, options)]
        _reject_untracked_split_lists(params, captions_location, dataset_paths)
    else:
        paths = _filter_candidates(
            dataset_paths if captions_location == root else list_files(captions_location)
        )
        annotation_files = _read_candidates(paths, dataset_paths, params.sidecars_only, options)
        annotation_files = add_fallback_sources(annotation_files, paths, dataset_paths, params, options)
        if not allow_uncaptioned:
            _require_captions(annotation_files, paths, dataset_paths, captions_location)
        has_splits = any(file.has_split_assignments() for file in annotation_files)
        if params.captions == "." and not (params.sidecars_only or has_splits):
            annotation_files += read_indexed_splits(paths, options)
    _update_encoding_hints(annotation_files)

    other_paths = _filter_candidates(
        [path for path in dataset_paths if not f"{path}/".startswith(f"{captions_location}/")]
    )
    table_paths = [file.path for file in annotation_files if not file.sidecar_image]
    inferred_splits = match_parallel_names(other_paths + table_paths)
    for file in annotation_files:
        file.inferred_split = inferred_splits.get(file.path)
    split_lists = _read_split_lists(other_paths, inferred_splits, replace(options, caption_column=None))
    return annotation_files + split_lists


def reject_unread_split_lists(
    dataset_paths: list[str], used_files: list[AnnotationFile], options: ReaderOptions
) -> None:
    """Raise `UserError` if the dataset seems to define splits that were not read, to avoid random splits."""
    unused_paths = set(_filter_candidates(dataset_paths)) - {file.path for file in used_files}
    unread_paths = [
        path
        for path in sorted(unused_paths)
        if get_suffix(path) in _SPLIT_LIST_SUFFIXES and not options.is_known_image(get_stem(path))
    ]
    splits = {
        path: find_file_split(path) if get_suffix(path) in TEXT_READERS else parse_split_name(get_stem(path))
        for path in unread_paths
    }
    splits |= match_parallel_names(path for path in unread_paths if get_suffix(path) in TEXT_READERS)
    paths_by_split = {
        split or parse_split_name(Path(path).parent.name): path for path, split in splits.items()
    }
    split_tables = [path for path in unread_paths if _SPLIT_TABLE_STEM.search(get_stem(path))]
    if split_tables or has_train_and_held_out(paths_by_split):
        raise UserError(
            "the file seems to define splits, but none can be read from it",
            location=split_tables[0] if split_tables else paths_by_split["train"],
            hint=t"Create a CSV with the header image,split and rows like gull.jpg,train\n"
            + RANDOM_SPLITS_HINT,
        )


def _filter_candidates(paths: list[str]) -> list[str]:
    """Return the `paths` that may be annotation files."""
    return [
        path
        for path in paths
        if not (is_image(path) or _IGNORED_FILE_NAME.fullmatch(posixpath.basename(path)))
    ]


def _require_captions(
    annotation_files: list[AnnotationFile], paths: list[str], dataset_paths: list[str], location: str
) -> None:
    """Raise `UserErrorGroup`, with a reason for each of the first `paths`, if no file has captions."""
    if any(file.has_captions or file.generated_count for file in annotation_files):
        return
    files_by_path = {file.path: file for file in annotation_files}
    errors = [UserError(f"{location} has no readable captions")]
    for path in paths[:MAX_LISTED_FILES]:
        errors.append(files_by_path.get(path, AnnotationFile(path)).get_skip_reason())
    images = list(filter(is_image, dataset_paths))
    described_images = [path for path in images if len(_WORD.findall(get_stem(path))) >= MIN_STEM_WORDS]
    if 2 * len(described_images) > len(images):
        cause = "the file names seem to be captions, but file names are not read as captions"
        errors.append(UserError(cause, location=described_images[0]))
    error_type = NoCaptionsError if images else UserErrorGroup
    raise error_type(errors, hint=CREATE_TABLE_HINT)


def _update_encoding_hints(annotation_files: list[AnnotationFile]) -> None:
    """Stop suggesting `dataset.encoding`, which applies to all files, if it decodes non-ASCII captions."""
    if all(file.errors or all(map(str.isascii, file.captions)) for file in annotation_files):
        return
    for file in annotation_files:
        for error in file.errors:
            if isinstance(error, EncodingError):
                error.hint_text = SAVE_AS_UTF8_HINT


def _read_candidates(
    paths: list[str], dataset_paths: list[str], sidecars_only: bool, options: ReaderOptions
) -> list[AnnotationFile]:
    images_by_sidecar = defaultdict(list)  # keyed by a sidecar's path without its suffix
    images_by_truncated_name = defaultdict(list)
    for image_path in filter(is_image, dataset_paths):
        directory, name = posixpath.split(image_path)
        for key in remove_suffix(image_path), image_path:
            images_by_sidecar[normalize_path(key)].append(name)
        if len(name) > TAKEOUT_STEM_LENGTH:
            images_by_truncated_name[normalize_path(f"{directory}/{name[:TAKEOUT_STEM_LENGTH]}")].append(name)

    annotation_files = []
    deferred_paths = []  # may be the archive that the images came from, or a detector's labels
    json_sidecars = {}  # may be download metadata
    orphaned_paths = set()  # named as the JSON sidecars of missing images
    # Binary files are read first, because text files may name their embedded images.
    for path in sorted(paths, key=lambda path: get_suffix(path) not in BINARY_READERS):
        suffix = get_suffix(path)
        image_names = images_by_sidecar.get(normalize_path(remove_suffix(path)))
        if suffix == ".json" and not image_names:
            match = _QUALIFIED_JSON_SIDECAR.fullmatch(path)
            key = normalize_path(match.expand(r"\1\3\2") if match else remove_suffix(path))
            image_names = images_by_sidecar.get(key) or images_by_truncated_name.get(key)
            if match and not image_names:
                orphaned_paths.add(path)
        if image_names and suffix in _TEXT_SIDECAR_SUFFIXES:
            annotation_files.append(read_sidecar(path, image_names, options))
        elif image_names and suffix == ".json":
            json_sidecars[path] = image_names
        elif (images_by_sidecar and suffix in SHARD_READERS) or _is_named_for_image(path, options):
            deferred_paths.append(path)
        elif suffix in TEXT_READERS or suffix in BINARY_READERS:
            annotation_file = read_annotation_file(path, options)
            if not (sidecars_only and annotation_file.has_captions):
                annotation_files.append(annotation_file)

    if json_sidecars:
        annotation_files = [file for file in annotation_files if file.path not in orphaned_paths]
    caption_sources = [
        file for file in annotation_files if file.has_captions and not (file.warning or file.is_model_output)
    ]
    annotation_files += _read_deferred_files(deferred_paths, caption_sources, options)
    annotation_files += _read_json_sidecars(json_sidecars, caption_sources, options)
    sidecar_directories = {posixpath.dirname(file.path) for file in annotation_files if file.sidecar_image}
    return [
        _reread_if_orphaned(file, options) if posixpath.dirname(file.path) in sidecar_directories else file
        for file in annotation_files
    ]


def _read_deferred_files(
    paths: list[str], caption_sources: list[AnnotationFile], options: ReaderOptions
) -> list[AnnotationFile]:
    """Read the shards and detached sidecars in `paths` that `caption_sources` do not supersede."""
    if not caption_sources:
        return [_read_deferred_file(path, options) for path in paths]
    if not all(source.sidecar_image for source in caption_sources):
        return []
    # Sentences in another directory are a second caption source.
    sidecars = (_read_deferred_file(path, options) for path in paths if get_suffix(path) not in SHARD_READERS)
    return [sidecar for sidecar in sidecars if any(map(is_prose, sidecar.captions))]


def _read_deferred_file(path: str, options: ReaderOptions) -> AnnotationFile:
    """Read a shard, or a sidecar in a separate directory, whose image is matched by path suffix."""
    if get_suffix(path) in SHARD_READERS:
        return read_annotation_file(path, options)
    sidecar = read_sidecar(path, [f"../{remove_suffix(path)}"], options)
    has_text = any(map(str.isalpha, "".join(sidecar.captions))) and not sidecar.warning
    if has_text or sidecar.generated_count:
        return sidecar
    return AnnotationFile(path, has_captions=False, warning=sidecar.warning)


def _read_json_sidecars(
    image_names_by_path: dict[str, list[str]], caption_sources: list[AnnotationFile], options: ReaderOptions
) -> list[AnnotationFile]:
    """Read the JSON sidecars, unless there are `caption_sources` and the first sidecar is only metadata."""
    if caption_sources and image_names_by_path:
        first_path = next(iter(image_names_by_path))
        probe = read_sidecar(first_path, image_names_by_path[first_path], options)
        is_source = probe.has_captions and any(source.sidecar_image for source in caption_sources)
        if not (is_source or probe.columns.get("split") or probe.has_metadata_columns()):
            return []
    return [read_sidecar(path, image_names, options) for path, image_names in image_names_by_path.items()]


def _is_named_for_image(path: str, options: ReaderOptions) -> bool:
    stem = get_stem(path)
    is_text = get_suffix(path) in _TEXT_SIDECAR_SUFFIXES
    return is_text and stem.lower() not in SPLIT_ALIASES and options.is_known_image(stem)


def _reread_if_orphaned(file: AnnotationFile, options: ReaderOptions) -> AnnotationFile:
    """Reread an unrecognized .txt file in a directory of sidecars as the sidecar of a missing image."""
    if file.generated_count or file.entries or file.has_captions:
        return file
    stem = get_stem(file.path)
    if get_suffix(file.path) != ".txt" or _NOTES_STEM.fullmatch(stem):
        return file
    sidecar = read_sidecar(file.path, [stem], options)
    return file if sidecar.errors else sidecar


def _read_split_lists(
    paths: list[str], inferred_splits: dict[str, str], options: ReaderOptions
) -> list[AnnotationFile]:
    """Read the files in `paths` that assign images to splits and have no captions."""
    split_lists = []
    for path in paths:
        has_split_name = find_file_split(path) or path in inferred_splits or "split" in get_stem(path).lower()
        if get_suffix(path) in TEXT_READERS and has_split_name and not _is_named_for_image(path, options):
            file = read_annotation_file(path, options)
            file.inferred_split = inferred_splits.get(path)
            if file.has_split_assignments() and not file.has_captions:
                split_lists.append(file)
    return split_lists


def _reject_untracked_split_lists(params: DatasetParams, caption_path: str, tracked_paths: list[str]) -> None:
    """Raise `UserError` if Flickr8k's split lists are next to `caption_path`, but not tracked by DVC."""
    split_lists = sorted(Path(caption_path).parent.glob("Flickr_8k.*Images.txt"))
    has_splits = get_suffix(caption_path) == ".json"  # Karpathy's format
    if split_lists and caption_path not in tracked_paths and not has_splits:
        raise UserError(
            "this split list would not be read",
            location=split_lists[0],
            hint=t"Specify its directory: {DATASET_CAPTIONS}={posixpath.dirname(params.captions)}",
        )
