"""A checkpoint outside the SmolVLM family, in a local directory, from `init` to `compare`."""

import shutil
from pathlib import Path

import pytest

from guidecap import Captioner, UserError
from guidecap.base.files import parse_json, read_json
from guidecap.runs.run import WORKSPACE, Run
from guidecap.runs.staleness import find_stale_reason
from tests.pretrained.tiny_checkpoints import save_checkpoint
from tests.project import Project, parse_embedded_image_count, parse_executed_stages


@pytest.mark.slow
def test_local_gemma_goes_from_init_to_compare_and_reruns_when_it_changes(
    tmp_path, run_guidecap, monkeypatch
):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    project = Project(tmp_path / "project")
    checkpoint_directory = save_checkpoint("gemma3", project / "models/gemma")
    exit_code, _, stderr = run_guidecap("init", project.directory, "--checkpoint", checkpoint_directory)
    assert exit_code == 0, stderr
    project.add_tiny_dataset()
    project.set_params(
        {
            "decoders.huggingface.checkpoint": "./models/gemma",  # an experiment's copy does not contain it
            "decoders.huggingface.backbone": None,
            "train.epochs": 3,
            "decode.max_length": 8,
            "export.bundle_backbone": True,
        }
    )
    assert parse_embedded_image_count(project.run_dvc("repro")) == 40
    project.commit_all()
    assert "models/" not in project.run_command("git", "ls-files")
    assert "up to date" in project.run_dvc("status")

    output = project.run_dvc("exp", "run", "--temp", "--name", "untrained", "-S", "train.epochs=0", "score")
    assert parse_executed_stages(output) == {"train", "reinforce", "decode", "score"}
    monkeypatch.chdir(project.directory)
    exit_code, stdout, stderr = run_guidecap("compare", "untrained", "workspace")
    assert exit_code == 0, stderr
    assert "train.epochs" in stdout
    untrained_summary = parse_json(Run("untrained", project.directory).read_file(Path("metrics/train.json")))
    assert (
        read_json(project / "metrics/train.json")["val_perplexity"] < untrained_summary["val_perplexity"] / 2
    )

    (checkpoint_directory / "README.md").write_text("Notes.")
    assert find_stale_reason(Run(WORKSPACE, project.directory), "export") is None
    save_checkpoint("gemma3", checkpoint_directory, seed=1)
    with pytest.raises(UserError, match=r"the content of \./models/gemma has changed"):
        Captioner.load(project / "data/captioner")
    assert find_stale_reason(Run("HEAD", project.directory), "export") is None
    output = project.run_dvc("repro", "grid", "bow")
    assert parse_executed_stages(output) == {"grid"}
    assert parse_embedded_image_count(output) == 40

    captioner_directory = shutil.copytree(project / "data/captioner", tmp_path / "captioner")
    shutil.rmtree(checkpoint_directory)
    results = read_json(project / "data/out/captions/test.json")
    images = [project / "photos" / result["image_id"] for result in results]
    assert Captioner.load(captioner_directory).caption(images) == [result["caption"] for result in results]
