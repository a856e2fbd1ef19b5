"""`guidecap compare` on runs with different datasets. Each run is a commit of scored synthetic captions."""

import hashlib
import json
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from dvc.repo.experiments.refs import ExpRefInfo

from guidecap.base import paths
from guidecap.base.files import write_json
from guidecap.scoring import record
from guidecap.scoring.confidence import Calibration
from guidecap.scoring.statistics import compute_corpus_scores, score_images
from tests.images.factories import VARIANT_TRANSFORMS, compute_signatures, create_photo
from tests.scoring.factories import run_score_stage


def format_reference(index):
    return f"animal{index} sits on mat{index}"


def create_row(index, split, **overrides):
    signature = np.random.default_rng(index).integers(1, 255, 384, np.uint8)
    row = {
        "id": f"{index}.png",
        "split": split,
        "text": format_reference(index),
        "path": "missing.png",
        "sha256": hashlib.sha256(signature).hexdigest(),
        "signature": signature.tobytes(),
        "caption": f"animal{index} sits",
    }
    return row | overrides


def create_duplicate_row(index, split, **overrides):
    """Return a row for a different file with the same image, one gray level brighter."""
    signature = bytes(value + 1 for value in create_row(index, split)["signature"])
    return create_row(index, split, sha256=f"copy of {index}", signature=signature, **overrides)


def create_dataset(val_indices=range(20)):
    val_rows = [create_row(index, "val") for index in val_indices]
    return [*val_rows, create_row(100, "train"), create_row(101, "train"), create_row(200, "test")]


def list_unranked_states(result):
    return [(run["name"], run["state"]) for run in result["unranked"]]


@pytest.fixture
def commit_run(tmp_path, monkeypatch):
    """A function that scores `rows` with the real stage, commits the outputs and tags them `name`."""
    monkeypatch.chdir(tmp_path)
    Path(".dvc").mkdir()
    Path(".dvc/config").write_text("[core]\nanalytics = false\n")
    subprocess.run(["git", "init", "-q"], check=True)

    def commit_rows(name, rows, params=None, columns=("id", "path", "sha256", "signature")):
        table = pd.DataFrame(rows).sort_values("id")
        for split in "val", "test":
            results = table[table.split == split].rename(columns={"id": "image_id"})
            write_json(
                paths.GENERATED_CAPTIONS / f"{split}.json",
                results[["image_id", "caption"]].to_dict("records"),
            )
        write_json(paths.CONFIDENCE_INPUTS, {"val": [[-1, None]] * sum(table.split == "val")})
        table[list(columns)].to_parquet(paths.IMAGES)
        table.filter(["id", "split", "text", "group", "group_label"]).to_parquet(paths.CAPTIONS)
        write_json(paths.PARAMS, params or {"seed": 0})
        write_json(paths.METRICS / "dataset.json", {"name": "toy", "splits": "synthetic"})
        for file_name in "train.json", "curves.csv":
            write_json(paths.MODEL / file_name, {})
        run_score_stage((params or {}).get("score", {}).get("keywords"))
        for command in "add .", f"-c user.name=T -c user.email=t@example.com commit -m {name}", f"tag {name}":
            subprocess.run(["git", *command.split()], check=True, capture_output=True)

    return commit_rows


@pytest.fixture
def run_compare(run_guidecap):
    def run_command(*arguments):
        exit_code, stdout, stderr = run_guidecap("compare", *arguments, "--json")
        assert exit_code == 0, stderr
        return json.loads(stdout)

    return run_command


def test_identical_captions_score_equally_after_dataset_changes(commit_run, run_compare):
    commit_run("old", create_dataset())
    corrected_references = {
        f"{index}.png": f"animal{index} sits" if index < 5 else format_reference(index) for index in range(20)
    }
    corrected_rows = [
        row | {"text": corrected_references.get(row["id"], row["text"])} for row in create_dataset()
    ]
    # These rows would raise the score if they were included.
    added_rows = [create_row(index, "val", caption=format_reference(index)) for index in range(20, 25)]
    commit_run("new", corrected_rows + added_rows)

    result = run_compare("old", "new")
    captions = {f"{index}.png": f"animal{index} sits" for index in range(20)}
    references = {image_id: [text] for image_id, text in corrected_references.items()}
    expected_scores = compute_corpus_scores(score_images(captions, references))
    assert [run["scores"] for run in result["runs"]] == [expected_scores, expected_scores]
    assert result["notes"][:2] == [
        "Left out 5 of 25 images: 5 not in old's data.",
        "The references differ for 5 of the images, and new's are used.",
    ]
    assert run_compare("new", "old")["runs"][0]["scores"]["cider"] < expected_scores["cider"]


