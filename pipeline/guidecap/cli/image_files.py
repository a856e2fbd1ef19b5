"""Expand a command's path arguments into image files."""

import os
from collections.abc import Iterator
from pathlib import Path

from guidecap.base.errors import UserError
from guidecap.images.suffixes import FORMAT_NAMES, IMAGE_SUFFIXES, log_unsupported_images


def find_image_files(input_paths: list[Path]) -> dict[str, str]:
    """Map each image file, once, to its name relative to the directory in `input_paths` that contains it."""
    if not any(map(os.path.exists, input_paths)):
        raise UserError("there is no such file or directory", location=input_paths[0])
    images_by_absolute_path: dict[Path, tuple[str, str]] = {}
    other_files = []
    for input_path in input_paths:
        for file in _iter_files(input_path) if input_path.is_dir() else [input_path]:
            if file == input_path or file.suffix.lower() in IMAGE_SUFFIXES:
                name = file.name if file == input_path else file.relative_to(input_path).as_posix()
                images_by_absolute_path.setdefault(file.absolute(), (str(file), name))
            else:
                other_files.append(file)
    log_unsupported_images(other_files)
    if not images_by_absolute_path:
        raise UserError(f"{input_paths[0]} contains no {FORMAT_NAMES} file")
    return dict(images_by_absolute_path.values())


def _iter_files(root_directory: Path) -> Iterator[Path]:
    """Yield the files that are not hidden. Unlike a dataset's, symlinks to directories are followed."""

    def raise_error(error: OSError) -> None:
        raise error

    visited_directories = set()
    for directory, subdirectory_names, file_names in root_directory.walk(
        on_error=raise_error, follow_symlinks=True
    ):
        visited_directories.add(directory.resolve())
        subdirectory_names[:] = sorted(
            name
            for name in subdirectory_names
            if not name.startswith(".") and (directory / name).resolve() not in visited_directories
        )
        yield from (directory / name for name in sorted(file_names) if not name.startswith("."))
