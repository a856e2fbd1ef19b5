"""Each supported image format decodes to the pixels that a viewer displays."""

import io
import threading

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from guidecap.images import decoding
from guidecap.images.decoding import BadImageError, decode_image
from guidecap.images.inputs import ensure_image_iterable, open_image
from tests.images.factories import ROTATED_HEIC, create_exif, encode_image

FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF"]
# Dark on the left and light on the right.
GRAY_LEVELS = np.repeat([[60, 200]], 16, axis=1).repeat(16, axis=0).astype(np.uint8)
IMAGE = Image.fromarray(GRAY_LEVELS).convert("RGB")


def assert_decodes_to(data, expected):
    with decode_image(data, min_side=32) as image:
        assert image.mode == "RGB"
        assert image.size == expected.size
        assert np.abs(np.asarray(image, int) - np.asarray(expected)).mean() < 3


@pytest.mark.parametrize("file_format", FORMATS)
def test_colors_are_preserved_in_each_format(file_format):
    orange = Image.new("RGB", (16, 16), (230, 120, 20))
    assert_decodes_to(encode_image(orange, file_format), orange)


@pytest.mark.parametrize(
    ("mode", "file_format"),
    [("L", "JPEG"), ("LA", "PNG"), ("P", "PNG"), ("RGBA", "WEBP"), ("CMYK", "JPEG"), ("CMYK", "TIFF")],
)
def test_color_mode_is_converted_to_rgb(mode, file_format):
    converted = IMAGE.convert(mode, palette=Image.Palette.ADAPTIVE)
    assert_decodes_to(encode_image(converted, file_format), IMAGE)


@pytest.mark.parametrize("file_format", ["PNG", "TIFF"])
def test_sixteen_bit_samples_are_scaled_not_clipped(file_format):
    samples = GRAY_LEVELS.astype(np.uint16) * 257
    assert_decodes_to(encode_image(Image.fromarray(samples), file_format), IMAGE)


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize(
    ("dtype", "file_format"), [("<u2", "TIFF"), (">u2", "TIFF"), ("<i4", "TIFF"), ("<u2", "PNG")]
)
def test_significant_bits_in_wider_samples_are_scaled(bit_depth, dtype, file_format):
    samples = (GRAY_LEVELS.astype(int) << (bit_depth - 8)).astype(dtype)
    assert_decodes_to(encode_image(Image.fromarray(samples), file_format), IMAGE)


def test_minimum_signed_sample_maps_to_black():
    samples = np.where(GRAY_LEVELS == 60, -1024, 3071).astype(np.int32)  # the range of a CT scan
    expected = Image.fromarray(np.where(GRAY_LEVELS == 60, 0, 255).astype(np.uint8)).convert("RGB")
    assert_decodes_to(encode_image(Image.fromarray(samples), "TIFF"), expected)


def test_sixteen_bit_white_is_zero_is_not_inverted():
    inverted = Image.fromarray((255 - GRAY_LEVELS).astype(np.uint16) * 257)
    data = encode_image(inverted, "TIFF", tiffinfo={ExifTags.Base.PhotometricInterpretation: 0})
    assert_decodes_to(data, IMAGE)


def test_heic_thumbnail_is_not_decoded_instead_of_the_image():
    stream = io.BytesIO()
    pillow_heif.from_pillow(IMAGE.resize((256, 128))).save(stream, thumbnails=[128])
    assert pillow_heif.HeifImageFile(io.BytesIO(stream.getvalue())).draft(None, (32, 32))
    assert_decodes_to(stream.getvalue(), IMAGE.resize((256, 128)))


