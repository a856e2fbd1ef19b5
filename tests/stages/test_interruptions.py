"""SIGINT, SIGKILL, a full disk and edits during a run lose no work, and cache no incorrect output."""

import os
import resource
import shutil
import signal
import sqlite3
import time
from contextlib import closing, suppress

import pytest
from ruamel.yaml import YAML

from guidecap.base.files import read_yaml
from guidecap.studies.definition import apply_overrides
from tests.project import parse_embedded_image_count, parse_executed_stages, wait_for_output

pytestmark = pytest.mark.slow
LONG_TRAINING_PARAMS = {"train.epochs": 60, "train.patience": 60}
WEIGHTS_FILE = "data/out/trained/model.safetensors"
LOSS_FILE = "pipeline/guidecap/training/loss.py"
EXTRA_IMAGE_COUNT = 1500


def limit_file_size(max_bytes):
    """Return subprocess options that simulate a full disk."""
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))}


def interrupt_process(process, signal_number):
    os.killpg(process.pid, signal_number)
    output = process.communicate()[0]
    assert process.returncode
    assert "Traceback" not in output


@pytest.fixture(scope="module")
def expected_weights(trained_project, tmp_path_factory):
    project = trained_project.copy_to(tmp_path_factory.mktemp("uninterrupted") / "project")
    project.set_params(LONG_TRAINING_PARAMS)
    project.run_dvc("repro", "train")
    return (project / WEIGHTS_FILE).read_bytes()


def interrupt_training(project, interruption):
    project.set_params(LONG_TRAINING_PARAMS)
    with project.start_process("repro", "train") as process:
        wait_for_output(process, "epoch 5/60")
        interrupt_process(process, interruption)


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGKILL])
def test_training_resumes_to_identical_weights(project, expected_weights, interruption):
    interrupt_training(project, interruption)
    output = project.run_dvc("repro", "train")
    assert "Resuming after epoch" in output
    assert "epoch 4/60" not in output
    assert (project / WEIGHTS_FILE).read_bytes() == expected_weights
    assert not list((project / ".store/training").glob("*/*.checkpoint"))


def test_full_disk_preserves_last_checkpoint(project, expected_weights):
    interrupt_training(project, signal.SIGKILL)
    output = project.run_stage("train", expect_success=False, **limit_file_size(10_000))
    assert "File too large" in output
    assert "Traceback" not in output
    assert "Resuming after epoch" in project.run_dvc("repro", "train")
    assert (project / WEIGHTS_FILE).read_bytes() == expected_weights


@pytest.mark.parametrize("change", ["parameter", "code"])
def test_training_does_not_resume_after_input_change(project, change):
    interrupt_training(project, signal.SIGKILL)
    if change == "parameter":
        project.set_params({"train.dropout": 0.4})
    else:
        project.append_text(LOSS_FILE)
    output = project.run_dvc("repro", "train")
    assert "epoch 1/60" in output
    assert "Resuming" not in output


@pytest.mark.parametrize("edited_input", ["parameter train", LOSS_FILE, "data/out/guides.npz"])
def test_input_edit_during_stage_fails_it_and_caches_nothing(project, edited_input):
    project.set_params(LONG_TRAINING_PARAMS)
    with project.start_process("repro", "train") as process:
        wait_for_output(process, "epoch 1/60")
        cache_entries = set((project / ".dvc/cache/runs").rglob("*"))
        if edited_input == "parameter train":
            project.set_params({"train.seed": 7})
        else:
            project.append_text(edited_input)
        expected_message = (
            "code of train has changed"
            if edited_input == LOSS_FILE
            else f"{edited_input} changed while train ran"
        )
        assert expected_message in process.communicate()[0]
    assert process.returncode
    assert set((project / ".dvc/cache/runs").rglob("*")) == cache_entries
    assert "train" in parse_executed_stages(project.run_dvc("repro", "train"))


def test_touch_comment_and_swap_file_do_not_fail_training(project, expected_weights):
    project.set_params(LONG_TRAINING_PARAMS)
    with project.start_process("repro", "train") as process:
        wait_for_output(process, "epoch 1/60")
        for relative_path in "data/out/guides.npz", "params.yaml", "data/out/text/.vocabulary.json.swp":
            (project / relative_path).touch()
        project.append_text(LOSS_FILE, "# a comment\n")
        output = process.communicate()[0]
    assert process.returncode == 0, output
    assert (project / WEIGHTS_FILE).read_bytes() == expected_weights


