"""The inputs that dvc.yaml declares for a stage, and checks that they do not change while the stage runs.

DVC hashes a stage's inputs only after the stage ends. If an input were edited in the meantime, the old result
would be cached permanently under the new value. So the inputs are compared before and after the stage.
"""

import hashlib
import itertools
import os
import re
from collections.abc import Container, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from guidecap.base import paths
from guidecap.base.directory_walk import walk_directory
from guidecap.base.errors import UserError
from guidecap.base.files import hash_file, parse_yaml
from guidecap.base.legacy_defaults import resolve_defaults
from guidecap.base.nested_keys import flatten_mapping, get_nested_value
from guidecap.datasets.names import is_image
from guidecap.runner.fingerprints import compute_stage_fingerprint, read_workspace_sources

PLACEHOLDER_PATTERN = re.compile(r"\$\{(.+?)\}")

_parse_yaml_cached = cache(parse_yaml)  # a stage reads each file twice, usually with the same content


def _read_yaml_cached(file: Path) -> Any:
    return _parse_yaml_cached(file.read_bytes(), str(file))


class StageInputs:
    """A snapshot of a stage's parameters and dependencies.

    DVC interpolates `${...}` once, at startup. `arguments` has the values that it used: `--decoder lstm`.
    """

    def __init__(self, stage_name: str, arguments: Sequence[str] = ()) -> None:
        definition = _read_yaml_cached(Path("dvc.yaml"))["stages"][stage_name]
        self.stage_name = stage_name
        self._arguments = arguments
        self._all_params = _read_yaml_cached(paths.PARAMS)
        self.is_distributed = definition.get("meta", {}).get("distributed", False)
        self.dependencies = list(map(self._interpolate_params, definition["deps"]))
        self.params: dict[str, Any] = {}
        for entry in definition.get("params", []):
            if isinstance(entry, str):
                dotted_key = self._interpolate_params(entry)
                self.params[dotted_key] = self._get_parameter(dotted_key)
            else:  # the whole file
                self.params[str(paths.PARAMS)] = self._all_params
        self.snapshot = {f"parameter {key}": repr(value) for key, value in self.params.items()}
        self._file_signatures = self._compute_file_signatures()
        self.snapshot |= self._file_signatures

    def compute_digest(self, ignored_keys: Container[str] = ()) -> str:
        """Return the key of the checkpoints from which a stage with these inputs may resume.

        It does not depend on the parameters whose dotted keys are in `ignored_keys`.
        """
        params = {
            key: value for key, value in flatten_mapping(self.params).items() if key not in ignored_keys
        }
        return hashlib.sha256(repr((params, self._file_signatures)).encode()).hexdigest()[:24]

    def require_current_fingerprint(self) -> None:
        """Raise `UserError` unless the fingerprint that DVC will record matches the code on disk."""
        fingerprint_file = paths.CODE / self.stage_name
        if fingerprint_file.as_posix() not in self.dependencies:
            return
        with suppress(FileNotFoundError):
            recorded = fingerprint_file.read_text()
            if recorded == compute_stage_fingerprint(
                self.stage_name, self._all_params, read_workspace_sources()
            ):
                return
        raise UserError(
            f"The code of {self.stage_name} has changed since check ran", hint="Run `dvc repro` again."
        )

    def require_unchanged_inputs(self) -> None:
        """Raise `UserError` if a parameter, a dependency or the code has changed since the snapshot."""
        current_inputs = StageInputs(self.stage_name, self._arguments)
        if differences := self.snapshot.items() ^ current_inputs.snapshot.items():
            input_name = min(name for name, _ in differences)
            raise UserError(f"{input_name} changed while {self.stage_name} ran", hint="Run the stage again.")
        current_inputs.require_current_fingerprint()

    def _get_parameter(self, dotted_key: str) -> Any:
        values = resolve_defaults(self._all_params)
        try:
            return get_nested_value(values, dotted_key)
        except KeyError:
            raise UserError(f"{dotted_key} is missing", location=paths.PARAMS) from None

    def _interpolate_params(self, text: str) -> str:
        """Replace each `${key}` in `text`, and reject a value that differs from the one that DVC used."""
        option_values = dict(itertools.pairwise(self._arguments))

        def resolve_placeholder(match: re.Match[str]) -> str:
            dotted_key = match[1]
            current_value = str(self._get_parameter(dotted_key))
            option = f"--{dotted_key.rpartition('.')[2]}"
            if option_values.get(option, current_value) != current_value:
                raise UserError(
                    f"{dotted_key} has changed since DVC started",
                    location=paths.PARAMS,
                    hint="Run DVC again.",
                )
            return current_value

        return PLACEHOLDER_PATTERN.sub(resolve_placeholder, text)

    def _compute_file_signatures(self) -> dict[str, str]:
        """Map each dependency file to its hash. Images are too slow to hash twice: use size and mtime."""
        files = [dependency for dependency in self.dependencies if Path(dependency).is_file()]
        for dependency in set(map(os.path.normpath, self.dependencies)):
            files += walk_directory(dependency, ignore_errors=True).files
        signatures = {}
        for file in sorted(files):
            with suppress(OSError):  # a dangling symlink, or a file that was deleted after the listing
                if is_image(file):
                    stat = os.stat(file)  # noqa: PTH116 - constructing a Path for each of 100,000 images is slow
                    signatures[file] = f"{stat.st_size} {stat.st_mtime_ns}"
                else:
                    signatures[file] = hash_file(Path(file))
        return signatures
