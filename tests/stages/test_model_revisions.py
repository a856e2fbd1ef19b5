"""A model's revision is tracked by DVC. The hub is replaced by a local cache in offline mode."""

import pytest
import timm
import torch
from safetensors.torch import save_file

from guidecap.images.hdf5 import read_origin
from guidecap.runs.run import WORKSPACE, Run
from guidecap.runs.staleness import find_stale_reason
from tests.project import parse_embedded_image_count, parse_executed_stages

pytestmark = pytest.mark.slow
BACKBONE = "test_resnet.r160_in1k"


def publish_revision(cache_directory, seed):
    """Add random weights to the cache as the latest commit of `main`, and return its hash."""
    commit = str(seed) * 40
    repository = cache_directory / f"models--timm--{BACKBONE}"
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs/main").write_text(commit)
    torch.manual_seed(seed)
    save_file(
        timm.create_model(BACKBONE).state_dict(), repository / "snapshots" / commit / "model.safetensors"
    )
    return commit


def test_backbone_revision_changes_only_with_its_lock_entry(project, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    targets = "features", "text", "bow", "rerank"
    old_commit = publish_revision(tmp_path / "cache", seed=1)
    project.set_params({"features.backbone": BACKBONE})
    project.run_dvc("repro", *targets)
    project.commit_all()
    assert old_commit in project.run_command("git", "show", "HEAD:models.lock")

    new_commit = publish_revision(tmp_path / "cache", seed=2)
    assert "Running stage" not in project.run_dvc("repro", *targets)
    project.run_dvc("repro", "--force", "--single-item", "check", "features")
    assert read_origin(project / "data/out/features.h5").revision == old_commit

    project.append_text("models.lock", "# A comment changes no revision.\n")
    assert find_stale_reason(Run(WORKSPACE, project.directory), "features") is None
    (project / "models.lock").write_text("")
    assert f"the revision of {BACKBONE} has changed" in find_stale_reason(
        Run(WORKSPACE, project.directory), "features"
    )
    assert find_stale_reason(Run(WORKSPACE, project.directory), "text") is None
    assert find_stale_reason(Run("HEAD", project.directory), "features") is None

    output = project.run_dvc("repro", *targets)
    assert parse_executed_stages(output) == {"grid", "features"}
    assert parse_embedded_image_count(output) == 40
    assert read_origin(project / "data/out/features.h5").revision == new_commit


def test_temporary_experiment_records_revision_in_its_copy_of_the_lock(project, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    commit = publish_revision(tmp_path / "cache", seed=1)
    project.run_dvc("exp", "run", "--temp", "--name", "trial", "-S", f"features.backbone={BACKBONE}", "check")
    assert commit not in (project / "models.lock").read_text()
    project.run_dvc("exp", "apply", "trial")
    assert commit in (project / "models.lock").read_text()