def test_transparent_pixels_become_white():
    white = Image.new("RGB", (8, 8), "white")
    assert_decodes_to(encode_image(Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG"), white)
    assert_decodes_to(encode_image(Image.new("P", (8, 8), 0), "GIF", transparency=0), white)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_exif_rotation_is_applied(file_format):
    exif = create_exif(ExifTags.Base.Orientation, 6)  # rotate 90 degrees clockwise
    assert_decodes_to(encode_image(IMAGE.rotate(90, expand=True), file_format, exif=exif), IMAGE)


def test_heic_is_rotated_once_without_registering_a_pillow_plugin():
    assert_decodes_to(ROTATED_HEIC, IMAGE.resize((64, 32), Image.Resampling.NEAREST))
    assert "HEIF" not in Image.OPEN


@pytest.mark.parametrize("end_index", [20, 200, -40])  # about the last 30 bytes are EXIF, not pixels
def test_truncated_heic_is_rejected(end_index):
    with pytest.raises(BadImageError, match="corrupt"), decode_image(ROTATED_HEIC[:end_index], min_side=1):
        pass


@pytest.mark.filterwarnings("ignore:.*(EXIF|Truncated)")
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("block", [b"nonsense", b"II*\0", b"MM\0*\0\0\0\x08\xff\xff", b"II+\0\x08\0\0\0"])
def test_malformed_exif_block_is_ignored(file_format, block):
    assert_decodes_to(encode_image(IMAGE, file_format, exif=b"Exif\0\0" + block), IMAGE)


def test_in_memory_input_is_a_single_image():
    data = encode_image(IMAGE, "PNG")
    array = np.asarray(IMAGE)
    encoded_inputs = [data, bytearray(data), io.BytesIO(data)]
    decoded_inputs = [IMAGE, array, GRAY_LEVELS, GRAY_LEVELS[..., None], array[None]]
    for image_input in encoded_inputs + decoded_inputs:
        (single_input,) = ensure_image_iterable(image_input)
        with open_image(single_input, 8) as image:
            assert image.tobytes() == IMAGE.tobytes()
    assert list(ensure_image_iterable(np.array(["a.jpg", "b.jpg"]))) == ["a.jpg", "b.jpg"]


@pytest.mark.parametrize(
    ("image_input", "expected_message"),
    [
        (GRAY_LEVELS / 255, "array of dtype float64"),
        (np.zeros((3, 8, 8), np.uint8), r"Pass dtype uint8 and shape \(height, width, 3\)"),
        (io.StringIO("text"), "a binary file"),
        (b"", "is not a JPEG"),
        (None, "NoneType"),
    ],
)
def test_invalid_image_input_is_rejected_with_its_cause(image_input, expected_message):
    with pytest.raises(BadImageError, match=expected_message), open_image(image_input, 8):
        pass


def test_animation_decodes_to_its_first_frame():
    data = encode_image(IMAGE, "GIF", save_all=True, append_images=[Image.new("RGB", IMAGE.size)])
    assert_decodes_to(data, IMAGE)


@pytest.mark.parametrize("file_format", FORMATS)
def test_truncated_file_is_rejected_at_a_reduced_scale(file_format):
    noise = np.random.default_rng(0).integers(256, size=(128, 128, 3), dtype=np.uint8)
    data = encode_image(Image.fromarray(noise), file_format)
    with pytest.raises(BadImageError), decode_image(data[: len(data) * 9 // 10], min_side=1):
        pass


def test_image_above_max_pixels_is_rejected(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 100)
    data = encode_image(IMAGE, "PNG")
    with pytest.raises(BadImageError, match="more than 100 pixels"), decode_image(data, min_side=1):
        pass


def test_compositing_matches_pillow_at_every_level_and_opacity():
    gray, alpha = np.mgrid[:256, :256].astype(np.uint8)
    image = Image.fromarray(np.dstack([gray, gray, gray, alpha]))
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    assert decoding.convert_to_rgb(image).tobytes() == expected.tobytes()


def test_threads_share_one_pixel_budget(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 2 * GRAY_LEVELS.size)
    data = encode_image(IMAGE, "PNG")
    third_image_decoded = threading.Event()

    def decode_third_image():
        with decode_image(data, 1):
            third_image_decoded.set()

    for _ in range(3):  # a failure must release its reservation
        with pytest.raises(BadImageError, match="corrupt"), decode_image(data[:-30], 1):
            pass
    with decode_image(data, 1):
        with decode_image(data, 1) as second_image:
            threading.Thread(target=decode_third_image).start()
            assert not third_image_decoded.wait(0.1)
        assert third_image_decoded.wait(30)
    with pytest.raises(ValueError, match="closed image"):
        second_image.tobytes()
