"""`guidecap crossval`: its plan, its folds as DVC experiments, and its result in `compare`."""

import json
import os
import random
import signal

import pytest

from guidecap.base import paths
from guidecap.base.errors import UserError
from guidecap.base.files import read_json
from guidecap.evaluation.image_matching import read_image_records
from guidecap.images.duplicates import SIGNATURE_SIZE
from guidecap.runs.crossval import CrossValidationRecord, HeldOutImage, is_fold_experiment, read_record
from guidecap.runs.run import WORKSPACE, Run
from guidecap.studies import crossval, execution
from guidecap.studies.crossval_outputs import PooledScores, save_record
from tests.defaults import REPOSITORY_ROOT
from tests.project import COLORS, Project, parse_embedded_image_count, wait_for_output

ANIMALS = ["dog", "cat", "horse", "goose", "rabbit", "sheep"]


@pytest.fixture
def untrained_project(tmp_path, monkeypatch):
    """The working directory is a committed project that has no outputs."""
    project = Project(tmp_path / "project")
    for relative_path in "params.yaml", ".dvc/config", ".dvc/.gitignore", "data/demo/scenes.yaml":
        project.copy_from(REPOSITORY_ROOT, relative_path)
    project.run_command("git", "init", "--quiet", "--initial-branch=main")
    project.run_command("git", "config", "user.name", "test")
    project.run_command("git", "config", "user.email", "test@example.invalid")
    project.commit_all()
    monkeypatch.chdir(project.directory)
    return project


def plan_folds(project, overrides=(), name="cv", seed_count=1):
    return crossval.plan_cross_validation(
        project.directory, dict(overrides), name=name, fold_count=3, seed_count=seed_count, exclude_test=False
    )


def create_record(accuracies, leaked_count=0, **params):
    """Return 60 images in 3 folds. `accuracies` has, for each seed, the share of correct captions by fold."""
    images = []
    for index in range(60):
        reference = f"a {COLORS[index % 4]} {ANIMALS[index // 4 % 6]}"
        captions = [
            reference if index // 3 < 20 * seed_accuracies[index % 3] else "some gray stones"
            for seed_accuracies in accuracies
        ]
        images.append(
            HeldOutImage(
                id=index,
                path=f"{index}.png",
                sha256=f"{index:064x}",
                signature=random.Random(index).randbytes(SIGNATURE_SIZE).hex(),
                group=None,
                group_label=index,
                fold=index % 3 + 1,
                is_leaked=index < leaked_count,
                references=[reference],
                captions=captions,
                confidence=0.5,
                baseline_captions={"constant": "a red dog", "nearest": "a blue cat"},
            )
        )
    return CrossValidationRecord(
        dataset_name="animals",
        params={"decoder": "lstm", "dataset.folds_exclude_test": False} | params,
        hardware={},
        experiments=[["", "", ""]] * len(accuracies),
        images=images,
    )


def save_results(project, **records):
    for name, record in records.items():
        save_record(record, project / paths.CROSSVAL / name)


def test_every_training_has_its_own_seed_and_more_seeds_extend_the_plan(untrained_project):
    plan = plan_folds(untrained_project, {"train.seed": 7}, seed_count=2)
    overrides = [experiment.overrides for experiments in plan.experiments for experiment in experiments]
    assert [values["dataset.fold"] for values in overrides] == [1, 2, 3, 1, 2, 3]
    assert [values["train.seed"] for values in overrides] == [7, 107, 207, 8, 108, 208]
    assert all(is_fold_experiment(experiment.name) for experiment in plan.experiments[1])
    assert plan_folds(untrained_project, {"train.seed": 7}).experiments == plan.experiments[:1]


