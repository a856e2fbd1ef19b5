"""Detection of stale outputs, and their rejection by the commands and the API."""

import shutil

import pytest

from guidecap import Captioner, UserError
from guidecap.runs.run import WORKSPACE, Run
from guidecap.runs.staleness import find_stale_reason
from tests.project import Project

GLSTM_FILE = "pipeline/guidecap/decoders/models/glstm.py"
CCA_FILE = "pipeline/guidecap/semantic/cca.py"
ALL_STAGES = {"cca", "score", "export"}


def find_stale_reasons(project, run_name=WORKSPACE):
    return {stage: find_stale_reason(Run(run_name, project.directory), stage) for stage in ALL_STAGES}


def add_directory_symlink(project):
    (project.directory.parent / "more").mkdir()
    (project / "photos/more").symlink_to(project.directory.parent / "more")


def add_second_pipeline(project):
    for file_name in "dvc.yaml", "params.yaml":
        Project(project / "other").copy_from(project.directory, file_name)


def truncate_output(project):
    output_file = project / "data/out/bow/tfidf.npz"
    output_file.write_bytes(output_file.read_bytes()[:100])


def delete_outputs_and_cache(project):
    shutil.rmtree(project / "data/out")
    shutil.rmtree(project / ".dvc/cache")


# By test id: a function that changes the project, the stages that become stale, and a part of the reason.
CHANGES = {
    "caption": (
        lambda project: project.append_text("photos/captions.csv", "0.png,train,More.\n"),
        ALL_STAGES,
        "photos has changed",
    ),
    "directory symlink": (add_directory_symlink, ALL_STAGES, "photos/more is a symlink"),
    "upstream parameter": (
        lambda project: project.set_params({"bow.size": 3}),
        ALL_STAGES,
        "bow.size has changed since bow",
    ),
    "export parameter": (
        lambda project: project.set_params({"export.bundle_backbone": True}),
        {"export"},
        "bundle_backbone",
    ),
    "decoder": (
        lambda project: project.set_params({"decoder": "lstm"}),
        {"score", "export"},
        "since guide ran",
    ),
    "upstream code": (
        lambda project: project.append_text(CCA_FILE),
        ALL_STAGES,
        "the code has changed since cca",
    ),
    "model code": (
        lambda project: project.append_text(GLSTM_FILE),
        {"score", "export"},
        "the code has changed since train",
    ),
    "truncated output": (truncate_output, ALL_STAGES, "data/out/bow differs from"),
    "comment": (lambda project: project.append_text(GLSTM_FILE, "# a comment\n"), set(), ""),
    "unrelated parameter": (lambda project: project.set_params({"report.split": "test"}), set(), ""),
    "missing dataset": (lambda project: shutil.rmtree(project / "photos"), set(), ""),
    "outputs never pulled": (delete_outputs_and_cache, set(), ""),
    "second pipeline": (add_second_pipeline, set(), ""),
    "no git repository": (lambda project: shutil.rmtree(project / ".git"), set(), ""),
}


@pytest.mark.parametrize(
    ("apply_change", "expected_stages", "expected_reason"), CHANGES.values(), ids=CHANGES
)
def test_change_makes_only_dependent_stages_stale(project, apply_change, expected_stages, expected_reason):
    apply_change(project)
    reasons = find_stale_reasons(project)
    assert {stage for stage in reasons if reasons[stage]} == expected_stages
    assert all(expected_reason in reasons[stage] for stage in expected_stages)


@pytest.mark.parametrize("change_name", ["caption", "upstream parameter", "model code", "comment"])
def test_commit_is_checked_against_its_parameters_code_and_data(project, change_name):
    apply_change, _, _ = CHANGES[change_name]
    apply_change(project)
    project.commit_all()
    assert find_stale_reasons(project, "HEAD") == find_stale_reasons(project)
    assert not any(find_stale_reasons(project, "HEAD~").values())


def test_code_change_is_detected_after_only_check_reran(project):
    project.append_text(CCA_FILE)
    project.run_dvc("repro", "check")
    assert "the code has changed since cca" in find_stale_reasons(project)["export"]
    shutil.rmtree(project / ".dvc/cache")
    assert "the code has changed since cca" in find_stale_reasons(project)["export"]


def test_partially_tracked_dataset_does_not_make_commit_stale(project):
    project.run_command("git", "rm", "--quiet", "--cached", "photos/*.png")
    project.commit_all(track_dataset=False)
    assert not any(find_stale_reasons(project, "HEAD").values())


def test_dataset_tracked_by_dvc_add_is_checked(project):
    project.run_command("git", "rm", "-r", "--quiet", "--cached", "photos")
    project.run_dvc("add", "photos")
    assert not any(find_stale_reasons(project).values())
    project.add_images([40])
    assert "photos differs from the output that `dvc add` recorded" in find_stale_reasons(project)["export"]
    project.run_dvc("add", "photos")
    assert "photos has changed since dataset ran" in find_stale_reasons(project)["export"]


def test_captioner_in_unrelated_dvc_project_is_not_checked(trained_project, tmp_path):
    shutil.copytree(trained_project / "data/captioner", tmp_path / "data/captioner")
    (tmp_path / "dvc.lock").write_text("stages: {export: {cmd: ./export, outs: [{path: data/captioner}]}}")
    assert Captioner.load(tmp_path / "data/captioner").caption(trained_project / "photos/1.png")


@pytest.mark.slow
def test_partial_run_and_git_only_checkout_are_stale(project, run_guidecap, monkeypatch):
    monkeypatch.chdir(project.directory)
    project.set_params({"train.epochs": 1})
    project.run_dvc("repro", "train")
    assert "data/out/trained has changed since reinforce ran" in run_guidecap("caption", "photos/1.png")[2]

    project.run_dvc("repro")
    project.commit_all()
    project.run_command("git", "checkout", "--quiet", "HEAD~")
    for command in ("compare", "HEAD", "workspace"), ("caption", "photos/1.png"):
        exit_code, stdout, stderr = run_guidecap(*command)
        assert (exit_code, stdout) == (1, "")
        assert "data/out/trained differs from the output that train recorded" in stderr
    project.run_dvc("checkout")
    assert "No parameter differs" in run_guidecap("compare", "HEAD", "workspace")[1]


def test_commands_and_api_reject_stale_outputs(project, run_guidecap, monkeypatch, tmp_path):
    monkeypatch.chdir(project / "photos")
    assert run_guidecap("caption", "1.png")[0] == 0
    project.append_text("photos/captions.csv", "0.png,train,More.\n")
    for command in ("caption", "1.png"), ("search", "green"), ("compare", "HEAD", "workspace"):
        exit_code, stdout, stderr = run_guidecap(*command)
        assert (exit_code, stdout) == (1, "")
        assert "out of date: photos has changed since dataset ran" in stderr
    assert run_guidecap("caption", "1.png", "--model", "../data/captioner")[0] == 0

    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"out of date.*allow_stale=True"):
        Captioner.load(project / "data/captioner")
    copy_directory = shutil.copytree(project / "data/captioner", project / "data/backup")
    captioners = Captioner.load(project / "data/captioner", allow_stale=True), Captioner.load(copy_directory)
    assert len({captioner.caption(project / "photos/1.png")[0] for captioner in captioners}) == 1
