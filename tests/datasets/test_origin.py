"""Unedited model output is never a reference."""

import json
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from guidecap.api.result import CaptionResult
from guidecap.base.errors import UserError
from guidecap.base.files import read_yaml
from guidecap.cli.formats import OutputFormat, ResultWriter
from guidecap.cli.sidecars import SidecarWriter
from guidecap.datasets.loading import read_dataset
from guidecap.datasets.params import DatasetParams
from guidecap.datasets.references import read_references
from guidecap.generation.generator import Candidate
from tests.defaults import REPOSITORY_ROOT
from tests.project import draw_shape

IMAGE_STEMS = "ant", "bee", "cat"
OUTPUT_FILES = {"text": "output.txt", "csv": "output.csv", "jsonl": "output.jsonl", "coco": "output.json"}


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for index, stem in enumerate(IMAGE_STEMS):
        draw_shape(f"photos/{stem}.png", index)


def read_captions(directory="photos"):
    params = DatasetParams(**read_yaml(REPOSITORY_ROOT / "params.yaml")["dataset"] | {"path": directory})
    dataset = read_dataset(params, Path("unpacked"))
    captions = [example.captions for example in dataset.examples]
    return captions, dataset.excluded_counts.get("generated_captions")


def write_output(output_format):
    file = Path("photos", OUTPUT_FILES[output_format])
    with (
        file.open("w") as stream,
        redirect_stdout(stream),
        ResultWriter(OutputFormat(output_format), False, None) as writer,
    ):
        for stem in IMAGE_STEMS:
            candidate = Candidate(f"a model sees one {stem}", -1, -1, -1, None, (), confidence=0.5)
            result = CaptionResult(f"{stem}.png", [candidate], out_of_distribution=False)
            writer.write_result(result, f"{stem}.png")
    return file


def edit_file(file, old_text, new_text):
    file.write_text(file.read_text().replace(old_text, new_text), encoding="utf-8-sig", newline="\r\n")


@pytest.mark.parametrize("output_format", OUTPUT_FILES)
def test_only_edited_row_of_redirected_output_is_read(output_format):
    file = write_output(output_format)
    for read_function in read_captions, lambda: read_references(file):
        with pytest.raises(UserError, match="nothing but 3 unedited model-generated captions"):
            read_function()
    edit_file(file, "a model sees one bee", "a model sees one ant")
    assert read_references(file) == {"bee.png": ["a model sees one ant"]}
    assert read_captions() == ([["a model sees one ant"]], 2)


@pytest.mark.parametrize("output_format", OUTPUT_FILES)
def test_human_caption_equal_to_model_output_is_read(output_format):
    for stem in IMAGE_STEMS:
        Path(f"photos/{stem}.txt").write_text(f"a model sees one {stem}")
    assert read_captions()[1] is None
    write_output(output_format)
    assert read_captions() == ([[f"a model sees one {stem}"] for stem in IMAGE_STEMS], 3)


@pytest.mark.parametrize("suffix", [".caption", ".json"])
def test_generated_sidecars_do_not_supersede_human_files(suffix):
    for stem in IMAGE_STEMS:
        text = f"my {stem}" if suffix == ".caption" else json.dumps({"caption": f"my {stem}"})
        Path(f"photos/{stem}{suffix}").write_text(text)
        SidecarWriter(overwrite=False).write_captions(f"photos/{stem}.png", ["first draft", "second draft"])
    assert read_captions() == ([["my ant"], ["my bee"], ["my cat"]], 6)
    edit_file(Path("photos/bee.txt"), "second draft", "a bumblebee")
    Path("photos").rename("moved")
    assert read_captions("moved") == ([["my ant"], ["my bee", "a bumblebee"], ["my cat"]], 5)


def test_renamed_hash_column_is_recognized():
    file = write_output("csv")
    edit_file(file, "model_hash", "Model Hash")
    with pytest.raises(UserError, match="nothing but 3 unedited model-generated captions"):
        read_references(file)


def test_restored_backup_equal_to_model_output_is_human_text():
    sidecar = Path("photos/ant.txt")
    sidecar.write_text("an ant")
    for _ in range(2):
        writer = SidecarWriter(overwrite=True)
        [image] = writer.select_images(["photos/ant.png"])
        writer.write_captions(image, ["an ant", "a draft"])
        assert read_captions() == ([["an ant"]], 1)
        [backup] = writer.backups
        backup.replace(sidecar)
        assert read_captions() == ([["an ant"]], None)


@pytest.mark.parametrize("prefix", ["train/", "renamed_"])
def test_record_follows_moved_image(prefix):
    SidecarWriter(overwrite=False).write_captions("photos/ant.png", ["a draft"])
    Path("photos/bee.txt").write_text("a draft")
    Path("photos/train").mkdir()
    for name in "ant.png", "ant.txt", "bee.png", "bee.txt":
        Path("photos", name).rename(f"photos/{prefix}{name}")
    assert read_captions() == ([["a draft"]], 1)
