"""Atomic file replacement: after any failure, the target has either its old or its new content."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replace_atomically(target: Path) -> Iterator[Path]:
    """Yield the path of an empty temporary file, which replaces `target` if the block raises no exception.

    An existing `target` keeps its mode. If it is a symlink, the file that it points to is replaced.
    Missing parent directories are created.
    """
    resolved_target = target.resolve()
    resolved_target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = resolved_target.with_name(f".guidecap-{secrets.token_hex(8)}.tmp")
    try:
        is_replacement = resolved_target.exists()
        temporary_path.touch(mode=0o600 if is_replacement else 0o666, exist_ok=False)
        yield temporary_path
        with temporary_path.open("rb+") as stream:
            os.fsync(stream.fileno())  # some file systems report a full disk only here
        if is_replacement:
            shutil.copymode(resolved_target, temporary_path)
        temporary_path.replace(resolved_target)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):
            error.filename = str(target)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes_atomically(target: Path, content: bytes) -> None:
    with replace_atomically(target) as temporary_path:
        temporary_path.write_bytes(content)


def remove_orphaned_files(directory: Path) -> None:
    """Delete the temporary files that killed processes left. The caller must hold a lock on `directory`."""
    for path in directory.glob(".guidecap-*.tmp"):
        path.unlink(missing_ok=True)
