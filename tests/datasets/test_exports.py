"""Exports of annotation tools, shops and photo services, and datasets that need a join."""

import gzip
import json
from pathlib import Path

import pyarrow as pa
import pytest

from guidecap.base.errors import UserError
from guidecap.datasets.readers import formats
from guidecap.datasets.references import read_references
from tests.datasets.file_encoders import encode_table, encode_tar
from tests.datasets.numbered_samples import (
    SAMPLES,
    SAMPLES_BY_SPLIT,
    TABLE,
    assert_samples_are_read,
    create_chat,
    create_sidecars,
    format_lines,
    map_samples,
    map_splits,
    write_layout,
)

OTHER_TEXT = "This sentence is not a caption."


def create_annotation(text, name="caption", **fields):
    return {"result": [{"from_name": name, "type": "textarea", "value": {"text": [text]}}], **fields}


def create_task(sample, url="/data/upload/3/0a1b2c3d-{}", extra_annotations=()):
    annotations = [create_annotation(OTHER_TEXT, was_cancelled=True), create_annotation(sample.caption)]
    return {
        "data": {"image": url.format(sample.name)},
        "annotations": [*annotations, *extra_annotations],
        "predictions": [create_annotation(OTHER_TEXT)],
        "drafts": [create_annotation(OTHER_TEXT)],
    }


def create_labelbox_row(sample):
    answers = [
        {"name": "caption", "text_answer": {"content": sample.caption}},
        {"name": "lighting", "text_answer": {"content": OTHER_TEXT}},
    ]
    return {"data_row": {"external_id": sample.name}, "labels": [{"classifications": answers}]}


def create_takeout_record(sample):
    return {"title": sample.name, "description": sample.caption, "creationTime": {"formatted": "May 1, 2024"}}


def create_record(sample):
    return {"image": sample.name, "text": sample.caption}


def format_json_lines(transform):
    return "".join(json.dumps(transform(sample)) + "\n" for sample in SAMPLES)


SHOP_ROW = 'A warm winter coat {stem},https://shop.invalid/p/{name}?v=17,"{caption}"'
IMAGE_LISTS = map_splits("lists/{}.txt", lambda samples: format_lines("{name}", samples))
ENGLISH_TEXTS = map_splits(
    "en/{}.en.gz", lambda samples: gzip.compress(format_lines("{caption}", samples).encode())
)
GERMAN_TEXTS = map_splits("de/{}.de", lambda samples: format_lines("Eine Möwe, Nummer {stem}.", samples))

