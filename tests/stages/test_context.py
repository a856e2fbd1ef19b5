"""`dataset.context_columns` through the whole pipeline, with a tiny random smolvlm."""

import json
import shutil

import pytest

from guidecap import Captioner
from guidecap.base.files import read_json
from guidecap.base.paths import CONFIDENCE_INPUTS
from guidecap.captioner.inference import CandidateGenerator

pytestmark = pytest.mark.slow
BRANDS = ["Puma", "", "Été & Co"]


def get_brand(image_name):
    return BRANDS[int(image_name.removesuffix(".png")) % len(BRANDS)]


def test_pipeline_captioner_and_evaluate_agree(project, run_guidecap, monkeypatch, tmp_path):
    header, *rows = project.read_captions()
    project.write_captions([[*header, "brand"], *([*row, get_brand(row[0])] for row in rows)])
    project.set_params({"dataset.context_columns": ["brand"]})
    assert "Use a pretrained decoder" in project.run_dvc("repro", "text", expect_success=False)
    project.set_params({"decoder": "smolvlm", "train.epochs": 1})
    project.run_dvc("repro", "export")

    monkeypatch.chdir(project.directory)
    captioner = Captioner.load()
    assert captioner.context_columns == ["brand"]
    expected_results = read_json(project / "data/out/captions/test.json")
    expected_values = [value for value, _ in read_json(project / CONFIDENCE_INPUTS)["test"]]
    files = [f"photos/{result['image_id']}" for result in expected_results]

    def generate_candidates(context):
        return [result.candidates[0] for result in captioner.stream(files, context=context)]

    candidates = generate_candidates(
        [{"brand": get_brand(result["image_id"])} for result in expected_results]
    )
    assert [candidate.caption for candidate in candidates] == [
        result["caption"] for result in expected_results
    ]
    expected = pytest.approx(expected_values, abs=1e-4)
    assert [candidate.mean_log_probability for candidate in candidates] == expected
    assert [candidate.mean_log_probability for candidate in generate_candidates({})] != expected

    other_dataset = shutil.copytree(project / "photos", tmp_path / "other")
    original_call = CandidateGenerator.__call__
    evaluated_contexts = []

    def record_contexts(generator, *embeddings, context_ids):
        evaluated_contexts.extend(map(captioner.model.vocabulary.decode_tokens, context_ids))
        return original_call(generator, *embeddings, context_ids=context_ids)

    monkeypatch.setattr(CandidateGenerator, "__call__", record_contexts)
    _, stdout, _ = run_guidecap("evaluate", other_dataset, "--split", "test", "--json")
    assert json.loads(stdout)["runs"][0]["scores"] == read_json(project / "metrics/scores.json")["test"]
    brands = [get_brand(result["image_id"]) for result in expected_results]
    assert evaluated_contexts == [brand and f"brand: {brand}." for brand in brands]

    (other_dataset / "captions.csv").write_text("image,caption\n4.png,A red rectangle.\n")
    exit_code, _, stderr = run_guidecap("evaluate", other_dataset)
    assert exit_code == 1
    assert "`brand`. The dataset needs the context" in stderr
