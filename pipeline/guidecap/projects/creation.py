"""Create a project without overwriting any file."""

import json
import os
import re
from collections.abc import Collection
from functools import reduce
from operator import getitem
from pathlib import Path

from ruamel.yaml import YAML

from guidecap.base import paths
from guidecap.base.atomic import write_bytes_atomically
from guidecap.base.errors import UserError
from guidecap.base.files import parse_yaml
from guidecap.base.git import ensure_identity, run_git, validate_repository_format
from guidecap.datasets.file_listing import reject_output_overlap
from guidecap.datasets.params import DatasetParams
from guidecap.pretrained.hub import validate_reference
from guidecap.pretrained.local_checkpoints import compute_directory_digest, is_local_reference
from guidecap.projects import template
from guidecap.projects.initial_params import InitialParams, select_initial_params
from guidecap.projects.pin import PIN_FILE

MAX_LISTED_CONFLICTS = 8


def create_project(
    project_directory: Path, dataset_directory: Path | None, checkpoint: str | None = None
) -> InitialParams:
    """Write the project files, and commit only those to a repository in `project_directory`.

    An enclosing repository is not modified. Returns the parameters that were selected for the dataset.
    """
    run_git(Path(), "--version")
    contents = template.build_project_files()
    paths.validate_project_path(project_directory)
    validate_repository_format(project_directory)
    if checkpoint is not None:
        checkpoint = _resolve_checkpoint(checkpoint)
    initial_params = InitialParams()
    if dataset_directory is not None:
        _set_dataset_path(dataset_directory.resolve(), project_directory.resolve(), contents)
        values = parse_yaml(contents[paths.PARAMS], str(paths.PARAMS))
        initial_params = select_initial_params(DatasetParams(**values["dataset"]))
    if checkpoint:
        initial_params.set_checkpoint(checkpoint)
    for dotted_key, value in initial_params.overrides.items():
        _set_parameter(contents, dotted_key, value)
    metric_files = re.findall(r"metrics/\w+\.\w+", contents[template.PIPELINE_FILE].decode())
    output_paths = [paths.OUT, paths.CAPTIONER, paths.REPORT, Path("dvc.lock"), *map(Path, metric_files)]
    # An interrupted `init` leaves complete files and no commit. Until then, an identical file is reused.
    is_committed = _has_committed_pin(project_directory)
    new_files = [
        file
        for file, content in contents.items()
        if is_committed or not has_content(project_directory / file, content)
    ]
    reject_path_conflicts(project_directory, [*new_files, *output_paths])

    project_directory.mkdir(parents=True, exist_ok=True)
    run_git(project_directory, "init")  # completes a partial repository, and preserves an existing one
    for file in new_files:
        write_bytes_atomically(project_directory / file, contents[file])
    ensure_identity(project_directory)
    pathspecs = [file.as_posix() for file in contents]
    run_git(project_directory, "add", "--force", "--", *pathspecs)  # a global ignore rule may match data/
    run_git(project_directory, "commit", "--message", "Start a guidecap project", "--", *pathspecs)
    return initial_params


def has_content(file: Path, content: bytes) -> bool:
    return file.is_file() and file.read_bytes() == content


def reject_path_conflicts(project_directory: Path, relative_paths: Collection[Path]) -> None:
    """Raise `UserError` if one of `relative_paths` exists, or has a parent that is not a real directory."""
    targets = {project_directory / path for path in relative_paths}
    parents = {project_directory / parent for path in relative_paths for parent in path.parents}
    conflicts = set(filter(os.path.lexists, targets))
    conflicts |= {path for path in parents if os.path.lexists(path) and not path.is_dir()}
    conflicts |= {path for path in parents - {project_directory} if path.is_symlink()}  # git follows none
    if not conflicts:
        return
    sorted_conflicts = sorted(conflicts, key=lambda path: (len(path.parts), path))
    listing = ", ".join(map(str, sorted_conflicts[:MAX_LISTED_CONFLICTS]))
    if len(conflicts) > MAX_LISTED_CONFLICTS:
        listing += f" and {len(conflicts) - MAX_LISTED_CONFLICTS} more"
    raise UserError(
        f"Nothing was written, because these paths exist: {listing}",
        hint="The project or its pipeline would overwrite them, so move them first.",
    )


def _has_committed_pin(project_directory: Path) -> bool:
    if not (project_directory / ".git").exists():
        return False
    return bool(run_git(project_directory, "ls-tree", "HEAD", str(PIN_FILE), check=False))


def _resolve_checkpoint(checkpoint: str) -> str:
    """Return `checkpoint` if it is a model's name, or its absolute path if it is a directory."""
    directory = Path(os.path.expanduser(checkpoint)).resolve()  # noqa: PTH111 - Path's raises on ~unknown
    if is_local_reference(checkpoint) or (checkpoint and directory.is_dir()):
        _validate_path_characters("--checkpoint", str(directory))
        compute_directory_digest(directory)  # rejects a directory that is not a checkpoint
        return str(directory)
    try:
        return validate_reference(checkpoint)
    except ValueError as error:
        raise UserError(str(error), location="--checkpoint") from None


def _validate_path_characters(option: str, path: str) -> None:
    if "${" in path or not path.isprintable():
        raise UserError(
            f"{option} {path} contains `${{` or an unprintable character, which DVC does not support",
            hint="Rename the directory.",
        )


def _set_parameter(contents: dict[Path, bytes], dotted_key: str, value: str) -> None:
    """Replace one scalar of params.yaml in `contents`, and keep every other byte."""
    text = contents[paths.PARAMS].decode()
    lines = text.split("\n")
    *section_keys, key = dotted_key.split(".")
    line_index, column_index = reduce(getitem, section_keys, YAML().load(text)).lc.value(key)
    line = lines[line_index]
    comment = "".join(line.partition("  #")[1:])
    is_plain = re.fullmatch("[a-z]+", value)  # a decoder or a language
    yaml_value = value if is_plain else json.dumps(value, ensure_ascii=False)
    lines[line_index] = line[:column_index] + yaml_value + comment
    contents[paths.PARAMS] = "\n".join(lines).encode()


def _set_dataset_path(dataset_directory: Path, project_directory: Path, contents: dict[Path, bytes]) -> None:
    """Set dataset.path in `contents` to the absolute `dataset_directory`, valid in a temporary copy too."""
    dataset_path = str(dataset_directory)
    if not dataset_directory.is_dir():
        raise UserError(
            f"--data {dataset_path} is not a directory",
            hint="Pass the directory that contains the images and captions.",
        )
    reject_output_overlap(dataset_directory, project_directory)
    _validate_path_characters("--data", dataset_path)
    _set_parameter(contents, "dataset.path", dataset_path)
