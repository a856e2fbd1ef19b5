"""Images are decoded well after an iterator yields them, when it may have closed or overwritten them."""

import io

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageSequence
from tqdm import tqdm

from guidecap.captioner.images import embed_with_backbones
from guidecap.images.backbone import Backbone
from guidecap.images.encoders import BackboneEncoder
from guidecap.pretrained.hub import TINY_RANDOM
from tests.images.factories import encode_image

IMAGES = [Image.new("RGB", (9, 9), (6 * index, 99, 0)) for index in range(40)]


def compute_features(images):
    """Return each image's features, or its error message, from the second of two backbones: it reads last."""
    backbone = Backbone(BackboneEncoder.resolve(TINY_RANDOM), torch.device("cpu"), torch.float32)
    outcomes = (row.outcome for row in embed_with_backbones([backbone, backbone], images))
    return [outcome[1].features if isinstance(outcome, list) else str(outcome) for outcome in outcomes]


def yield_reused_array():
    array = np.zeros((9, 9, 3), np.uint8)
    for image in IMAGES:
        array[:] = image
        yield array


def yield_reused_buffer():
    buffer = bytearray()
    for image in IMAGES:
        buffer[:] = encode_image(image, "BMP")
        yield buffer


def open_tiff_frames():
    content = encode_image(IMAGES[0], "TIFF", save_all=True, append_images=IMAGES[1:])
    return ImageSequence.Iterator(Image.open(io.BytesIO(content)))


def yield_and_close_images():
    for image in IMAGES:
        with Image.open(io.BytesIO(encode_image(image, "BMP"))) as opened_image:
            yield opened_image


def create_tqdm_without_total():
    return tqdm(iter(IMAGES))


def create_tqdm_with_wrong_total():
    return tqdm(iter(IMAGES), total=3)


@pytest.mark.parametrize(
    "create_stream",
    [
        yield_reused_array,
        yield_reused_buffer,
        open_tiff_frames,
        yield_and_close_images,
        create_tqdm_without_total,
        create_tqdm_with_wrong_total,
    ],
)
def test_stream_gives_the_same_features_as_list(create_stream):
    actual = compute_features(create_stream())
    np.testing.assert_allclose(actual, compute_features(IMAGES), atol=1e-4, rtol=1e-4)


def test_exif_orientation_of_streamed_image_is_applied_once():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    content = encode_image(Image.linear_gradient("L").convert("RGB"), "PNG", exif=exif)
    actual = compute_features(iter([Image.open(io.BytesIO(content))]))
    np.testing.assert_allclose(actual, compute_features([content]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("create_iterable", [list, iter])
def test_unreadable_image_does_not_stop_the_stream(create_iterable):
    content = encode_image(IMAGES[0], "BMP")
    with Image.open(io.BytesIO(content)) as closed_image:
        pass
    truncated_image = Image.open(io.BytesIO(content[:-99]))
    images = create_iterable([closed_image, truncated_image, IMAGES[0]])
    closed_error, truncated_error, features = compute_features(images)
    assert "closed" in closed_error
    assert "truncated" in truncated_error
    assert features.shape == (128,)
