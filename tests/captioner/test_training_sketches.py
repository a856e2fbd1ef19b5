import numpy as np
import pytest
from PIL import Image, ImageDraw

from guidecap.captioner.training_sketches import SKETCH_FILES, ImageSketches
from guidecap.images.duplicates import compute_signature, has_copy
from tests.defaults import REPOSITORY_ROOT
from tests.images.factories import VARIANT_TRANSFORMS, compute_signatures, create_photo, encode_image
from tests.project import draw_shape


def create_noise_signature(seed, file_format, image_side=96, **save_options):
    pixels = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    image = Image.fromarray(pixels).resize((image_side, image_side), Image.Resampling.BICUBIC)
    return compute_signature(encode_image(image, file_format, **save_options)).signature


def create_drawing_signature(seed, file_format, **save_options):
    rng = np.random.default_rng(seed)
    image = Image.new("RGB", (96, 96), tuple(rng.integers(0, 256, 3)))
    for corner in rng.integers(0, 60, (3, 2)):
        ImageDraw.Draw(image).ellipse([*corner, *(corner + 35)], tuple(rng.integers(0, 256, 3)))
    return compute_signature(encode_image(image, file_format, **save_options)).signature


def test_sketches_match_only_near_duplicates_with_a_third_of_the_bytes(tmp_path):
    ImageSketches.from_signatures([create_noise_signature(seed, "PNG") for seed in range(20)]).save(tmp_path)
    queries = [create_noise_signature(seed, "JPEG", image_side=200, quality=70) for seed in range(40)]
    assert ImageSketches.load(tmp_path).match_signatures(queries) == [True] * 20 + [False] * 20
    assert (tmp_path / SKETCH_FILES["train"]).stat().st_size < 0.35 * 20 * len(queries[0])


def test_sketches_match_every_copy_that_signatures_match():
    originals = [create_drawing_signature(seed, "PNG") for seed in range(150)]
    copies = [create_drawing_signature(seed, "JPEG", quality=30) for seed in range(150)]
    signature_matches = has_copy(copies, originals)
    sketch_matches = np.array(ImageSketches.from_signatures(originals).match_signatures(copies))
    assert signature_matches.sum() > 50
    assert sketch_matches[signature_matches].all()


def test_format_4_sketches_still_match_their_training_image(tmp_path):
    image_path = tmp_path / "trained.png"
    draw_shape(image_path, 0)
    queries = [compute_signature(image_path.read_bytes()).signature, create_noise_signature(0, "PNG")]
    captioner_directory = REPOSITORY_ROOT / "tests/captioner/format-4"
    assert ImageSketches.load(captioner_directory).match_signatures(queries) == [True, False]
    assert ImageSketches.load(captioner_directory, "val") is None


@pytest.mark.parametrize("variant", ["mirrored", "brighter", "darker"])
def test_sketches_match_mirrored_and_reexposed_images(variant):
    images = [create_photo(seed, contrast=30) for seed in range(6)]
    sketches = ImageSketches.from_signatures(compute_signatures(images[:3]))
    queries = compute_signatures(map(VARIANT_TRANSFORMS[variant], images))
    assert sketches.match_signatures(queries) == [True] * 3 + [False] * 3