@pytest.mark.parametrize(
    ("old_rows", "new_rows"),
    [
        ([create_row(50, "train")], [create_row(50, "val")]),
        ([create_row(50, "train")], [create_row(50, "val", id="renamed.png")]),
        ([create_row(50, "train")], [create_duplicate_row(50, "val")]),
        ([create_row(50, "val"), create_duplicate_row(50, "train", id="copy.png")], [create_row(50, "val")]),
    ],
    ids=["moved", "renamed", "recompressed", "also held out"],
)
def test_comparison_excludes_training_images_of_either_run(commit_run, run_compare, old_rows, new_rows):
    commit_run("old", create_dataset() + old_rows)
    commit_run("new", create_dataset() + [row | {"caption": row["text"]} for row in new_rows])
    for run_names in ("old", "new"), ("new", "old"):
        result = run_compare(*run_names)
        assert result["images"] == 20
        assert result["notes"][0] == "Left out 1 of 21 images: 1 that old trained on."
        assert result["runs"][1]["differences"]["cider"]["difference"] == 0


def test_images_are_matched_by_content_not_by_name(commit_run, run_compare):
    commit_run("old", create_dataset())
    renamed_rows = [create_row(index, "val", id=f"{(index + 1) % 18}.png") for index in range(18)]
    replaced_rows = [create_duplicate_row(18, "val", id="18.jpg"), create_row(77, "val", id="19.png")]
    commit_run("new", create_dataset(val_indices=[]) + renamed_rows + replaced_rows)
    result = run_compare("old", "new")
    assert result["notes"][0] == "Left out 2 of 21 images: 1 not in new's val split, 1 not in old's data."
    assert result["runs"][0]["scores"] == result["runs"][1]["scores"]


def test_image_moved_from_test_to_val_is_included(commit_run, run_compare):
    commit_run("old", [*create_dataset(), create_row(50, "test")])
    commit_run("new", [*create_dataset(), create_row(50, "val")])
    assert run_compare("old", "new")["images"] == 21


def test_comparison_on_test_excludes_val_images_of_any_run(commit_run, run_compare):
    test_rows = [create_row(index, "test") for index in range(30, 45)]
    commit_run("old", [*create_dataset(), *test_rows, create_row(50, "val")])
    commit_run("new", [*create_dataset(), *test_rows, create_row(50, "test")])
    notes = run_compare("old", "new", "--split", "test")["notes"]
    assert notes[0] == "Left out 1 of 17 images: 1 that old validated on."


def test_comparison_excludes_variants_and_group_members_of_training_images(commit_run, run_compare):
    shifted_photo = VARIANT_TRANSFORMS["shifted"](create_photo(0))
    original_signature, shifted_signature = compute_signatures([create_photo(0), shifted_photo])
    val_rows = [create_row(50, "val", signature=shifted_signature), create_row(51, "val", group="patient")]
    train_rows = [
        create_row(60, "train", signature=original_signature),
        create_row(61, "train", group="patient"),
    ]
    commit_run("old", create_dataset() + val_rows + train_rows)
    commit_run("new", create_dataset() + val_rows)
    assert run_compare("old", "new")["notes"][0] == "Left out 2 of 22 images: 2 that old trained on."


def test_run_without_signatures_uses_workspace_signatures(commit_run, run_compare):
    shared_rows = [*create_dataset(), create_row(50, "val")]
    old_rows = [*shared_rows, create_duplicate_row(50, "train", id="c.png")]
    commit_run("old", old_rows, columns=["id", "path", "sha256"])
    commit_run("new", [*shared_rows, create_duplicate_row(50, "test", id="c.png")])
    assert run_compare("old", "new")["notes"][0] == "Left out 1 of 21 images: 1 that old trained on."


def test_insufficient_overlap_fails_for_pair_and_is_unranked_in_leaderboard(
    commit_run, run_compare, run_guidecap
):
    commit_run("old", create_dataset())
    commit_run("other", create_dataset(val_indices=range(11, 40)))
    exit_code, stdout, stderr = run_guidecap("compare", "old", "other")
    assert (exit_code, stdout) == (1, "")
    assert "share 9 held-out val images" in stderr
    assert stderr.endswith("guidecap evaluate DIRECTORY old other")
    result = run_compare("old", "HEAD~", "other")
    assert result["images"] == 20
    assert list_unranked_states(result) == [("other", "other data")]


def test_one_of_two_experiments_is_listed_as_other_data(commit_run, run_compare):
    commit_run("old", create_dataset())
    commit_run("other", create_dataset(val_indices=range(30, 50)))
    head_commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    for name in "old", "other":
        subprocess.run(["git", "update-ref", str(ExpRefInfo(head_commit, f"exp-{name}")), name], check=True)
    result = run_compare("--all", "exp-old")
    assert [run["name"] for run in result["runs"]] == ["exp-old"]
    assert list_unranked_states(result) == [("exp-other", "other data")]


