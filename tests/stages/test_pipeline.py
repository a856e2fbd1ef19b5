"""The outputs of a real `dvc repro`, and the input checks of the stages."""

import json
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from guidecap.base.files import read_json, read_yaml
from guidecap.runner import fingerprints
from tests.defaults import REPOSITORY_ROOT
from tests.project import Project, parse_embedded_image_count, parse_executed_stages

STAGES = read_yaml(REPOSITORY_ROOT / "dvc.yaml")["stages"]


def test_every_stage_runs_and_writes_documented_outputs(trained_project):
    assert parse_executed_stages(trained_project.initial_repro_output) == set(STAGES) - {"check"}
    scores = read_json(trained_project / "metrics/scores.json")
    for split, first_index in ("val", 3), ("test", 4):
        assert list(scores[split]) == [
            "bleu1",
            "bleu2",
            "bleu3",
            "bleu4",
            "meteor",
            "rouge_l",
            "cider",
            "keyword_f1",
        ]
        results = read_json(trained_project / f"data/out/captions/{split}.json")
        assert {result["image_id"] for result in results} == {
            f"{index}.png" for index in range(first_index, 40, 5)
        }
        assert all(result["caption"] for result in results)
    with h5py.File(trained_project / "data/out/features.h5") as features_file:
        assert features_file["features"].shape == (len(features_file["ids"]), 128)
    hardware = read_json(trained_project / "metrics/train.json")["hardware"]
    assert hardware["train"] == hardware["features"] in ("float32 on cpu", "bfloat16 on cpu")
    assert f"train in {hardware['train']}" in (trained_project / "data/report.html").read_text()
    assert "bow.size is reduced from 3000 to 10" in trained_project.initial_repro_output


@pytest.mark.parametrize("stage", STAGES)
def test_stage_reads_only_declared_inputs(stage, trained_project, tmp_path):
    """With only its declared files, parameters and code, a stage writes byte-identical outputs."""
    lock_entry = read_yaml(trained_project / "dvc.lock")["stages"][stage]
    isolated_project = Project(tmp_path)
    # These two stages verify each image's hash.
    image_directories = ["photos"] if stage in ("features", "report") else []
    dependencies = [dependency["path"] for dependency in lock_entry["deps"]]
    for relative_path in {"dvc.yaml", "pipeline", "stages", *image_directories, *dependencies}:
        isolated_project.copy_from(trained_project.directory, relative_path)
    (isolated_project / "params.yaml").write_text("{}")
    model_params = {"decoder": "ret-glstm", "decoders.ret-glstm.model": "glstm"}
    isolated_project.set_params(model_params | lock_entry.get("params", {}).get("params.yaml", {}))

    script = (
        "import runpy, sys, json; runpy.run_module('stages.run', run_name='__main__'); "
        "print(json.dumps([module.__file__ for name, module in sys.modules.items() "
        "if name.startswith('guidecap.')]))"
    )
    files = json.loads(isolated_project.run_command(sys.executable, "-c", script, stage).splitlines()[-1])
    imported_files = {
        Path(file).relative_to(isolated_project / "pipeline").as_posix() for file in filter(None, files)
    }
    sources = fingerprints.read_library_sources()
    roots = [f"stages/{stage}.py", "stages/run.py", "guidecap/decoders/models/glstm.py"]
    assert stage == "check" or imported_files <= fingerprints.find_import_closure(roots, sources)
    for path in (output["path"] for output in lock_entry["outs"]):
        assert read_tree(isolated_project / path) == read_tree(trained_project / path), path


@pytest.mark.slow
def test_shuffled_image_features_lower_cider(trained_project, project):
    with h5py.File(project / "data/out/features.h5", "r+") as features_file:
        features_file["features"][:] = np.random.default_rng(0).permutation(features_file["features"][:])
    for stage in "cca", "retrieve", "guide", "train", "reinforce", "decode", "score":
        project.run_stage(stage)
    original_cider = read_json(trained_project / "metrics/scores.json")["val"]["cider"]
    shuffled_cider = read_json(project / "metrics/scores.json")["val"]["cider"]
    assert original_cider > 1.5 * shuffled_cider


def read_tree(path):
    return {file.name: read_tree(file) for file in path.iterdir()} if path.is_dir() else path.read_bytes()


