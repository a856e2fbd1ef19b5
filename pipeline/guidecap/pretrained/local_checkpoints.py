"""A checkpoint in a local directory. A digest of its content takes the role of the hub's commit hash."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from guidecap.base import paths
from guidecap.base.atomic import write_bytes_atomically
from guidecap.base.errors import UserError
from guidecap.base.files import hash_file
from guidecap.pretrained.checkpoint_files import (
    CONFIG_FILE,
    list_file_names,
    select_metadata_files,
    select_weight_files,
)

LOCAL_REFERENCE_START = re.compile(r"(~|\.\.?|[A-Za-z]:)?[/\\]")
DIGEST_LENGTH = 40  # that of a commit hash
MIN_CACHED_FILE_SIZE = 1 << 20  # bytes. Hashing a smaller file takes about a millisecond.


def is_local_reference(reference: str) -> bool:
    """Return whether `reference` is a path. A relative one starts with ./ or ../, unlike `owner/name`."""
    return bool(LOCAL_REFERENCE_START.match(reference))


def resolve_directory(name: str, project_directory: Path | None = None) -> Path:
    """Return the absolute path of `name`. An experiment's temporary copy uses the workspace's directory."""
    return ((project_directory or paths.get_workspace_directory()) / Path(name).expanduser()).resolve()


def compute_directory_digest(directory: Path) -> str:
    """Hash the checkpoint's files in `directory`, and record that a checkpoint with that digest is there."""
    file_names = list_file_names(directory) if directory.is_dir() else []
    weight_names = select_weight_files(file_names)
    if CONFIG_FILE not in file_names or not weight_names:
        cause = (
            f"it needs {CONFIG_FILE} and weights" if directory.is_dir() else "the directory does not exist"
        )
        raise UserError(
            f"this is not a checkpoint, because {cause}",
            location=directory,
            hint="Pass a directory that `save_pretrained` wrote for a whole model and for its processor.",
        )
    names = [*select_metadata_files(file_names), *weight_names]
    file_hashes = [(name, _hash_file_once(directory / name)) for name in names]
    digest = hashlib.sha256(repr(file_hashes).encode()).hexdigest()[:DIGEST_LENGTH]
    if _read_cache_entry(digest) != bytes(directory):
        _write_cache_entry(digest, bytes(directory))
    return digest


def locate_directory(name: str, digest: str) -> Path:
    """Return a directory whose content has `digest`: `name`, or else the last one that had it.

    The latter lets a captioner find a relative `name` from outside its project.
    """
    candidates = [resolve_directory(name)]
    if recorded_path := _read_cache_entry(digest):
        candidates.append(Path(os.fsdecode(recorded_path)))
    for directory in candidates:
        with suppress(UserError):
            if compute_directory_digest(directory) == digest:
                return directory
    existing_directory = next(filter(Path.is_dir, candidates), None)
    if existing_directory:
        raise UserError(
            "the checkpoint's files have changed since they were used",
            location=existing_directory,
            hint="Restore them, or run `dvc repro` in the project to train on the new files.",
        )
    raise UserError(
        f"The checkpoint directory {name} does not exist",
        hint="Restore it. To use a captioner without it, export with export.bundle_backbone=true.",
    )


def _hash_file_once(file: Path) -> str:
    """Return the SHA-256 of `file`. It is cached by ctime too, which a tool that restores mtime changes."""
    stat = file.stat()
    if stat.st_size < MIN_CACHED_FILE_SIZE:
        return hash_file(file)
    signature = (file.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    cache_key = hashlib.sha256(ascii(signature).encode()).hexdigest()
    if cached_hash := _read_cache_entry(cache_key):
        return cached_hash.decode()
    file_hash = hash_file(file)
    _write_cache_entry(cache_key, file_hash.encode())
    return file_hash


def _get_cache_file(key: str) -> Path:
    return paths.get_user_cache_directory() / "checkpoints" / key


def _read_cache_entry(key: str) -> bytes | None:
    with suppress(OSError):
        return _get_cache_file(key).read_bytes()
    return None


def _write_cache_entry(key: str, content: bytes) -> None:
    with suppress(OSError):  # a read-only cache only costs time
        write_bytes_atomically(_get_cache_file(key), content)
