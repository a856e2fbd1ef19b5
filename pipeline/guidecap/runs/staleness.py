"""Detect outputs that do not correspond to a run's parameters, data and code.

`dvc status` is not sufficient: it reports a new comment as a change, cannot inspect a commit, and fails while
a stage runs. It also reports a file that was never pulled; here, dvc.lock is trusted for a missing file.
"""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from dvc.exceptions import DvcException
from dvc.output import Output
from dvc.stage import Stage

from guidecap.base import paths
from guidecap.base.errors import UserError, exit_on_error
from guidecap.base.nested_keys import flatten_mapping
from guidecap.datasets.file_listing import reject_directory_symlinks
from guidecap.pretrained.local_checkpoints import is_local_reference
from guidecap.pretrained.model_spec import ModelSpec
from guidecap.runner import fingerprints, model_lock
from guidecap.runs.crossval import CrossValidation
from guidecap.runs.run import WORKSPACE, Run

_MISSING = object()


def find_stale_reason(run: Run, stage_name: str) -> str | None:
    """Return the first reason that the outputs of `stage_name` in `run` are stale, or None."""
    params = run.params  # an unreadable params.yaml is an error, not a reason to rerun a stage
    if not run.is_commit:
        try:
            reject_directory_symlinks(params, run.project_directory)
        except UserError as error:
            return error.cause
    try:
        checker = _StalenessChecker(run)
        if stage_name not in checker.stages:
            return None
        return next(checker.iter_reasons(checker.stages[stage_name]), None)
    except DvcException as error:
        raise UserError(str(error), location=run.name) from None


def check_freshness(run: Run | CrossValidation, stage_name: str, allow_stale: bool) -> list[str]:
    """Raise `UserError` if the stage is stale. With `allow_stale`, return the message as a warning."""
    reason = None if isinstance(run, CrossValidation) else find_stale_reason(run, stage_name)
    if not reason:
        return []
    cause = f"{run.name} is out of date: {reason}"
    if not allow_stale:
        raise UserError(
            cause, hint=f"Run `dvc repro {stage_name}` there, or add --allow-stale to use the stale outputs."
        )
    return [f"{cause}."]


