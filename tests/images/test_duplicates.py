"""Copies of an image are grouped, and images that are only similar are not."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from guidecap.images import duplicates
from guidecap.images.duplicates import compute_signature, group_copies, has_copy
from tests.images.factories import (
    SIMILAR_IMAGE_FACTORIES,
    compute_signatures,
    create_exif,
    create_photo,
    encode_image,
)

COPY_ENCODERS = {
    "identical pixels": lambda image: encode_image(Image.open(io.BytesIO(encode_image(image))), "PNG"),
    "recompressed": lambda image: encode_image(image, quality=30),
    "downscaled": lambda image: encode_image(image.reduce(2, (0, 0, 330, 250))),
    "upscaled": lambda image: encode_image(image.resize((900, 680))),
    "different aspect ratio": lambda image: encode_image(image.resize((224, 224))),
    "WebP": lambda image: encode_image(image, "WEBP", quality=60),
    "AVIF": lambda image: encode_image(image, "AVIF", speed=10),
    "EXIF rotation": lambda image: encode_image(
        image.rotate(90, expand=True), exif=create_exif(ExifTags.Base.Orientation, 6)
    ),
}
PHOTOS = [create_photo(seed) for seed in range(4)]


@pytest.mark.parametrize("encode_copy", COPY_ENCODERS.values(), ids=COPY_ENCODERS)
def test_copy_matches_only_its_original(encode_copy):
    originals = compute_signatures(PHOTOS, "JPEG")
    copies = [compute_signature(encode_copy(image)).signature for image in PHOTOS]
    assert has_copy(copies, originals[:2]).tolist() == [True, True, False, False]
    labels = group_copies(originals + copies)
    assert labels[:4] == labels[4:]
    assert len(set(labels)) == 4


@pytest.mark.parametrize("create_images", SIMILAR_IMAGE_FACTORIES)
def test_similar_images_are_not_copies(create_images):
    labels = group_copies(compute_signatures(create_images()))
    assert len(set(labels)) == len(labels)


def test_large_clusters_of_copies_merge_with_few_comparisons_per_image(monkeypatch):
    pair_counts = []
    are_copies = duplicates._are_copies

    def count_comparisons(first, second):
        pair_counts.append(len(first))
        return are_copies(first, second)

    monkeypatch.setattr(duplicates, "_are_copies", count_comparisons)
    rng = np.random.default_rng(0)
    (original,) = duplicates.stack_signatures(compute_signatures(PHOTOS[:1]))
    # Two clusters, one level apart. Each thumbnail's nearest neighbors are all in its own cluster.
    thumbnails = [
        original + offset + (rng.random(duplicates.SIGNATURE_SIZE) < 0.02)
        for offset in (0, 1)
        for _ in range(500)
    ]
    assert len(set(group_copies(list(map(bytes, thumbnails))))) == 1
    assert sum(pair_counts) < 10 * len(thumbnails)


def test_empty_inputs_have_no_copies():
    signatures = compute_signatures(PHOTOS)
    assert has_copy([], signatures).size == 0
    assert group_copies([]) == []
    assert not has_copy(signatures, []).any()
