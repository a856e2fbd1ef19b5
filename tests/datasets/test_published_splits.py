"""The same splits in the layouts of published datasets, including those that embed their images."""

import hashlib
import json
from pathlib import Path

import pytest

from guidecap.datasets.loading import read_dataset
from guidecap.datasets.references import read_references
from tests.datasets.file_encoders import (
    encode_arrow,
    encode_parquet,
    encode_tar,
    encode_workbook,
)
from tests.datasets.numbered_samples import (
    DATA_FRAME,
    SAMPLES,
    TABLE,
    assert_samples_are_read,
    create_sidecars,
    format_lines,
    map_samples,
    map_splits,
    write_layout,
)

SPLIT_LAYOUTS = {
    "any column name": {"c.csv": "image,caption,type\n" + format_lines('{name},"{caption}",{split}')},
    "a blank first cell": {
        "c.csv": "image,caption,subset\n0040.png,,\n" + format_lines('{name},"{caption}",{split}')
    },
    "no header": {"c.tsv": format_lines("{name}\t{caption}\t{split}")},
    "lists in JSON": {
        "c.csv": TABLE,
        "s.json": map_splits("{}_ids", lambda samples: [sample.stem for sample in samples]),
    },
    "one list per file": {"c.csv": TABLE}
    | map_splits("{}.json", lambda samples: [sample.name for sample in samples]),
    "names to splits": {"c.csv": TABLE, "s.json": {sample.name: sample.split for sample in SAMPLES}},
    "lists of stems": {"c.csv": TABLE}
    | map_splits("set_{}.txt", lambda samples: format_lines("{stem}", samples)),
    "lists with labels": {"c.csv": TABLE}
    | map_splits("{}.txt", lambda samples: format_lines("{name} gull", samples)),
    "a wide table": {"c.csv": TABLE, "s.csv": "image,label,fold\n" + format_lines("{name},gull,{split}")},
    "records by split": {
        "c.json": map_splits(
            "{}",
            lambda samples: [{"report": sample.caption, "image_path": [sample.name]} for sample in samples],
        )
    },
    "mappings by split": {
        "c.json": map_splits("{}", lambda samples: {sample.stem: sample.caption for sample in samples})
    },
    "on COCO's images": {
        "c.json": {
            "images": map_samples(
                lambda sample: {"id": int(sample.stem), "file_name": sample.name, "split": sample.split}
            ),
            "annotations": map_samples(
                lambda sample: {"image_id": int(sample.stem), "caption": sample.caption}
            ),
        }
    },
    "one column per split": {
        "c.csv": DATA_FRAME.assign(
            **map_splits("{}", lambda samples: map_samples(samples.__contains__))
        ).to_csv()
    },
    "lists named for ids": {"c.csv": TABLE}
    | map_splits("{}Ids.lst", lambda samples: format_lines("{stem}", samples)),
    "in JSON sidecars": create_sidecars(".txt", lambda sample: sample.caption)
    | create_sidecars(".json", lambda sample: {"split": sample.split}),
    "MIMIC-CXR's `validate`": {
        "c.csv": "image,caption,split\n"
        + format_lines('{name},"{caption}",{split}').replace("val", "validate")
    },
    "DOCCI": {
        "d.jsonlines": format_lines(
            '{{"split": "{split}", "image_file": "{name}", "description": "{caption}"}}'
        )
    },
    "sheets with longer titles": {
        "c.xlsx": encode_workbook(
            map_splits("{} captions", lambda samples: [[sample.name, sample.caption] for sample in samples])
        )
    },
    "one sheet per split": {
        "c.xlsx": encode_workbook(
            map_splits(
                "{}",
                lambda samples: [["image", "text"], *([sample.name, sample.caption] for sample in samples)],
            )
        )
    },
}
EMBEDDED_LAYOUTS = {
    "parquet": map_splits(
        "data/{}-00000-of-00001.parquet",
        lambda samples: encode_parquet(
            [{"image": {"bytes": sample.png, "path": None}, "text": sample.captions} for sample in samples]
        ),
    ),
    "one row per caption, with equal image names": {
        "all.parquet": encode_parquet(
            [
                {
                    "image": {"bytes": sample.png, "path": "../../a.png"},
                    "caption": text,
                    "split": sample.split,
                }
                for sample in SAMPLES
                for text in sample.captions
            ]
        )
    },
    "bare bytes in Arrow": map_splits(
        "{}/data.arrow",
        lambda samples: encode_arrow(
            [
                {"jpg": sample.png, "file": sample.name, "vector": b"1", "text": sample.captions}
                for sample in samples
            ]
        ),
    ),
    "shards with text": map_splits(
        "{}/0.tar",
        lambda samples: encode_tar(
            member
            for index, sample in enumerate(samples)
            for member in [
                (f"{index}.png", sample.png),
                (f"{index}.txt", f"{sample.caption}\r\n{sample.second_caption}\r\n".encode()),
            ]
        ),
    ),
    "shards with a table and lists outside": {
        "0.tar": encode_tar(map_samples(lambda sample: (sample.name, sample.png))),
        "c.csv": "image,caption,caption\n" + format_lines('{name},"{caption}",{second_caption}'),
    }
    | map_splits("{}.txt", lambda samples: format_lines("{name}", samples)),
    "a shard with lists of stems": {
        "z.tar": encode_tar(
            map_samples(lambda sample: (sample.name, sample.png))
            + map_samples(
                lambda sample: (f"{sample.stem}.txt", f"{sample.caption}\n{sample.second_caption}".encode())
            )
        )
    }
    | map_splits("{}.txt", lambda samples: format_lines("{stem}", samples)),
    "parquet with stems in JSON": {
        "z.parquet": encode_parquet(
            map_samples(
                lambda sample: {"image": {"bytes": sample.png, "path": sample.name}, "text": sample.captions}
            )
        ),
        "splits.json": map_splits("{}", lambda samples: [sample.stem for sample in samples]),
    },
    "save_to_disk": map_splits(
        "{}/data.arrow",
        lambda samples: encode_arrow(
            [{"image": {"bytes": sample.png}, "text": sample.captions} for sample in samples]
        ),
    )
    | map_splits(
        "{}/dataset_info.json",
        lambda _: {"features": {"image": {"_type": "Image"}, "text": {"dtype": "string"}}},
    ),
    "one shard with a directory per split": {
        "all.tar": encode_tar(
            map_samples(lambda sample: (f"birds/{sample.split}/{sample.name}", sample.png))
            + map_samples(
                lambda sample: (
                    f"birds/{sample.split}/{sample.stem}.txt",
                    f"{sample.caption}\n{sample.second_caption}".encode(),
                )
            )
        )
    },
    "shards with JSON": {
        "0.tar": encode_tar(
            map_samples(lambda sample: (f"./{sample.name}", sample.png))
            + map_samples(
                lambda sample: (
                    f"{sample.stem}.json",
                    json.dumps({"captions": sample.captions, "set": sample.split}).encode(),
                )
            )
        )
    },
}


