"""Study files, their result tables, and their execution as DVC experiments."""

import os
import shutil
import signal
from dataclasses import replace

import pytest

from guidecap.base.errors import UserError
from guidecap.base.files import read_json
from guidecap.cli.options import validate_replaceable
from guidecap.studies import execution, results
from guidecap.studies.definition import load_study
from guidecap.studies.execution import plan_experiments
from guidecap.studies.results import TABLE_PATTERN, ExperimentResult, format_results_table
from tests.defaults import REPOSITORY_ROOT, load_config
from tests.project import draw_shape, parse_executed_stages, wait_for_output

STUDIES_DIRECTORY = REPOSITORY_ROOT / "studies"
CUSTOM_STUDY = """
title: Custom
published_on: {name: shapes, images: [24, 8, 8]}
params: {decode.beam: 2}
rows:
  short: {params: {decode.max_length: 1}, published: {cider: 1000}}
  high lr: {params: {train.lr: 1000}}
"""


def load_bundled_study(name):
    return load_study(STUDIES_DIRECTORY / f"{name}.yaml", STUDIES_DIRECTORY)


def load_study_text(directory, study_text):
    (directory / "custom.yaml").write_text(study_text)
    return load_study(directory / "custom.yaml", directory)


def create_result(score, image_counts=(6000, 1000, 1000), splits="split lists", test_ids_hash=None):
    study = load_bundled_study("gated-rnn")
    return ExperimentResult(
        metrics=dict.fromkeys(study.columns, score),
        intervals={"bleu4": [1, 2], "cider": [3, 4]},
        dataset={
            "name": "f8k",
            "splits": splits,
            "images": dict(zip(["train", "val", "test"], image_counts, strict=True)),
        },
        test_ids_hash=test_ids_hash or study.published_on.test_ids,
    )


def parse_columns(markdown):
    """Return the cells of each column of a table, by heading."""
    headings, _, *rows = (line.split("|")[1:-1] for line in markdown.splitlines() if line.startswith("|"))
    columns = zip(headings, *rows, strict=True)
    return {heading.strip(): list(map(str.strip, cells)) for heading, *cells in columns}


def run_study(project, *arguments, **options):
    return project.run_command("python", "-m", "guidecap", "study", *arguments, **options)


@pytest.mark.parametrize("name", sorted(path.stem for path in STUDIES_DIRECTORY.glob("*.yaml")))
def test_bundled_study_rows_are_valid_and_distinct(name):
    study = load_bundled_study(name)
    configs = {repr(load_config(study.params | row.params)) for row in study.rows.values()}
    assert len(configs) == len(study.rows)


def test_table_has_measured_and_published_columns():
    results_by_row = {
        "gated": [create_result(17), create_result(19)],
        "image always, no gate": [create_result(4), create_result(6)],
    }
    columns = parse_columns(format_results_table(load_bundled_study("gated-rnn"), results_by_row, "test"))
    assert list(columns)[7:] == ["BLEU-4", "BLEU-4, paper", "METEOR", "CIDEr", "BLEU-4, 95%", "CIDEr, 95%"]
    assert columns["BLEU-4"] == ["18.0 ± 1.4", "5.0 ± 1.4"]
    assert columns["BLEU-4, paper"] == ["16.6", ""]


def test_keyword_f1_is_tabulated_only_for_rows_with_the_same_keywords(tmp_path):
    study = load_study_text(tmp_path, "title: x\ncolumns: [cider, keyword_f1]\nrows: {a: {}, b: {}}")
    result = replace(
        create_result(17),
        metrics={"cider": 1, "keyword_f1": 2},
        intervals={"cider": [0, 2], "keyword_f1": [1, 3]},
    )
    table = format_results_table(study, {"a": [result], "b": [result]}, "val")
    assert parse_columns(table)["Keyword F1, 95%"] == ["1.0 to 3.0"] * 2
    table = format_results_table(study, {"a": [result], "b": [replace(result, keyword_signature="x")]}, "val")
    assert "Keyword F1" not in parse_columns(table)
    assert "Keyword F1 is omitted" in table


def test_table_preserves_number_format_and_escapes_pipes(tmp_path):
    study = load_study_text(tmp_path, "title: x\ncolumns: [meteor]\nrows: {'1e-3': {}, 'a|b': {}}")
    table = format_results_table(study, {label: [create_result(17)] for label in study.rows}, "val")
    assert [line.split() for line in table.splitlines()[-2:]] == [
        ["|", "1e-3", "|", "17.0", "|"],
        ["|", r"a\|b", "|", "17.0", "|"],
    ]


