"""List the files of a dataset, and reject those that DVC cannot track.

DVC follows a symlink to a file, and a dependency that is itself a symlink, but ignores a symlink to a
directory inside a dependency. It would then skip the stage that rejects the symlink, so `make repro` and the
staleness check also call `reject_directory_symlinks`.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from guidecap.base import paths
from guidecap.base.directory_walk import walk_directory
from guidecap.base.errors import UserError
from guidecap.datasets.derived_files import exclude_unlisted_arrow_files, is_tool_output
from guidecap.datasets.parameter_names import DATASET_CAPTIONS, DATASET_PATH
from guidecap.datasets.readers.errors import raise_if_errors


def resolve_location(dataset_path: str, captions_path: str = ".") -> str:
    """Resolve `dataset_path/captions_path` as DVC does: `..` is collapsed before symlinks are followed."""
    return Path(os.path.normpath(f"{dataset_path}/{captions_path}")).as_posix()


def list_files(location: str) -> list[str]:
    """Return the sorted paths of all files at or under `location`, as strings: a `Path` per image is slow."""
    if Path(location).is_file():
        return [location]
    if not Path(location).is_dir():
        raise UserError(f"{location} does not exist", hint=t"Check {DATASET_PATH} and {DATASET_CAPTIONS}.")
    listing = walk_directory(location, is_excluded=is_tool_output)
    raise_if_errors([_create_symlink_error(symlink) for symlink in listing.directory_symlinks])
    return exclude_unlisted_arrow_files(listing.files)


def reject_output_overlap(dataset_directory: Path, project_directory: Path) -> None:
    """Raise `UserError` if `dataset_directory` contains, or is inside, the project's output directory."""
    output_directory = project_directory / paths.OUT
    resolved_output = output_directory.resolve()
    resolved_dataset = dataset_directory.resolve()
    if resolved_output.is_relative_to(resolved_dataset) or resolved_dataset.is_relative_to(resolved_output):
        example_directory = project_directory / paths.DATA / "photos"
        raise UserError(
            f"{dataset_directory} overlaps the pipeline's outputs in {output_directory}",
            hint=f"Move the dataset to a separate directory, such as {example_directory}.",
        )


def reject_directory_symlinks(params: Any, project_directory: Path) -> None:
    """Raise `UserError` if the dataset contains a symlink to a directory. `params` is all of params.yaml."""
    with suppress(LookupError, TypeError):  # the `check` stage reports an invalid params.yaml
        dataset_path = str(project_directory / params["dataset"]["path"])
        captions_location = resolve_location(dataset_path, params["dataset"]["captions"])
        for location in {resolve_location(dataset_path), captions_location}:
            if Path(location).exists():  # DVC fetches or reports a missing dependency
                list_files(location)


def _create_symlink_error(symlink: str) -> UserError:
    return UserError(
        f"{symlink} is a symlink to a directory, in which DVC cannot detect changes",
        hint=t"Replace the symlink with the directory, or set {DATASET_PATH}={Path(symlink).resolve()}",
    )