def test_training_resumes_after_failed_input_check(project, expected_weights):
    project.set_params(LONG_TRAINING_PARAMS)
    with project.start_process("repro", "train") as process:
        wait_for_output(process, "epoch 1/60")
        project.set_params({"train.seed": 7})
        assert "changed while train ran" in process.communicate()[0]
    project.set_params({"train.seed": 0})
    assert "Resuming after epoch 60" in project.run_dvc("repro", "train")
    assert (project / WEIGHTS_FILE).read_bytes() == expected_weights


@pytest.mark.parametrize(
    ("key", "value", "running_stage"),
    [("decoder", "emb-glstm", "features"), ("dataset.path", "other", "check")],
)
def test_interpolated_parameter_changed_after_dvc_started_is_rejected(project, key, value, running_stage):
    """Otherwise DVC would cache the result of the new value under the old value."""
    shutil.copytree(project / "photos", project / "other")
    project.set_params({"features.flip": True})
    project.add_images([40])
    # Simulate a user who edits params.yaml while `running_stage` runs.
    pipeline = read_yaml(project / "dvc.yaml")
    pipeline["stages"][running_stage]["cmd"] += " && cp params.later params.yaml"
    YAML(typ="safe").dump(pipeline, project / "dvc.yaml")
    YAML(typ="safe").dump(
        apply_overrides(read_yaml(project / "params.yaml"), {key: value}), project / "params.later"
    )
    assert f"{key} has changed since DVC started" in project.run_dvc("repro", "guide", expect_success=False)


def test_diverged_training_caches_no_model(project):
    project.set_params({"train.lr": 1000})
    output = project.run_dvc("repro", expect_success=False)
    assert "train.lr" in output
    assert "Traceback" not in output
    assert not (project / "data/out/trained").exists()


def count_stored_features(project):
    """Return the row count of the most recently modified feature store."""
    file = max((project / ".store/features").glob("*.sqlite"), key=os.path.getmtime)
    with suppress(sqlite3.Error), closing(sqlite3.connect(file)) as database:
        return database.execute("SELECT count(*) FROM features").fetchone()[0]
    return 0


@pytest.fixture(scope="module")
def large_project_and_features(trained_project, tmp_path_factory):
    """A project with enough images to interrupt feature extraction, and its uninterrupted features.h5."""
    project = trained_project.copy_to(tmp_path_factory.mktemp("large") / "project")
    project.add_images(range(40, 40 + EXTRA_IMAGE_COUNT))
    project.run_dvc("repro", "dataset")
    reference_project = project.copy_to(project.directory.with_name("reference_project"))
    reference_project.run_stage("features")
    return project, (reference_project / "data/out/features.h5").read_bytes()


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGKILL, "full disk"])
def test_feature_extraction_resumes_after_interruption(large_project_and_features, interruption, tmp_path):
    template_project, expected_features = large_project_and_features
    project = template_project.copy_to(tmp_path / "project")
    if interruption == "full disk":
        output = project.run_stage("features", expect_success=False, **limit_file_size(500_000))
        assert "disk" in output
        assert "Traceback" not in output
    else:
        with project.start_process("repro", "features") as process:
            wait_for_output(process, "images to embed")
            while count_stored_features(project) < 100 and process.poll() is None:
                time.sleep(0.01)
            interrupt_process(process, interruption)
    assert 0 < parse_embedded_image_count(project.run_dvc("repro", "features")) <= EXTRA_IMAGE_COUNT - 60
    assert (project / "data/out/features.h5").read_bytes() == expected_features


def test_concurrent_runs_embed_each_image_once(large_project_and_features, tmp_path, monkeypatch):
    template_project, expected_features = large_project_and_features
    first_project = template_project.copy_to(tmp_path / "first")
    second_project = template_project.copy_to(tmp_path / "second")
    monkeypatch.setenv("GUIDECAP_STORE", str(first_project / ".store"))
    with (
        first_project.start_process("repro", "features") as first_process,
        second_project.start_process("repro", "features") as second_process,
    ):
        output = first_process.communicate()[0] + second_process.communicate()[0]
    assert parse_embedded_image_count(output) == EXTRA_IMAGE_COUNT
    for project in first_project, second_project:
        assert (project / "data/out/features.h5").read_bytes() == expected_features
