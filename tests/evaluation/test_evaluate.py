"""`guidecap evaluate` with the tiny project's captioner."""

import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from guidecap.base.errors import UserError
from guidecap.base.files import hash_file, read_json, write_json
from guidecap.datasets.corrections import Correction, CorrectionLog, Update
from guidecap.evaluation.caption_sources import resolve_caption_source
from tests.project import draw_shape, parse_embedded_image_count

IMAGE_INDICES = (41, 42, 47)


@pytest.fixture
def run_evaluate(run_guidecap, trained_project, monkeypatch, tmp_path):
    """A function that returns the JSON output. It runs in the trained project, with a copy of its store."""
    monkeypatch.chdir(trained_project.directory)
    monkeypatch.setenv("GUIDECAP_STORE", str(shutil.copytree(trained_project / ".store", tmp_path / "store")))

    def run_command(*arguments):
        exit_code, stdout, stderr = run_guidecap("evaluate", *arguments, "--json")
        assert exit_code == 0, stderr
        return json.loads(stdout)

    return run_command


@pytest.fixture
def dataset_directory(tmp_path):
    """Three images with sidecar captions and no splits, which is too few for the pipeline."""
    directory = tmp_path / "new"
    directory.mkdir()
    for index in IMAGE_INDICES:
        captions = draw_shape(directory / f"{index}.png", index)
        (directory / f"{index}.txt").write_text("\n".join(captions))
    return directory


def test_every_source_type_reproduces_pipeline_test_scores(run_evaluate):
    source_names = ["workspace", "HEAD", "data/captioner", "data/out/captions/test.json"]
    result = run_evaluate("photos", *source_names, "--split", "test")
    intervals = read_json(Path("data/out/scores/intervals.json"))
    assert result["signature"] == intervals["signature"]["test"]
    assert [run["name"] for run in result["runs"]] == source_names
    for run in result["runs"]:
        assert run["scores"] == read_json(Path("metrics/scores.json"))["test"]
        assert run["intervals"] == intervals["test"]


def test_project_dataset_is_recognized_from_its_directory(run_evaluate, monkeypatch):
    monkeypatch.chdir("photos")
    assert run_evaluate(".", "../data/out/captions/val.json", "--split", "val")["images"] == 8


def test_training_images_and_near_duplicates_are_excluded(run_evaluate, dataset_directory):
    shutil.copy("photos/0.png", dataset_directory / "same.png")
    with Image.open("photos/1.png") as image:
        larger_image = image.resize((128, 128), Image.Resampling.NEAREST)
    larger_image.save(dataset_directory / "larger.webp", lossless=True)
    for stem in "same", "larger":
        (dataset_directory / f"{stem}.txt").write_text("A shape.")
    for source_name in "workspace", "data/captioner":
        notes = run_evaluate(dataset_directory, source_name)["notes"]
        assert notes == [f"Left out 2 of 5 images: 2 that {source_name} trained on."]


@pytest.mark.parametrize("source_name", ["workspace", "data/captioner"])
def test_val_images_are_scored_only_with_split_val(run_evaluate, source_name):
    result = run_evaluate("photos", source_name)
    assert result["signature"] == read_json(Path("data/out/scores/intervals.json"))["signature"]["test"]
    assert f"8 that {source_name} validated on" in result["notes"][0]
    result = run_evaluate("photos", source_name, "--split", "val")
    assert result["images"] == 8
    assert result["notes"] == [
        f"{source_name} selected its epoch on val images, so its scores here are optimistic."
    ]


def test_report_shows_scores_without_duplicates(project):
    assert "without_duplicates" not in (project / "data/report.html").read_text()
    first_ids = pd.read_parquet(project / "data/out/captions.parquet").groupby("split").id.first()
    shutil.copy(project / "photos" / first_ids["train"], project / "photos" / first_ids["val"])
    project.run_dvc("repro", "report")
    scores = read_json(project / "metrics/scores.json")
    assert list(scores) == ["val", "test", "val_without_duplicates"]
    html = (project / "data/report.html").read_text()
    tiles_html = html.partition('id="val_without_duplicates-scores"')[2].partition("</dl>")[0]
    assert f"<b>{scores['val_without_duplicates']['cider']:.1f}</b>" in tiles_html


@pytest.mark.usefixtures("run_evaluate")
def test_each_image_is_embedded_once(run_guidecap, dataset_directory):
    def count_embedded_images(*arguments):
        return parse_embedded_image_count(run_guidecap("evaluate", *arguments)[2])

    assert count_embedded_images("photos", "HEAD", "data/captioner") == 0
    assert count_embedded_images(dataset_directory, "HEAD", "workspace", "data/captioner") == 3
    assert count_embedded_images(dataset_directory) == 0