@pytest.mark.slow
def test_forced_rerun_with_empty_store_is_byte_identical(project):
    shutil.rmtree(project / ".store")
    assert parse_embedded_image_count(project.run_dvc("repro", "--force")) == 40
    assert project.run_command("git", "status", "--porcelain") == ""


@pytest.mark.parametrize(
    "module", ["check", "dataset", "text", "bow", "guide", "reinforce", "score", "report"]
)
def test_lightweight_stage_does_not_import_torch(module):
    script = f"import sys, stages.{module}, guidecap.cli.app; print('torch' in sys.modules)"
    assert Project(REPOSITORY_ROOT).run_command(sys.executable, "-c", script) == "False\n"


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [("decoder=emb-lstm", '"emb-lstm" is unknown. Choose emb-glstm'), ("cca.dim=0", "greater than 0")],
)
def test_invalid_parameter_fails_before_any_stage_runs(project, override, expected_message):
    output = project.run_dvc("exp", "run", "-S", override, expect_success=False)
    assert expected_message in output
    assert not parse_executed_stages(output)
    assert "Traceback" not in output


def test_directory_symlink_in_dataset_is_rejected(project, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (project / "photos/more").symlink_to(tmp_path / "elsewhere")
    assert "photos/more" in project.run_stage("dataset", expect_success=False)
    output = project.run_command(
        "make", "repro", "INSTALLED=", f"BIN={Path(sys.executable).parent}", expect_success=False
    )
    assert "photos/more" in output
    assert "dvc repro" not in output


def test_only_captioner_report_and_model_lock_are_outside_data_out():
    entries = [entry for stage in STAGES.values() for entry in stage["outs"]]
    outputs = {entry if isinstance(entry, str) else next(iter(entry)) for entry in entries}
    assert {path for path in outputs if not path.startswith("data/out/")} == {
        "data/captioner",
        "data/report.html",
        "models.lock",
    }


def test_user_files_under_data_are_preserved(project):
    (project / "photos").rename(project / "data/images")
    user_files = [
        "data/captions/captions.csv",
        "data/text/a.txt",
        "data/model/a.txt",
        "data/captions.parquet",
    ]
    for name in user_files:
        (project / name).parent.mkdir(exist_ok=True)
        shutil.copy(project / "data/images/captions.csv", project / name)
    overrides = "-Sdataset.path=data/images", "-Sdataset.captions=../captions/captions.csv"
    assert "dataset" in parse_executed_stages(project.run_dvc("exp", "run", *overrides, "dataset"))
    assert all((project / name).is_file() for name in user_files)


@pytest.mark.parametrize("dataset_path", ["data", "data/out/custom"])
def test_dataset_overlapping_outputs_is_rejected(project, dataset_path):
    (project / "data/out/custom").mkdir()
    project.set_params({"dataset.path": dataset_path})
    assert "overlaps the pipeline's outputs" in project.run_stage("dataset", expect_success=False)


def test_stage_rejects_code_that_differs_from_its_fingerprint(project):
    project.append_text("pipeline/guidecap/text/corpus.py")
    assert "The code of text has changed since check ran" in project.run_stage("text", expect_success=False)


def test_stage_error_escapes_control_characters(project):
    project.write_captions([*project.read_captions(), ["gone\x1b[2J.png", "train", "A caption."]])
    output = project.run_stage("dataset", expect_success=False)
    assert "gone\\x1b[2J.png" in output
    assert "\x1b" not in output


def test_dataset_path_is_not_interpreted_by_shell(project):
    name = 'it\'s $(touch injected) `touch injected` "here"'
    (project / "photos").rename(project / name)
    project.set_params({"dataset.path": name})
    assert "dataset" in parse_executed_stages(project.run_dvc("repro", "dataset"))
    assert not (project / "injected").exists()


def test_clone_with_autocrlf_has_identical_files(trained_project, tmp_path):
    trained_project.run_command(
        "git", "clone", "--quiet", "--config", "core.autocrlf=true", ".", str(tmp_path / "clone")
    )
    for name in "stages/run.py", "metrics/scores.json", "photos/captions.csv":
        assert (tmp_path / "clone" / name).read_bytes() == (trained_project / name).read_bytes()