@pytest.mark.parametrize("layout", SPLIT_LAYOUTS)
def test_layout_with_splits_is_read(dataset_builder, layout):
    write_layout(dataset_builder, SPLIT_LAYOUTS[layout])
    assert_samples_are_read(dataset_builder, has_splits=True)


@pytest.mark.parametrize("layout", EMBEDDED_LAYOUTS)
def test_layout_with_embedded_images_is_read(dataset_builder, layout):
    write_layout(dataset_builder, EMBEDDED_LAYOUTS[layout], with_images=False)
    assert_samples_are_read(dataset_builder, caption_count=2, has_splits=True)


def test_extracted_images_are_outputs_with_same_ids_as_references(dataset_builder):
    write_layout(dataset_builder, EMBEDDED_LAYOUTS["parquet"], with_images=False)
    first_output = dataset_builder.load()
    second_output = dataset_builder.load()
    assert first_output.image_bytes == second_output.image_bytes
    assert all(
        path.startswith("data/out/drawn/") and path.endswith(".png") for path in first_output.paths.values()
    )
    assert set(first_output.images.sha256) == {hashlib.sha256(sample.png).hexdigest() for sample in SAMPLES}
    references = read_references(Path("set/data/test-00000-of-00001.parquet"))
    assert references == {
        image_id: first_output.captions[image_id]
        for image_id, split in first_output.splits.items()
        if split == "test"
    }


def test_json_splits_are_read_with_explicit_caption_file(dataset_builder):
    write_layout(
        dataset_builder, {"c.csv": TABLE, "splits.json": {sample.name: sample.split for sample in SAMPLES}}
    )
    assert dataset_builder.load(captions="c.csv").splits == {sample.name: sample.split for sample in SAMPLES}


@pytest.mark.parametrize(
    "split_files",
    [
        {"splits.yaml": "test: [0040.png]"},
        {"list_eval_partition.txt": format_lines("{name} 0")},
        {"splits.csv": "train,test\n0040.png,0041.png"},
        map_splits("{}/filenames.pickle", lambda _: b"?"),
        map_splits("images_{}_labels.txt", lambda samples: format_lines("{name} 3", samples)),
    ],
)
def test_unreadable_splits_are_replaced_only_on_request(dataset_builder, split_files):
    write_layout(dataset_builder, {"c.csv": TABLE} | split_files)
    message = dataset_builder.get_load_error()
    assert message.partition(": the file seems to define splits")[0].removeprefix("set/") in split_files
    assert len(dataset_builder.load(captions="c.csv").splits) == len(SAMPLES)


@pytest.mark.parametrize(
    ("column", "held_out"), [("is_test", SAMPLES[:2]), ("is_train", SAMPLES[2:]), ("train", [])]
)
def test_single_flag_column_defines_splits_unless_it_may_be_a_label(dataset_builder, column, held_out):
    write_layout(dataset_builder, {"c.csv": DATA_FRAME.assign(**{column: [1, 1, 0, 0, 0, 0, 0, 0]}).to_csv()})
    examples = read_dataset(dataset_builder.create_params(), Path("extracted")).examples
    assert [example.id for example in examples if example.split == "test"] == [
        sample.name for sample in held_out
    ]


def test_records_under_unknown_split_are_rejected(dataset_builder):
    sections = map_splits(
        "{}", lambda samples: [{"report": sample.caption, "image_path": [sample.name]} for sample in samples]
    )
    sections["reserve"] = sections.pop("test")
    write_layout(dataset_builder, {"c.json": sections})
    assert 'the split "reserve" is unknown' in dataset_builder.get_load_error()
