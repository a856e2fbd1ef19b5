"""`guidecap caption --sidecar` and `--format xmp`, and the ids of `--format coco`."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from guidecap.cli.formats import assign_image_ids
from guidecap.cli.sidecars import XmpSidecarWriter
from guidecap.datasets.file_listing import list_files
from guidecap.datasets.readers.annotations import ReaderOptions
from guidecap.datasets.readers.photo_metadata import read_photo_metadata
from tests.datasets.file_encoders import encode_xmp, write_photo
from tests.defaults import REPOSITORY_ROOT
from tests.project import draw_shape


@pytest.fixture
def run_caption(run_guidecap, tmp_path, monkeypatch):
    """A function that runs `guidecap caption` on a/ and b/. Two images in a/ have the same stem."""
    monkeypatch.chdir(tmp_path)
    for path, shape_index in ("a/red.png", 0), ("a/same.png", 0), ("a/same.jpg", 6), ("b/red.png", 0):
        Path(path).parent.mkdir(exist_ok=True)
        draw_shape(path, shape_index)
    model_directory = REPOSITORY_ROOT / "tests/captioner/format-3"
    return lambda *arguments: run_guidecap("caption", *arguments, "--model", model_directory)


def read_sidecars():
    return {path.as_posix(): path.read_text() for path in Path().glob("*/*.txt")}


def test_images_with_the_same_stem_get_separate_sidecars(run_caption):
    exit_code, stdout, _ = run_caption("a", "--sidecar")
    red_text, blue_text, _ = (line.split("\t")[1] + "\n" for line in stdout.splitlines())
    assert exit_code == 0
    assert red_text != blue_text
    assert read_sidecars() == {"a/red.txt": red_text, "a/same.jpg.txt": blue_text, "a/same.png.txt": red_text}
    assert not list(Path("a").glob(".*"))


def test_existing_sidecar_is_replaced_only_with_overwrite_and_a_backup(run_caption):
    Path("a/red.txt").write_text("human text")
    _, stdout, stderr = run_caption("a", "--sidecar")
    assert "Skipping 1 of 3" in stderr
    assert "red.png" not in stdout
    assert read_sidecars()["a/red.txt"] == "human text"
    assert run_caption("a", "--sidecar", "--format", "coco")[:2] == (0, "[]\n")
    assert "needs --sidecar" in run_caption("a", "--overwrite")[2]

    run_caption("a", "--sidecar", "--overwrite")
    assert read_sidecars()["a/red.txt"] == read_sidecars()["a/same.png.txt"]
    Path("a/red.txt").write_text("edited text")
    assert "Backed up 1 sidecars" in run_caption("a", "--sidecar", "--overwrite")[2]
    backups = {path.name: path.read_text() for path in Path("a").glob("*.bak")}
    assert backups == {"red.txt.1.bak": "human text", "red.txt.2.bak": "edited text"}


def test_overwrite_replaces_a_symlink_and_preserves_its_target(run_caption):
    Path("b/red.txt").write_text("human text")
    Path("a/red.txt").symlink_to("../b/red.txt")
    exit_code, _, _ = run_caption("a", "--sidecar", "--overwrite")
    sidecars = read_sidecars()
    assert exit_code == 0
    assert sidecars["b/red.txt"] == "human text"
    assert sidecars["a/red.txt"] == sidecars["a/same.png.txt"]


def test_overwrite_never_replaces_project_references(run_caption):
    Path("params.yaml").write_text("dataset: {path: a}")
    Path("a/red.txt").write_text("human text")
    exit_code, _, stderr = run_caption("a", "--sidecar", "--overwrite")
    assert exit_code == 1
    assert "Omit --overwrite" in stderr
    assert read_sidecars() == {"a/red.txt": "human text"}
    assert "--overwrite" not in run_caption("a", "--sidecar")[2]


def test_unwritable_sidecar_is_reported_and_skipped(run_caption):
    Path("a/red.txt").mkdir()
    exit_code, _, stderr = run_caption("a", "--sidecar", "--overwrite")
    assert exit_code == 1
    assert "red.png: its sidecar cannot be written" in stderr
    assert Path("a/same.png.txt").is_file()
    assert not list(Path("a").glob(".*"))


def test_coco_format_gives_each_file_one_unique_id(run_caption):
    _, stdout, _ = run_caption("a", "b", Path("b/red.png").absolute(), "--format", "coco")
    image_ids = [record["image_id"] for record in json.loads(stdout)]
    assert image_ids == ["a/red.png", "same.jpg", "same.png", "b/red.png"]


def test_colliding_numbers_and_paths_get_unique_ids():
    repeated_name = "000000000007.jpg"
    unique_name = "000000000008.jpg"
    names = [f"x/{repeated_name}", f"y/{repeated_name}", unique_name]
    image_ids = assign_image_ids({f"d/{name}": name for name in names})
    assert list(image_ids.values()) == [f"x/{repeated_name}", f"y/{repeated_name}", 8]
    image_ids = assign_image_ids({"a/x": "x", "b/x": "x", "c/a/x": "a/x"})
    assert len(set(image_ids.values())) == 3


def test_sidecars_in_project_dataset_are_rejected_without_model_option(run_guidecap, tmp_path, monkeypatch):
    (tmp_path / "photos/new").mkdir(parents=True)
    (tmp_path / "photos/new/dog.png").touch()
    (tmp_path / "params.yaml").write_text("dataset: {path: photos}")
    monkeypatch.chdir(tmp_path)
    exit_code, _, stderr = run_guidecap("caption", "photos/new", "--sidecar", "--overwrite")
    assert exit_code == 1
    assert "photos is this project's dataset" in stderr


def read_xmp_texts(path, name="description"):
    """Return the items of the Dublin Core property `name`, parsed independently of guidecap."""
    return [item.text for item in ElementTree.parse(path).iterfind(f".//{{*}}{name}/*/{{*}}li")]


def read_xmp_references():
    return [
        caption for file in read_photo_metadata(list_files("a"), ReaderOptions()) for caption in file.captions
    ]


def test_xmp_format_adds_drafts_and_retains_other_fields(run_caption):
    Path("a/red.xmp").write_bytes(encode_xmp())
    Path("a/same.png.xmp").write_bytes(encode_xmp("A person's caption."))
    write_photo(Path("a/described.jpg"), "An embedded caption.")
    unchanged_files = {path: path.read_bytes() for path in Path("a").iterdir() if path.name != "red.xmp"}
    exit_code, stdout, stderr = run_caption("a", "--format", "xmp")
    red_caption, blue_caption = (line.split("\t")[1] for line in stdout.splitlines())
    assert exit_code == 0
    assert "Skipping 2 of 4" in stderr
    assert read_xmp_texts("a/red.xmp") == [red_caption]
    assert read_xmp_texts("a/same.jpg.xmp") == [blue_caption]
    assert read_xmp_texts("a/red.xmp", "subject") == ["harbor"]
    assert all(field in Path("a/red.xmp").read_text() for field in ('e:Rating="4"', "A face.", "xpacket"))
    assert all(path.read_bytes() == content for path, content in unchanged_files.items())
    assert read_xmp_references() == ["An embedded caption.", "A person's caption."]

    Path("a/red.xmp").write_text(Path("a/red.xmp").read_text().replace(red_caption, "An edited draft."))
    assert "An edited draft." in read_xmp_references()


def test_xmp_overwrite_backs_up_human_text_and_reports_invalid_sidecars(run_caption):
    human_packet = encode_xmp(de="Ein rotes Quadrat.")
    Path("a/red.png.xmp").write_bytes(human_packet)
    Path("a/same.png.xmp").write_text("<truncated")
    for _ in range(2):
        exit_code, _, stderr = run_caption("a", "--format", "xmp", "--overwrite")
    assert exit_code == 1
    assert "a/same.png: its sidecar is unchanged, because the XMP is invalid XML" in stderr
    assert Path("a/same.png.xmp").read_text() == "<truncated"
    assert {path.name: path.read_bytes() for path in Path("a").glob("*.bak")} == {
        "red.png.xmp.1.bak": human_packet
    }
    assert read_xmp_references() == []


@pytest.mark.parametrize("caption", ["A <b> & \x01 sign ]]>", "An embedded caption."])
def test_xmp_caption_remains_text_and_never_marks_human_text_as_generated(tmp_path, monkeypatch, caption):
    monkeypatch.chdir(tmp_path)
    Path("a").mkdir()
    write_photo(Path("a/1.jpg"), "An embedded caption.")
    writer = XmpSidecarWriter(overwrite=True)
    [image] = writer.select_images(["a/1.jpg"])
    writer.write_captions(image, [caption, "second best"])
    assert read_xmp_texts("a/1.jpg.xmp") == [caption.replace("\x01 ", "")]
    assert read_xmp_references() == ["An embedded caption."]
