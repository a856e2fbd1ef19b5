"""Load `dataset.path` as validated images with their captions and splits."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from guidecap.base.errors import UserError
from guidecap.base.progress import log_message
from guidecap.datasets import demo
from guidecap.datasets.corrected_examples import AddedImage, correct_examples, find_added_images
from guidecap.datasets.corrections import CorrectionsByImage, read_corrections
from guidecap.datasets.dataset import Dataset, Example
from guidecap.datasets.derived_files import reject_derived_images
from guidecap.datasets.discovery import find_annotation_files, reject_unread_split_lists
from guidecap.datasets.file_listing import list_files, reject_output_overlap, resolve_location
from guidecap.datasets.image_resolver import ImageResolver
from guidecap.datasets.image_validation import ValidatedImage, validate_images
from guidecap.datasets.merge import MergedAnnotations, merge_annotations
from guidecap.datasets.names import SPLITS, ImageId, compute_image_ids, decode_url, normalize_path
from guidecap.datasets.origin import read_image_index
from guidecap.datasets.parameter_names import DATASET_CAPTIONS, DATASET_PATH, SKIP_BAD_IMAGES_TRUE
from guidecap.datasets.params import DatasetParams
from guidecap.datasets.placeholders import find_placeholders
from guidecap.datasets.readers.annotations import ImageEntry, ReaderOptions
from guidecap.datasets.readers.errors import NoCaptionsError, raise_if_errors
from guidecap.datasets.readers.summary import (
    format_read_summary,
    report_generated_captions,
    validate_requested_columns,
)
from guidecap.datasets.split_names import has_train_and_held_out, infer_directory_splits
from guidecap.datasets.split_sources import reject_ambiguous_splits
from guidecap.datasets.splits import REVIEW_HINT, complete_splits
from guidecap.images.suffixes import log_unsupported_images


def load_dataset(params: DatasetParams, output_directory: Path) -> Dataset:
    """Return the dataset with all three splits, and the corrections in the working directory."""
    for location in resolve_location(params.path), resolve_location(params.path, params.captions):
        reject_output_overlap(Path(location), Path())
    try:
        dataset = read_dataset(params, output_directory, corrections=read_corrections(Path()))
    except NoCaptionsError as error:
        raise NoCaptionsError(error.errors, hint=f"{REVIEW_HINT}\nAlternatively: {error.hint}") from None
    # The demo is split by id: its pixels may vary with Pillow's version, and its splits must not.
    is_demo = Path(params.path, demo.SCENES_FILE_NAME).is_file()
    return complete_splits(dataset, params, key_by_id=is_demo)


def read_dataset(
    params: DatasetParams,
    output_directory: Path,
    only_split: str | None = None,
    corrections: CorrectionsByImage | None = None,
) -> Dataset:
    """Return the dataset with its predefined splits, or only `only_split` if it defines that split.

    Embedded and generated images are written to `output_directory`. With `corrections`, an example may
    have no `references`.
    """
    corrections = corrections or {}
    root = resolve_location(params.path)
    if Path(root).is_file():
        hint = t"Set {DATASET_PATH} to its directory, and {DATASET_CAPTIONS} to the file."
        raise UserError(f"{root} is a file", hint=hint)
    dataset_paths = list_files(root)
    unsupported_count = log_unsupported_images(dataset_paths)
    annotations, resolver = read_annotations(
        root, dataset_paths, params, output_directory, allow_uncaptioned=bool(corrections)
    )
    images = annotations.images
    splits, split_source = resolve_predefined_splits(annotations, resolver, params.restval)
    captioned_paths = {image.image_path for image in images}
    predefined_splits = {splits[path] for path in captioned_paths or splits if path in splits}
    selected_splits = [only_split] if split_source and only_split in predefined_splits else SPLITS
    selected_images = [image for image in images if splits.get(image.image_path) in selected_splits]
    valid_images = _validate_entries(selected_images, splits, annotations, params.skip_bad_images)
    added_images = find_added_images(
        [path for path, split in splits.items() if path not in captioned_paths and split in selected_splits],
        root,
        corrections,
        {image.sha256 for image in valid_images.values()},
        params.skip_bad_images,
    )
    sources = [(image.image_path, valid_images.get(image.image_path), image.captions, 0) for image in images]
    sources += ((image.path, image.content, [], image.rank) for image in added_images)
    examples = sorted(
        Example(
            image_id,
            path,
            content.sha256,
            splits[path],
            captions,
            content.signature,
            content.pixel_count,
            group=annotations.groups.get(path),
            context=annotations.contexts.get(path),
            correction_rank=rank,
        )
        for image_id, (path, content, captions, rank) in zip(
            _compute_ids(images, added_images), sources, strict=True
        )
        if content
    )
    if images:  # a split whose images were all skipped is sampled
        predefined_splits = {example.split for example in examples if not example.correction_rank}
    examples, correction_counts = correct_examples(examples, corrections)

    split_sizes = Counter(splits.get(image.image_path) for image in images)
    all_entries = images + annotations.missing_entries
    excluded_entries = [entry for entry in all_entries if entry.image_path not in valid_images]
    excluded_counts = {
        "images_without_captions": len(resolver.images)
        - len(images)
        - len(added_images)
        + sum(not example.captions for example in examples),
        "images_in_no_split": split_sizes[None],
        "restval_images": split_sizes["restval"],
        "missing_images": len({entry.name for entry in annotations.missing_entries}),
        "bad_images": len(selected_images) - len(valid_images),
        "captions_of_those_images": sum(len(entry.captions) for entry in excluded_entries),
        "captions_of_no_image": annotations.orphaned_caption_count,
        "blank_captions": sum(file.blank_count for file in annotations.used_files if file.has_captions),
    }
    optional_counts = {
        "images_in_other_formats": unsupported_count,
        "rejected_captions": sum(file.rejected_count for file in annotations.used_files),
        "generated_captions": annotations.generated_count,
        **correction_counts,
    }
    excluded_counts |= {reason: count for reason, count in optional_counts.items() if count}
    return Dataset(
        Path(root).absolute().name,
        split_source,
        examples,
        excluded_counts,
        predefined_splits=frozenset(SPLITS) & predefined_splits,
    )


def read_annotations(
    root: str,
    dataset_paths: list[str],
    params: DatasetParams,
    output_directory: Path,
    allow_uncaptioned: bool = False,
) -> tuple[MergedAnnotations, ImageResolver]:
    """Match images to their captions, without decoding any image.

    A dataset with no captions at all is an error, unless `allow_uncaptioned`.
    """
    if f"{root}/{demo.SCENES_FILE_NAME}" in dataset_paths:
        scene_annotations = demo.generate_scenes(Path(root, demo.SCENES_FILE_NAME), output_directory)
        resolver = ImageResolver(output_directory.as_posix(), list_files(output_directory.as_posix()))
        return merge_annotations([scene_annotations], resolver), resolver
    resolver = ImageResolver(root, dataset_paths)
    options = ReaderOptions(
        encoding=params.encoding,
        caption_column=params.caption_column,
        image_column=params.image_column,
        split_column=params.split_column,
        group_column=params.group_column,
        context_columns=params.context_columns or (),
        is_known_image=resolver.is_known_image,
        extraction_directory=output_directory,
        on_extracted=resolver.add_image,
        generated_index=read_image_index(dataset_paths),
    )
    annotation_files = find_annotation_files(params, dataset_paths, options, allow_uncaptioned)
    if not resolver.images:
        raise_if_errors([error for file in annotation_files for error in file.errors])
        raise UserError(f"{root} contains no images", hint=t"Extract any archive, or change {DATASET_PATH}.")
    generated_count = report_generated_captions(annotation_files, log_message, allow_uncaptioned)
    annotations = merge_annotations(
        annotation_files, resolver, params.caption_column, options.context_columns
    )
    annotations.generated_count = generated_count
    if annotations.used_files or not annotations.errors:
        validate_requested_columns(annotations.used_files, options)
    if annotations.used_files:
        log_message(format_read_summary(annotations.used_files))
    if params.captions == "." and not (params.sidecars_only or annotations.splits or annotations.errors):
        reject_unread_split_lists(dataset_paths, annotations.used_files, options)
        reject_ambiguous_splits(annotations.images, root)
    reject_derived_images([image.image_path for image in annotations.images], root)
    return annotations, resolver


def _compute_ids(images: list[ImageEntry], added_images: list[AddedImage]) -> Sequence[ImageId]:
    """Return the ids of `images` and then of `added_images`, which get integers if `images` have them."""
    id_paths = list(map(_get_id_path, images))
    image_ids = compute_image_ids(id_paths, [image.coco_id for image in images])
    if not added_images:
        return image_ids
    if image_ids and isinstance(image_ids[0], int):
        return [*image_ids, *(int(image.content.sha256[:13], 16) for image in added_images)]  # below 2**53
    id_paths += (normalize_path(image.path) for image in added_images)
    return compute_image_ids(id_paths, [None] * len(id_paths))


def _get_id_path(image: ImageEntry) -> str:
    """Return the path from which an image's id is computed: its directory, and its name in the table."""
    directory, _, name = normalize_path(image.image_path).rpartition("/")
    if not (image.source.sidecar_image or decode_url(image.name)):
        name = posixpath.basename(image.name)
    return f"{directory}/{name}"


