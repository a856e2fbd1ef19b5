import json

import pandas as pd
import pytest
from pyarrow import parquet

from guidecap.base import paths

NAMES = [f"{number}.jpg" for number in range(10, 16)]
RECORDS = [
    {"image": name, "caption": f"A shoe, number {name[:2]}.", "Brand": "Puma_x000D_ Inc.", "year": 2011}
    for name in NAMES
]
RECORDS[1] |= {"Brand": None, "year": 2011.0}
RECORDS[2] |= {"Brand": "", "year": None}
EXPECTED_CONTEXTS = [
    "year: 2011. brand: Puma Inc.",
    "year: 2011.",
    None,
    *["year: 2011. brand: Puma Inc."] * 3,
]


def write_table(dataset_builder, records, name="captions.csv"):
    dataset_builder.write_images()
    pd.DataFrame(records, dtype=object).to_csv(f"set/{name}", index=False)


def read_contexts():
    return parquet.read_table(paths.CAPTIONS)["context"].to_pylist()


@pytest.mark.parametrize("layout", ["csv", "parquet", "json", "coco", "separate table", "json sidecars"])
def test_context_is_read_in_requested_order(dataset_builder, layout):
    dataset_builder.write_images()
    fields = [{key: value for key, value in record.items() if key != "caption"} for record in RECORDS]
    if layout == "csv":
        write_table(dataset_builder, RECORDS)
    elif layout == "parquet":
        pd.DataFrame(RECORDS).to_parquet("set/captions.parquet")
    elif layout == "json":
        dataset_builder.write_files({"captions.json": RECORDS})
    elif layout == "coco":
        images = [item | {"id": index} for index, item in enumerate(fields)]
        annotations = [{"image_id": index, "caption": item["caption"]} for index, item in enumerate(RECORDS)]
        dataset_builder.write_files({"captions.json": {"images": images, "annotations": annotations}})
    else:
        dataset_builder.write_files({f"{item['image'][:2]}.txt": item["caption"] for item in RECORDS})
        if layout == "separate table":
            write_table(dataset_builder, fields, "products.csv")
        else:
            dataset_builder.write_files({f"{item.pop('image')[:2]}.json": item for item in fields})
    output = dataset_builder.load(context_columns=["year", "brand"])
    assert list(output.captions.values()) == [[record["caption"]] for record in RECORDS]
    assert read_contexts() == EXPECTED_CONTEXTS
    assert json.loads(parquet.read_schema(paths.CAPTIONS).metadata[b"context_columns"]) == ["year", "brand"]


def test_context_may_be_dotted_path_list_or_boolean(dataset_builder):
    dataset_builder.write_images()
    product = {"description": "Made for long runs", "colors": ["red", "blue"], "new": True}
    records = [{"image": name, "text": "A shoe on a table.", "product": product} for name in NAMES]
    dataset_builder.write_files({"items.json": records})
    output = dataset_builder.load(context_columns=[f"product.{key}" for key in product])
    assert output.captions["10.jpg"] == ["A shoe on a table."]
    expected = "product.description: Made for long runs. product.colors: red, blue. product.new: True."
    assert set(read_contexts()) == {expected}


def test_context_column_is_not_candidate_for_captions(dataset_builder):
    records = [
        {"image": name, "text": f"A shoe {name[:2]}", "description": "Made for runs"} for name in NAMES
    ]
    write_table(dataset_builder, records)
    assert "several columns may contain captions" in dataset_builder.get_load_error()
    assert dataset_builder.load(context_columns=["description"]).captions["10.jpg"] == ["A shoe 10"]
    error = dataset_builder.get_load_error(context_columns=["text", "description"])
    assert "`text` is in dataset.context_columns" in error


@pytest.mark.parametrize(
    ("cells", "overrides", "expected_message"),
    [
        ({}, {"context_columns": ["Caption"]}, "includes the caption column `caption`"),
        (
            {},
            {"context_columns": ["brand"], "caption_column": "Brand"},
            "includes the caption column `Brand`",
        ),
        ({"title": "a shoe", "caption": "A shoe."}, {"context_columns": ["title"]}, "`title` repeats the"),
        ({}, {"context_columns": ["season"]}, "Set dataset.context_columns to image, caption, Brand or year"),
        ({"Brand": "x" * 293}, {"context_columns": ["brand"]}, "line 2: the context has 301 characters"),
    ],
)
def test_invalid_context_is_rejected(dataset_builder, cells, overrides, expected_message):
    write_table(dataset_builder, [record | cells for record in RECORDS])
    assert expected_message in dataset_builder.get_load_error(**overrides)


def test_two_values_for_one_image_are_rejected(dataset_builder):
    write_table(dataset_builder, [*RECORDS, RECORDS[0] | {"year": 2012}])
    error = dataset_builder.get_load_error(context_columns=["year"])
    assert '"10.jpg" has two values of year, "2011" and "2012"' in error
