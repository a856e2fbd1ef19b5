"""The checks that `make repro` runs in a clone before DVC starts."""

from pathlib import Path

from guidecap.base import paths
from guidecap.base.errors import exit_on_error
from guidecap.base.files import read_yaml
from guidecap.base.git import ensure_identity, validate_repository_format
from guidecap.datasets.file_listing import reject_directory_symlinks

if __name__ == "__main__":
    with exit_on_error():
        paths.validate_project_path(Path())
        validate_repository_format(Path())
        reject_directory_symlinks(read_yaml(paths.PARAMS), Path())
        ensure_identity(Path())
