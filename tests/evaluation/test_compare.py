"""`guidecap compare` on a real DVC project, whose only stage scores synthetic captions."""

import os
import shutil
import subprocess
import sys

import pytest

STAGE_SOURCE = r"""
import os

import pandas as pd
from ruamel.yaml import YAML

from guidecap.base import paths
from guidecap.base.files import write_json
from tests.scoring.factories import run_score_stage

params = YAML().load(open("params.yaml"))["toy"]
rows = [
    (index, ["val", "test"][index % 2], f"{params['noun']} {index} sits on mat {index}")
    for index in range(params["images"])
]
captions = {
    index: text if params["first"] <= index < params["last"] else "[b]\x1b[2J" for index, _, text in rows
}
for split in "val", "test":
    indices = [index for index, row_split, _ in rows if row_split == split]
    results = [{"image_id": index, "caption": captions[index]} for index in indices]
    write_json(paths.GENERATED_CAPTIONS / f"{split}.json", results)
write_json(paths.CONFIDENCE_INPUTS, {"val": [[-1, None]] * (len(rows) // 2)})
pd.DataFrame([*rows, (-1, "train", "a dog")], columns=["id", "split", "text"]).to_parquet(paths.CAPTIONS)
write_json(paths.METRICS / "dataset.json", {"name": "toy", "splits": "synthetic"})
image_rows = [(index, f"{index}.png", str(index)) for index, _, _ in rows]
pd.DataFrame(image_rows, columns=["id", "path", "sha256"]).to_parquet(paths.IMAGES)
write_json(paths.MODEL / "train.json", {"hardware": {"train": os.environ.get("HARDWARE", "float32 on cpu")}})
write_json(paths.MODEL / "curves.csv", {})
run_score_stage()
"""
DVC_YAML = f"""
stages:
  score:
    cmd: {sys.executable} toy.py
    params: [toy]
    outs: [data/out/scores, data/out/images.parquet, data/out/captions.parquet, metrics/train.json]
"""

pytestmark = pytest.mark.usefixtures("project_directory")


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory, pytestconfig):
    """A project with the tags `empty` and `weak`, four experiments, and `better` in the workspace."""
    directory = tmp_path_factory.mktemp("project")
    environment = os.environ | {
        "PYTHONPATH": f"{pytestconfig.rootpath}:{pytestconfig.rootpath}/pipeline",
        "DVC_NO_ANALYTICS": "1",
    }

    def run_commands(*commands, check=True):
        for command in commands:
            arguments = command.split()
            if arguments[0] == "dvc":
                arguments = [sys.executable, "-m", *arguments]
            subprocess.run(arguments, cwd=directory, env=environment, check=check, capture_output=True)

    run_commands("git init", "git config user.name Test", "git config user.email test@example.com")
    run_commands("dvc init", "dvc config core.check_update false", "git commit -am empty", "git tag empty")
    (directory / "toy.py").write_text(STAGE_SOURCE)
    (directory / "dvc.yaml").write_text(DVC_YAML)
    (directory / "params.yaml").write_text("toy: {noun: cat, images: 120, first: 0, last: 20}")
    (directory / ".gitignore").write_text("/data\n/metrics\n")
    run_commands("dvc repro", "git add .", "git commit -m weak", "git tag weak")
    run_commands("dvc exp run --temp -n fewer -S toy.images=100")
    run_commands("dvc exp run --temp -n broken -S toy.images=many", check=False)
    environment["HARDWARE"] = "bfloat16 on cuda"
    run_commands("dvc exp run --temp -f -n cuda")
    del environment["HARDWARE"]
    run_commands("dvc exp run -n better -S toy.first=1 -S toy.last=80")
    return directory


@pytest.fixture
def project_directory(template_directory, tmp_path, monkeypatch):
    directory = shutil.copytree(template_directory, tmp_path / "project")
    monkeypatch.chdir(directory)
    return directory


def make_workspace_stale(project_directory):
    params_path = project_directory / "params.yaml"
    params_path.write_text(params_path.read_text().replace("80", "90"))


def parse_leaderboard(stdout):
    """Return the rank, name and verdict of each row."""
    rows = stdout.split("\n\n")[1].splitlines()[1:]
    return [(*row.split()[:2], row.split("  ")[-1].strip()) for row in rows]


def test_better_run_is_reported_as_better(run_guidecap):
    exit_code, stdout, stderr = run_guidecap("compare", "weak", "better")
    assert (exit_code, stderr) == (0, "")
    assert "on 60 val images" in stdout
    assert "Parameters that differ:\n  toy.first: 0 -> 1\n  toy.last: 20 -> 80\n\n" in stdout
    assert stdout.count("0.001  B is better") == 8
    assert "not the training seed" in stdout
    gains_section, losses_section = stdout.split("Gained most")[1].split("Lost most")
    assert gains_section.count("B: cat") == 3
    assert losses_section.count("A: cat") == 1
    assert "A: cat 0 sits on mat 0\n    B: [b]\\x1b[2J" in losses_section


def test_workspace_resolves_from_subdirectory(project_directory, run_guidecap, monkeypatch):
    monkeypatch.chdir(project_directory / "data")
    _, stdout, _ = run_guidecap("compare", "workspace", "HEAD", "--split", "test", "--show", "0")
    assert "on 60 test images" in stdout
    assert stdout.count("B is worse") == 8
    assert "most" not in stdout


def test_equal_runs_have_no_differences(run_guidecap):
    _, stdout, _ = run_guidecap("compare", "better", "workspace")
    assert "No parameter differs" in stdout
    assert stdout.count("+0.00 to +0.00  1.000  unclear") == 8