@pytest.mark.usefixtures("run_evaluate")
def test_different_preprocessing_does_not_share_cached_features(run_guidecap, dataset_directory, tmp_path):
    captioner_directory = shutil.copytree("data/captioner", tmp_path / "other")
    manifest = read_json(captioner_directory / "captioner.json")
    manifest["preprocessing"]["mean"][0] += 1e-4
    write_json(captioner_directory / "captioner.json", manifest)
    _, _, stderr = run_guidecap("evaluate", dataset_directory, captioner_directory, "workspace")
    assert parse_embedded_image_count(stderr) == 6


def test_results_files_are_compared_outside_project(run_guidecap, dataset_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    correct_results = [
        {"image_id": f"{index}.png", "caption": Path(f"new/{index}.txt").read_text().split("\n")[0]}
        for index in IMAGE_INDICES
    ]
    write_json(Path("good.json"), correct_results)
    write_json(Path("bad.json"), [result | {"caption": "none"} for result in correct_results[:2]])
    exit_code, stdout, _ = run_guidecap("evaluate", "new", "bad.json", "good.json", "--html", "page.html")
    assert exit_code == 0
    assert "A is bad.json and B is good.json, on 2 images of new." in stdout
    assert "1 that bad.json has no caption for" in stdout
    assert "good.json does not record its train images" in stdout
    assert re.search(r"\+100\.00 +-100\.00 to \+100\.00 +0\.500 +unclear", stdout)
    assert "parameter" not in stdout
    assert Path("page.html").read_text().count("data:image/webp") == 2

    assert run_guidecap("evaluate", "new", tmp_path / "good.json", "--html", "page.html")[0] == 0
    html = Path("page.html").read_text()
    assert "guidecap evaluation" in html
    assert str(tmp_path) not in html


@pytest.mark.usefixtures("run_evaluate")
def test_errors_name_cause_and_fix(run_guidecap, dataset_directory):
    def get_error_message(*arguments):
        exit_code, stdout, stderr = run_guidecap("evaluate", *arguments)
        assert (exit_code, stdout) == (1, "")
        return stderr

    assert "nonexistent is not a directory" in get_error_message("nonexistent")
    message = get_error_message(dataset_directory, "missing.json")
    assert '"missing.json" is not an exported captioner or a results file' in message
    assert "does not identify exactly one commit or experiment" in message
    assert "new has no test split. Omit --split" in get_error_message(dataset_directory, "--split", "test")
    for file_name in "41.png", "42.png":
        (dataset_directory / file_name).write_text("not an image")
    shutil.copy("photos/0.png", dataset_directory / "47.png")
    message = get_error_message(dataset_directory)
    assert "--skip-bad-images" in message
    assert "dataset." not in message
    assert "No image of new is left to score" in get_error_message(dataset_directory, "--skip-bad-images")


@pytest.mark.usefixtures("run_evaluate")
def test_commit_captioner_error_is_located_by_run_name(tmp_path):
    temporary_directory = tmp_path / "run"
    source = resolve_caption_source("HEAD", temporary_directory, trust_code=False, allow_stale=False)
    (temporary_directory / "model.json").write_text("corrupt")
    with pytest.raises(UserError) as error_info:
        source.produce_captions([])
    assert error_info.value.location == "HEAD:data/captioner"
    assert str(tmp_path) not in str(error_info.value)


def test_stale_run_is_rejected_without_allow_stale(run_guidecap, project, dataset_directory, monkeypatch):
    monkeypatch.chdir(project.directory)
    project.set_params({"decode.beam": 1})
    exit_code, _, stderr = run_guidecap("evaluate", dataset_directory)
    assert exit_code == 1
    assert "decode.beam has changed" in stderr
    exit_code, stdout, stderr = run_guidecap("evaluate", dataset_directory, "--allow-stale")
    assert exit_code == 0
    assert "workspace, on 3 images of new" in stdout
    assert "out of date" in stderr


def test_corrections_are_references_but_accepted_drafts_are_not(project, run_guidecap, monkeypatch):
    monkeypatch.chdir(project.directory)
    write_json(Path("results.json"), [{"image_id": "0.png", "caption": "A dog runs."}])

    def score_with_correction(origin):
        log = CorrectionLog(Path())
        sha256 = hash_file(Path("photos/0.png"))
        correction = Correction(text="A dog runs.", origin=origin)
        log.append([Update(sha256, "0.png", log.get_revision(sha256), [correction])])
        _, stdout, _ = run_guidecap("evaluate", "photos", "results.json", "--json")
        return json.loads(stdout)["runs"][0]["scores"]["rouge_l"]

    assert score_with_correction("accepted") < 50
    assert score_with_correction("written") == 100
