"""Layouts that are easy to misread: each is read correctly, or rejected with its cause."""

import gzip
from pathlib import Path

import pytest

from guidecap.base.errors import UserError
from guidecap.datasets.references import read_references
from tests.datasets.bird_samples import (
    BIRDS,
    ONE_CAPTION,
    PAIRS,
    SAMPLES,
    SIDECARS,
    TABLE,
    TWO_PAIRS,
    create_coco_document,
    create_csv,
    create_images,
    create_pairs,
    create_sidecars,
    create_split_directories,
    create_split_files,
    create_texts,
    encode_caption_workbook,
    encode_embedded,
    encode_shard,
    format_lines,
    index_by_bird,
    read_files,
    select_split,
)
from tests.datasets.file_encoders import (
    encode_png,
    encode_tar,
)

SPLIT_LAYOUTS = {
    "prefixed directories": create_pairs("birds_{split}/{bird}"),
    "suffixed directories": create_pairs("data/{split}B/{bird}"),
    "directories with no separator": create_pairs("birds{split}/{bird}"),
    "dissimilar directories": create_split_directories("TrainingPhotos", "my-val", "final test set"),
    "held-out directory": create_split_directories("train", "evaluation", "held-out"),
    "one qualified directory": create_split_directories("train", "val", "test_unseen"),
    "image prefixes": create_pairs("{split}_{bird}"),
    "image suffixes": create_pairs("{bird}-{split}"),
    "lists with no separator": TABLE
    | create_split_files("birds{}.txt", lambda samples: format_lines("{bird}", samples)),
    "tables with no separator": create_images()
    | create_split_files("birds{}.tsv", lambda samples: format_lines("{name}\t{caption}", samples)),
    "shard directories": create_split_files("birds_{}/0.tar", encode_shard),
    "directories in a shard": {"0.tar": encode_tar(create_pairs("birds_{split}/{bird}").items())},
    "test list and directories": create_split_directories("train", "val", "other")
    | {"test.txt": format_lines("{name}", select_split("test"))},
}


@pytest.mark.parametrize("layout", SPLIT_LAYOUTS)
def test_splits_are_inferred_from_names(dataset_builder, layout):
    assert index_by_bird(read_files(dataset_builder, SPLIT_LAYOUTS[layout]), "split") == {
        sample.bird: sample.split for sample in SAMPLES
    }


def test_abbreviated_directory_names_are_splits(dataset_builder):
    files = create_pairs("imagesTr/{bird}", SAMPLES[:8]) | create_pairs("imagesTs/{bird}", SAMPLES[8:])
    splits = index_by_bird(read_files(dataset_builder, files), "split")
    assert [splits[bird] for bird in BIRDS] == ["train"] * 8 + ["test"] * 4


def test_unannotated_test_file_does_not_hide_other_splits(dataset_builder):
    dataset = read_files(
        dataset_builder, create_images() | create_split_files("{}.json", create_coco_document)
    )
    assert index_by_bird(dataset, "split") == {
        sample.bird: sample.split for sample in SAMPLES if sample.split != "test"
    }


@pytest.mark.parametrize(
    "classes",
    [("train_station", "test_tube", "bus"), ("train", "test_tube", "bus"), ("strain", "contest", "festival")],
)
def test_class_names_are_not_splits(dataset_builder, classes):
    files = {}
    for index, name in enumerate(classes):
        files |= create_pairs(name + "/{bird}", SAMPLES[index::3])
    assert index_by_bird(read_files(dataset_builder, files), "split") == dict.fromkeys(BIRDS, "train")


