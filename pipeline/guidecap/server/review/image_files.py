"""Open an image of the dataset, which may have changed on disk since the server listed it."""

from contextlib import AbstractContextManager

from PIL import Image

from guidecap.datasets.inventory import ListedImage
from guidecap.images.decoding import BadImageError, decode_image, read_verified_bytes


def open_listed_image(image: ListedImage, min_side: int) -> AbstractContextManager[Image.Image]:
    """See `decode_image`. Every failure is a `BadImageError`."""
    try:
        return decode_image(read_verified_bytes(image.path, image.sha256), min_side)
    except BadImageError, OSError:
        cause = "The image file has been changed, moved or made unreadable"
        raise BadImageError(cause, hint="Restart `guidecap review`.") from None
