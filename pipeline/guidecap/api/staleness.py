"""Detect that a project's captioner is stale. A copy of a captioner outside its project never is."""

import os
import re
import subprocess
import sys
from pathlib import Path

from guidecap.base import paths
from guidecap.base.errors import UserError

# The command in the dvc.lock of a project whose export stage has run.
EXPORT_COMMAND_PATTERN = re.compile(rb"(stages\.run|guidecap\.stage) export")


def find_captioner_stale_reason(captioner_directory: Path) -> str | None:
    """Run the staleness check in a subprocess, because importing DVC replaces the caller's `sys.stdout`."""
    # Not `resolve`: `data` may be a symlink to another disk.
    project_directory = Path(os.path.abspath(captioner_directory / "../.."))  # noqa: PTH100
    if not _is_exported_by_project(captioner_directory, project_directory):
        return None
    command = [sys.executable, "-P", "-m", "guidecap.runs.staleness", str(project_directory), "export"]
    environment = os.environ | {"PYTHONPATH": str(paths.PACKAGE.parent), "PYTHONIOENCODING": "utf-8"}
    process = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8", check=False)
    if process.returncode:
        raise UserError(f"{project_directory} could not be checked for changes: {process.stderr.strip()}")
    return process.stdout.strip() or None


def _is_exported_by_project(captioner_directory: Path, project_directory: Path) -> bool:
    lock_file = project_directory / "dvc.lock"
    return (
        (project_directory / paths.CAPTIONER).resolve() == captioner_directory.resolve()
        and captioner_directory.exists()
        and lock_file.is_file()
        and bool(EXPORT_COMMAND_PATTERN.search(lock_file.read_bytes()))
    )
