"""`decoder=transformer`, and sampling, through the whole pipeline."""

import json

import pytest
from PIL import Image

from guidecap import Captioner
from guidecap.base.files import read_json
from tests.project import parse_embedded_image_count, parse_executed_stages

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def transformer_project(trained_project, tmp_path_factory):
    project = trained_project.copy_to(tmp_path_factory.mktemp("transformer") / "project")
    project.set_params(
        {"decoder": "transformer", "train.lr": 0.01, "train.members": 2, "reinforce.epochs": 1}
    )
    project.initial_repro_output = project.run_dvc("repro")
    return project


def read_val_captions(project):
    results = read_json(project / "data/out/captions/val.json")
    image_paths = [project / "photos" / result["image_id"] for result in results]
    captions = [result["caption"] for result in results]
    return image_paths, captions


def test_grid_needs_one_backbone_pass_and_preserves_features(transformer_project):
    assert parse_embedded_image_count(transformer_project.initial_repro_output) == 40
    assert not {"cca", "text"} & parse_executed_stages(transformer_project.initial_repro_output)
    assert read_json(transformer_project / "metrics/train.json")["reinforce"]["reward"] > 0


def test_export_and_report_match_pipeline_captions(transformer_project):
    image_paths, captions = read_val_captions(transformer_project)
    assert Captioner.load(transformer_project / "data/captioner").caption(image_paths) == captions
    assert len(set(captions)) > 1
    attention_maps = read_json(transformer_project / "data/out/captions/attention.json")["val"]
    assert ["".join(word for word, _ in caption_maps) for caption_maps in attention_maps] == captions
    assert (
        json.dumps(attention_maps[0], separators=(",", ":"))
        in (transformer_project / "data/report.html").read_text()
    )


def test_evaluate_and_search_use_cached_features(transformer_project, run_guidecap, monkeypatch):
    monkeypatch.chdir(transformer_project.directory)
    exit_code, stdout, stderr = run_guidecap(
        "evaluate", "photos", "data/captioner", "--split", "val", "--json"
    )
    assert (exit_code, parse_embedded_image_count(stderr)) == (0, 0), stderr
    assert str(read_json(transformer_project / "metrics/scores.json")["val"]["cider"]) in stdout
    assert run_guidecap("search", "--image", "photos/0.png")[0] == 0


def test_sampling_is_identical_in_stage_command_and_api(transformer_project, tmp_path, run_guidecap):
    project = transformer_project.copy_to(tmp_path / "project")
    project.set_params({"decode.temperature": 2, "decode.seed": 5})
    assert parse_executed_stages(project.run_dvc("repro")) == {"decode", "score", "report", "export"}
    image_paths, sampled_captions = read_val_captions(project)
    _, beam_captions = read_val_captions(transformer_project)
    captioner = Captioner.load(project / "data/captioner")
    assert (
        captioner.caption(map(Image.open, image_paths[::-1])) == sampled_captions[::-1] != beam_captions[::-1]
    )
    assert captioner.caption(image_paths, beam=3) == beam_captions
    options = ["--model", transformer_project / "data/captioner", "--temperature", 2, "--seed", 5]
    _, stdout, _ = run_guidecap("caption", image_paths[3], *options)
    assert stdout == f"{image_paths[3]}\t{sampled_captions[3]}\n"