def test_default_name_depends_on_the_parameters(untrained_project):
    names = [plan_folds(untrained_project, {"decode.beam": beam}, name=None).name for beam in (2, 2, 3)]
    assert names[0] == names[1] != names[2]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--folds", 1], "--folds"),
        (["--seeds", 0], "--seeds"),
        (["-S", "train.epoch=1"], "train.epoch is not a parameter"),
        (["-S", "train.epochs"], "should read like"),
        (["-S", "dataset.fold=2"], "dataset.fold cannot be set with -S. Use --folds."),
        (["-S", "dataset.path=nonexistent"], "which does not exist"),
        (["--name", "../up"], '--name "../up" is invalid'),
        (["--name", "workspace"], "already identifies a run"),
        (["--name", "main"], "already identifies a run"),
        (["--name", "old"], 'The cross-validation "old" exists, with decoder=lstm'),
        (["--name", "old", "-S", "decoder=lstm"], "exists, with --seeds 2"),
    ],
)
def test_invalid_arguments_fail_before_any_fold(untrained_project, run_guidecap, arguments, expected_message):
    save_results(untrained_project, old=create_record([[1, 1, 1]] * 2))
    exit_code, _, stderr = run_guidecap("crossval", *arguments)
    assert exit_code
    assert expected_message in stderr
    assert "crossval: 1" not in stderr


@pytest.mark.parametrize("options", [["--force"], ["-S", "decoder=lstm", "--seeds", 2]])
def test_failed_fold_stops_the_rerun_and_preserves_the_result(
    untrained_project, run_guidecap, monkeypatch, options
):
    record = create_record([[1, 1, 1]])
    save_results(untrained_project, old=record)
    monkeypatch.setattr(execution, "run_experiment", lambda *_: False)
    _, _, stderr = run_guidecap("crossval", "--name", "old", *options)
    assert "Fold 1 failed" in stderr
    assert "crossval: 2" not in stderr
    assert read_record(untrained_project / paths.CROSSVAL / "old") == record


def test_seed_noise_decides_the_verdicts(untrained_project, run_guidecap):
    """`noisy` and `steady` have the same mean, but only `steady` beats `base` in every training."""
    save_results(
        untrained_project,
        base=create_record([[0.3] * 3] * 2),
        noisy=create_record([[1, 1, 1], [0.2, 0.2, 0.2]]),
        steady=create_record([[0.6] * 3] * 2),
    )
    _, stdout, _ = run_guidecap("compare", "base", "noisy", "steady", "--json")
    summary = json.loads(stdout)
    _, noisy, steady = (run.get("differences", {}).get("cider") for run in summary["runs"])
    assert summary["images"] == 60
    assert noisy["difference"] == pytest.approx(steady["difference"], rel=0.05)
    assert steady["p"] < 0.05 < noisy["p"]
    assert noisy["low"] < 0 < steady["low"]
    assert [run["baselines"]["uses_image"] for run in summary["runs"][1:]] == [False, True]

    _, stdout, _ = run_guidecap("compare", "base", "noisy", "base", "--json")
    assert json.loads(stdout)["runs"][0]["cider_from_best"]["p"] > 0.05
    _, stdout, _ = run_guidecap("compare", "base", "data/crossval/noisy", "--html", "page.html")
    assert "A is base and B is noisy, on 60 held-out images." in stdout
    assert "B is better" not in stdout
    assert "and the training seed" in stdout


def test_leaked_images_are_scored_separately_and_left_out_of_compare(untrained_project, run_guidecap):
    record = create_record([[0.1] * 3], leaked_count=6)
    scores = PooledScores(record)
    assert scores.scores["held-out"]["rouge_l"] == pytest.approx(10)
    assert scores.scores["held-out_without_duplicates"]["rouge_l"] == 0
    assert "6 images have a near duplicate outside their fold" in scores.format_summary()
    save_results(untrained_project, leaky=record, clean=create_record([[0.1] * 3]))
    _, stdout, _ = run_guidecap("compare", "leaky", "clean")
    assert "Left out 6 of 60 images: 6 that leaky trained on." in stdout


