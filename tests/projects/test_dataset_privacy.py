"""A dataset inside a project never enters git, and experiments can still read it."""

import shutil
from pathlib import Path

import pytest

from guidecap import UserError
from guidecap.base.files import parse_json, read_json, read_yaml
from guidecap.cli.project import init_project
from guidecap.datasets.params import DatasetParams
from guidecap.runner.dataset_access import prepare_dataset_access
from tests.defaults import REPOSITORY_ROOT
from tests.project import Project, parse_executed_stages

DATA_FILES = [
    "photos/a.jpg",
    "photos/a.txt",
    "raw/2026/shard.tar",
    "train.parquet",
    "captions.csv",
    "annotations/captions.json",
    "data/demo/a.jpg",
    "data/photos/a.heic",
    "decoders/a.jpg",
]


@pytest.fixture
def new_project():
    init_project(Path("project"))
    return Project(Path("project").resolve())


@pytest.mark.parametrize("is_clone", [False, True])
def test_git_and_dvc_add_only_project_files(new_project, is_clone):
    from scmrepo.git import Git

    if is_clone:
        shutil.copy(REPOSITORY_ROOT / ".gitignore", new_project.directory)
    project_files = {"decoders/gru.py", "dvc.lock", "metrics/scores.json", "raw/2026.dvc"}
    for relative_path in *DATA_FILES, *project_files:
        (new_project / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (new_project / relative_path).write_text(relative_path)
    assert (
        set(new_project.run_command("git", "ls-files", "--others", "--exclude-standard").split())
        == project_files
    )
    with Git(new_project.directory) as repository:  # DVC's own implementation of .gitignore
        repository.add([str(path) for path in new_project.directory.glob("[!.]*")])
    assert set(new_project.run_command("git", "diff", "--cached", "--name-only").split()) == project_files


def test_dataset_that_git_does_not_ignore_is_rejected(new_project, monkeypatch):
    new_project.add_tiny_dataset()
    new_project.append_text(".gitignore", "!*.png\n")
    monkeypatch.chdir(new_project.directory)
    params = DatasetParams(**read_yaml(new_project / "params.yaml")["dataset"])
    with pytest.raises(UserError, match=r"dataset\.path includes photos/0\.png.*/photos to the end"):
        prepare_dataset_access(params)


def test_relative_path_outside_project_is_rejected_in_temporary_copy(new_project, monkeypatch):
    monkeypatch.setenv("DVC_ROOT", str(new_project.directory))
    values = read_yaml(new_project / "params.yaml")["dataset"] | {"path": "../photos"}
    with pytest.raises(UserError, match="absolute path"):
        prepare_dataset_access(DatasetParams(**values))


@pytest.mark.slow
def test_experiments_read_the_dataset_without_storing_it_in_git(new_project):
    new_project.add_tiny_dataset()
    new_project.run_dvc("exp", "run", "dataset")
    first_summary = read_json(new_project / "metrics/dataset.json")
    new_project.add_images([40])
    assert "dataset" in parse_executed_stages(
        new_project.run_dvc("exp", "run", "--temp", "--name", "copy", "dataset")
    )
    revision = new_project.run_command(
        "git", "for-each-ref", "--format=%(objectname)", "refs/exps/*/*/copy"
    ).strip()
    assert (
        parse_json(new_project.run_command("git", "show", f"{revision}:metrics/dataset.json"))
        != first_summary
    )

    object_ids = new_project.run_command(
        "git", "cat-file", "--batch-all-objects", "--batch-check=%(objectname)"
    )
    dataset_blob_ids = new_project.run_command(
        "git", "hash-object", *new_project.directory.glob("photos/*")
    ).split()
    assert len(dataset_blob_ids) == 42
    assert set(dataset_blob_ids).isdisjoint(object_ids.split())
