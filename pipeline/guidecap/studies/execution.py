"""Plan and run DVC experiments, each in a temporary copy of the workspace."""

import hashlib
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from guidecap.base import paths
from guidecap.base.errors import Parameter, UserError
from guidecap.base.files import read_yaml
from guidecap.base.git import run_git
from guidecap.config.schema import Config, validate_config, validate_decoders
from guidecap.studies.definition import Study, apply_overrides

# `python -m dvc`, without the warning for each output of a project that has not run yet.
DVC_SCRIPT = """
import logging, runpy
logger = logging.getLogger("dvc_data.index.checkout")
logger.addFilter(lambda record: "No file hash info" not in record.getMessage())
runpy.run_module("dvc", run_name="__main__")
"""


@dataclass(frozen=True)
class PlannedExperiment:
    row_label: str
    name: str
    overrides: dict[str, Any]


def plan_experiments(
    study_name: str, study: Study, overrides: dict[str, Any], seed_count: int, project_directory: Path
) -> list[PlannedExperiment]:
    """Validate every row of `study`, and return one experiment per row and seed."""
    workspace_state = read_workspace_state(project_directory)
    experiments = []
    for row_label, row in study.rows.items():
        config, row_overrides = resolve_overrides(
            study.params | row.params | overrides, project_directory, f'{study_name}, row "{row_label}"'
        )
        for seed in range(config.train.seed, config.train.seed + seed_count):
            experiments.append(plan_experiment(study_name, row_label, row_overrides, seed, workspace_state))
    return experiments


def read_workspace_state(project_directory: Path) -> str:
    """Return the commit hash and the uncommitted diff."""
    return run_git(project_directory, "rev-parse", "HEAD") + run_git(project_directory, "diff", "HEAD")


def resolve_overrides(
    overrides: dict[str, Any], project_directory: Path, error_location: str
) -> tuple[Config, dict[str, Any]]:
    """Validate params.yaml with `overrides`. Return it, and the overrides for an experiment's copy."""
    values = apply_overrides(read_yaml(project_directory / paths.PARAMS), overrides)
    config = validate_config(values, error_location)
    validate_decoders(config.decoders, error_location, project_directory)
    dataset_path = _resolve_dataset_path(config.dataset.path, project_directory, error_location)
    if dataset_path != config.dataset.path:
        overrides = overrides | {"dataset.path": dataset_path}
    return config, overrides


def plan_experiment(
    name_prefix: str, row_label: str, overrides: dict[str, Any], seed: int, workspace_state: str
) -> PlannedExperiment:
    """Return an experiment whose name ends in a hash of `workspace_state` and the overrides.

    A rerun after a change therefore does not replace the earlier experiment.
    """
    seeded_overrides = overrides | {"train.seed": seed}
    short_hash = compute_short_hash(workspace_state + repr((row_label, seeded_overrides)))
    name_words = re.findall(r"[^\W_]+", f"{name_prefix} {row_label} s{seed} {short_hash}".lower())
    return PlannedExperiment(row_label, "-".join(name_words), seeded_overrides)


def compute_short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:6]


def _resolve_dataset_path(dataset_path: str, project_directory: Path, error_location: str) -> str:
    """Return `dataset_path` in a form that is valid in a temporary copy of `project_directory`.

    A path inside the project is unchanged, and any other becomes absolute.
    """
    expanded_path = os.path.expanduser(dataset_path)  # noqa: PTH111 - Path's raises on an unknown ~name
    absolute_path = Path(os.path.normpath(project_directory / expanded_path))
    # A path that a .dvc file tracks may be absent from disk: DVC restores it from the cache.
    is_tracked = any(Path(f"{path}.dvc").is_file() for path in (absolute_path, *absolute_path.parents))
    if not (absolute_path.exists() or is_tracked):
        raise UserError(
            t"{Parameter('dataset.path')}={dataset_path} resolves to {absolute_path}, which does not exist",
            location=error_location,
            hint="Set it to the dataset's directory.",
        )
    is_in_project = absolute_path.is_relative_to(project_directory) and not dataset_path.startswith("~")
    return dataset_path if is_in_project else str(absolute_path)


def run_experiment(experiment: PlannedExperiment, project_directory: Path, *targets: str) -> bool:
    """Run `experiment` up to the stages in `targets`, or entirely, and return whether it succeeded.

    An existing experiment is rerun, because only DVC can detect changed data; with unchanged data, every
    stage is restored from the run cache. The rerun has a temporary name until it succeeds, so that a failure
    or an interruption preserves the existing experiment.
    """
    is_rerun = has_experiment(project_directory, experiment.name)
    run_name = f"{experiment.name}-again" if is_rerun else experiment.name
    if is_rerun and has_experiment(project_directory, run_name):
        _run_dvc(project_directory, "exp", "remove", run_name)
    override_options = [  # ++ also sets an optional parameter that params.yaml omits
        f"--set-param=++{key}={json.dumps(value, ensure_ascii=False)}"
        for key, value in experiment.overrides.items()
    ]
    run_arguments = ["exp", "run", "--temp", "--name", run_name, *override_options, *targets]
    if not _run_dvc(project_directory, *run_arguments):
        return False
    if is_rerun:
        return _run_dvc(project_directory, "exp", "rename", "--force", run_name, experiment.name)
    return True


def has_experiment(project_directory: Path, name: str) -> bool:
    return bool(run_git(project_directory, "for-each-ref", f"refs/exps/*/*/{name}"))


def _run_dvc(project_directory: Path, *arguments: str) -> bool:
    """Run a DVC command and return whether it succeeded.

    Progress and errors go to stderr. Stdout is discarded, because it contains each row's test scores.
    """
    # Stages start `python`, which must be this interpreter even when its environment is not activated.
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    process = subprocess.Popen(
        [sys.executable, "-c", DVC_SCRIPT, *arguments],
        cwd=project_directory,
        env=os.environ | {"PATH": search_path},
        stdout=subprocess.DEVNULL,
    )
    try:
        return process.wait() == 0
    finally:
        # DVC also receives Ctrl-C. If it is killed during cleanup, it lists the row as running permanently.
        process.wait()