@pytest.mark.parametrize(
    "other_rows",
    [
        create_dataset(val_indices=range(30, 50)),
        create_dataset(val_indices=range(10, 40)),
        create_dataset()
        + [create_duplicate_row(index, "train", id=f"copy{index}.png") for index in range(20)],
    ],
    ids=["disjoint", "overlaps one run only", "trained on near duplicates"],
)
def test_leaderboard_ranks_the_largest_comparable_group(commit_run, run_compare, other_rows):
    commit_run("other", other_rows)
    commit_run("subset", create_dataset(val_indices=range(12)))
    commit_run("full", create_dataset())
    result = run_compare("other", "subset", "full")
    assert [run["name"] for run in result["runs"]] == ["subset", "full"]
    assert list_unranked_states(result) == [("other", "other data")]


def test_confidence_is_calibrated_on_rouge_l_for_long_references(commit_run, monkeypatch):
    fitted_scores = []
    original_fit = Calibration.fit_to_scores

    def record_and_fit(evidence, scores):
        fitted_scores.extend(scores)
        return original_fit(evidence, scores)

    monkeypatch.setattr(Calibration, "fit_to_scores", record_and_fit)
    rows = [
        row | {"text": f"{row['text']} " * 40, "caption": f"{row['text']} " * 30} for row in create_dataset()
    ]
    commit_run("long", rows)
    assert fitted_scores == pytest.approx([83.56] * 20, abs=0.01)  # precision 1, recall 0.75


def test_leaderboard_fits_100_columns_and_has_sample_size_hint(commit_run, run_guidecap):
    run_names = [f"{'a-long-name-' * 6}{run_index}" for run_index in range(4)]
    for run_index, run_name in enumerate(run_names):
        rows = create_dataset()
        for row_index, row in enumerate(rows):
            if row_index % 4 == run_index and row_index > 3 * run_index:
                row["caption"] = row["text"]
        params = {f"parameter_{index}": run_index for index in range(9)}
        params["path"] = f"/{'deep/' * 30}{run_index}"
        commit_run(run_name, rows, params)
    exit_code, stdout, _ = run_guidecap("compare", *run_names)
    assert exit_code == 0
    assert max(map(len, stdout.splitlines())) <= 100
    assert all(f"parameter_{index}" in stdout for index in range(9))
    assert "deep/3" in stdout
    unwrapped_output = " ".join(stdout.split())
    assert "requires about" in unwrapped_output
    assert "guidecap evaluate" in unwrapped_output


def test_runs_with_different_keywords_are_scored_with_the_last_runs(commit_run, run_compare):
    commit_run("words", create_dataset())
    commit_run("terms", create_dataset(), {"score": {"keywords": ["animal1"]}})
    result = run_compare("words", "terms")
    assert [run["scores"]["keyword_f1"] for run in result["runs"]] == [100, 100]
    assert "score.keywords or bow.language differs, and terms's is used." in result["notes"]
    first_run, second_run = run_compare("terms", "words")["runs"]
    assert first_run["scores"]["keyword_f1"] == second_run["scores"]["keyword_f1"] < 100


def test_baselines_equal_those_of_the_score_stage(commit_run, run_compare, run_guidecap):
    commit_run("run", create_dataset())
    expected = json.loads(Path("metrics/baselines.json").read_text())["val"]
    assert run_compare("run", "run")["runs"][0]["baselines"] == expected
    assert "B: The model uses the image, and beats" in run_guidecap("compare", "run", "run")[1]


def test_version_1_run_is_rescored_and_grouped(commit_run, run_compare, run_guidecap):
    rows = [row | {"group": f"{row['split']}{index % 4}"} for index, row in enumerate(create_dataset())]
    commit_run("new", rows)
    for path in paths.SCORES.glob("*.jsonl"):
        table = pd.read_json(path, lines=True)
        table.drop(columns=["keyword_counts", "keyword_signature", "group_label"]).to_json(
            path, orient="records", lines=True
        )
    record.BASELINES_PATH.unlink()
    record.INTERVALS_PATH.write_text(record.INTERVALS_PATH.read_text().replace("version:2", "version:1"))
    new_run, old_run = run_compare("new", "workspace")["runs"]
    assert old_run["scores"] == new_run["scores"]
    assert list(old_run["baselines"]) == ["shuffled", "uses_image", "verdict"]
    assert (
        "No difference can be significant on under 6 groups."
        in run_guidecap("compare", "new", "workspace")[1]
    )


def test_group_labels_of_the_dataset_reach_the_test(commit_run, run_compare):
    rows = [row | {"group_label": index // 5} for index, row in enumerate(create_dataset())]
    commit_run("partial", rows)
    commit_run("exact", [row | {"caption": row["text"]} for row in rows])
    assert run_compare("partial", "exact")["runs"][1]["differences"]["cider"]["p"] == 2 / 2**4
