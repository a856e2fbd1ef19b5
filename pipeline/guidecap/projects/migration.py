"""Migrate a project created by guidecap 0.1, which contained a copy of the library's code."""

from dataclasses import dataclass, field
from pathlib import Path

from guidecap.base import paths
from guidecap.base.errors import UserError
from guidecap.base.files import read_yaml
from guidecap.base.git import run_git
from guidecap.projects.creation import reject_path_conflicts

COPIED_DIRECTORIES = ("pipeline", "stages", "docs", "studies")
# Abbreviated git object ids of those directories, dvc.yaml and the two model files, in the 0.1 releases.
RELEASED_OBJECT_IDS = {
    *["693aa33ed0d6", "1f99a21218ff", "9d5afe69fc98", "3d14a7052d75", "6ff938b10ce0", "6b1949bcaae2"],
    *["ff7c9249f7da", "51b8e37594d0", "4f2090b6d964", "53dfb8eddeaa"],
}


@dataclass
class UpgradePlan:
    is_pipeline_modified: bool  # whether the user has edited dvc.yaml
    files_to_write: dict[Path, bytes] = field(default_factory=dict)
    files_to_delete: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)


def plan_migration(project_directory: Path) -> UpgradePlan:
    """Plan the removal of the copied code. Only unmodified files are deleted, and they remain in git."""
    commits = run_git(project_directory, "log", "--format=%H", "--", "pipeline/cli/app.py").split()
    if not commits or (project_directory / "pipeline/guidecap").exists():
        raise UserError(
            f"{project_directory} was not created by `guidecap init`", hint="Upgrade a clone with `git pull`."
        )
    initial_commit = commits[-1]

    def list_git_paths(command: str, *arguments: str) -> set[str]:
        output = run_git(project_directory, command, "-z", initial_commit, *arguments)
        return set(output.split("\0")) - {""}

    def is_released_tree(directory: str) -> bool:
        tree_id = run_git(project_directory, "rev-parse", f"{initial_commit}:./{directory}", check=False)
        return tree_id[:12] in RELEASED_OBJECT_IDS

    def is_released_file(file: Path) -> bool:
        return run_git(project_directory, "hash-object", str(file))[:12] in RELEASED_OBJECT_IDS

    released_directories = list(filter(is_released_tree, COPIED_DIRECTORIES))
    modified_files = list_git_paths(
        "diff", "--name-only", "--relative", "--no-renames", "--diff-filter=AM", "--", *COPIED_DIRECTORIES
    )
    files_to_delete = set()
    if released_directories:
        copied_files = list_git_paths("ls-tree", "-r", "--name-only", "--", *released_directories)
        files_to_delete = copied_files - modified_files
    if not (project_directory / paths.CODE).is_dir():
        reject_path_conflicts(project_directory, [paths.OUT])

    model_files = sorted((project_directory / "pipeline/decoders/models").glob("*.py"))
    custom_models = [
        file.relative_to(project_directory) for file in model_files if not is_released_file(file)
    ]
    if custom_models:
        files_to_delete.discard("pipeline/decoders/params.py")  # it defines their schemas
    messages = [
        f"Your decoder {file} is kept, but is not used until you port it. Copy it to "
        f"{paths.DECODERS / file.name}, subclass RecurrentDecoder, rename `step` to `advance`, and move its "
        "parameters from pipeline/decoders/params.py into it. See docs/decoders.md in guidecap's manual."
        for file in custom_models
    ]
    modified_directories = [
        f"{directory}/"
        for directory in COPIED_DIRECTORIES
        if directory not in released_directories and (project_directory / directory).exists()
    ]
    modified_paths = sorted(modified_files) + modified_directories
    if modified_code := [path for path in modified_paths if path.startswith(("pipeline/", "stages/"))]:
        messages.append(
            f"These paths were modified, so they are kept, but no longer run: {', '.join(modified_code)}"
        )
    messages.append("The copy of guidecap's code and manual is removed; it remains in git's history.")
    if obsolete_outputs := _find_obsolete_outputs(project_directory):
        messages.append(
            f"Outputs now go to data/out, and these are no longer used: {', '.join(obsolete_outputs)}"
        )
    return UpgradePlan(
        is_pipeline_modified=not is_released_file(project_directory / "dvc.yaml"),
        files_to_delete=sorted(files_to_delete),
        messages=messages,
    )


def _find_obsolete_outputs(project_directory: Path) -> list[str]:
    """List the outputs of 0.1 in data/. dvc.lock identifies them: a user's directory may have such a name."""
    lock_file = project_directory / "dvc.lock"
    if not lock_file.is_file():
        return []
    stages = [stage for stage in read_yaml(lock_file)["stages"].values() if "stages.run" in stage["cmd"]]
    output_paths = {Path(output["path"]) for stage in stages for output in stage["outs"]}
    output_paths -= {paths.CAPTIONER, paths.REPORT}
    return sorted(str(path) for path in output_paths if path.parent == paths.DATA)
