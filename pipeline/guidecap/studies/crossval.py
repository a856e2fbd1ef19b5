"""Run one DVC experiment for each fold and seed, and pool their held-out captions."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyarrow import BufferReader, parquet

from guidecap.base import paths
from guidecap.base.errors import UserError
from guidecap.base.files import parse_yaml, read_yaml
from guidecap.base.git import run_git
from guidecap.base.progress import log_message
from guidecap.runs.crossval import FOLD_LABEL_FORMAT, CrossValidationRecord, HeldOutImage, read_record
from guidecap.runs.run import WORKSPACE, Run, flatten_params
from guidecap.scoring import record
from guidecap.scoring.confidence import Calibration
from guidecap.scoring.groups import index_groups
from guidecap.studies import execution
from guidecap.studies.definition import apply_overrides
from guidecap.studies.execution import PlannedExperiment

LAST_STAGE = "score"
NAME_PATTERN = re.compile(r"\w[\w.-]{0,59}")
OPTION_BY_PARAMETER = {
    "dataset.folds": "--folds",
    "dataset.fold": "--folds",
    "dataset.folds_exclude_test": "--exclude-test",
}
# Added to `train.seed` for each further fold, so that no two trainings share their initial weights:
# the estimate of the seed noise assumes that they are independent. It is at least the maximum of --seeds.
FOLD_SEED_STRIDE = 100


@dataclass(frozen=True)
class CrossValidationPlan:
    name: str
    project_directory: Path
    params: dict[str, Any]  # by dotted key, as in the first experiment
    experiments: list[list[PlannedExperiment]]  # by seed and fold

    @property
    def result_directory(self) -> Path:
        return self.project_directory / paths.CROSSVAL / self.name


def plan_cross_validation(
    project_directory: Path,
    overrides: dict[str, Any],
    *,
    name: str | None,
    fold_count: int,
    seed_count: int,
    exclude_test: bool,
) -> CrossValidationPlan:
    """Validate `name` and the parameters. The default name has a hash of the workspace and `overrides`."""
    for parameter, option in OPTION_BY_PARAMETER.items():
        if parameter in overrides:
            raise UserError(f"{parameter} cannot be set with -S", hint=f"Use {option}.")
    if name is not None:
        _validate_name(name, project_directory)
    fold_overrides = {"dataset.folds": fold_count, "dataset.fold": 1}
    if exclude_test:
        fold_overrides["dataset.folds_exclude_test"] = True
    config, overrides = execution.resolve_overrides(
        overrides | fold_overrides,
        project_directory,
        f"{paths.PARAMS} with -S" if overrides else str(paths.PARAMS),
    )
    workspace_state = execution.read_workspace_state(project_directory)
    name = name or f"cv-{execution.compute_short_hash(workspace_state + repr(sorted(overrides.items())))}"
    experiments = [
        [
            execution.plan_experiment(
                name,
                FOLD_LABEL_FORMAT.format(fold=fold, fold_count=fold_count),
                overrides | {"dataset.fold": fold},
                (config.train.seed + seed_index + FOLD_SEED_STRIDE * (fold - 1)) % 2**32,
                workspace_state,
            )
            for fold in range(1, fold_count + 1)
        ]
        for seed_index in range(seed_count)
    ]
    params = flatten_params(apply_overrides(read_yaml(project_directory / paths.PARAMS), overrides))
    return CrossValidationPlan(name, project_directory, params, experiments)


def _validate_name(name: str, project_directory: Path) -> None:
    if not NAME_PATTERN.fullmatch(name):
        raise UserError(
            f'--name "{name}" is invalid',
            hint="Use up to 60 letters, digits and underscores, with dots and hyphens after the first.",
        )
    is_revision = run_git(project_directory, "rev-parse", "--verify", "--quiet", name, check=False)
    if name == WORKSPACE or is_revision or execution.has_experiment(project_directory, name):
        raise UserError(f'--name "{name}" already identifies a run', hint="Choose another name.")


def validate_replacement(plan: CrossValidationPlan) -> None:
    """Raise `UserError` if `plan` would replace a result that has other parameters or more seeds."""
    existing_record = read_record(plan.result_directory)
    if existing_record is None:
        return
    differences = [
        f"{key}={value}" for key, value in existing_record.params.items() if plan.params.get(key) != value
    ]
    if existing_record.seed_count > len(plan.experiments):
        differences.append(f"--seeds {existing_record.seed_count}")
    if differences:
        raise UserError(
            f'The cross-validation "{plan.name}" exists, with {differences[0]}',
            hint="Choose another --name, or add --force to replace it.",
        )


def run_cross_validation(plan: CrossValidationPlan) -> CrossValidationRecord:
    """Run every experiment of `plan`. DVC's run cache restores the stages whose inputs are unchanged."""
    experiment_count = sum(map(len, plan.experiments))
    expected_inputs = None
    images: dict[int | str, HeldOutImage] = {}
    for seed_index, seed_experiments in enumerate(plan.experiments):
        for fold, experiment in enumerate(seed_experiments, 1):
            number = seed_index * len(seed_experiments) + fold
            log_message(f"crossval: {number} of {experiment_count}, {experiment.name}")
            if not execution.run_experiment(experiment, plan.project_directory, LAST_STAGE):
                raise UserError(
                    f"Fold {fold} failed, for the reason above",
                    hint="Correct it and run the command again: finished stages are cached.",
                )
            run = Run(experiment.name, plan.project_directory)
            inputs = _read_shared_inputs(run)
            expected_inputs = expected_inputs or inputs
            _require_same_inputs(inputs, expected_inputs)
            for image in _read_held_out_images(run, fold, first_group_label=len(images)):
                if seed_index:
                    images[image.id].captions += image.captions
                else:
                    images[image.id] = image
    first_run = Run(plan.experiments[0][0].name, plan.project_directory)
    return CrossValidationRecord(
        dataset_name=json.loads(first_run.read_file(paths.METRICS / "dataset.json"))["name"],
        params={key: value for key, value in first_run.flat_params.items() if key != "dataset.fold"},
        hardware=first_run.hardware,
        experiments=[[experiment.name for experiment in experiments] for experiments in plan.experiments],
        images=[images[image_id] for image_id in sorted(images)],
    )


