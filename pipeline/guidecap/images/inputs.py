"""The image types that the Python API accepts: a path, bytes, a binary file, a PIL image or an array."""

import os
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
from PIL import Image

from guidecap.images import decoding
from guidecap.images.decoding import BadImageError

BytesLike = bytes | bytearray | memoryview  # not a `type` alias, which `isinstance` rejects
type ImageInput = str | os.PathLike[str] | BytesLike | BinaryIO | Image.Image | np.ndarray

_load_lock = threading.Lock()  # PIL loads an image lazily, and two threads may receive the same object


def ensure_image_iterable(images: ImageInput | Iterable[ImageInput]) -> Iterable[ImageInput]:
    """Wrap a single image in a list, and return an iterable of images unchanged.

    Most single-image types are iterable themselves. An array may also contain a batch of images, or paths.
    """
    if isinstance(images, np.ndarray):
        is_single = images.ndim < 4 and images.dtype.kind in "biuf"
    else:
        is_single = (
            isinstance(images, str | BytesLike) or hasattr(images, "read") or not isinstance(images, Iterable)
        )
    return cast(Iterable[ImageInput], [images] if is_single else images)


def format_image_name(image: ImageInput, number: int) -> str:
    """Return the location of `image` for an error message: its path, or else its `number` in the input."""
    return str(image) if isinstance(image, str | os.PathLike) else f"image {number}"


def open_image(image: ImageInput, min_side: int) -> AbstractContextManager[Image.Image]:
    """Return a context manager that yields `image` in RGB. See `decoding.decode_image` for `min_side`."""
    if isinstance(image, np.ndarray):
        image = _convert_array(image)
    try:
        if isinstance(image, Image.Image):
            with _load_lock:
                image.load()
                return nullcontext(decoding.convert_to_rgb(image))
        return decoding.decode_image(_read_bytes(image), min_side)
    except (OSError, ValueError) as error:  # ValueError: the file is closed, or open in text mode
        reason = getattr(error, "strerror", None) or error
        raise BadImageError(f"the file cannot be read ({reason})") from None
    except AssertionError:  # Pillow asserts that the file is open
        raise BadImageError("the file was closed before the image was loaded") from None


def _read_bytes(image: object) -> bytes:
    if isinstance(image, str | os.PathLike):
        return Path(image).read_bytes()
    data = image.read() if hasattr(image, "read") else image
    if not isinstance(data, BytesLike):
        raise BadImageError(
            f"type {type(image).__name__} is not supported as an image",
            hint="Pass a path, bytes, a binary file, a PIL image or an array.",
        )
    return bytes(data)


def _convert_array(array: np.ndarray) -> Image.Image:
    """Convert a uint8 array. Floats are rejected: white may be 1 or 255, or the values may be normalized."""
    has_image_shape = array.size and array.ndim >= 2 and array.shape[2:] in {(), (1,), (3,), (4,)}
    if array.dtype != np.uint8 or not has_image_shape:
        raise BadImageError(
            f"an array of dtype {array.dtype} and shape {array.shape} is not supported as an image",
            hint="Pass dtype uint8 and shape (height, width, 3).",
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
