"""Run git, and check that a repository is usable by DVC."""

import getpass
import os
import shutil
import subprocess
from pathlib import Path

from guidecap.base.errors import UserError
from guidecap.base.progress import log_message

# Inside a git hook, these variables point to the hook's repository.
REPOSITORY_VARIABLES = {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"}
# DVC supports no other formats. These variables override git's configuration; an older git ignores them.
DEFAULT_FORMATS = {"GIT_DEFAULT_HASH": "sha1", "GIT_DEFAULT_REF_FORMAT": "files"}


def run_git(directory: Path, *arguments: str, check: bool = True) -> str:
    """Run git in `directory` and return its stdout. Without `check`, a failure returns an empty string."""
    if not shutil.which("git"):
        raise UserError("git is not on PATH, and DVC needs it to store experiments", hint="Install git.")
    environment = {name: value for name, value in os.environ.items() if name not in REPOSITORY_VARIABLES}
    environment |= DEFAULT_FORMATS
    result = subprocess.run(
        ["git", *arguments], cwd=directory, env=environment, capture_output=True, errors="replace"
    )
    if check and result.returncode:
        output = (result.stderr or result.stdout).strip()
        raise UserError(f"`git {arguments[0]}` failed in {directory}:\n{output}")
    return "" if result.returncode else result.stdout


def validate_repository_format(project_directory: Path) -> None:
    """Raise `UserError` if `project_directory` has a git repository in a format that DVC cannot read."""
    git_directory = project_directory.absolute() / ".git"
    if git_directory.is_file():  # a worktree or a submodule
        common_directory = run_git(project_directory, "rev-parse", "--git-common-dir").strip()
        git_directory = project_directory / common_directory
    for key, supported_value in ("extensions.objectFormat", "sha1"), ("extensions.refStorage", "files"):
        # With --file, a git that does not support the format can still read the setting.
        value = run_git(Path(), "config", "--file", str(git_directory / "config"), key, check=False).strip()
        if value and value != supported_value:
            raise UserError(
                f"The git repository in {project_directory.resolve()} has {key}={value}, but DVC "
                f"supports only {supported_value}",
                hint="Use a new directory, or a repository created with "
                "GIT_DEFAULT_HASH=sha1 and GIT_DEFAULT_REF_FORMAT=files.",
            )


def ensure_identity(project_directory: Path) -> None:
    """Set `user.name` and `user.email` in the repository if they are missing: `dvc exp run` commits."""
    if run_git(project_directory, "-c", "user.useConfigOnly=true", "var", "GIT_COMMITTER_IDENT", check=False):
        return
    try:
        user_name = getpass.getuser()
    except KeyError, OSError:  # a container's user may have no name
        user_name = "guidecap"
    for key, value in ("user.name", user_name), ("user.email", f"{user_name}@localhost"):
        if not run_git(project_directory, "config", key, check=False):
            run_git(project_directory, "config", key, value)
            log_message(f"git has no {key}, so this project uses {value}. To change it: git config {key} ...")