@pytest.mark.parametrize(
    "table",
    [
        "Custom. On the test images of f8k. In brackets: the published figure, and ours minus it.\n\n"
        "|       | BLEU-4            |\n| ----- | ----------------- |\n| gated | 16.1 (16.6, -0.5) |\n",
        "Custom. On the test images of f8k.\n\n"
        "|       | BLEU-4 | BLEU-4, paper | BLEU-4, 95%  |\n"
        "| ----- | ------ | ------------- | ------------ |\n"
        "| gated | 16.1   | 16.6          | 15.0 to 17.2 |\n",
    ],
    ids=["0.1", "0.2"],
)
def test_table_from_earlier_release_is_replaceable(tmp_path, table):
    (tmp_path / "table.md").write_text(table)
    validate_replaceable(tmp_path / "table.md", "a table", TABLE_PATTERN)


@pytest.mark.parametrize(
    ("result_overrides", "split"),
    [
        ({"image_counts": (6, 1, 1)}, "test"),
        ({"splits": "drawn with seed 0"}, "test"),
        ({"test_ids_hash": "x"}, "test"),
        ({}, "val"),
    ],
)
def test_published_scores_are_omitted_for_other_splits(result_overrides, split):
    results_by_row = {"gated": [create_result(17, **result_overrides)]}
    table = format_results_table(load_bundled_study("gated-rnn"), results_by_row, split)
    assert "16.6" not in table
    assert ", paper" not in table
    assert "published scores are omitted" in table


@pytest.mark.parametrize(
    ("study_text", "expected_message"),
    [
        ("title: x\nrows: {a: {param: {}}}", "did you mean params"),
        ("extends: custom", "extends itself"),
        ("extends: nothing", 'custom.yaml: "nothing" is not a study. Choose beyond, custom, '),
        ("title: x\nrows:\n  a: {}\n  a: {}", r'custom.yaml, line 4: found duplicate key "a"\.$'),
        ("- a list", "should hold named"),
    ],
)
def test_invalid_study_file_error_names_cause(tmp_path, study_text, expected_message):
    with pytest.raises(UserError, match=expected_message):
        load_study_text(tmp_path, study_text)


@pytest.mark.parametrize(
    ("study_text", "expected_split"),
    [
        ("title: x\nrows: {a: {}}", "val"),
        ("extends: glstm\nrows: {a: {}}", "val"),
        ("title: x\nrows: {a: {published: {cider: 1}}}", "val"),
        ("extends: glstm", "test"),
        (CUSTOM_STUDY, "test"),
    ],
)
def test_default_split_is_test_only_with_published_scores(tmp_path, study_text, expected_split):
    assert load_study_text(tmp_path, study_text).default_split == expected_split


@pytest.mark.parametrize(
    ("arguments", "expected_split"),
    [
        (["small-sets"], "val"),
        (["small-sets", "--split=test"], "test"),
        (["defaults"], "test"),
        (["defaults", "--split=val"], "val"),
    ],
)
def test_split_option_overrides_default_split(run_guidecap, monkeypatch, arguments, expected_split):
    monkeypatch.chdir(REPOSITORY_ROOT)
    monkeypatch.setattr(execution, "plan_experiments", lambda *_: [])
    monkeypatch.setattr(
        results, "format_results_table", lambda study, results_by_row, split, overrides: split
    )
    assert run_guidecap("study", *arguments)[1].strip() == expected_split


def test_nested_keys_numeric_labels_and_null_rows_are_normalized(tmp_path):
    (tmp_path / "base.yaml").write_text("title: x\nparams: {train: {epochs: 2, lr: 1}}\nrows: {a: {}}")
    study = load_study_text(
        tmp_path, "extends: base.yaml\nparams: {train: {lr: 3}}\nrows:\n b:\n 16: {params: {cca: {dim: 16}}}"
    )
    expected_study = load_study_text(
        tmp_path,
        "title: x\nparams: {train.epochs: 2, train.lr: 3}\nrows: {b: {}, '16': {params: {cca.dim: 16}}}",
    )
    assert study == expected_study


def test_dataset_path_outside_project_becomes_absolute(trained_project, monkeypatch):
    study = load_bundled_study("defaults")
    parent_path = str(trained_project.directory.parent)
    monkeypatch.setenv("HOME", parent_path)
    for dataset_path, expected_path in ("photos", "photos"), ("..", parent_path), ("~", parent_path):
        overrides = {"dataset.path": dataset_path}
        (experiment,) = plan_experiments("defaults", study, overrides, 1, trained_project.directory)
        assert experiment.overrides["dataset.path"] == expected_path


