"""The commands of docs/workflow.md."""

import json
import re
import shlex
import time

import pytest

from guidecap.base.files import read_json, read_yaml
from tests.defaults import REPOSITORY_ROOT
from tests.project import Project, parse_embedded_image_count, parse_executed_stages

pytestmark = pytest.mark.slow
(EXP_SHOW_COMMAND,) = re.findall(
    r"^dvc (exp show .*)$", (REPOSITORY_ROOT / "docs/workflow.md").read_text(), re.MULTILINE
)


def test_experiment_can_be_shown_applied_and_diffed(project):
    output = project.run_dvc("exp", "run", "--temp", "--name", "slow", "-S", "train.lr=1e-5")
    assert "train" in parse_executed_stages(output)
    assert "features" not in parse_executed_stages(output)
    assert project.run_command("git", "status", "--porcelain") == ""
    (plots_command,) = re.findall(r"`dvc (plots show data/out/live/slow/.*?)`", output)
    live_plots = json.loads(project.run_dvc(*plots_command.split(), "--json"))
    assert not live_plots.get("errors")
    assert len(live_plots["data"]) == 2

    header, *rows = project.run_dvc(*shlex.split(EXP_SHOW_COMMAND), "--csv").splitlines()
    assert "val.cider" in header
    assert "train.lr" in header
    assert "test.cider" not in header
    assert len(header.split(",")) < 14
    assert any(row.startswith("slow,") and "1e-05" in row for row in rows)

    project.run_dvc("exp", "apply", "slow")
    assert read_yaml(project / "params.yaml")["train"]["lr"] == 1e-5
    assert not parse_executed_stages(project.run_dvc("repro"))
    project.commit_all()
    metrics_diff = json.loads(project.run_dvc("metrics", "diff", "HEAD~", "--json"))
    assert metrics_diff["metrics/train.json"]["val_perplexity"]["diff"] > 0
    plots = json.loads(project.run_dvc("plots", "diff", "HEAD~", "HEAD", "--json"))
    assert not plots.get("errors")
    for name in "curves", "lengths", "correlations":
        (plot,) = plots["data"][f"metrics/{name}.csv"]
        assert {point["rev"] for point in plot["content"]["data"]["values"]} == {"HEAD~", "HEAD"}


def test_temporary_experiment_shares_workspace_feature_store(project):
    project.add_images([40])
    project.commit_all()
    assert parse_embedded_image_count(project.run_dvc("exp", "run", "--temp", "features")) == 1
    assert parse_embedded_image_count(project.run_dvc("repro", "--force", "features")) == 0


def test_queued_grid_search_runs_every_experiment(project):
    project.run_dvc("exp", "run", "--queue", "-S", "decode.max_length=0,1,2", "score")
    try:
        project.run_dvc("queue", "start")
        deadline = time.monotonic() + 300
        status = project.run_dvc("queue", "status")
        while re.search("Queued|Running", status) and time.monotonic() < deadline:
            time.sleep(1)
            status = project.run_dvc("queue", "status")
    finally:
        project.run_dvc("queue", "stop", "--kill")
    assert (status.count("Success"), status.count("Failed")) == (2, 1)
    # Without its state, a failed experiment looks like a successful one with the baseline's scores.
    assert "Failed" in project.run_dvc(*shlex.split(EXP_SHOW_COMMAND), "--csv")
    rows = project.run_dvc(
        "exp", "show", "--csv", "--drop", ".*", "--keep", "val.length_mean|decode.max_length"
    )
    assert {("1.0", "1"), ("2.0", "2")} <= {tuple(row.split(",")[-2:]) for row in rows.splitlines()}


def test_pulled_clone_reruns_no_stage(project, tmp_path):
    project.run_dvc("remote", "add", "--default", "shared", str(tmp_path / "remote"))
    project.commit_all()
    project.run_dvc("push", "--run-cache")
    project.run_command("git", "clone", "--quiet", ".", str(tmp_path / "clone"))
    clone = Project(tmp_path / "clone")
    clone.run_dvc("pull", "--run-cache")
    assert not parse_executed_stages(clone.run_dvc("repro"))
    captions_file = "data/out/captions/val.json"
    assert read_json(clone / captions_file) == read_json(project / captions_file)
