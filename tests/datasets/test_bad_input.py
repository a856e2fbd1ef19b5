"""Invalid input that the `dataset` stage rejects, or counts and excludes."""

import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError

from guidecap.base.errors import UserError


@pytest.fixture
def valid_dataset_builder(dataset_builder):
    dataset_builder.write_images()
    dataset_builder.write_table()  # 13 lines
    return dataset_builder


def add_corrupt_images(dataset_builder):
    """Write two corrupt images, and return table rows for them and for a missing image."""
    dataset_builder.write_image("truncated.jpg")
    truncated_path = dataset_builder.create_path("truncated.jpg")
    truncated_path.write_bytes(truncated_path.read_bytes()[:-60])
    dataset_builder.write_text("page.png", "<html>404</html>")
    return ["missing.jpg,Missing", "truncated.jpg,Truncated", "page.png,No image at all"]


def test_all_errors_are_reported_together_with_their_lines(valid_dataset_builder):
    invalid_rows = [",No name", "10.jpg," + "word " * 1001, "10.jpg,A dog,brown", '11.jpg,"Open']
    valid_dataset_builder.write_table(extra_rows=add_corrupt_images(valid_dataset_builder) + invalid_rows)
    message = valid_dataset_builder.get_load_error()
    causes = [
        "was not found",
        "corrupt",
        "not a JPEG",
        "the image name is empty",
        "1,001 words",
        "columns",
        "quote",
    ]
    for line, cause in enumerate(causes, 14):
        assert any(f"set/captions.csv, line {line}:" in row and cause in row for row in message.split("\n"))
    assert "dataset.skip_bad_images" in message


def test_skip_bad_images_preserves_pairing_of_other_images(valid_dataset_builder):
    valid_dataset_builder.write_table(extra_rows=add_corrupt_images(valid_dataset_builder))
    result = valid_dataset_builder.load(skip_bad_images=True)
    assert result.captions == valid_dataset_builder.captions
    assert result.paths == {name: f"set/{name}" for name in valid_dataset_builder.image_names}
    assert result.left_out == {"missing_images": 1, "bad_images": 2, "captions_of_those_images": 3}


def test_blank_captions_are_counted(valid_dataset_builder):
    valid_dataset_builder.write_image("blank.png")
    valid_dataset_builder.write_table(extra_rows=["10.jpg,", "10.jpg, ... ", "blank.png"])
    result = valid_dataset_builder.load()
    assert result.captions == valid_dataset_builder.captions
    assert result.left_out == {"blank_captions": 3, "images_without_captions": 1}


@pytest.mark.parametrize("is_absolute", [False, True])
def test_caption_file_cannot_reference_image_outside_dataset(valid_dataset_builder, is_absolute):
    valid_dataset_builder.write_image("../outside.png")
    valid_dataset_builder.write_image("outside.png")
    valid_dataset_builder.write_table(
        extra_rows=[f"{Path('outside.png').absolute() if is_absolute else '../outside.png'},Not ours"]
    )
    assert "Files outside dataset.path are not read" in valid_dataset_builder.get_load_error()


def test_name_that_matches_two_different_files_is_rejected(valid_dataset_builder):
    valid_dataset_builder.write_image("cats/1.png")
    valid_dataset_builder.write_image("dogs/1.png")
    valid_dataset_builder.write_table(extra_rows=["1.png,Which one"])
    assert "could be set/cats/1.png or set/dogs/1.png" in valid_dataset_builder.get_load_error(
        skip_bad_images=True
    )


@pytest.mark.parametrize("missing_name", ["1.png", "cats/1.png"])
def test_missing_image_does_not_match_file_with_same_name(valid_dataset_builder, missing_name):
    valid_dataset_builder.write_image("dogs/1.png")
    valid_dataset_builder.write_table(extra_rows=["dogs/1.png,A dog", f"{missing_name},A cat"])
    assert valid_dataset_builder.load(skip_bad_images=True).captions["1.png"] == ["A dog"]