def test_corrupt_or_ambiguous_result_is_rejected(untrained_project, run_guidecap):
    save_results(untrained_project, main=create_record([[1] * 3]), cv=create_record([[1] * 3]))
    assert '"main" is both a cross-validation and a commit' in run_guidecap("compare", "cv", "main")[2]
    assert "which has no captioner" in run_guidecap("evaluate", "data/demo", "cv")[2]
    (untrained_project / "data/crossval/cv/crossval.json").write_text("{")
    assert "crossval.json: the file is corrupt" in run_guidecap("compare", "cv", "cv")[2]


def run_crossval(project, *arguments, **options):
    return project.run_command("python", "-m", "guidecap", "crossval", "--folds=2", *arguments, **options)


@pytest.mark.slow
def test_crossval_resumes_holds_out_every_image_and_preserves_workspace(project, run_guidecap, monkeypatch):
    def get_workspace_state():
        files = ["params.yaml", "dvc.lock", "metrics/scores.json", paths.CAPTIONS, paths.REPORT]
        return project.run_command("git", "status", "--porcelain"), [
            (project / file).read_bytes() for file in files
        ]

    initial_state = get_workspace_state()
    with project.start_process("crossval", "--folds=2", "--name=cv", module="guidecap") as process:
        wait_for_output(process, "crossval: 2 of 2")
        wait_for_output(process, "Near duplicates")
        os.killpg(process.pid, signal.SIGINT)
        process.communicate(timeout=120)
    assert not (project / "data/crossval/cv").exists()

    output = run_crossval(project, "--name=cv")
    first_fold_output, second_fold_output = output.split("crossval: 2 of 2")
    assert "train:" not in first_fold_output
    assert "train:" in second_fold_output
    assert "report: open" not in output
    assert parse_embedded_image_count(output) == 0
    assert get_workspace_state() == initial_state

    record = read_record(project / "data/crossval/cv")
    assert {image.id for image in record.images} == {f"{index}.png" for index in range(40)}
    for fold, experiment_name in enumerate(record.experiments[0], 1):
        run = Run(experiment_name, project.directory)
        test_ids = {image.id for image in read_image_records(run) if image.split == "test"}
        assert test_ids == {image.id for image in record.images if image.fold == fold}
    assert len(read_json(project / "data/crossval/cv/captions.json")) == 40
    assert "keyword_f1" in read_json(project / "data/crossval/cv/scores.json")["held-out"]
    assert "nearest" in read_json(project / "data/crossval/cv/baselines.json")["held-out"]
    assert "40 held-out images" in (project / "data/crossval/cv/report.html").read_text()

    monkeypatch.chdir(project.directory)
    _, stdout, _ = run_guidecap("compare", WORKSPACE, "cv")
    assert "val images" in stdout
    assert "8 not in workspace's val split" in stdout
    assert "no experiments" in run_guidecap("compare", "--all")[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edited_file", "added_text", "expected_input"),
    [
        ("photos/captions.csv", "0.png,train,A new caption.\n", "photos"),
        ("stages/train.py", "X = 1\n", "The code"),
    ],
)
def test_edit_between_folds_is_rejected(project, monkeypatch, edited_file, added_text, expected_input):
    def commit_instead_of_training(experiment, *_):
        if experiment.overrides["dataset.fold"] == 2:
            project.append_text(edited_file, added_text)
            project.run_dvc("repro", "dataset")
            project.commit_all()
        project.run_command("git", "tag", experiment.name)
        return True

    monkeypatch.setattr(execution, "run_experiment", commit_instead_of_training)
    with pytest.raises(UserError, match=f"^{expected_input} changed between two folds"):
        crossval.run_cross_validation(plan_folds(project))


@pytest.mark.slow
def test_crossval_of_smolvlm_embeds_each_image_once(project):
    output = run_crossval(project, "-Sdecoder=smolvlm", "-Strain.epochs=1", "--name=cv")
    assert parse_embedded_image_count(output) == 40
    assert len(read_record(project / "data/crossval/cv").images) == 40
