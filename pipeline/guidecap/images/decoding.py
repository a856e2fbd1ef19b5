"""Decode image files to 8-bit RGB, with their EXIF orientation applied."""

import hashlib
import io
import struct
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from guidecap.base.errors import UserError
from guidecap.images.suffixes import FORMAT_NAMES

PILLOW_FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF"]  # pillow-heif adds HEIC
MAX_PIXELS = 175_000_000  # just below the size at which Pillow raises DecompressionBombError
BIT_DEPTHS = 8, 10, 12, 14, 16
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
DECODER_EXCEPTIONS = OSError, SyntaxError, ValueError, EOFError, RuntimeError, struct.error

type Box = tuple[float, float, float, float]

_reserved_pixel_counts: list[int] = []  # one entry per decoded image that is in memory
_budget_condition = threading.Condition()


class BadImageError(UserError):
    """An image that cannot be used. It has no `location`: the caller adds the name of the image."""


def read_verified_bytes(path: Path, sha256: str) -> bytes:
    """Return the content of `path`, or raise `BadImageError` if its hash is not `sha256`."""
    data = path.read_bytes()
    if hashlib.sha256(data).hexdigest() != sha256:
        raise BadImageError(
            "the file has changed since the dataset stage read it", hint="Run `dvc repro` again."
        )
    return data


@contextmanager
def decode_image(data: bytes, min_side: int) -> Iterator[Image.Image]:
    """Yield the RGB image in `data`, and free it on exit. All threads together hold at most `MAX_PIXELS`.

    A large JPEG is decoded at 1/2 to 1/8 scale, provided that both sides remain at least `min_side`.
    """
    with ExitStack() as stack:
        with _translate_decoder_errors():
            image = open_undecoded_image(data)
            _load_pixels(image, min_side, stack)
            rgb_image = stack.enter_context(closing(convert_to_rgb(image)))
        yield rgb_image


def decode_thumbnail(data: bytes, side: int) -> tuple[Image.Image, int]:
    """Return the image resized to `side` x `side`, and its original pixel count. All of `data` is decoded."""
    size = (side, side)
    with ExitStack() as stack, _translate_decoder_errors():
        image = open_undecoded_image(data)
        pixel_count = image.width * image.height
        jpeg_box = _load_pixels(image, side * 7 // 2, stack)
        if jpeg_box is None:
            thumbnail = convert_to_rgb(image).resize(size, Image.Resampling.BILINEAR, reducing_gap=16)
        else:  # the box is valid only before the EXIF orientation is applied
            thumbnail = convert_to_rgb(image.resize(size, Image.Resampling.BILINEAR, jpeg_box))
        return thumbnail, pixel_count


def detect_suffix(data: bytes) -> str:
    """Return a file suffix for unnamed image data. Invalid data gets `.jpg`, and fails when it is decoded."""
    try:
        with _translate_decoder_errors():
            return "." + str(open_undecoded_image(data).format).lower().replace("jpeg", "jpg")
    except BadImageError:
        return ".jpg"


def open_undecoded_image(data: bytes) -> ImageFile.ImageFile:
    try:
        return Image.open(io.BytesIO(data), formats=PILLOW_FORMATS)
    except UnidentifiedImageError:
        import pillow_heif  # not registered with Pillow, which would change the formats a host program opens

        if not pillow_heif.is_supported(data):
            raise
        return pillow_heif.HeifImageFile(io.BytesIO(data))


def _load_pixels(image: ImageFile.ImageFile, min_side: int, stack: ExitStack) -> Box | None:
    """Decode `image`, which remains loaded until `stack` closes.

    Return the exact extent of a scaled JPEG, whose size is rounded up, or None for any other image.
    """
    full_pixel_count = image.width * image.height
    if full_pixel_count > MAX_PIXELS:
        raise Image.DecompressionBombError
    # JPEG only: for HEIC, `draft` would select the embedded thumbnail, which can differ from the image.
    draft = image.draft(None, (min_side, min_side)) if isinstance(image, JpegImageFile) else None
    # The decoder of a progressive JPEG buffers the full-size image at any scale.
    pixel_count = full_pixel_count if "progressive" in image.info else image.width * image.height
    stack.enter_context(_reserve_pixel_budget(pixel_count))
    stack.enter_context(closing(image)).load()
    return draft[1] if draft else None


@contextmanager
def _translate_decoder_errors() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise BadImageError(f"the image has more than {MAX_PIXELS:,} pixels", hint="Downscale it.") from None
    except UnidentifiedImageError:
        raise BadImageError(f"the file is not a {FORMAT_NAMES} image") from None
    except DECODER_EXCEPTIONS as error:
        detail = " ".join(str(error).split())
        raise BadImageError(f"the file is corrupt ({detail})") from None


@contextmanager
def _reserve_pixel_budget(pixel_count: int) -> Iterator[None]:
    """Block until `pixel_count` more pixels fit in `MAX_PIXELS`, and release them on exit."""
    with _budget_condition:
        _budget_condition.wait_for(lambda: sum(_reserved_pixel_counts) + pixel_count <= MAX_PIXELS)
        _reserved_pixel_counts.append(pixel_count)
    try:
        yield
    finally:
        with _budget_condition:
            _reserved_pixel_counts.remove(pixel_count)
            _budget_condition.notify_all()


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return `image` as a viewer displays it: with its EXIF orientation applied, and composited on white."""
    transpose_method = _read_transpose_method(image)
    if image.mode == "F" or image.mode.startswith("I"):  # `convert` would clip these to white
        image = _reduce_to_eight_bits(image)
    if transpose_method is not None:
        image = image.transpose(transpose_method)
    if image.has_transparency_data:
        rgba_image = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(rgba_image, mask=rgba_image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _reduce_to_eight_bits(image: Image.Image) -> Image.Image:
    """Convert a grayscale image of 16-bit or 32-bit samples to mode L.

    Sensors store 8 to 14 significant bits in wider samples, and rarely declare it. The bit depth is therefore
    the smallest of `BIT_DEPTHS` that holds every sample. Signed samples are first shifted to start at 0.
    """
    samples = np.asarray(image)
    black_level = 0 if image.mode == "F" else min(int(samples.min()), 0)
    if image.mode == "F" or (sample_range := int(samples.max()) - black_level) >= 1 << BIT_DEPTHS[-1]:
        raise BadImageError(
            "the image has 32-bit samples with no defined white level", hint="Save it with 8 or 16 bits."
        )
    bit_depth = next(depth for depth in BIT_DEPTHS if sample_range < 1 << depth)
    levels = ((samples - black_level) >> (bit_depth - 8)).astype(np.uint8)
    # Pillow applies a TIFF's WhiteIsZero only to samples of at most 8 bits.
    is_inverted = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    return Image.fromarray(255 - levels if is_inverted else levels)


def _read_transpose_method(image: Image.Image) -> Image.Transpose | None:
    """Return the operation that applies the EXIF orientation of `image`.

    `ImageOps.exif_transpose` is not used: it also rewrites the other tags, and fails on a malformed one.
    """
    image.load()  # `getexif` loads a PNG, and an error in its pixels must not be ignored as an EXIF error
    try:
        return TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except DECODER_EXCEPTIONS:  # viewers ignore a malformed EXIF block
        return None