LAYOUTS = {
    "Label Studio uploads": {"tasks.json": map_samples(create_task)},
    "Label Studio local files": {
        "tasks.json": [create_task(sample, "/data/local-files/?d=old%20root/{}") for sample in SAMPLES]
    },
    "Label Studio with notes": {
        "tasks.json": [
            create_task(sample, extra_annotations=[create_annotation(OTHER_TEXT, "notes")])
            for sample in SAMPLES
        ]
    },
    "Labelbox": {"export.ndjson": format_json_lines(create_labelbox_row)},
    "nested image only": {
        "c.json": map_samples(lambda sample: {"image": {"uri": sample.name}, "caption": sample.caption})
    },
    "Parquet structs": {
        "c.parquet": encode_table(pa.Table.from_pylist(map_samples(create_labelbox_row)), "parquet")
    },
    "posts with several images": {
        "posts.json": [{"media": map_samples(create_record, half)} for half in (SAMPLES[:4], SAMPLES[4:])]
    },
    "parts": {"c.json": [{f"part{sample.stem}": [create_record(sample)]} for sample in SAMPLES]},
    "nested sidecars": create_sidecars(".json", lambda sample: {"meta": {"photo": {"alt": sample.caption}}}),
    "message lists": {"c.jsonl": format_json_lines(lambda sample: create_chat(sample)["messages"])},
    "Shopify": {"p.csv": "Body (HTML),Image Src,Image Alt Text\n" + format_lines(SHOP_ROW) + "Size L,,\n"},
    "Takeout": create_sidecars(".png.supplemental-metadata.json", create_takeout_record)
    | {"images/deleted.png.suppl.json": create_takeout_record(SAMPLES[0]._replace(name="deleted.png"))}
    | {"images/metadata.json": {"title": "Birds", "description": OTHER_TEXT}},
    "parallel text": {"images.txt": format_lines("{name}"), "captions.txt": format_lines("{caption}")},
    "nested file beside a table": {
        "c.csv": TABLE,
        "tasks.json": [create_task(sample._replace(caption=OTHER_TEXT)) for sample in SAMPLES],
    },
}
SPLIT_LAYOUTS = {
    "qualified values": {"c.csv": "image,caption,x\n" + format_lines('{name},"{caption}",bird_{split}')},
    "parts named for splits": {
        "c.json": [
            {split: map_samples(create_record, samples)} for split, samples in SAMPLES_BY_SPLIT.items()
        ]
    },
    "compressed parallel text": IMAGE_LISTS | ENGLISH_TEXTS,
    "indexed split table": create_sidecars(".txt", lambda sample: sample.caption)
    | {"images.txt": format_lines("7{stem} {name}"), "splits.txt": format_lines("7{stem} {split}")},
}
REJECTED_LAYOUTS = {
    "two caption fields": (
        {
            "t.json": [
                create_task(s, extra_annotations=[create_annotation(OTHER_TEXT, "caption_de")])
                for s in SAMPLES
            ]
        },
        r"annotations.result\[caption\].value.text or annotations.result\[caption_de\].value.text",
    ),
    "predictions alone": (
        {"t.json": [create_task(sample) | {"annotations": []} for sample in SAMPLES]},
        "no readable captions",
    ),
    "parallel languages": (IMAGE_LISTS | ENGLISH_TEXTS | GERMAN_TEXTS, r"de/test.de or .*en/test.en.gz"),
    "missing parallel line": (
        {"images.txt": format_lines("{name}"), "captions.txt": format_lines("{caption}", SAMPLES[1:])},
        "has 7 lines, but .* lists 8 images",
    ),
    "empty image list": (IMAGE_LISTS | ENGLISH_TEXTS | {"lists/val.txt": ""}, "val.txt: the file is empty"),
    "flags of unknown meaning": (
        SPLIT_LAYOUTS["indexed split table"] | {"splits.txt": format_lines("7{stem} 1")},
        "seems to define splits",
    ),
    "counter in a missing directory": (
        {"c.csv": "image_path,image_id,caption\n" + format_lines('train/{name},{stem},"{caption}"')},
        'image "train/0040.png" was not found',
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS | SPLIT_LAYOUTS)
def test_layout_is_read(dataset_builder, layout):
    write_layout(dataset_builder, (LAYOUTS | SPLIT_LAYOUTS)[layout])
    dataset = assert_samples_are_read(dataset_builder, has_splits=layout in SPLIT_LAYOUTS)
    assert [example.id for example in dataset.examples] == [sample.name for sample in SAMPLES]


@pytest.mark.parametrize("layout", REJECTED_LAYOUTS)
def test_ambiguous_layout_is_rejected(dataset_builder, layout):
    files, expected_message = REJECTED_LAYOUTS[layout]
    write_layout(dataset_builder, files)
    with pytest.raises(UserError, match=expected_message):
        assert_samples_are_read(dataset_builder)


def test_dotted_paths_select_nested_fields(dataset_builder):
    records = [
        {"file": {"name": s.name}, "caption": {"en": s.caption, "de": OTHER_TEXT}, "meta": {"fold": s.split}}
        for s in SAMPLES
    ]
    write_layout(dataset_builder, {"c.json": records})
    columns = {"image_column": "file.name", "caption_column": "caption.en", "split_column": "meta.fold"}
    assert_samples_are_read(dataset_builder, has_splits=True, **columns)


def test_path_from_error_selects_its_field(dataset_builder):
    write_layout(dataset_builder, REJECTED_LAYOUTS["two caption fields"][0])
    assert_samples_are_read(dataset_builder, caption_column="annotations.result[caption].value.text")


def test_nested_file_provides_references_without_its_unannotated_tasks(tmp_path):
    tasks = [create_task(SAMPLES[0], "{}"), create_task(SAMPLES[1], "{}") | {"annotations": []}]
    (tmp_path / "tasks.json").write_text(json.dumps(tasks))
    assert read_references(tmp_path / "tasks.json") == {SAMPLES[0].name: [SAMPLES[0].caption]}


def test_directory_selects_the_language_of_parallel_text(dataset_builder):
    write_layout(dataset_builder, IMAGE_LISTS | ENGLISH_TEXTS | GERMAN_TEXTS)
    assert_samples_are_read(dataset_builder, has_splits=True, captions="en")


def test_numbered_parallel_texts_are_several_captions(dataset_builder):
    texts = {"all.1.en": format_lines("{caption}"), "all.2.en": format_lines("{second_caption}")}
    write_layout(dataset_builder, texts | {"all.txt": format_lines("{name}")})
    assert_samples_are_read(dataset_builder, caption_count=2)


def test_decompression_is_bounded(dataset_builder, monkeypatch):
    monkeypatch.setattr(formats, "MAX_DECOMPRESSED_LENGTH", 10)
    write_layout(dataset_builder, IMAGE_LISTS | ENGLISH_TEXTS)
    assert "decompresses to more than 10" in dataset_builder.get_load_error()


def test_takeout_sidecars_of_duplicate_and_long_names(dataset_builder):
    long_name = "A screenshot of the harbor camera at dawn, May 2024.png"
    sidecars = {"a.png": "a.png.supplemental-metadata", "a(1).png": "a.png.supplemental-metadata(1)"}
    sidecars |= {long_name: long_name[:46]} | {f"{index}.png": f"{index}.png.suppl" for index in range(5)}
    for (name, stem), sample in zip(sidecars.items(), SAMPLES, strict=True):
        record = create_takeout_record(sample._replace(name=name.replace("(1)", "")))
        dataset_builder.write_files({name: sample.png, f"{stem}.json": record})
    assert_samples_are_read(dataset_builder)


@pytest.mark.parametrize("extension", ["txt", "json"])
def test_shard_keys_may_contain_dots(dataset_builder, extension):
    members = []
    for sample in SAMPLES:
        text = sample.caption if extension == "txt" else json.dumps({"caption": sample.caption})
        members += (f"v1.{sample.name}", sample.png), (f"v1.{sample.stem}.{extension}", text)
    dataset_builder.write_files({"0.tar": encode_tar(members)})
    assert_samples_are_read(dataset_builder)


def test_unique_ids_locate_images_in_a_renamed_directory(dataset_builder):
    rows = format_lines('old/c0ffee{stem}.png,c0ffee{stem},"{caption}"')
    dataset_builder.write_files({f"new/c0ffee{sample.name}": sample.png for sample in SAMPLES})
    dataset_builder.write_text("c.csv", "image_path,image_id,caption\n" + rows)
    assert_samples_are_read(dataset_builder)


def test_coco_ids_locate_images_of_2014(dataset_builder):
    dataset_builder.write_files({f"COCO_val2014_00000000{sample.name}": sample.png for sample in SAMPLES})
    records = [{"image_id": int(sample.stem), "caption": sample.caption} for sample in SAMPLES]
    dataset_builder.write_files({"c.json": records})
    assert_samples_are_read(dataset_builder)


def test_train_test_flags_of_indexed_images(dataset_builder):
    files = SPLIT_LAYOUTS["indexed split table"]
    flags = "".join(f"7{sample.stem} {int(sample.split != 'test')}\n" for sample in SAMPLES)
    write_layout(dataset_builder, files | {"train_test_split.txt": flags})
    Path("set/splits.txt").unlink()
    test_names = {name for name, split in dataset_builder.load().splits.items() if split == "test"}
    assert test_names == {sample.name for sample in SAMPLES_BY_SPLIT["test"]}


def test_captions_in_file_names_are_named_in_error(dataset_builder):
    dataset_builder.write_files({f"{sample.caption}png": sample.png for sample in SAMPLES})
    assert "the file names seem to be captions" in dataset_builder.get_load_error()
