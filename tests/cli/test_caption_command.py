"""`guidecap caption`."""

import csv
import io
import json
import re
import shutil
from unittest.mock import Mock

import pytest
from PIL import Image

from guidecap import Captioner
from guidecap.datasets.origin import hash_text
from guidecap.decoders.models import glstm
from tests.defaults import REPOSITORY_ROOT
from tests.project import draw_shape


@pytest.fixture
def captioner_directory(trained_project, tmp_path):
    return shutil.copytree(trained_project / "data/captioner", tmp_path / "captioner")


@pytest.fixture
def run_caption(run_guidecap, captioner_directory):
    return lambda *arguments: run_guidecap("caption", *arguments, "--model", captioner_directory)


@pytest.fixture
def image_directory(tmp_path, monkeypatch):
    """A relative directory with two visible images, whose paths need escaping in CSV and on a terminal."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "=new/nested").mkdir(parents=True)
    for index, name in enumerate(["a, b.PNG", "nested/é\x1b[2J.png", ".hidden.png"]):
        draw_shape(tmp_path / "=new" / name, index)
    (tmp_path / "=new/notes.txt").write_text("not an image")
    return "=new"


def parse_jsonl(text):
    return list(map(json.loads, text.splitlines()))


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_every_format_lists_the_same_captions(run_caption, image_directory):
    def get_stdout(*options):
        exit_code, stdout, stderr = run_caption(image_directory, *options)
        assert (exit_code, stderr) == (0, "")
        return stdout

    records = parse_jsonl(get_stdout("--format", "jsonl"))
    assert [record["image"] for record in records] == ["=new/a, b.PNG", "=new/nested/é\x1b[2J.png"]
    captions = [record["caption"] for record in records]

    text = get_stdout()
    assert [line.split("\t")[1] for line in text.splitlines()] == captions
    assert "\x1b" not in text

    expected_record = {"image_id": "a, b.PNG", "caption": captions[0], "model_hash": hash_text(captions[0])}
    assert json.loads(get_stdout("--format", "coco"))[0] == expected_record | {"out_of_distribution": False}

    rows = parse_csv(get_stdout("--format", "csv", "--n-best", 2))
    expected_cells = [("'" + record["image"], record["caption"]) for record in records]
    assert [(row["image"], row["caption"]) for row in rows[::2]] == expected_cells

    explained_record = parse_jsonl(get_stdout("--format", "jsonl", "--n-best", 3, "--explain"))[0]
    assert len(explained_record["candidates"]) == 3
    assert len(explained_record["retrieved"]) == 5


def test_confidence_matches_the_report_in_api_jsonl_and_csv(
    run_caption, trained_project, captioner_directory
):
    page = (trained_project / "data/report.html").read_text()
    cards = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])
    image_paths = [trained_project / "photos" / card["id"] for card in cards]
    expected = pytest.approx([card["confidence"] for card in cards], abs=0.002)
    results = Captioner.load(captioner_directory).stream(image_paths)
    assert [result.confidence for result in results] == expected
    _, stdout, _ = run_caption(*image_paths, "--format", "jsonl")
    assert [record["confidence"] for record in parse_jsonl(stdout)] == expected
    _, stdout, _ = run_caption(*image_paths, "--format", "csv")
    assert [float(row["confidence"]) for row in parse_csv(stdout)] == expected


def test_out_of_distribution_image_is_flagged_in_every_format(run_caption, trained_project, tmp_path):
    outlier_path = tmp_path / "gradient.png"
    Image.radial_gradient("L").save(outlier_path)
    image_paths = [trained_project / "photos/0.png", outlier_path]

    _, stdout, stderr = run_caption(*image_paths, "--format", "jsonl", "--n-best", 2)
    training_record, outlier_record = parse_jsonl(stdout)
    assert training_record["out_of_distribution"] is False
    assert outlier_record["out_of_distribution"] is True
    assert training_record["confidence"] > 0
    assert [candidate["confidence"] for candidate in outlier_record["candidates"]] == [0, 0]
    assert "1 of 2 images are out of distribution" in stderr

    _, stdout, _ = run_caption(*image_paths, "--format", "csv")
    assert [row["out_of_distribution"] for row in parse_csv(stdout)] == ["False", "True"]
    _, stdout, _ = run_caption(*image_paths, "--format", "coco")
    assert [record["out_of_distribution"] for record in json.loads(stdout)] == [False, True]
    exit_code, _, stderr = run_caption(*image_paths)
    assert exit_code == 0
    assert stderr.startswith(f"{outlier_path}: unlike any training image")


def test_sampling_gives_distinct_captions(run_caption, trained_project):
    options = ["--temperature", 3, "--n-best", 8, "--format", "jsonl"]
    exit_code, stdout, _ = run_caption(trained_project / "photos/0.png", *options)
    assert exit_code == 0
    assert len({candidate["caption"] for candidate in json.loads(stdout)["candidates"]}) > 3


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--top-p", 0.9, "--beam", 2], "--beam is for search, and --temperature or --top-p for sampling"),
        (["--seed", 1], "--seed is set, but beam search has no randomness"),
        (["--length-norm", "cubic"], '--length-norm "cubic" is unknown'),
        (["--top-p", 0], "--top-p is 0.0"),
        (["--n-best", 4], "--n-best is 4, but --beam=3 gives 1 to 3"),
    ],
)
def test_invalid_decode_option_is_named_in_error(run_caption, trained_project, options, expected_message):
    _, _, stderr = run_caption(trained_project / "photos/0.png", *options)
    assert expected_message in stderr


def test_min_confidence_omits_captions_and_their_sidecars(run_caption, image_directory, tmp_path):
    _, stdout, _ = run_caption(image_directory, "--format", "jsonl")
    low_record, high_record = sorted(parse_jsonl(stdout), key=lambda record: record["confidence"])
    options = ["--format", "jsonl", "--min-confidence", high_record["confidence"], "--sidecar"]
    exit_code, stdout, stderr = run_caption(image_directory, *options)
    assert exit_code == 0
    assert json.loads(stdout) == high_record
    assert "Left out 1 of 2 images" in stderr
    assert not (tmp_path / low_record["image"]).with_suffix(".txt").exists()
    assert (tmp_path / high_record["image"]).with_suffix(".txt").exists()


def test_format_3_captioner_has_no_confidence(run_guidecap, image_directory):
    model_directory = REPOSITORY_ROOT / "tests/captioner/format-3"
    command = ["caption", image_directory, "--model", model_directory, "--format", "jsonl"]
    _, stdout, _ = run_guidecap(*command)
    assert '"confidence": null, "out_of_distribution": null' in stdout
    _, _, stderr = run_guidecap(*command, "--min-confidence", 0.5)
    assert "too old to give a confidence" in stderr


def test_invalid_images_are_reported_and_skipped(run_caption, image_directory, tmp_path):
    (tmp_path / image_directory / "bad.jpg").write_text("not an image")
    exit_code, stdout, stderr = run_caption("missing.png", image_directory, "--format", "coco")
    assert exit_code == 1
    assert len(json.loads(stdout)) == 2
    assert "bad.jpg: the file is not a JPEG" in stderr
    assert "missing.png" in stderr
    assert "2 of 4 images" in stderr


def test_model_is_not_loaded_without_a_valid_image(run_guidecap, tmp_path):
    (tmp_path / "bad.jpg").write_text("not an image")
    exit_code, _, stderr = run_guidecap(
        "caption", tmp_path / "bad.jpg", "--model", tmp_path / "missing model"
    )
    assert exit_code == 1
    assert "bad.jpg: the file is not a JPEG" in stderr
    assert "missing model" not in stderr


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")])
def test_failed_allocation_in_load_is_reported_as_out_of_memory(
    run_caption, trained_project, monkeypatch, error
):
    monkeypatch.setattr(glstm.Model, "__init__", Mock(side_effect=error))
    exit_code, _, stderr = run_caption(trained_project / "photos/1.png")
    assert exit_code == 1
    assert stderr.startswith("Out of memory")
    assert "\n" not in stderr