def _read_shared_inputs(run: Run) -> dict[str, object]:
    """Return what must be equal in all folds, by a description: the parameters, data, code and models."""
    stages = parse_yaml(run.read_file(Path("dvc.lock")), f"dvc.lock in {run.name}")["stages"]
    inputs: dict[str, object] = {
        key: value for key, value in run.flat_params.items() if key not in ("dataset.fold", "train.seed")
    }
    hashes = {entry["path"]: entry["md5"] for entry in (*stages["check"]["outs"], *stages["dataset"]["deps"])}
    inputs["The code"] = hashes.pop(paths.CODE.as_posix())
    # The pinned models are in the requirements; the lock may also list unused ones.
    del hashes[paths.MODEL_LOCK.as_posix()]
    return inputs | hashes


def _require_same_inputs(inputs: dict[str, object], expected_inputs: dict[str, object]) -> None:
    """Each experiment copies the workspace when it starts, so an edit would affect only the later folds."""
    for description in expected_inputs | inputs:
        if inputs.get(description) != expected_inputs.get(description):
            raise UserError(
                f"{description} changed between two folds",
                hint="Run the command again: the stages that it does not affect are cached.",
            )


def _read_held_out_images(run: Run, fold: int, first_group_label: int) -> list[HeldOutImage]:
    """Return the test images of `run`, with group labels from `first_group_label`."""

    def read_rows(path: Path) -> dict[int | str, dict[str, Any]]:
        rows = parquet.ParquetFile(BufferReader(run.read_file(path))).read().to_pylist()
        return {row["id"]: row for row in rows}

    image_rows = read_rows(paths.IMAGES)
    caption_rows = read_rows(paths.CAPTIONS)
    scored_images = record.load_images(run.read_file(record.get_images_path("test")))
    calibration = Calibration(**json.loads(run.read_file(paths.CALIBRATION)))
    confidences = map(calibration, json.loads(run.read_file(paths.CONFIDENCE_INPUTS))["test"])
    baseline_captions = json.loads(run.read_file(record.BASELINES_PATH))["test"]["captions"]
    return [
        HeldOutImage(
            id=image.image_id,
            path=image_rows[image.image_id]["path"],
            sha256=image_rows[image.image_id]["sha256"],
            signature=image_rows[image.image_id]["signature"].hex(),
            group=caption_rows[image.image_id]["group"],
            group_label=first_group_label + group_index,
            fold=fold,
            is_leaked=caption_rows[image.image_id]["is_leaked"],
            references=image.references,
            captions=[image.caption],
            confidence=confidence,
            baseline_captions={
                baseline: captions[str(image.image_id)] for baseline, captions in baseline_captions.items()
            },
        )
        for image, group_index, confidence in zip(
            scored_images, index_groups(scored_images).tolist(), confidences, strict=True
        )
    ]
