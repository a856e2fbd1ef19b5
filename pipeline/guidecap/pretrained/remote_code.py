"""Decide whether a checkpoint's own Python files may run.

The user grants that in the environment, by a digest of those files. So no parameter or captioner can grant
it, and neither a new revision nor a bundled checkpoint under a trusted name inherits it.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from guidecap.base.errors import UserError
from guidecap.base.files import hash_file, read_json
from guidecap.pretrained.checkpoint_files import list_file_names, select_metadata_files

TRUST_VARIABLE = "GUIDECAP_TRUSTED_CODE"  # digests, separated by commas
LOCAL_CLASS_REFERENCE = re.compile(r"\w+\.\w+")  # `module.Class`; `owner/name--module.Class` is remote


def list_code_files(directory: Path) -> list[Path]:
    return sorted(directory.rglob("*.py", recurse_symlinks=True))


def compute_code_digest(directory: Path) -> str:
    hashes = [
        (file.relative_to(directory).as_posix(), hash_file(file)) for file in list_code_files(directory)
    ]
    return hashlib.sha256(repr(hashes).encode()).hexdigest()[:32]


def is_code_trusted(directory: Path) -> bool:
    """Return transformers' `trust_remote_code` for the checkpoint in `directory`."""
    trusted_digests = os.environ.get(TRUST_VARIABLE, "").replace(",", " ").split()
    if not (trusted_digests and list_code_files(directory)):
        return False
    if compute_code_digest(directory) not in trusted_digests:
        return False
    _reject_external_code(directory)
    return True


def require_trusted_code(directory: Path) -> None:
    """Raise `UserError` if the checkpoint refers to custom classes that the user has not allowed."""
    _reject_external_code(directory)
    if any(_iterate_class_references(directory)) and not is_code_trusted(directory):
        raise UserError(
            "this checkpoint runs its own Python code",
            location=directory,
            hint="Read the .py files there. If you trust them, set the environment variable "
            f"{TRUST_VARIABLE}={compute_code_digest(directory)}.",
        )


def _reject_external_code(directory: Path) -> None:
    for reference in _iterate_class_references(directory):
        if not LOCAL_CLASS_REFERENCE.fullmatch(reference):
            raise UserError(
                f'this checkpoint runs "{reference}", which is not among its own files and cannot be pinned',
                location=directory,
                hint="Copy that code into a local copy of the checkpoint, and update its `auto_map`.",
            )


def _iterate_class_references(directory: Path) -> Iterator[str]:
    """Yield each string under an `auto_map` key, at any depth, of the configuration files."""

    def iterate_strings(value: object, is_in_auto_map: bool) -> Iterator[str]:
        if isinstance(value, dict):
            for key, item in value.items():
                yield from iterate_strings(item, is_in_auto_map or key == "auto_map")
        elif isinstance(value, list):
            for item in value:
                yield from iterate_strings(item, is_in_auto_map)
        elif isinstance(value, str) and is_in_auto_map:
            yield value

    for file_name in select_metadata_files(list_file_names(directory)):
        if "config" in file_name and file_name.endswith(".json"):
            try:
                document = read_json(directory / file_name)
            except ValueError as error:
                raise UserError(f"invalid JSON: {error}", location=directory / file_name) from None
            yield from iterate_strings(document, is_in_auto_map=False)
