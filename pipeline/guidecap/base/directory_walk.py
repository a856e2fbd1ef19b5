"""List a directory recursively as DVC does: without ignored names, and without following symlinks."""

import os
from collections.abc import Callable
from typing import NamedTuple

from guidecap.base.paths import is_ignored_name


class DirectoryListing(NamedTuple):
    """Sorted paths. They are strings, because creating a `Path` for each of 100,000 images is slow."""

    files: list[str]  # including symlinks to files, and dangling symlinks
    directory_symlinks: list[str]


def walk_directory(
    directory: str, *, is_excluded: Callable[[str], object] | None = None, ignore_errors: bool = False
) -> DirectoryListing:
    """List the entries under `directory`, except names that `is_ignored_name` or `is_excluded` matches.

    With `ignore_errors`, a directory that cannot be listed is skipped and raises no `OSError`.
    """

    def is_included(name: str) -> bool:
        return not (is_ignored_name(name) or (is_excluded and is_excluded(name)))

    def raise_error(error: OSError) -> None:
        raise error

    files: list[str] = []
    directory_symlinks: list[str] = []
    walk = os.walk(directory, onerror=None if ignore_errors else raise_error)
    for parent, directory_names, file_names in walk:
        directory_names[:] = filter(is_included, directory_names)
        parent_prefix = parent.replace(os.sep, "/") + "/"
        files += (parent_prefix + name for name in filter(is_included, file_names))
        subdirectories = (parent_prefix + name for name in directory_names)
        directory_symlinks += filter(os.path.islink, subdirectories)
    return DirectoryListing(sorted(files), sorted(directory_symlinks))
