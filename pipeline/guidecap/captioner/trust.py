"""Record the custom decoder files that this user exported, which load without `--trust-code`."""

import hashlib
from pathlib import Path

from guidecap.base import paths


def mark_as_trusted(source_file: Path, trusted_path: Path) -> None:
    """Trust the content of `source_file` whenever it is located at `trusted_path`."""
    _get_marker_path(source_file, trusted_path).mkdir(parents=True, exist_ok=True)


def is_trusted_code(source_file: Path, trusted_path: Path | None = None) -> bool:
    """Return whether `source_file` was marked for `trusted_path`, which defaults to its own path."""
    return source_file.is_file() and _get_marker_path(source_file, trusted_path or source_file).exists()


def _get_marker_path(source_file: Path, trusted_path: Path) -> Path:
    """Markers are in the user's cache, so that a directory from someone else cannot contain one."""
    digest = hashlib.sha256(bytes(trusted_path.parent.resolve()) + source_file.read_bytes()).hexdigest()
    return paths.get_user_cache_directory() / "own-code" / digest
