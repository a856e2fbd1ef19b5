"""Upgrade a project to the installed release. Each write is atomic, and an upgrade is idempotent."""

import itertools
from pathlib import Path

from packaging.version import Version

from guidecap.base import paths
from guidecap.base.atomic import write_bytes_atomically
from guidecap.base.errors import UserError
from guidecap.base.git import run_git, validate_repository_format
from guidecap.projects.creation import has_content
from guidecap.projects.migration import UpgradePlan, plan_migration
from guidecap.projects.params_migration import read_0_1_params_from_history, upgrade_params
from guidecap.projects.pin import PIN_FILE, compute_installed_pin, compute_short_hash, read_pin
from guidecap.projects.template import GITIGNORE_FILE, PIPELINE_FILE, RULE_FILES, build_project_files

# Shipped until 0.2. They hide nested .dvc files, and make DVC commit any file in data/demo.
OBSOLETE_IGNORE_RULES = [b"/data/?*", b"!/data/demo/", b"!/data/*.dvc"]


def upgrade_project(project_directory: Path) -> list[str]:
    """Stage the upgrade in git, so that HEAD remains the last run, and return the messages for the user."""
    validate_repository_format(project_directory)
    plan = _plan_upgrade(project_directory)
    if all(has_content(project_directory / file, content) for file, content in plan.files_to_write.items()):
        run_git(project_directory, "add", "--force", str(PIN_FILE))  # the last step of an interrupted upgrade
        return ["Nothing needed to change."]

    # These two are written last, because a repeated upgrade derives its plan from them.
    final_files = {file: plan.files_to_write.pop(file) for file in (PIPELINE_FILE, PIN_FILE)}
    _write_and_stage(project_directory, plan.files_to_write)
    if plan.files_to_delete:
        run_git(project_directory, "rm", "--quiet", "--ignore-unmatch", "--", *plan.files_to_delete)
    for file, content in final_files.items():
        _write_and_stage(project_directory, {file: content})
    return [*plan.messages, "Run `dvc repro`, then commit."]


def _plan_upgrade(project_directory: Path) -> UpgradePlan:
    shipped_files = build_project_files()
    pipeline = (project_directory / PIPELINE_FILE).read_bytes()
    if (project_directory / PIN_FILE).exists():
        pin = read_pin(project_directory)
        if Version(pin["version"]) > Version(compute_installed_pin()["version"]):
            raise UserError(
                f"This project requires guidecap {pin['version']}",
                hint="Install that version or a later one.",
            )
        plan = UpgradePlan(is_pipeline_modified=compute_short_hash(pipeline) != pin["dvc.yaml"])
        if pin["dvc.yaml"] == compute_short_hash(shipped_files[PIPELINE_FILE]):
            shipped_files[PIPELINE_FILE] = pipeline  # the release did not change it, so keep any edits
        predates_0_3 = Version(pin["version"]) < Version("0.3")
        params_0_1 = read_0_1_params_from_history(project_directory) if predates_0_3 else None
    else:
        plan = plan_migration(project_directory)
        predates_0_3 = True
        params_0_1 = (project_directory / paths.PARAMS).read_bytes()
    if predates_0_3:
        plan.messages.append(
            "git now ignores new files, to keep datasets out; track one with `git add --force FILE`. Earlier "
            "experiments may contain a dataset stored in the project: see guidecap's changelog to purge it."
        )

    if plan.is_pipeline_modified and pipeline != shipped_files[PIPELINE_FILE]:
        backup_file = _find_backup_path(project_directory, pipeline)
        plan.files_to_write[backup_file] = pipeline
        plan.messages.append(f"Your modified dvc.yaml is saved as {backup_file}: reapply your edits.")
    for file, content in shipped_files.items():
        project_file = project_directory / file
        if (
            file in (PIPELINE_FILE, PIN_FILE)
            or not project_file.exists()
            or has_content(project_file, content)
        ):
            plan.files_to_write[file] = content
        elif file in RULE_FILES:
            plan.files_to_write[file] = _append_missing_lines(project_file.read_bytes(), content)
        elif file == GITIGNORE_FILE:
            plan.files_to_write[file] = _merge_ignore_rules(project_file.read_bytes(), content)
        elif file == paths.PARAMS:
            plan.files_to_write[file] = upgrade_params(project_file, content, params_0_1)
    return plan


def _find_backup_path(project_directory: Path, pipeline: bytes) -> Path:
    """Return the first dvc.yaml.old-N that does not exist or already contains `pipeline`."""
    candidates = (Path(f"dvc.yaml.old-{number}") for number in itertools.count(1))
    return next(
        file
        for file in candidates
        if has_content(project_directory / file, pipeline) or not (project_directory / file).exists()
    )


def _write_and_stage(project_directory: Path, contents: dict[Path, bytes]) -> None:
    for file, content in contents.items():
        if not has_content(project_directory / file, content):
            write_bytes_atomically(project_directory / file, content)
    run_git(project_directory, "add", "--force", "--", *map(str, contents))


def _append_missing_lines(content: bytes, other_content: bytes) -> bytes:
    missing_lines = [line for line in other_content.splitlines() if line not in content.splitlines()]
    return b"\n".join([*content.splitlines(), *missing_lines, b""]) if missing_lines else content


def _merge_ignore_rules(project_rules: bytes, shipped_rules: bytes) -> bytes:
    """Append the project's custom rules to `shipped_rules`, where they take precedence."""
    custom_rules = [rule for rule in project_rules.splitlines() if rule not in OBSOLETE_IGNORE_RULES]
    return _append_missing_lines(shipped_rules, b"\n".join(custom_rules))
