"""Read a run's parameters and outputs from the workspace, a commit or an experiment, without a checkout."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from dvc.exceptions import DvcException
from dvc.repo import Repo
from dvc.scm import RevError

from guidecap.base import paths
from guidecap.base.errors import UserError
from guidecap.base.files import parse_yaml
from guidecap.base.legacy_defaults import resolve_defaults
from guidecap.base.nested_keys import flatten_mapping
from guidecap.config.schema import validate_config

WORKSPACE = "workspace"


def flatten_params(values: dict[str, Any]) -> dict[str, Any]:
    """Return every parameter by its dotted key. One that `values` predates has its default value."""
    explicit_values = flatten_mapping(resolve_defaults(values))
    try:
        return flatten_mapping(validate_config(values).model_dump()) | explicit_values
    except UserError:
        return explicit_values


class Run:
    """A read-only view of a project. `name` is `workspace`, a git revision or an experiment's name.

    If `revision`, a commit hash, is passed, `name` is only the display name.
    """

    def __init__(self, name: str, project_directory: Path | None = None, revision: str | None = None) -> None:
        self.name = name
        self.project_directory = project_directory or paths.find_project_directory()
        self.is_commit = bool(revision) or name != WORKSPACE
        self._exit_stack = ExitStack()  # keeps `repo` switched to the commit for this object's lifetime
        directories = (self.project_directory, *self.project_directory.parents)
        has_git = any((directory / ".git").exists() for directory in directories)
        dvc_config = {} if has_git or self.is_commit else {"core": {"no_scm": True}}  # a deployed copy
        try:
            # `dvc.api` would be shorter, but fails on a project in a subdirectory of the git repository.
            self.repo = Repo(str(self.project_directory), config=dvc_config, uninitialized=True)
            if not name or ":" in name:  # git resolves HEAD:directory to a tree
                raise RevError(name)
            if self.is_commit:
                self._exit_stack.enter_context(self.repo.switch(revision or name))
        except RevError:
            raise UserError(
                f'"{name}" does not identify exactly one commit or experiment',
                hint=f"See `git log`, `dvc exp list -A` and {paths.CROSSVAL}, or use {WORKSPACE}.",
            ) from None
        except DvcException as error:
            raise UserError(str(error), location=name) from None

    def read_file(self, path: Path) -> bytes:
        """Read `path`, relative to the project directory, from disk, git, DVC's cache or DVC's remote."""
        if path.is_relative_to(paths.OUT) and self._has_0_1_output_layout:
            path = paths.DATA / path.relative_to(paths.OUT)
        if not self.is_commit:
            return self._resolve_workspace_path(path).read_bytes()
        with self._translate_fetch_errors(path):
            return self.repo.dvcfs.read_bytes(f"/{path.as_posix()}")

    def fetch_directory(self, path: Path, output_directory: Path) -> Path:
        """Return a local directory with the content of `path`. A commit's is copied to `output_directory`."""
        if not self.is_commit:
            return self._resolve_workspace_path(path)
        with self._translate_fetch_errors(path):
            self.repo.dvcfs.get(f"/{path.as_posix()}", str(output_directory), recursive=True)
        return output_directory

    @cached_property
    def params(self) -> dict[str, Any]:
        values = parse_yaml(self.read_file(paths.PARAMS), f"{paths.PARAMS} in {self.name}")
        return values if isinstance(values, dict) else {}

    @cached_property
    def flat_params(self) -> dict[str, Any]:
        return flatten_params(self.params)

    @cached_property
    def hardware(self) -> dict[str, Any]:
        """The resolved precision and device of each stage. guidecap 0.1 did not record them."""
        with suppress(UserError, ValueError):
            train_metrics = json.loads(self.read_file(paths.METRICS / "train.json"))
            return flatten_mapping(train_metrics.get("hardware", {}), "hardware.")
        return {}

    @cached_property
    def _has_0_1_output_layout(self) -> bool:
        """Whether the outputs are directly in data/, where guidecap 0.1 wrote them."""
        with suppress(UserError):
            return b"path: data/images.parquet" in self.read_file(Path("dvc.lock"))
        return False

    def _resolve_workspace_path(self, path: Path) -> Path:
        workspace_path = self.project_directory / path
        if not workspace_path.exists():
            raise UserError(
                f"{path} does not exist", location=self.name, hint="Run `dvc repro` or `dvc pull`."
            )
        return workspace_path

    @contextmanager
    def _translate_fetch_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except Exception:  # each type of remote raises different exceptions
            raise UserError(
                f"{path} is not available on this machine; the run is from another machine or is incomplete",
                location=self.name,
                hint="Run `dvc fetch --all-commits` or `dvc exp pull`, or select a local run.",
            ) from None