def test_invalid_row_fails_before_any_experiment_runs(project):
    output = run_study(project, "glstm", "-S", "train.epoch=1", expect_success=False)
    assert 'glstm, row "lstm, none": train.epoch is not a parameter' in output
    assert "study: 1" not in output


@pytest.mark.parametrize(
    ("option", "expected_message"),
    [
        ("-Sdataset.path=../nonexistent", "nonexistent, which does not exist"),
        ("--output=nonexistent/table.md", "there is no directory nonexistent"),
    ],
    ids=["dataset", "output"],
)
def test_nonexistent_path_fails_before_any_experiment_runs(project, option, expected_message):
    output = run_study(project, "glstm", option, expect_success=False)
    assert expected_message in output
    assert "study: 1" not in output


@pytest.mark.slow
def test_study_reports_failed_row_resumes_and_preserves_workspace(project):
    def get_workspace_state():
        return project.run_command("git", "status", "--porcelain"), (project / "params.yaml").read_bytes()

    (project / "studies/custom.yaml").write_text(CUSTOM_STUDY)
    project.set_params({"decode.power": 2})
    initial_state = get_workspace_state()
    table_path = project.directory.parent / "table.md"
    first_output = run_study(project, "custom", "--output", table_path, expect_success=False)
    table = table_path.read_text()
    assert "rows failed, for the reasons above: high lr" in first_output
    assert "Training diverged" in first_output
    assert parse_columns(table)["CIDEr, paper"] == ["1000.0", ""]
    assert "| high lr | failed" in table
    assert "custom-short-s0-" in project.run_dvc("exp", "list")

    second_output = run_study(project, "custom", expect_success=False)
    assert table in second_output
    # The report stage prints this only when it is not restored from the cache.
    assert "report: open" in first_output
    assert "report: open" not in second_output
    assert get_workspace_state() == initial_state
    assert not parse_executed_stages(project.run_dvc("repro", "train"))

    (experiment_name,) = project.run_dvc("exp", "list", "--name-only").split()
    project.run_dvc("exp", "apply", experiment_name)
    assert not parse_executed_stages(project.run_dvc("repro"))
    assert read_json(project / "data/captioner/captioner.json")["decode"]["max_length"] == 1


@pytest.mark.slow
def test_interrupted_rerun_preserves_existing_experiment(project, tmp_path):
    dataset_directory = shutil.copytree(project / "photos", tmp_path / "photos")
    arguments = [
        "defaults",
        f"-Sdataset.path={dataset_directory}",
        "-Strain.epochs=60",
        "-Strain.patience=60",
    ]
    run_study(project, *arguments)
    initial_experiments = project.run_dvc("exp", "list")
    draw_shape(dataset_directory / "0.png", 1)
    with project.start_process("study", *arguments, module="guidecap") as process:
        wait_for_output(process, "epoch 2/60")
        os.killpg(process.pid, signal.SIGINT)
        process.communicate(timeout=60)
    assert process.returncode
    assert project.run_dvc("exp", "list") == initial_experiments
    assert "Running" not in project.run_dvc("exp", "show", "--no-pager")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["glstm-flickr30k", "glstm-coco", "gated-rnn-flickr30k"])
def test_large_dataset_study_runs_on_tiny_dataset(project, name):
    overrides = ["features.backbone=tiny-random", "train.epochs=2", "bow.normalise=stem"]
    output = run_study(project, name, *(f"-S{override}" for override in overrides))
    assert "published scores are omitted" in output
    assert "failed" not in output


def test_output_option_overwrites_only_unedited_tables(project):
    original_bytes = (project / "photos/captions.csv").read_bytes()
    output = run_study(project, "glstm", "--output=photos/captions.csv", expect_success=False)
    assert "is not a study's table" in output
    assert "study: 1" not in output
    assert (project / "photos/captions.csv").read_bytes() == original_bytes

    table_path = project / "table.md"
    table = format_results_table(load_bundled_study("gated-rnn"), {"gated": [create_result(17)]}, "test")
    table_path.write_text(table + "\n")
    validate_replaceable(table_path, "a table", TABLE_PATTERN)
    project.append_text("table.md", "\nUser notes.\n")
    with pytest.raises(UserError, match="exists and is not a table"):
        validate_replaceable(table_path, "a table", TABLE_PATTERN)
