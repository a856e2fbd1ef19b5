"""Reading `dataset.group_column` from each layout."""

import pytest

from guidecap.base.errors import UserError
from tests.datasets.bird_samples import (
    BIRDS,
    ONE_CAPTION,
    SAMPLES,
    SIDECARS,
    TABLE,
    create_csv,
    create_images,
    create_texts,
    format_lines,
    index_by_bird,
    read_files,
)

GROUP_LAYOUTS = {
    "caption table": create_csv("image,Nest ID,caption", "{name},nest of the {bird},{caption}"),
    "separate table": SIDECARS | {"g.csv": "image,nest_id\n" + format_lines("{name},nest of the {bird}")},
    "JSON sidecars": SIDECARS | create_texts("{bird}.json", '{{"nest_id": "nest of the {bird}"}}'),
    "COCO images": create_images()
    | {
        "c.json": {
            "images": [
                {"id": sample.bird, "file_name": sample.name, "nest_id": f"nest of the {sample.bird}"}
                for sample in SAMPLES
            ],
            "annotations": [{"image_id": sample.bird, "caption": sample.caption} for sample in SAMPLES],
        }
    },
}


@pytest.mark.parametrize("layout", GROUP_LAYOUTS)
def test_group_column_is_read(dataset_builder, layout):
    dataset = read_files(dataset_builder, GROUP_LAYOUTS[layout], group_column="nest_id")
    assert index_by_bird(dataset, "group") == {bird: f"nest of the {bird}" for bird in BIRDS}
    assert index_by_bird(dataset, "captions") == ONE_CAPTION


def test_blank_group_is_none_and_numeric_group_is_text(dataset_builder):
    nests = {"gull": 7, "tern": 7.0, "owl": " "}
    records = [
        {"image": sample.name, "caption": sample.caption, "nest": nests.get(sample.bird)}
        for sample in SAMPLES
    ]
    dataset = read_files(dataset_builder, create_images() | {"c.json": records}, group_column="nest")
    assert index_by_bird(dataset, "group") == dict.fromkeys(BIRDS) | {"gull": "7", "tern": "7"}


def test_missing_group_column_lists_the_columns(dataset_builder):
    with pytest.raises(UserError, match=r"`nest`\. Set dataset\.group_column to image or caption"):
        read_files(dataset_builder, TABLE, group_column="nest")


def test_image_in_two_groups_is_rejected(dataset_builder):
    files = create_csv("image,nest,caption", "{name},a,{caption}", "{name},b,{second_caption}")
    with pytest.raises(UserError, match=r'"gull\.png" has two values of dataset\.group_column, "a" and "b"'):
        read_files(dataset_builder, files, group_column="nest")