def resolve_predefined_splits(
    annotations: MergedAnnotations, resolver: ImageResolver, restval: bool
) -> tuple[dict[str, str], str]:
    """Return the splits by image path, and their source. With no train split, unassigned images form it.

    An unassigned image without captions is in the split that its directory names, or else in train.
    """
    splits = annotations.splits
    split_source = annotations.split_source
    if restval and "restval" in splits.values():
        splits = {path: "train" if split == "restval" else split for path, split in splits.items()}
        split_source += " with restval"
    if "train" not in splits.values():
        splits = {image.image_path: "train" for image in annotations.images} | splits
    uncaptioned_paths = set(resolver.images.values()) - {image.image_path for image in annotations.images}
    directory_splits = (
        infer_directory_splits(resolver.images.values(), resolver.root) if uncaptioned_paths else {}
    )
    if not has_train_and_held_out(directory_splits.values()):
        directory_splits = {}
    elif not (annotations.images or split_source):
        split_source = "directory names"
    return {path: directory_splits.get(path, "train") for path in uncaptioned_paths} | splits, split_source


def _validate_entries(
    images: list[ImageEntry], splits: dict[str, str], annotations: MergedAnnotations, skip_bad_images: bool
) -> dict[str, ValidatedImage]:
    """Return the valid images by path, or raise all the errors collected so far as one group."""
    results = validate_images([image.image_path for image in images])
    valid_images = {}
    image_errors = list(annotations.missing_image_errors)
    for image in images:
        result = results[image.image_path]
        if isinstance(result, ValidatedImage):
            valid_images[image.image_path] = result
        else:
            location = f"{image.location}: {image.image_path}"
            image_errors.append(UserError(result.cause_text, location=location, hint=result.hint_text))

    hashes = {path: image.sha256 for path, image in valid_images.items()}
    placeholders = find_placeholders(
        [image for image in images if image.image_path in hashes], hashes, splits
    )
    valid_images = {path: image for path, image in valid_images.items() if path not in placeholders}
    image_errors += placeholders.values()

    if not valid_images:
        raise_if_errors(annotations.errors + image_errors)
    if image_errors and not skip_bad_images:
        hint = t"To exclude these images, set {SKIP_BAD_IMAGES_TRUE}"
        raise_if_errors(annotations.errors + image_errors, hint)
    raise_if_errors(annotations.errors)
    return valid_images
