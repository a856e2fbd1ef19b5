"""Keep a dataset inside the project out of git, and readable from an experiment's temporary copy.

`dvc exp run` commits each dependency that git does not ignore, even that of a skipped stage. So .gitignore
ignores everything except the project files, and the `check` stage calls `prepare_dataset_access`.
"""

import os
from pathlib import Path

from guidecap.base import paths
from guidecap.base.errors import UserError
from guidecap.base.git import run_git
from guidecap.base.progress import log_message
from guidecap.datasets.corrections import NO_CORRECTIONS, count_reverted_records
from guidecap.datasets.file_listing import list_files, reject_output_overlap, resolve_location
from guidecap.datasets.params import DatasetParams

# An output of `check` that neither git nor DVC stores. A new copy has none, so DVC runs `check` there.
MARKER_FILE = paths.OUT / "dataset_access"


def prepare_dataset_access(params: DatasetParams) -> None:
    workspace_directory = paths.get_workspace_directory().resolve()
    locations = {
        "dataset.path": resolve_location(params.path),
        "dataset.captions": resolve_location(params.path, params.captions),
    }
    for parameter_name, location in locations.items():
        if workspace_directory != Path.cwd():
            _link_workspace_files(parameter_name, Path(location), workspace_directory)
        _validate_git_ignores(parameter_name, location)
    _prepare_corrections(workspace_directory)
    MARKER_FILE.parent.mkdir(parents=True, exist_ok=True)
    MARKER_FILE.write_bytes(b"The check stage has run in this directory.\n")


def _prepare_corrections(workspace_directory: Path) -> None:
    if not paths.CORRECTIONS.exists():  # DVC has no optional dependency
        paths.CORRECTIONS.write_bytes(NO_CORRECTIONS)
    # They are not restored here, so that an old commit or experiment reproduces its own result.
    if reverted_count := count_reverted_records(workspace_directory):
        log_message(
            f"{paths.CORRECTIONS} lacks {reverted_count:,} of the corrections made in this project, as after "
            "`dvc exp apply` or `git checkout`. `guidecap review` restores them when it starts."
        )


def _link_workspace_files(parameter_name: str, location: Path, workspace_directory: Path) -> None:
    """Symlink each file of `workspace_directory / location` that is missing from the temporary copy."""
    if location.is_absolute():
        return
    source_path = Path(os.path.normpath(workspace_directory / location))
    if not source_path.is_relative_to(workspace_directory):
        raise UserError(
            f"{parameter_name} resolves to {location}, a relative path outside the project, which `--temp` "
            "and `--queue` do not support",
            location=paths.PARAMS,
            hint=f"Set dataset.path to an absolute path; the data is in {source_path}.",
        )
    if any(Path(f"{path}.dvc").is_file() for path in (location, *location.parents)):
        return  # DVC has checked out the version that the experiment was queued with
    # A stage must not write through a symlink into the workspace.
    reject_output_overlap(source_path, workspace_directory)
    for source_file in list_files(str(source_path)):
        link_path = Path(source_file).relative_to(workspace_directory)
        if not link_path.exists(follow_symlinks=False):
            link_path.parent.mkdir(parents=True, exist_ok=True)
            link_path.symlink_to(source_file)


def _validate_git_ignores(parameter_name: str, location: str) -> None:
    """Raise `UserError` if `location` contains a file that git neither tracks nor ignores."""
    relative_path = os.path.relpath(location)
    if Path(relative_path).is_relative_to(".."):
        return
    pathspecs = [f":(literal){relative_path}", ":(exclude)*.dvc"]
    output = run_git(
        Path(), "ls-files", "-z", "--others", "--exclude-standard", "--", *pathspecs, check=False
    )
    if untracked_file := output.partition("\0")[0]:
        raise UserError(
            f"{parameter_name} includes {untracked_file}, which `dvc exp run` would commit to git",
            location=paths.PARAMS,
            hint=f"Add the line /{relative_path} to the end of .gitignore, or track the data with `git add`.",
        )
