"""Synthetic images, and transforms of them, for tests of decoding, embedding and duplicate detection."""

import io
import itertools
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from guidecap.datasets.drawing import OUTLINES, Figure, draw_figures
from guidecap.images.duplicates import compute_signature

# 64x32, dark on the left and light on the right, stored rotated by 90 degrees.
ROTATED_HEIC = Path(__file__).with_name("sideways.heic").read_bytes()

VARIANT_TRANSFORMS = {
    "shifted": lambda image: image.crop((24, 12, image.width, image.height)),
    "zoomed": lambda image: image.crop((25, 19, image.width - 25, image.height - 19)),
    "rotated": lambda image: image.rotate(2),
    "mirrored": ImageOps.mirror,
    "brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.25),
    "darker": lambda image: ImageEnhance.Brightness(image).enhance(0.8),
    "mirrored and shifted": lambda image: ImageOps.mirror(VARIANT_TRANSFORMS["shifted"](image)),
}


def create_photo(seed, contrast=45, size=(331, 250)):
    """Return multi-scale noise, like a natural image. The default `size` is not aligned to JPEG blocks."""
    rng = np.random.default_rng(seed)
    layers = [
        Image.fromarray(rng.integers(256, size=(side, side, 3), dtype=np.uint8)) for side in (4, 12, 40)
    ]
    total = sum(np.asarray(layer.resize(size, Image.Resampling.BICUBIC), float) for layer in layers)
    pixels = 128 + contrast * (total - total.mean()) / total.std()
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def create_smooth_images(count):
    """Return `count` seeded 300x240 images of low-frequency noise."""
    rng = np.random.default_rng(0)
    thumbnails = (Image.fromarray(rng.integers(256, size=(5, 7, 3), dtype=np.uint8)) for _ in range(count))
    return [thumbnail.resize((300, 240), Image.Resampling.BICUBIC) for thumbnail in thumbnails]


def encode_image(image, file_format="JPEG", **options):
    stream = io.BytesIO()
    image.save(stream, file_format, **options)
    return stream.getvalue()


def create_exif(tag, value):
    exif = Image.Exif()
    exif[tag] = value
    return exif


def compute_signatures(images, file_format="PNG"):
    return [compute_signature(encode_image(image, file_format)).signature for image in images]


def create_low_contrast_photos():
    return [create_photo(seed, contrast=3, size=(64, 64)) for seed in range(30)]


def draw_similar_shapes():
    combinations = itertools.product(OUTLINES, ["#e02f2f", "#2468e5"], [0.5 + 0.5j, 0.51 + 0.5j])
    return [
        draw_figures([Figure(shape, color, center, 0.3, 0)], "white") for shape, color, center in combinations
    ]


def create_frames_with_moving_object():
    background = create_photo(0)
    frames = []
    for left in range(0, 300, 30):
        frame = background.copy()
        frame.paste("white", (left, 100, left + 20, 120))
        frames.append(frame)
    return frames


def create_uniform_images():
    return [Image.new("RGB", (9, 9), (level, level, level)) for level in range(0, 40, 2)]


# Each returns images that resemble each other but are not duplicates.
SIMILAR_IMAGE_FACTORIES = [
    create_low_contrast_photos,
    draw_similar_shapes,
    create_frames_with_moving_object,
    create_uniform_images,
]