ONE_CAPTION_LAYOUTS = {
    "thumbnail directory of a file server": SIDECARS | create_pairs("@eaDir/{name}/THUMB"),
    "recycle directory": SIDECARS | create_pairs("#recycle/{bird}"),
    "trainer masks": SIDECARS | create_pairs("{bird}-masklabel"),
    "masks without captions": SIDECARS | create_images("masks/{bird}"),
    "boxes next to a table": TABLE | create_texts("{bird}.txt", "2 0.5 0.5 0.2 0.1"),
    "class labels next to sidecars": SIDECARS | create_texts("labels/{bird}.txt", "{bird}"),
    "constant index": create_images() | {"c.txt": format_lines("{name} 0 {caption}")},
    "one language": create_csv("image,lang,caption", "{name},en,{caption}"),
    "escape in a workbook": create_images()
    | {
        "c.xlsx": encode_caption_workbook(
            {"a": [(sample.name, sample.caption.replace(" ", "_x000D_\n")) for sample in SAMPLES]}
        )
    },
    "camera default description": create_sidecars("{caption}\nOLYMPUS DIGITAL CAMERA"),
    "terminal colors": create_sidecars("\x1b[1;32m{caption}\x1b[0m"),
    "escape exported to CSV": create_csv("image,caption", "{name},{caption}_x000d_"),
    "concatenated shards": {"0.tar": encode_shard(SAMPLES[:6]) + encode_shard(SAMPLES[6:])},
    "concatenated gzip shards": {
        "0.tgz": gzip.compress(encode_shard(SAMPLES[:6])) + gzip.compress(encode_shard(SAMPLES[6:]))
    },
    "one key for all samples": {
        "0.tar": encode_tar(
            member for sample in SAMPLES for member in [("0.txt", sample.caption), ("0.png", sample.png)]
        )
    },
    "named mask in a shard": {"0.tar": encode_shard(SAMPLES, ("mask.png", encode_png("mask")))},
    "Arrow file format": {"data.arrow": encode_embedded(PAIRS, "file.arrow")},
    "Arrow caches": {
        "data.arrow": encode_embedded(PAIRS, "arrow"),
        "state.json": {"_data_files": [{"filename": "data.arrow"}]},
        "lowercase.arrow": encode_embedded([(sample, sample.second_caption) for sample in SAMPLES], "arrow"),
        "old/cache-0a1b_00000_of_00002.arrow": encode_embedded(
            [(sample, sample.second_caption) for sample in SAMPLES], "arrow"
        ),
    },
}
TWO_CAPTION_LAYOUTS = {
    "indexed lines": create_images()
    | {"c.txt": format_lines("{name} 0 {caption}\n{name} 1 {second_caption}")},
    "indices from one": create_images()
    | {"c.txt": format_lines("{name}\t1: {caption}\n{name}\t2: {second_caption}")},
    "numbered sidecars": create_images() | create_texts("{bird}.txt", "1. {caption}\n2. {second_caption}"),
    "blank line between captions": create_images()
    | create_texts("{bird}.txt", "{caption}\n\n{second_caption}"),
    "two annotators": create_csv(
        "image,annotator,caption", "{name},w1,{caption}", "{name},w2,{second_caption}"
    ),
    "image in two shards": {
        "part-0.parquet": encode_embedded(TWO_PAIRS[:7]),
        "part-1.parquet": encode_embedded(TWO_PAIRS[7:]),
    },
}


@pytest.mark.parametrize("layout", ONE_CAPTION_LAYOUTS)
def test_each_image_is_read_once_with_its_caption(dataset_builder, layout):
    assert index_by_bird(read_files(dataset_builder, ONE_CAPTION_LAYOUTS[layout]), "captions") == ONE_CAPTION


@pytest.mark.parametrize("layout", TWO_CAPTION_LAYOUTS)
def test_each_image_is_read_once_with_both_captions(dataset_builder, layout):
    dataset = read_files(dataset_builder, TWO_CAPTION_LAYOUTS[layout])
    assert index_by_bird(dataset, "captions") == {
        sample.bird: [sample.caption, sample.second_caption] for sample in SAMPLES
    }
    assert dataset.excluded_counts["images_without_captions"] == 0


@pytest.mark.parametrize(
    "template",
    ["{bird}", "2 {bird}s on 1 post", "Model 501 {bird} 32x34, 2.5 kg", "#1 {bird}!", "{bird} 1, 2, 3"],
)
def test_labels_and_captions_with_digits_are_unchanged(dataset_builder, template):
    dataset = read_files(dataset_builder, create_images() | create_texts("{bird}.txt", template))
    assert index_by_bird(dataset, "captions") == {bird: [template.format(bird=bird)] for bird in BIRDS}


