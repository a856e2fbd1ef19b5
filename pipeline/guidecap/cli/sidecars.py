"""Captions beside their images: text files for the pipeline and other trainers, XMP for photo managers."""

import itertools
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from guidecap.base.atomic import write_bytes_atomically
from guidecap.base.files import hash_file
from guidecap.datasets import xmp
from guidecap.datasets.origin import (
    has_human_text,
    hash_text,
    read_generated_hashes,
    read_human_hashes,
    record_generated_lines,
)
from guidecap.images.suffixes import IMAGE_SUFFIXES

_INVALID_XML_CHARACTERS = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


class SidecarWriter:
    """Writes `dog.txt` for `dog.jpg`; or `dog.jpg.txt` if that exists, or if there is a `dog.png` too."""

    def __init__(self, overwrite: bool) -> None:
        self.overwrite = overwrite
        self.backups: list[Path] = []
        self._count_image_stems = cache(_count_image_stems)
        self._generated_file_hashes: dict[Path, str] = {}  # of the sidecars that need no backup

    def select_images(self, images: Iterable[str]) -> list[str]:
        """Return the `images` to caption. Origins are read now, since each write changes the manifest."""
        selected_images = list(filter(self._should_write, images))
        files = (file for image in selected_images for file in _get_sidecar_paths(image))
        self._generated_file_hashes = {file: hash_file(file) for file in files if _is_generated(file)}
        return selected_images

    def write_captions(self, image: str, captions: Iterable[str]) -> None:
        """Write one caption per line, atomically. A file with a person's text is backed up first."""
        if not self._should_write(image):  # another process may have created it since `select_images`
            return
        file = self._select_path(*_get_sidecar_paths(image))
        human_hashes: set[str] = set()  # never recorded, so that a restored backup is still human text
        if file.is_file() and self._generated_file_hashes.get(file) != hash_file(file):
            self.backups.append(_create_backup(file))
            human_hashes = read_human_hashes(file)
        lines = [" ".join(caption.split()) for caption in captions]
        record_generated_lines(
            file, (line for line in lines if hash_text(line) not in human_hashes), Path(image)
        )
        _replace_file(file, "".join(f"{line}\n" for line in lines).encode())

    def find_human_sidecars(self, images: Iterable[str]) -> list[Path]:
        """Return the sidecars of `images` that a person wrote or edited."""
        return [file for image in images for file in _get_sidecar_paths(image) if has_human_text(file)]

    def _select_path(self, short_path: Path, long_path: Path) -> Path:
        is_stem_shared = self._count_image_stems(short_path.parent)[short_path.stem.casefold()] > 1
        return long_path if is_stem_shared or os.path.lexists(long_path) else short_path

    def _should_write(self, image: str) -> bool:
        return self.overwrite or not any(map(os.path.lexists, _get_sidecar_paths(image)))


class XmpSidecarWriter(SidecarWriter):
    """Sets the description in `dog.jpg.xmp`, or in an existing `dog.xmp`, and retains the other fields."""

    def __init__(self, overwrite: bool) -> None:
        super().__init__(overwrite)
        self._generated_hashes: dict[Path, set[str]] = {}  # of the descriptions that need no backup
        self._embedded_descriptions: dict[str, list[str]] = {}  # by image

    def select_images(self, images: Iterable[str]) -> list[str]:
        from guidecap.datasets.readers.photo_metadata import read_embedded_description

        selected_images = []
        for image in filter(self._should_write, images):
            self._embedded_descriptions[image] = read_embedded_description(image)
            self._generated_hashes |= {file: read_generated_hashes(file) for file in xmp.get_xmp_paths(image)}
            # A photo manager would show the sidecar's description instead of the embedded one.
            if self.overwrite or not self._embedded_descriptions[image]:
                selected_images.append(image)
        return selected_images

    def write_captions(self, image: str, captions: Iterable[str]) -> None:
        """Write the first of `captions`. Raise `XmpError` if the existing sidecar is invalid."""
        if not self._should_write(image):
            return
        short_path, long_path = xmp.get_xmp_paths(image)
        file = self._select_path(short_path, long_path) if short_path.exists() else long_path
        packet = file.read_bytes() if file.exists() else b""
        caption = " ".join(_INVALID_XML_CHARACTERS.sub(" ", next(iter(captions))).split())
        updated_packet = xmp.set_description(packet, caption)
        human_hashes = set(map(hash_text, xmp.read_descriptions(packet).values()))
        human_hashes -= self._generated_hashes.get(file, set())
        if human_hashes:
            self.backups.append(_create_backup(file))
        human_hashes.update(map(hash_text, self._embedded_descriptions.get(image, [])))
        if hash_text(caption) not in human_hashes:
            record_generated_lines(file, [caption], Path(image))
        _replace_file(file, updated_packet)

    def find_human_sidecars(self, images: Iterable[str]) -> list[Path]:
        files = (file for image in images for file in xmp.get_xmp_paths(image))
        return [file for file in files if _hash_xmp_captions(file) - read_generated_hashes(file)]

    def _should_write(self, image: str) -> bool:
        return self.overwrite or not any(map(_hash_xmp_captions, xmp.get_xmp_paths(image)))


def _hash_xmp_captions(file: Path) -> set[str]:
    """Return the hashes of the descriptions in `file`, except a camera's default."""
    from guidecap.datasets.readers.photo_metadata import is_default_description

    with suppress(OSError, xmp.XmpError):  # `write_captions` reports an invalid file
        texts = xmp.read_descriptions(file.read_bytes()).values()
        return {hash_text(text) for text in texts if not is_default_description(text)}
    return set()


def _replace_file(file: Path, content: bytes) -> None:
    if file.is_symlink():  # its target may be another image's caption, outside this directory
        file.unlink()
    write_bytes_atomically(file, content)


def _is_generated(file: Path) -> bool:
    return os.access(file, os.R_OK) and file.is_file() and not has_human_text(file)


def _create_backup(file: Path) -> Path:
    """Copy `file` to the first unused name of `dog.txt.1.bak`, `dog.txt.2.bak` and so on."""
    candidates = (file.with_name(f"{file.name}.{number}.bak") for number in itertools.count(1))
    backup = next(itertools.filterfalse(os.path.lexists, candidates))
    shutil.copy2(file, backup)
    return backup


def _get_sidecar_paths(image: str) -> tuple[Path, Path]:
    image_path = Path(image)
    return image_path.parent / f"{image_path.stem}.txt", image_path.parent / f"{image_path.name}.txt"


def _count_image_stems(directory: Path) -> Counter[str]:
    return Counter(
        file.stem.casefold() for file in directory.iterdir() if file.suffix.lower() in IMAGE_SUFFIXES
    )
