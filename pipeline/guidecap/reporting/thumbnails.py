"""Thumbnails of a dataset's images, as data URLs."""

import base64
import io
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from pyarrow import BufferReader, parquet

from guidecap.base.errors import UserError
from guidecap.base.progress import track_progress
from guidecap.images import decoding

# The bounds of the longer side, in pixels. The viewer enlarges the same image that the card shows.
MAX_SIDE = 800
MIN_SIDE = 160
PAGE_PIXEL_BUDGET = 2000 * 240**2  # the sum of the squared sides, which bounds the page's size


class ImageFile(NamedTuple):
    path: Path
    sha256: str


def read_image_files(parquet_bytes: bytes, base_directory: Path) -> dict[str, ImageFile]:
    """Return the files in an images table by string id, resolving relative paths against `base_directory`."""
    rows = parquet.ParquetFile(BufferReader(parquet_bytes)).read().to_pylist()
    return {str(row["id"]): ImageFile(base_directory / row["path"], row["sha256"]) for row in rows}


def create_thumbnails(
    image_files: Sequence[ImageFile], page_image_count: int | None = None
) -> list[str | UserError]:
    """Return a data URL for each of `image_files`, or the error if it cannot be read.

    The size decreases with `page_image_count`, which defaults to the number of `image_files`.
    """
    budgeted_side = math.isqrt(PAGE_PIXEL_BUDGET // (page_image_count or len(image_files) or 1))
    max_side = min(max(budgeted_side, MIN_SIDE), MAX_SIDE)

    def encode_or_return_error(image_file: ImageFile) -> str | UserError:
        try:
            return _encode_thumbnail(image_file, max_side)
        except OSError as error:
            hint = "Restore the file, or run `dvc repro` again."
            return UserError(str(error.strerror), location=image_file.path, hint=hint)
        except UserError as error:
            return UserError(error.cause_text, location=image_file.path, hint=error.hint_text)

    thumbnails = []
    with (
        ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as executor,  # Pillow releases the GIL
        track_progress("Thumbnails", len(image_files), "images") as advance_progress,
    ):
        for thumbnail in executor.map(encode_or_return_error, image_files):
            thumbnails.append(thumbnail)
            advance_progress(1)
    return thumbnails


def _encode_thumbnail(image_file: ImageFile, max_side: int) -> str:
    file_bytes = decoding.read_verified_bytes(image_file.path, image_file.sha256)
    with decoding.decode_image(file_bytes, max_side * 3 // 4) as image:  # the shorter side of a 4:3 image
        return encode_data_url(image, max_side)


def encode_data_url(image: Image.Image, max_side: int) -> str:
    """Return `image` as a data URL, with no side above `max_side`. `image` is not modified."""
    if (scale := max_side / max(image.size)) < 1:
        size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
        image = image.resize(size, Image.Resampling.HAMMING, reducing_gap=2)
    stream = io.BytesIO()
    # Method 0 is the fastest. Metadata is removed: a page may be shared, and EXIF may have GPS data.
    image.save(stream, "WEBP", quality=60, method=0, exif=b"", xmp=b"", icc_profile=b"")
    return "data:image/webp;base64," + base64.b64encode(stream.getvalue()).decode()
