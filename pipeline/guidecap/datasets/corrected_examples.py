"""Apply a project's corrections to its dataset, which may add images that the dataset has no captions for."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from guidecap.base.errors import UserError
from guidecap.datasets.corrections import CorrectionsByImage, Origin, apply_corrections
from guidecap.datasets.dataset import Example
from guidecap.datasets.image_hashes import hash_images
from guidecap.datasets.image_validation import ValidatedImage, validate_images
from guidecap.datasets.parameter_names import SKIP_BAD_IMAGES_TRUE
from guidecap.datasets.readers.errors import raise_if_errors


class AddedImage(NamedTuple):
    path: str
    content: ValidatedImage
    rank: int  # from 1, in order of each image's first correction


def find_added_images(
    uncaptioned_paths: list[str],
    root: str,
    corrections: CorrectionsByImage,
    captioned_hashes: Collection[str],
    skip_bad_images: bool,
) -> list[AddedImage]:
    """Return the images among `uncaptioned_paths` that `corrections` caption. Identical files count once."""
    ranks = {
        sha256: rank
        for rank, (sha256, items) in enumerate(corrections.items(), 1)
        if sha256 not in captioned_hashes and apply_corrections([], items)
    }
    if not ranks:
        return []
    hashes = hash_images(uncaptioned_paths, root)
    path_by_hash = {hashes[path]: path for path in sorted(hashes, reverse=True) if hashes[path] in ranks}
    images = []
    errors = []
    for path, result in validate_images(sorted(path_by_hash.values())).items():
        if isinstance(result, ValidatedImage):
            images.append(AddedImage(path, result, ranks[hashes[path]]))
        elif not skip_bad_images:
            errors.append(UserError(result.cause_text, location=path, hint=result.hint_text))
    raise_if_errors(errors, t"To exclude these images, set {SKIP_BAD_IMAGES_TRUE}")
    return images


def correct_examples(
    examples: list[Example], corrections: CorrectionsByImage
) -> tuple[list[Example], Mapping[str, int]]:
    """Return `examples` with corrected captions, and the counts of what is left out, by reason."""
    corrected_examples = []
    deleted_count = 0
    for example in examples:
        captions = apply_corrections(example.captions, corrections.get(example.sha256, ()))
        deleted_count += len(set(example.captions) - {caption.replaces for caption in captions})
        corrected_examples.append(
            example._replace(
                captions=[caption.text for caption in captions],
                corrected_captions=tuple(caption for caption in captions if caption.origin != Origin.DATASET),
            )
        )
    unused_count = len(corrections.keys() - {example.sha256 for example in examples})
    return corrected_examples, {"deleted_captions": deleted_count, "corrections_of_no_image": unused_count}
