"""One image with many unrelated captions is a placeholder."""

import pytest

from guidecap.base.errors import UserError
from tests.datasets.bird_samples import ONE_CAPTION, SAMPLES, SIDECARS, TABLE, index_by_bird, read_files
from tests.datasets.file_encoders import encode_png


def create_copies(captions):
    files = dict(SIDECARS)
    for index, caption in enumerate(captions):
        files |= {f"copy{index}.png": encode_png("unavailable"), f"copy{index}.txt": caption}
    return files


def test_placeholder_is_a_bad_image(dataset_builder):
    files = create_copies(["A red bus.", "A bowl of soup.", "A tent on a hill."])
    with pytest.raises(UserError, match=r"copy0\.png seems to be a placeholder"):
        read_files(dataset_builder, files)
    dataset = read_files(dataset_builder, files, skip_bad_images=True)
    assert index_by_bird(dataset, "captions") == ONE_CAPTION
    assert dataset.excluded_counts["bad_images"] == 3


def test_one_file_in_many_unrelated_rows_is_a_placeholder(dataset_builder):
    rows = "".join(f"none.png,Item{index}\n" for index in range(8))
    with pytest.raises(UserError, match=r"none\.png seems to be a placeholder"):
        read_files(dataset_builder, TABLE | {"none.png": encode_png("none"), "c.csv": TABLE["c.csv"] + rows})


def test_copies_with_related_captions_are_not_placeholders(dataset_builder):
    dataset = read_files(dataset_builder, create_copies([f"Linen shirt, size {size}" for size in "SML"]))
    assert len(dataset.examples) == len(SAMPLES) + 3