class _StalenessChecker:
    """Compares the stages of one run with their entries in dvc.lock."""

    # Whether a dependency of `check` has changed, by its git object id and its hash in dvc.lock.
    _change_cache: ClassVar[dict[tuple[str, str], bool]] = {}

    def __init__(self, run: Run) -> None:
        self.run = run
        pipeline_path = run.repo.fs.join(run.repo.root_dir, "dvc.yaml")
        self.stages = {stage.name: stage for stage in run.repo.index.stages if stage.path == pipeline_path}
        self._outputs = list(run.repo.index.outs)
        self._visited_stages = {self.stages.get("check")}

    def iter_reasons(self, stage: Stage) -> Iterator[str]:
        """Yield the reasons that `stage` is stale, those of its upstream stages first."""
        if stage in self._visited_stages:
            return
        self._visited_stages.add(stage)
        stage_name = getattr(stage, "name", "`dvc add`")
        dependencies = [] if stage.frozen else stage.deps
        for upstream_output in filter(None, map(self._find_upstream_output, dependencies)):
            yield from self.iter_reasons(upstream_output.stage)
        if not all(output.hash_info for output in stage.outs):
            yield f"{stage_name} has not run under this dvc.yaml"
        for dependency in dependencies:
            for changed_input in self._find_changed_inputs(dependency):
                yield f"{changed_input} has changed since {stage_name} ran"
        if stage.changed_stage():
            yield f"the command has changed since {stage_name} ran"
        for output in filter(self._is_modified, stage.outs):
            yield f"{output.def_path} differs from the output that {stage_name} recorded"

    def _find_changed_inputs(self, dependency: Output) -> list[str]:
        """Describe each change to `dependency` since its stage ran."""
        if dependency in dependency.stage.params:
            return self._find_changed_parameters(dependency)
        upstream_output = self._find_upstream_output(dependency)
        if not upstream_output:
            return [dependency.def_path] if self._is_modified(dependency) else []
        if changed_model := self._changed_models.get(Path(dependency.def_path)):
            return [changed_model]
        if upstream_output.fs_path == dependency.fs_path:
            upstream_entry = upstream_output
        else:
            upstream_entry = upstream_output.get_obj(dependency.fs_path)  # None if it was never pulled
        recorded_hash = dependency.hash_info.value
        is_changed = upstream_entry is not None and upstream_entry.hash_info.value != recorded_hash
        if upstream_output.def_path != paths.CODE.as_posix():
            return [dependency.def_path] if is_changed else []
        if upstream_entry is None or not self._is_check_current:
            stage_name = dependency.stage.name
            fingerprint = fingerprints.compute_stage_fingerprint(stage_name, self.run.params, self._sources)
            is_changed = hashlib.md5(fingerprint.encode()).hexdigest() != recorded_hash
        return ["the code"] if is_changed else []

    def _find_changed_parameters(self, dependency: Output) -> list[str]:
        """Return the changed dotted keys. DVC would reparse the file per stage, and name only a section."""
        if dependency.def_path != str(paths.PARAMS) or not dependency.params:
            return [dependency.def_path] if dependency.workspace_status() else []
        recorded_values = flatten_mapping(dependency.hash_info.value or {})
        prefixes = tuple(f"{key}." for key in dependency.params)
        current_values = {
            key: value
            for key, value in flatten_mapping(self.run.params).items()
            if f"{key}.".startswith(prefixes)
        }
        return [
            key
            for key in current_values | recorded_values
            if current_values.get(key, _MISSING) != recorded_values.get(key, _MISSING)
        ]

    def _find_upstream_output(self, dependency: Output) -> Output | None:
        """Return the output that is `dependency` or contains it."""
        dependency_path = Path(dependency.fs_path)
        return next(
            (output for output in self._outputs if dependency_path.is_relative_to(output.fs_path)), None
        )

    def _is_modified(self, entry: Output) -> bool:
        """Compare `entry` with dvc.lock. For a commit, only what git tracks completely is compared."""
        if self.run.is_commit and not entry.is_in_repo:
            return False
        if not (entry.exists and entry.changed_checksum()):
            return False
        if not self.run.is_commit:
            return True
        # With fewer files than dvc.lock records, git ignores a part of the directory.
        return bool((entry.get_meta().nfiles or 0) >= (entry.meta.nfiles or 0))

    def _has_check_input_changed(self, dependency: Output) -> bool:
        """Cache the result for a commit: experiments usually share code, and hashing it from git is slow."""
        if dependency in dependency.stage.params:
            return bool(self._find_changed_parameters(dependency))
        if not (self.run.is_commit and dependency.exists):
            return bool(dependency.workspace_status())
        cache_key = (dependency.fs.info(dependency.fs_path)["sha"], dependency.hash_info.value)
        if cache_key not in self._change_cache:
            self._change_cache[cache_key] = bool(dependency.workspace_status())
        return self._change_cache[cache_key]

    @cached_property
    def _is_check_current(self) -> bool:
        return not any(map(self._has_check_input_changed, self.stages["check"].deps))

    @cached_property
    def _changed_models(self) -> dict[Path, str]:
        """The change for each output of `check` that an edit of models.lock or of a checkpoint outdates."""
        check_stage = self.stages.get("check")
        check_outputs = {Path(output.def_path): output for output in check_stage.outs} if check_stage else {}
        lock_output = check_outputs.get(paths.MODEL_LOCK)
        if lock_output is None:
            return {}
        is_lock_changed = not lock_output.exists or lock_output.changed_checksum()
        if self.run.is_commit and not is_lock_changed:
            return {}
        lock_content = lock_output.fs.read_bytes(lock_output.fs_path) if lock_output.exists else b""
        commits = model_lock.parse_lock(lock_content)
        changes = {}
        for spec_file in filter(check_outputs.get, model_lock.MODEL_SPEC_FILES):
            with suppress(UserError):  # the file was never pulled, or the checkpoint is on another machine
                spec = ModelSpec.model_validate_json(self.run.read_file(spec_file))
                is_local = is_local_reference(spec.reference or "")
                # A commit is not compared with a directory, of which git has no earlier version.
                may_differ = not self.run.is_commit if is_local else is_lock_changed
                if may_differ and spec.pinned_reference != model_lock.pin_reference(
                    spec.reference, commits, self.run.project_directory
                ):
                    changes[spec_file] = f"the {'content' if is_local else 'revision'} of {spec.reference}"
        return changes

    @cached_property
    def _sources(self) -> fingerprints.Sources:
        """The run's source files. Outside a clone, the library's come from the installed package."""
        repo = self.run.repo
        is_clone = repo.fs.exists(repo.fs.join(repo.root_dir, "pipeline", "guidecap"))
        directories = ["decoders", "pipeline/guidecap", "stages"] if is_clone else ["decoders"]
        sources = {}
        for directory in directories:
            for file in repo.dvcignore.find(repo.fs, repo.fs.join(repo.root_dir, *directory.split("/"))):
                relative_path = "/".join(repo.fs.relparts(file, repo.root_dir))
                sources[relative_path.removeprefix("pipeline/")] = repo.fs.read_bytes(file)
        return sources if is_clone else fingerprints.read_library_sources() | sources


if __name__ == "__main__":
    with exit_on_error():
        workspace_run = Run(WORKSPACE, Path(sys.argv[1]))
        print(find_stale_reason(workspace_run, sys.argv[2]) or "")