def test_stale_run_is_rejected_without_allow_stale(project_directory, run_guidecap):
    make_workspace_stale(project_directory)
    exit_code, stdout, stderr = run_guidecap("compare", "weak", "workspace")
    assert (exit_code, stdout) == (1, "")
    assert "toy.last has changed since score ran" in stderr
    exit_code, stdout, stderr = run_guidecap("compare", "weak", "workspace", "--allow-stale")
    assert exit_code == 0
    assert "B is better" in stdout
    assert "workspace is out of date" in stderr


def test_precision_and_device_differences_are_listed(run_guidecap):
    _, stdout, _ = run_guidecap("compare", "weak", "cuda")
    assert "hardware.train: float32 on cpu -> bfloat16 on cuda" in stdout


def test_all_option_ranks_experiments_of_head_and_marks_failures(run_guidecap):
    exit_code, stdout, _ = run_guidecap("compare", "--all")
    assert exit_code == 0
    assert "Left out 10 of 60 images: 10 not in fewer's data." in stdout
    assert parse_leaderboard(stdout) == [
        ("1", "better", "best"),
        ("2", "fewer", "worse"),
        ("3", "cuda", "worse"),
        ("-", "broken", "failed"),
    ]
    assert "toy.images" in stdout
    assert "many" in stdout
    assert "bfloat16 on cuda" in stdout
    assert "toy.noun" not in stdout
    subprocess.run(["git", "commit", "-qam", "next"], check=True)
    assert "has no experiments" in run_guidecap("compare", "--all")[2]


def test_leaderboard_marks_stale_run(project_directory, run_guidecap):
    make_workspace_stale(project_directory)
    _, stdout, _ = run_guidecap("compare", "weak", "workspace", "better")
    assert parse_leaderboard(stdout)[-1] == ("-", "workspace", "stale")
    assert "toy.last has changed" in stdout
    _, stdout, stderr = run_guidecap("compare", "weak", "workspace", "better", "--allow-stale")
    assert parse_leaderboard(stdout)[:2] == [("1", "workspace", "best"), ("2", "better", "unclear")]
    assert "workspace is out of date" in stderr


def test_leaderboard_without_rankable_run_lists_each_error(project_directory, run_guidecap):
    make_workspace_stale(project_directory)
    exit_code, _, stderr = run_guidecap("compare", "broken", "workspace", "empty")
    assert exit_code == 1
    heading, failed_line, stale_line, empty_line = stderr.splitlines()
    assert (heading, failed_line) == ("No run can be ranked.", "broken failed.")
    assert "toy.last has changed" in stale_line
    assert empty_line.startswith("empty: params.yaml")


@pytest.mark.slow
def test_failed_queued_experiment_is_listed_until_removed(run_guidecap):
    def run_dvc(command):
        subprocess.run([sys.executable, "-m", "dvc", *command.split()], check=True, capture_output=True)

    run_dvc("exp run --queue -n queued -S toy.images=none")
    run_dvc("exp run --run-all")
    _, stdout, _ = run_guidecap("compare", "--all")
    assert ("-", "queued", "failed") in parse_leaderboard(stdout)
    assert "`dvc queue logs queued`" in stdout
    run_dvc("queue remove --failed")
    assert "queued" not in run_guidecap("compare", "--all")[1]


def test_html_option_overwrites_only_comparison_pages(project_directory, run_guidecap):
    for _ in range(2):
        assert run_guidecap("compare", "weak", "better", "--html", "page.html")[0] == 0
    exit_code, stdout, stderr = run_guidecap("compare", "weak", "better", "--html", "toy.py")
    assert (exit_code, stdout) == (1, "")
    assert "toy.py: the file exists and is not a comparison page" in stderr
    assert (project_directory / "toy.py").read_text() == STAGE_SOURCE


@pytest.mark.parametrize(
    ("run_name", "expected_message"),
    [
        ("broken", "broken failed"),
        ("empty", "empty: params.yaml is not available"),
        ("nonexistent", '"nonexistent" does not identify exactly one commit or experiment'),
        ("HEAD~9", "does not identify exactly one commit or experiment"),
    ],
)
def test_unusable_run_is_rejected_with_cause(run_guidecap, run_name, expected_message):
    exit_code, stdout, stderr = run_guidecap("compare", "weak", run_name)
    assert (exit_code, stdout) == (1, "")
    assert expected_message in stderr


def test_run_from_other_scorer_version_is_rescored(project_directory, run_guidecap):
    _, expected_stdout, _ = run_guidecap("compare", "weak", "workspace")
    for file_name, old_text, new_text in (
        ("intervals.json", "version:", "version:0."),
        ("val.jsonl", '"cider": ', '"cider": -'),
    ):
        path = project_directory / "data/out/scores" / file_name
        path.write_text(path.read_text().replace(old_text, new_text))
    assert run_guidecap("compare", "weak", "workspace", "--allow-stale")[1] == expected_stdout


def test_missing_outputs_error_names_recovery_command(project_directory, run_guidecap):
    shutil.rmtree(project_directory / "data")
    assert "dvc repro" in run_guidecap("compare", "weak", "workspace")[2]
    shutil.rmtree(project_directory / ".dvc/cache")
    assert "dvc fetch" in run_guidecap("compare", "weak", "better")[2]


def test_compare_fails_outside_project(run_guidecap, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "is not in a DVC project" in run_guidecap("compare", "a", "b")[2]
