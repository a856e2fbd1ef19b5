"""Identify image files by their suffix, without importing Pillow."""

from collections.abc import Iterable
from pathlib import Path

from guidecap.base.progress import log_message

FORMAT_NAMES = "JPEG, PNG, HEIC, AVIF, WebP, BMP, TIFF or GIF"
IMAGE_SUFFIXES = {
    *[".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".heic", ".heif", ".hif", ".avif", ".webp", ".bmp"],
    *[".tif", ".tiff", ".gif"],
}
UNSUPPORTED_SUFFIXES = {
    *[".dng", ".raw", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw"],
    *[".jxl", ".jxr", ".jp2", ".j2k", ".jpx", ".pbm", ".pgm", ".ppm", ".pnm", ".tga", ".pcx", ".qoi", ".dds"],
    *[".exr", ".hdr", ".dcm", ".fits", ".ico", ".psd", ".xcf", ".svg", ".eps", ".emf", ".wmf"],
}
MAX_LOGGED_NAMES = 10


def log_unsupported_images(paths: Iterable[str | Path]) -> int:
    """Log the `paths` that have the suffix of an unsupported image format, and return their count."""
    names = [name for name in map(str, paths) if name[name.rfind(".") :].lower() in UNSUPPORTED_SUFFIXES]
    if names:
        listed_names = ", ".join(names[:MAX_LOGGED_NAMES]) + (", ..." if names[MAX_LOGGED_NAMES:] else "")
        log_message(f"Skipping {len(names):,} images that are not {FORMAT_NAMES}: {listed_names}")
    return len(names)
