"""Twelve captioned images, and functions that write them in different layouts."""

from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from guidecap.datasets.loading import read_dataset
from tests.datasets.file_encoders import encode_png, encode_table, encode_tar, encode_workbook

BIRDS = ["gull", "tern", "heron", "wren", "swift", "crow", "finch", "owl", "duck", "swan", "kite", "rook"]


class Sample(NamedTuple):
    bird: str
    name: str
    split: str
    caption: str
    second_caption: str
    png: bytes


SAMPLES = [
    Sample(bird, f"{bird}.png", split, f"A {bird} sits on a post.", f"One {bird} rests.", encode_png(bird))
    for bird, split in zip(BIRDS, ["train"] * 8 + ["val"] * 2 + ["test"] * 2, strict=True)
]


def format_lines(template, samples=SAMPLES):
    return "".join(template.format(**sample._asdict()) + "\n" for sample in samples)


def create_images(path="{bird}", samples=SAMPLES):
    return {path.format(**sample._asdict()) + ".png": sample.png for sample in samples}


def create_texts(path, template="{caption}", samples=SAMPLES):
    return {path.format(**sample._asdict()): format_lines(template, [sample]) for sample in samples}


def create_pairs(path, samples=SAMPLES):
    return create_images(path, samples) | create_texts(f"{path}.txt", samples=samples)


def create_sidecars(template):
    return create_images() | create_texts("{bird}.txt", template)


def select_split(split):
    return [sample for sample in SAMPLES if sample.split == split]


def encode_shard(samples, *extra_members):
    members = []
    for key, sample in enumerate(samples):
        members += [(f"{key}.png", sample.png), (f"{key}.txt", sample.caption)]
        members += [(f"{key}.{extension}", content) for extension, content in extra_members]
    return encode_tar(members)


def encode_embedded(pairs, table_format="parquet"):
    rows = [{"image": {"bytes": sample.png, "path": None}, "caption": text} for sample, text in pairs]
    return encode_table(pa.Table.from_pylist(rows), table_format)


def encode_caption_workbook(rows_by_sheet):
    return encode_workbook({title: [("image", "caption"), *rows] for title, rows in rows_by_sheet.items()})


def read_files(dataset_builder, files, **overrides):
    dataset_builder.write_files(files)
    Path("extracted").mkdir(exist_ok=True)
    return read_dataset(dataset_builder.create_params(**overrides), Path("extracted"))


def index_by_bird(dataset, attribute):
    birds = {sample.png: sample.bird for sample in SAMPLES}
    values = {
        birds[Path(example.path).read_bytes()]: getattr(example, attribute) for example in dataset.examples
    }
    assert len(values) == len(dataset.examples)
    return values


def create_csv(header, *row_templates):
    return create_images() | {"c.csv": f"{header}\n" + "".join(map(format_lines, row_templates))}


def create_split_directories(*names):
    files = {}
    for split, name in zip(("train", "val", "test"), names, strict=True):
        files |= create_pairs(name + "/{bird}", select_split(split))
    return files


def create_split_files(path, encode):
    return {path.format(split): encode(select_split(split)) for split in ("train", "val", "test")}


def create_coco_document(samples):
    document = {"images": [{"id": sample.bird, "file_name": sample.name} for sample in samples]}
    if samples[0].split != "test":
        document["annotations"] = [{"image_id": sample.bird, "caption": sample.caption} for sample in samples]
    return document


TABLE = create_csv("image,caption", "{name},{caption}")
SIDECARS = create_pairs("{bird}")
ONE_CAPTION = {sample.bird: [sample.caption] for sample in SAMPLES}
PAIRS = [(sample, sample.caption) for sample in SAMPLES]
TWO_PAIRS = [(sample, text) for sample in SAMPLES for text in (sample.caption, sample.second_caption)]