@pytest.mark.parametrize("separator", [", ", ",", "|", "; ", " "])
def test_every_image_in_a_cell_gets_the_caption(dataset_builder, separator):
    cell = separator.join(f"https://shop.invalid/{sample.name}" for sample in SAMPLES)
    dataset = read_files(
        dataset_builder, create_images() | {"c.csv": f'Images,Description\n"{cell}",A set of birds.\n'}
    )
    assert index_by_bird(dataset, "captions") == {bird: ["A set of birds."] for bird in BIRDS}


CHAT = [{"from": role, "value": "Some words."} for role in ("human", "gpt", "human", "gpt")]
LANGUAGES = [{"lang": "en", "text": "A bird."}, {"lang": "fr", "text": "Un oiseau."}]
REJECTED_LAYOUTS = {
    "generation settings": (
        create_sidecars("{caption}\nNegative prompt: blur\nSteps: 20"),
        "Negative prompt:",
    ),
    "language prefixes": (create_sidecars("en: {caption}\nde: Ein Vogel, {bird}"), 'starts with "en:"'),
    "RTF": (create_sidecars("{{\\rtf1\\ansi\\cocoartf2\n\\f0\\fs24 {caption}}}"), "is RTF"),
    "bytes literals": (create_csv("image,caption", "{name},b'{caption}'"), "bytes literal"),
    "camera file names": (create_csv("image,caption", "{name},IMG_0042"), "camera's file name"),
    "short wrapped lines": (create_sidecars("There is a\n{bird} here."), "parts of one caption"),
    "negated split values": (
        create_images()
        | {
            "c.csv": "image,caption,Usage\n"
            + format_lines("{name},{caption},Training", SAMPLES[:8])
            + format_lines("{name},{caption},NoTest", SAMPLES[8:])
        },
        "NoTest",
    ),
    "YOLO": (create_sidecars("0 0.5 0.5 0.2 0.1"), r"\.txt, line 1: .* coordinates"),
    "KITTI": (create_sidecars("Bird 0.00 0 -1.57 599.4 156.4"), "coordinates"),
    "DOTA": (create_sidecars("1 2 30 2 30 40 1 40 {bird} 0"), "coordinates"),
    "one label file": (SIDECARS | {"owl.txt": "0 0.5 0.5 0.2 0.1"}, "owl.txt, line 1"),
    "class indices": (create_sidecars("3"), "is numeric"),
    "JSON in sidecars": (create_sidecars('{{"caption": "{caption}"}}'), "is JSON"),
    "indented JSON": (create_sidecars('{{\n "caption": "{caption}"\n}}'), "is JSON"),
    "URLs": (create_csv("image,text", "{name},https://birds.invalid/{bird}"), "is a URL"),
    "HTML": (create_csv("image,description", "{name},<p>{caption}</p>"), "is HTML"),
    "paragraphs": (create_sidecars("{caption} {second_caption}\n\n{second_caption}"), "parts of one caption"),
    "wrapped prose": (
        create_sidecars("A {bird} sits on a wooden post at the\nedge of a lake."),
        "parts of one",
    ),
    "continued text": (create_sidecars("{caption}\nOverall, it is calm."), "parts of one caption"),
    "tag line": (create_sidecars("{bird}, post, blue sky, day\n{caption}"), "both tags and sentences"),
    "Markdown": (create_sidecars("The image shows:\n- a {bird}\n- a post"), "parts of one caption"),
    "paragraphs in a shard": (
        {"0.tar": encode_tar(create_sidecars("{caption} {second_caption}\n\n{second_caption}").items())},
        "parts of one caption",
    ),
    "index or count": (create_images() | {"c.txt": format_lines("{name} 1 {bird} on a post")}, "an index"),
    "two suffixes": (SIDECARS | create_texts("{bird}.caption", "{second_caption}"), "one set of sidecars"),
    "two directories": (
        SIDECARS | create_texts("long/{bird}.txt", "{second_caption}"),
        "one set of sidecars",
    ),
    "text and JSON": (
        SIDECARS | create_texts("{bird}.json", '{{"caption": "{second_caption}"}}'),
        "one set of",
    ),
    "language column": (
        create_csv("image,locale,caption", "{name},x,{caption}", "{name},y,{second_caption}"),
        "`locale`",
    ),
    "language values": (
        create_csv("image,v,caption", "{name},en,{caption}", "{name},pt-BR,{second_caption}"),
        "`v`",
    ),
    "source column": (
        create_csv("image,source,caption", "{name},human,{caption}", "{name},blip2,{second_caption}"),
        "`source`",
    ),
    "nested languages": (
        create_images() | {"c.json": [{"image": sample.name, "captions": LANGUAGES} for sample in SAMPLES]},
        "`lang`",
    ),
    "language tags": (
        create_images() | {"c.txt": format_lines("{name}#enc#0 {caption}\n{name}#dec#0 {second_caption}")},
        "`language`",
    ),
    "language sheets": (
        create_images()
        | {
            "c.xlsx": encode_caption_workbook(
                {title: [(sample.name, sample.caption) for sample in SAMPLES] for title in ("English", "de")}
            )
        },
        "`language`",
    ),
    "two scripts": (create_sidecars("{caption}\n一只鸟站在柱子上"), "more than one language"),
    "two tables with the same images": (
        {"en/0.parquet": encode_embedded(PAIRS), "de/0.parquet": encode_embedded(TWO_PAIRS[1::2])},
        "dataset.captions=de/0.parquet or dataset.captions=en/0.parquet",
    ),
    "chat about two images": (
        create_images() | {"c.json": [{"images": ["gull.png", "tern.png"], "conversations": CHAT}]},
        "record 1: this record has 2 images",
    ),
    "parallel lists": (
        create_images() | {"c.json": [{"images": ["gull.png", "tern.png"], "captions": ["Gull", "Tern"]}]},
        "record 1: this record has 2 images",
    ),
    "captioned masks": (SIDECARS | create_pairs("{bird}_mask"), "mask or thumbnail of"),
    "captioned thumbnails": (SIDECARS | create_pairs("thumbnails/{bird}"), "mask or thumbnail of"),
    "resized copies": (SIDECARS | create_pairs("{bird}-150x150"), "mask or thumbnail of"),
    "two images in a sample": ({"0.tar": encode_shard(SAMPLES, ("gif", b"?"))}, "image_column to png or gif"),
    "two texts in a sample": ({"0.tar": encode_shard(SAMPLES, ("de.txt", "Vogel"))}, "to txt or de.txt"),
    "reused keys, not adjacent": (
        {"0.tar": encode_tar([*create_pairs("{bird}").items()] * 2)},
        "not adjacent",
    ),
    "unknown sibling of train": (create_split_directories("train", "query", "query"), "query has no split"),
    "held-out name alone": (create_split_directories("photos", "photos", "final_test"), "may be a held-out"),
}


@pytest.mark.parametrize("layout", REJECTED_LAYOUTS)
def test_ambiguous_layout_is_rejected_with_its_cause(dataset_builder, layout):
    files, expected_message = REJECTED_LAYOUTS[layout]
    with pytest.raises(UserError, match=expected_message):
        read_files(dataset_builder, files)


@pytest.mark.parametrize("cell", ["#N/A", "#REF!", "#DIV/0!", "#NAME?", "#WERT!", "Err:502", "=TRIM(B2)"])
def test_spreadsheet_error_is_rejected_with_its_line(dataset_builder, cell):
    with pytest.raises(UserError, match=r"line 14: .* is a spreadsheet error"):
        read_files(dataset_builder, TABLE | {"c.csv": TABLE["c.csv"] + f"owl.png,{cell}\n"})


def test_named_caption_column_may_contain_numbers(dataset_builder):
    files = create_csv("image,caption", "{name},0042")
    with pytest.raises(UserError, match="to caption to accept"):
        read_files(dataset_builder, files)
    with pytest.raises(UserError, match="is numeric"):
        read_references(Path("set/c.csv"))
    assert read_files(dataset_builder, files, caption_column="caption").examples[0].captions == ["0042"]
