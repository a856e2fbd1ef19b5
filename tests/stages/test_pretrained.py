"""`decoder=smolvlm` through the whole pipeline, with a tiny random model of the same class."""

import io
import json
import re
import shutil

import pytest
from PIL import Image

from guidecap import Captioner
from guidecap.base.files import read_json
from guidecap.images.inputs import open_image
from tests.project import parse_embedded_image_count, parse_executed_stages

pytestmark = pytest.mark.slow
SIGLIP = "google/siglip-base-patch16-224"


@pytest.fixture(scope="module")
def smolvlm_project(trained_project, tmp_path_factory):
    project = trained_project.copy_to(tmp_path_factory.mktemp("smolvlm") / "project")
    project.set_params({"decoder": "smolvlm", "train.epochs": 2})
    project.initial_repro_output = project.run_dvc("repro")
    return project


@pytest.fixture
def project(smolvlm_project, tmp_path):
    return smolvlm_project.copy_to(tmp_path / "project")


def assert_export_matches_pipeline(project, convert_image=str):
    results = read_json(project / "data/out/captions/test.json")
    images = [convert_image(project / "photos" / result["image_id"]) for result in results]
    captioner = Captioner.load(project / "data/captioner")
    assert captioner.caption(images) == [result["caption"] for result in results]
    return captioner


def test_each_image_is_encoded_once_and_export_matches_pipeline(smolvlm_project):
    assert parse_embedded_image_count(smolvlm_project.initial_repro_output) == 40
    assert_export_matches_pipeline(smolvlm_project)


def test_log_does_not_report_the_unused_guide_scale(smolvlm_project):
    assert "train: 48 captions" in smolvlm_project.initial_repro_output
    assert "guides of norm" not in smolvlm_project.initial_repro_output


def test_caption_explains_keywords_and_follows_prefix(smolvlm_project, run_guidecap, monkeypatch):
    monkeypatch.chdir(smolvlm_project.directory)
    _, stdout, _ = run_guidecap(
        "caption", "photos/0.png", "--explain", "--prefix", "Our", "--format", "jsonl"
    )
    record = json.loads(stdout)
    assert {"red", "green", "blue", "yellow"} & set(record["keywords"]) == {"red"}
    assert re.match(r"Our\b", record["caption"])


def test_evaluate_reproduces_pipeline_scores_with_both_encoders(project, run_guidecap, monkeypatch):
    monkeypatch.chdir(project.directory)
    _, stdout, _ = run_guidecap("evaluate", "photos", "--split", "test", "--json")
    assert json.loads(stdout)["runs"][0]["scores"] == read_json(project / "metrics/scores.json")["test"]


def test_unused_parameters_do_not_rerun_training(project):
    project.set_params({"features.backbone": "resnet18.a1_in1k", "text.merges": 5, "decoders.lstm.hidden": 9})
    output = project.run_dvc("repro")
    assert parse_executed_stages(output) == {"text", "grid", "features"}
    assert not parse_embedded_image_count(output)


def test_retraining_is_byte_identical(project):
    expected_weights = (project / "data/out/trained/model.safetensors").read_bytes()
    shutil.rmtree(project / ".store/extendable")  # training would resume from its final checkpoint
    project.run_dvc("repro", "--force", "--single-item", "train")
    assert (project / "data/out/trained/model.safetensors").read_bytes() == expected_weights


def test_zero_epochs_scores_pretrained_checkpoint(project):
    trained_summary = read_json(project / "metrics/train.json")
    project.set_params({"train.epochs": 0})
    assert not {"grid", "text", "features"} & parse_executed_stages(project.run_dvc("repro"))
    zero_shot_summary = read_json(project / "metrics/train.json")
    assert zero_shot_summary["best_epoch"] == 0
    assert zero_shot_summary["val_perplexity"] > trained_summary["val_perplexity"]

    project.set_params({"decoder": "lstm"})
    assert "decoder=lstm is trained from scratch" in project.run_dvc("repro", expect_success=False)


def test_siglip_reranks_recurrent_decoder_in_pipeline_and_export(trained_project, tmp_path):
    project = trained_project.copy_to(tmp_path / "project")
    project.set_params({"decode.rerank_model": SIGLIP, "decode.rerank": 100, "export.bundle_backbone": True})
    output = project.run_dvc("repro", "export")
    assert parse_executed_stages(output) == {"rerank", "decode", "score", "export"}
    assert parse_embedded_image_count(output) == 16
    captioner = assert_export_matches_pipeline(project, lambda file: io.BytesIO(file.read_bytes()))
    assert (project / "data/captioner/reranker/model.safetensors").exists()

    backbone, reranker = captioner.reranker
    _, embedding = next(backbone.embed_images([project / "photos/0.png"], open_image))
    candidates = ["A red circle.", "A green square."]
    ((red_cosine, green_cosine),) = reranker.compute_similarities(embedding.features[None], [candidates])
    assert red_cosine > green_cosine + 0.15


def test_auto_reranker_applies_only_to_unguided_pretrained_decoder(project):
    project.set_params(
        {"decode.rerank_model": "auto", "decoders.smolvlm.guide": "none", "decoders.smolvlm.backbone": None}
    )
    assert f"({SIGLIP}, " in project.run_dvc("repro")
    assert_export_matches_pipeline(project, Image.open)
    for overrides in {"decode.rerank": 0}, {"decode.rerank": 2, "decoder": "lstm"}:
        project.set_params(overrides)
        project.run_dvc("repro", "rerank")
        assert not (project / "data/out/rerank/rerank.h5").exists()


def test_image_search_uses_backbone_of_decoder(smolvlm_project, run_guidecap, monkeypatch):
    monkeypatch.chdir(smolvlm_project.directory)
    exit_code, stdout, _ = run_guidecap("search", "--image", "photos/0.png")
    assert exit_code == 0
    assert "red" in stdout.splitlines()[0]


def test_other_decoders_do_not_import_transformers_or_peft(trained_project):
    script = "import sys, guidecap; guidecap.Captioner.load().caption('photos/0.png'); print(*sys.modules)"
    assert not {"peft", "transformers"} & set(trained_project.run_command("python", "-c", script).split())
