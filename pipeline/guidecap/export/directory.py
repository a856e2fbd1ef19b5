"""Write a directory under a temporary name beside its target, and rename it when it is complete."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from guidecap.base import paths
from guidecap.base.errors import UserError


def get_project_directory(captioner_directory: Path) -> Path:
    """Return where the captioner's project is, if it has one. `data` may be a symlink to another disk."""
    return Path(os.path.abspath(captioner_directory / "../.."))  # noqa: PTH100


def validate_output_directory(output_directory: Path, captioner_directory: Path) -> None:
    """Raise `UserError` unless a rename can create `output_directory` without replacing any file."""
    target = output_directory.resolve()
    project_directory = get_project_directory(captioner_directory)
    if target.exists() and not target.is_dir():
        cause = "it is a file"
    elif target.exists() and any(target.iterdir()):
        cause = "the directory is not empty"
    elif target == Path.cwd() or target.is_mount():
        cause = "the working directory or a mount point cannot be replaced"
    elif any(
        target.is_relative_to(directory.resolve())
        for directory in (captioner_directory, project_directory / paths.OUT)
    ):
        cause = "it is inside a stage's output, which DVC deletes"
    else:
        return
    raise UserError(cause, location=output_directory, hint="Name a new directory for the export.")


@contextmanager
def create_directory_atomically(output_directory: Path) -> Iterator[Path]:
    """Yield an empty directory, which becomes `output_directory` if the block raises no exception."""
    target = output_directory.resolve()
    # Not hidden: after SIGKILL it remains, and may take gigabytes.
    staging_directory = target.with_name(f"{target.name[:50]}.partial-{secrets.token_hex(4)}")
    staging_directory.mkdir(parents=True)
    try:
        if target.is_dir():
            shutil.copymode(target, staging_directory)
        yield staging_directory
    except BaseException:
        shutil.rmtree(staging_directory)
        raise
    try:
        staging_directory.rename(target)  # replaces an empty directory, and fails for any other
    except OSError as error:
        raise UserError(
            f"it cannot be replaced ({error.strerror})",
            location=output_directory,
            hint=f"The complete export is in {staging_directory}.",
        ) from None