def test_encoding_error_names_the_parameter(valid_dataset_builder):
    valid_dataset_builder.write_image("1.png")
    valid_dataset_builder.write_text("more.csv", "image,caption\n1.png,Un café\n", "cp1252")
    message = valid_dataset_builder.get_load_error()
    assert message.startswith("set/more.csv, line 2:")
    assert "dataset.encoding" in message
    assert valid_dataset_builder.load(encoding="cp1252").captions["1.png"] == ["Un café"]


def test_unknown_caption_column_error_names_the_parameter(dataset_builder):
    dataset_builder.write_images()
    dataset_builder.write_text(
        "t.csv",
        ["Bild;Deutsch;English", *(f"{name};Ein Bild;A picture" for name in dataset_builder.image_names)],
    )
    assert "dataset.caption_column to Deutsch or English" in dataset_builder.get_load_error()
    assert dataset_builder.load(caption_column="deutsch").captions["10.jpg"] == ["Ein Bild"]


def test_invalid_dataset_directory_is_rejected(dataset_builder):
    assert "does not exist" in dataset_builder.get_load_error()
    dataset_builder.write_table()
    assert "contains no images" in dataset_builder.get_load_error()
    assert "is a file" in dataset_builder.get_load_error(path="set/captions.csv")
    assert "overlaps the pipeline's outputs" in dataset_builder.get_load_error(path=".")
    dataset_builder.write_images("photos")
    assert "has no readable captions" in dataset_builder.get_load_error(path="set/photos")


@pytest.mark.parametrize(
    "overrides", [{"encoding": "utf-9"}, {"val_share": 0.5, "test_share": 0.5}, {"path": ""}]
)
def test_invalid_parameters_are_rejected(dataset_builder, overrides):
    with pytest.raises(ValidationError, match=next(iter(overrides))):
        dataset_builder.create_params(**overrides)


def run_preflight():
    Path("params.yaml").write_text("dataset: {path: set, captions: .}")
    command = [sys.executable, "-m", "guidecap.projects.preflight"]
    subprocess.run(["git", "init", "--quiet"], check=True)
    return subprocess.run(command, capture_output=True, text=True)


def test_nested_directory_symlink_is_rejected(valid_dataset_builder):
    valid_dataset_builder.write_image("../external/1.png")
    valid_dataset_builder.create_path("deep/link").symlink_to(Path("external").absolute())
    process = run_preflight()
    assert process.returncode == 1
    assert process.stderr.strip() == valid_dataset_builder.get_load_error()
    assert process.stderr.startswith("set/deep/link is a symlink to a directory")


def test_symlinks_that_dvc_follows_are_read(valid_dataset_builder):
    Path("set/10.jpg").rename("blob")
    Path("set/10.jpg").symlink_to(Path("blob").absolute())
    Path("set").rename("real")
    Path("set").symlink_to("real")
    assert run_preflight().returncode == 0
    assert valid_dataset_builder.load().captions == valid_dataset_builder.captions


@pytest.mark.parametrize(
    ("files", "overrides", "expected_text"),
    [
        ({"more.csv": "image,caption\n1.png,Un café\n".encode("cp1252")}, {}, "or set --encoding"),
        ({"more.csv": "image,caption\nmissing.jpg,A dog\n"}, {}, "set --skip-bad-images"),
        ({"10.txt": "A dog"}, {}, "--captions=captions.csv or --sidecars-only"),
        ({"t.csv": "image,label\n10.jpg,dog\n"}, {"captions": "t.csv"}, "Set --caption-column to label"),
        ({"more.csv": "image,caption\ndataset.encoding,A dog\n"}, {}, 'image "dataset.encoding"'),
    ],
)
def test_error_replaces_only_parameters_with_option_names(
    valid_dataset_builder, files, overrides, expected_text
):
    option_names = {
        "dataset.encoding": "--encoding",
        "dataset.captions": "--captions",
        "dataset.caption_column": "--caption-column",
        "dataset.sidecars_only=true": "--sidecars-only",
        "dataset.skip_bad_images=true": "--skip-bad-images",
    }
    valid_dataset_builder.write_files(files)
    with pytest.raises(UserError) as raised:
        valid_dataset_builder.load(**overrides)
    assert expected_text in raised.value.format_message(option_names)
