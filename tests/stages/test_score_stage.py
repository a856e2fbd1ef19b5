"""The `score` stage, run in this process on a few captions."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from guidecap.base import paths
from guidecap.base.files import read_json, write_json
from guidecap.scoring import record
from tests.scoring.factories import run_score_stage

REFERENCES = [
    ("a.jpg", "train", "A red kite."),
    ("b.jpg", "val", "A red kite flies"),
    ("b.jpg", "val", "one kite"),
    ("c.jpg", "val", "A boat, sinking slowly"),
    ("d.jpg", "val", "an old mill wheel"),
    ("e.jpg", "test", "a tall ship at sea"),
]
CAPTIONS = {
    "val": {"b.jpg": "a red kite", "c.jpg": "a red kite", "d.jpg": "an old mill with a wheel"},
    "test": {"e.jpg": "a tall ship at sea"},
}


def run_stage(references=REFERENCES, leaked_ids=(), keywords=None):
    for split, captions in CAPTIONS.items():
        results = [{"image_id": image_id, "caption": caption} for image_id, caption in captions.items()]
        write_json(paths.GENERATED_CAPTIONS / f"{split}.json", results)
    write_json(paths.CONFIDENCE_INPUTS, {"val": [[-1, 0.5], [-3, 0.1], [-2, 0.3]], "test": [[-9, 0.9]]})
    table = pd.DataFrame(references, columns=["id", "split", "text"])
    table.assign(is_leaked=table.id.isin(leaked_ids)).to_parquet(paths.CAPTIONS)
    write_json(paths.METRICS / "dataset.json", {"name": "tiny", "splits": "split column"})
    for name in "train.json", "curves.csv":
        write_json(paths.MODEL / name, {})
    run_score_stage(keywords)
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def outputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return run_stage()


def test_scores_are_flat_and_printed(outputs, capsys):
    scores = json.loads(outputs["metrics/scores.json"])
    assert list(scores) == ["val", "test"]
    perfect_scores = dict.fromkeys(
        ["bleu1", "bleu2", "bleu3", "bleu4", "meteor", "rouge_l", "keyword_f1"], 100
    )
    assert scores["test"] == perfect_scores | {"cider": 0}
    run_stage()
    assert f"{scores['val']['cider']:.2f}" in capsys.readouterr().out


def test_scores_without_leaked_images_are_added(outputs, capsys):
    scores = json.loads(run_stage(leaked_ids=["b.jpg", "e.jpg"])["metrics/scores.json"])
    deduplicated = scores.pop("val_without_duplicates")
    assert scores == json.loads(outputs["metrics/scores.json"])  # test has no image left to score
    assert deduplicated["bleu1"] == pytest.approx(100 * 5 / 9, abs=0.01)  # "a", and "an old mill wheel"
    assert read_json(record.INTERVALS_PATH)["duplicate_counts"] == {"val": 1, "test": 1}
    captured = capsys.readouterr()
    assert "val_without_duplicates" in captured.out
    assert "test: 1 of 1 images" in captured.err


def test_caption_statistics_are_written(outputs):
    statistics = json.loads(outputs["metrics/captions.json"])
    assert (statistics["dataset"], statistics["splits"]) == ("tiny", "split column")
    expected = {"length_mean": 4, "length_sd": 2**0.5, "distinct": 2 / 3, "novel": 1 / 3, "vocabulary": 8}
    assert statistics["val"] == pytest.approx(expected, abs=0.005)


def test_length_distribution_is_computed_on_val(outputs):
    assert pd.read_csv("metrics/lengths.csv").to_dict("list") == {
        "length": [2, 3, 4, 5, 6],
        "captions": pytest.approx([0, 2 / 3, 0, 0, 1 / 3], abs=1e-4),
        "references": [0.25, 0, 0.75, 0, 0],
    }


def test_per_image_cider_averages_to_corpus_cider(outputs):
    images = record.load_images(outputs["data/out/scores/val.jsonl"])
    assert {image.image_id: image.caption for image in images} == CAPTIONS["val"]
    mean = sum(image.cider for image in images) / len(images)
    assert mean == pytest.approx(json.loads(outputs["metrics/scores.json"])["val"]["cider"], abs=1e-3)


def test_confidence_is_calibrated_only_on_val(outputs):
    assert json.loads(outputs["data/out/scores/calibration.json"])["means"] == [-2, 0.3]


def test_second_run_is_byte_identical(outputs):
    assert run_stage() == outputs


def test_hash_and_signature_depend_only_on_reference_content(outputs):
    def read_hash_and_signatures():
        signature = read_json(record.INTERVALS_PATH)["signature"]
        return read_json(paths.METRICS / "captions.json")["references"], signature["val"], signature["test"]

    original_values = read_hash_and_signatures()
    run_stage(REFERENCES[::-1])
    assert read_hash_and_signatures() == original_values
    run_stage([*REFERENCES, ("e.jpg", "test", "sails")])
    assert [old == new for old, new in zip(original_values, read_hash_and_signatures(), strict=True)] == [
        False,
        True,
        False,
    ]


def test_baselines_are_written_and_printed(outputs, capsys):
    baselines = json.loads(outputs["metrics/baselines.json"])["val"]
    assert list(baselines) == ["constant", "nearest", "shuffled", "uses_image", "verdict"]
    captions = read_json(record.BASELINES_PATH)["val"]["captions"]
    assert captions["constant"] == dict.fromkeys(CAPTIONS["val"], "A red kite.")  # the only training caption
    run_stage()
    stdout = capsys.readouterr().out
    assert "val: There are too few images" in stdout
    assert f"{baselines['nearest']['cider']:.2f}" in stdout


def test_listed_keywords_change_only_keyword_f1(outputs):
    scores = json.loads(run_stage(keywords=[["boat", "ship"], "kite"])["metrics/scores.json"])["val"]
    assert scores == json.loads(outputs["metrics/scores.json"])["val"] | {"keyword_f1": 50}
    rows = read_json(record.KEYWORDS_PATH)["val"]["keywords"]
    assert [(row["keyword"], row["missed"], row["invented"]) for row in rows] == [
        ("boat", ["c.jpg"], []),
        ("kite", [], ["c.jpg"]),
    ]


def test_stage_does_not_import_torch(pytestconfig):
    source = "import sys, stages.score; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", source], cwd=pytestconfig.rootpath, check=True)
