"""List the experiments based on HEAD. A failed experiment has no git ref, and DVC records it separately."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dvc.repo.experiments.executor.base import TaskStatus
from dvc.repo.experiments.refs import CELERY_FAILED_STASH, ExpRefInfo
from dvc.repo.experiments.stash import ExpStash

from guidecap.base.files import read_json
from guidecap.base.git import run_git


class Experiment(NamedTuple):
    name: str
    revision: str
    has_failed: bool = False
    was_queued: bool = False


def list_experiments(project_directory: Path) -> list[Experiment]:
    """Return the experiments, oldest first. A name that has both failed and succeeded counts as a success."""
    head_commit = run_git(project_directory, "rev-parse", "--verify", "HEAD", check=False).strip()
    if not head_commit:
        return []
    experiments = [
        *_iter_failed_temporary_experiments(project_directory, head_commit),
        *_iter_failed_queued_experiments(project_directory, head_commit),
        *_iter_successful_experiments(project_directory, head_commit),
    ]
    last_by_name = {experiment.name: experiment for experiment in experiments}
    return [experiment for experiment in experiments if last_by_name[experiment.name] is experiment]


def _iter_failed_temporary_experiments(project_directory: Path, head_commit: str) -> Iterator[Experiment]:
    for status_file in sorted(project_directory.glob(".dvc/tmp/exps/standalone/run/*/*.run")):
        with suppress(ValueError, KeyError):  # the file of a running experiment may be incomplete
            task = read_json(status_file)
            if task["status"] == TaskStatus.FAILED and task["baseline_rev"] == head_commit:
                revision = status_file.stem
                yield Experiment(task["name"] or revision[:7], revision, has_failed=True)


def _iter_failed_queued_experiments(project_directory: Path, head_commit: str) -> Iterator[Experiment]:
    reflog = run_git(project_directory, "reflog", "--format=%H %gs", CELERY_FAILED_STASH, check=False)
    for line in reflog.splitlines():
        revision, _, message = line.partition(" ")
        entry = ExpStash.MESSAGE_RE.match(message)
        if entry and entry["baseline_rev"] == head_commit:
            yield Experiment(entry["name"] or revision[:7], revision, has_failed=True, was_queued=True)


def _iter_successful_experiments(project_directory: Path, head_commit: str) -> Iterator[Experiment]:
    options = ["--sort=committerdate", "--format=%(refname:lstrip=4) %(objectname)"]
    refs = run_git(project_directory, "for-each-ref", *options, str(ExpRefInfo(head_commit)))
    for line in refs.splitlines():
        name, _, revision = line.rpartition(" ")
        yield Experiment(name, revision)
