"""`guidecap score`."""

import json
import unicodedata

import pytest

from guidecap.scoring.meteor.tables import open_index
from guidecap.scoring.statistics import compute_corpus_scores, score_images
from tests.scoring.factories import generate_corpus


@pytest.fixture
def run_score(run_guidecap, tmp_path, monkeypatch):
    """A function that scores `results`, by default against references for images 0 to 59."""
    monkeypatch.chdir(tmp_path)
    _, references = generate_corpus(60)
    coco_document = {
        "images": [{"id": image_id, "file_name": f"{image_id}.jpg"} for image_id in references],
        "annotations": [
            {"image_id": image_id, "caption": caption}
            for image_id, captions in references.items()
            for caption in captions
        ],
    }
    (tmp_path / "references.json").write_text(json.dumps(coco_document))

    def run_command(results, *options, references_path="references.json"):
        (tmp_path / "results.json").write_text(results if isinstance(results, str) else json.dumps(results))
        return run_guidecap("score", "results.json", references_path, *options)

    return run_command


def build_results(captions_by_id):
    return [{"image_id": image_id, "caption": caption} for image_id, caption in captions_by_id.items()]


def test_json_output_is_one_object_of_scores_and_needs_no_java(run_score, monkeypatch):
    open_index().close()  # building the index writes to stderr
    monkeypatch.setenv("PATH", "")
    captions, references = generate_corpus(60)
    exit_code, stdout, stderr = run_score(build_results(captions), "--json")
    assert (exit_code, stderr) == (0, "")
    scores = json.loads(stdout)
    assert list(scores) == ["bleu1", "bleu2", "bleu3", "bleu4", "meteor", "rouge_l", "cider", "keyword_f1"]
    assert scores == compute_corpus_scores(score_images(captions, references))


def test_table_has_intervals_and_a_signature(run_score):
    captions, _ = generate_corpus(60)
    _, stdout, _ = run_score(build_results(captions))
    assert "95% interval" in stdout
    assert "images:60|refs:1-7|" in stdout


def test_keyword_options_select_the_language_and_terms(run_score):
    results = build_results(generate_corpus(60)[0])
    assert "keywords:german|" in run_score(results, "--language", "german")[1]
    assert json.loads(run_score(results, "--keyword", "zebra", "--json")[1])["keyword_f1"] == 0
    assert json.loads(run_score(results, "--keyword", "zebra,dog", "--json")[1])["keyword_f1"] > 0
    assert '--language "klingon" is unknown' in run_score(results, "--language", "klingon")[2]
    assert '--keyword has the term ""' in run_score(results, "--keyword", "dog,")[2]


def test_small_subset_is_scored_with_a_warning(run_score):
    exit_code, _, stderr = run_score(build_results({3: "a dog runs", "4": "a man sits"}))
    assert exit_code == 0
    assert "2 of 60 images" in stderr
    assert "too few for CIDEr" in stderr


def test_empty_captions_score_zero(run_score):
    _, stdout, _ = run_score(build_results({1: "", 2: "?"}), "--json")
    assert set(json.loads(stdout).values()) == {0}


def test_encoding_option_applies_to_csv_references(run_score, tmp_path):
    (tmp_path / "captions.csv").write_text("image,caption\na.jpg,un café noir\n", encoding="cp1252")
    results = build_results({"a.jpg": "Un café noir."})
    _, stdout, stderr = run_score(results, "--json", "--encoding", "cp1252", references_path="captions.csv")
    assert json.loads(stdout)["meteor"] == 100
    assert "CIDEr is 0" in stderr
    _, _, stderr = run_score(results, "--encoding", "klingon", references_path="captions.csv")
    assert "is not a text encoding" in stderr


def test_decomposed_accents_match_in_ids_and_captions(run_score, tmp_path):
    file_name = unicodedata.normalize("NFD", "été.jpg")
    caption = unicodedata.normalize("NFD", "un été à côté")
    (tmp_path / "captions.csv").write_text(f"image,caption\n{file_name},{caption}\n", encoding="utf-8")
    _, stdout, _ = run_score(build_results({file_name: caption}), "--json", references_path="captions.csv")
    assert json.loads(stdout)["rouge_l"] == 100


def test_ambiguous_column_errors_name_the_options_that_resolve_them(run_score, tmp_path):
    (tmp_path / "t.csv").write_text("left,right,text,description,x,y\na.jpg,b.jpg,a cat,a dog,val,test\n")
    results = build_results({"b.jpg": "a cat"})
    options = []
    for option, column in ("--image-column", "right"), ("--split-column", "x"), ("--caption-column", "text"):
        exit_code, _, stderr = run_score(results, *options, references_path="t.csv")
        assert exit_code == 1
        assert f"Set {option} to" in stderr
        options += [option, column]
    _, stdout, stderr = run_score(results, *options, references_path="t.csv")
    assert "Read t.csv (image: right, caption: text, split: x)." in stderr
    assert "100.0" in stdout


@pytest.mark.parametrize(
    ("results", "expected_message"),
    [
        (build_results({1: "a"}) * 2, "entry 2: image 1 already has a caption"),
        (build_results({1: "a", 777: "b"}), "entry 2: image 777 is not in the references"),
        (build_results({"\x1b[2J\x9b": "a"}), r'"\u001b[2J\x9b" is not in'),
        (build_results({1: None}), "entry 1: expected an image_id (integer or string) and a caption"),
        (["a dog"], "entry 1: expected an image_id (integer or string) and a caption"),
        ([], "expected a non-empty list"),
        ({"annotations": []}, "expected a non-empty list"),
        ("[{", "invalid JSON"),
    ],
)
def test_invalid_results_are_rejected(run_score, results, expected_message):
    exit_code, stdout, stderr = run_score(results)
    assert (exit_code, stdout) == (1, "")
    assert stderr.startswith("results.json")
    assert expected_message in stderr


@pytest.mark.usefixtures("run_score")
def test_missing_results_file_is_named_in_error(run_guidecap):
    exit_code, _, stderr = run_guidecap("score", "missing.json", "references.json")
    assert (exit_code, stderr) == (1, "missing.json: No such file or directory.")
