"""A minimal dataset in each supported layout."""

import hashlib
import json
import unicodedata
from pathlib import Path

import pytest
from pydantic import ValidationError

from guidecap.base import paths
from guidecap.datasets.references import read_references


def format_token_lines(dataset_builder):
    return [
        f"{name}#{index}\t{text}"
        for name, texts in dataset_builder.captions.items()
        for index, text in enumerate(texts)
    ]


def write_flickr8k(dataset_builder, image_directory, text_directory):
    dataset_builder.write_images(image_directory)
    dataset_builder.write_image(f"{image_directory}/unlisted.jpg")
    irregular_lines = ["2258277193_586949ec62.jpg.1#0\tNo such file", "unlisted.jpg#0\tIn no split"]
    dataset_builder.write_text(
        f"{text_directory}/Flickr8k.token.txt", format_token_lines(dataset_builder) + irregular_lines
    )
    for alias, split in {"train": "train", "dev": "val", "test": "test"}.items():
        names = [name for name, image_split in dataset_builder.splits.items() if image_split == split]
        dataset_builder.write_text(f"{text_directory}/Flickr_8k.{alias}Images.txt", names)
    dataset_builder.write_text(
        f"{text_directory}/Flickr8k.lemma.token.txt",
        [f"{name}#0\tlemma" for name in dataset_builder.image_names],
    )
    dataset_builder.write_text(f"{text_directory}/ExpertAnnotations.txt", "10.jpg\t11.jpg#2\t1\t1\t2\n")
    dataset_builder.write_text(
        f"{text_directory}/CrowdFlowerAnnotations.txt", "10.jpg\t11.jpg#2\t0.0\t0\t3\n"
    )
    dataset_builder.write_text(f"{text_directory}/readme.txt", "Please cite, s'il vous plaît", "cp1252")
    dataset_builder.write_text(f"__MACOSX/{image_directory}/._10.jpg", "\0\5")
    dataset_builder.write_text(f"{text_directory}/._Flickr8k.token.txt", "\0\5ÿ", "cp1252")


def write_coco(dataset_builder, file, names):
    images = [{"id": int(name[:2]), "file_name": name} for name in names]
    annotations = [
        {"image_id": int(name[:2]), "caption": text}
        for name, text in dataset_builder.caption_pairs
        if name in names
    ]
    dataset_builder.write_text(file, json.dumps({"images": images, "annotations": annotations}))


def write_karpathy(dataset_builder, splits, create_extra_fields=lambda name: {}):
    images = [
        {
            "filename": name,
            "split": splits[name],
            "sentences": [{"raw": text, "tokens": []} for text in texts],
        }
        | create_extra_fields(name)
        for name, texts in dataset_builder.captions.items()
    ]
    dataset_builder.write_text("dataset_mine.json", json.dumps({"images": images}))


def index_by_coco_id(mapping):
    return {int(name[:2]): value for name, value in mapping.items()}


@pytest.mark.parametrize("text_directory", [".", "Flickr8k_text"])
def test_flickr8k_official_layout_is_read(dataset_builder, text_directory):
    write_flickr8k(dataset_builder, "Flicker8k_Dataset", text_directory)
    result = dataset_builder.load()
    assert result.captions == dataset_builder.captions
    assert result.splits == dataset_builder.splits
    assert result.left_out == {
        "images_in_no_split": 1,
        "captions_of_those_images": 1,
        "captions_of_no_image": 1,
    }
    assert result.metrics["splits"] == "split lists"
    assert result.metrics["images"] == {"train": 4, "val": 1, "test": 1}
    assert result.metrics["captions"] == {"train": 8, "val": 2, "test": 2}


def test_flickr8k_splits_are_read_for_any_path_and_captions(dataset_builder):
    write_flickr8k(dataset_builder, "photos", "text")
    assert dataset_builder.load(captions="text/Flickr8k.token.txt").splits == dataset_builder.splits
    assert dataset_builder.load(path="set/photos", captions="../text").splits == dataset_builder.splits
    message = dataset_builder.get_load_error(path="set/photos", captions="../text/Flickr8k.token.txt")
    assert "dataset.captions=../text" in message


def test_flickr8k_kaggle_layout_is_read(dataset_builder):
    dataset_builder.write_images("Images")
    dataset_builder.write_table("captions.txt")
    result = dataset_builder.load()
    assert result.captions == dataset_builder.captions
    assert result.images.sha256.tolist() == [
        hashlib.sha256(Path("set/Images", name).read_bytes()).hexdigest()
        for name in dataset_builder.image_names
    ]
    assert [file.name for file in paths.EXTRACTED_IMAGES.iterdir()] == [".keep"]


def test_flickr30k_token_file_is_read(dataset_builder):
    dataset_builder.write_images("flickr30k-images")
    dataset_builder.write_text("results_20130124.token", format_token_lines(dataset_builder))
    assert dataset_builder.load().captions == dataset_builder.captions


def test_flickr30k_kaggle_layout_with_duplicate_directory_is_read(dataset_builder):
    rows = [f"{name}| {index}| {text}" for index, (name, text) in enumerate(dataset_builder.caption_pairs)]
    rows = [
        "image_name| comment_number| comment",
        *rows,
        '15.jpg| 3| " Stop " , it says',
        "15.jpg| 4   No pipe .",
    ]
    for directory in "f30k", "f30k/f30k":
        dataset_builder.write_images(f"{directory}/f30k")
        dataset_builder.write_text(f"{directory}/results.csv", rows)
    dataset_builder.captions["15.jpg"] += ['" Stop " , it says', "No pipe ."]
    assert dataset_builder.load().captions == dataset_builder.captions


def test_karpathy_without_coco_ids_is_read(dataset_builder):
    dataset_builder.write_images("photos")
    write_karpathy(dataset_builder, dataset_builder.splits)
    result = dataset_builder.load()
    assert result.captions == dataset_builder.captions
    assert result.splits == dataset_builder.splits


def test_karpathy_with_coco_ids_excludes_restval_by_default(dataset_builder):
    dataset_builder.write_images("val2014")
    splits = dataset_builder.splits | {"10.jpg": "restval"}
    write_karpathy(dataset_builder, splits, lambda name: {"filepath": "val2014", "cocoid": int(name[:2])})
    result = dataset_builder.load()
    assert list(result.splits) == [11, 12, 13, 14, 15]
    assert result.left_out["restval_images"] == 1
    assert dataset_builder.load(restval=True).splits == index_by_coco_id(dataset_builder.splits)


def test_single_coco_file_is_split_regardless_of_its_name(dataset_builder):
    dataset_builder.write_images("val2017")
    write_coco(dataset_builder, "annotations/captions_val2017.json", dataset_builder.image_names)
    dataset_builder.write_text("annotations/instances_val2017.json", "never opened")
    result = dataset_builder.load()
    assert result.captions == index_by_coco_id(dataset_builder.captions)
    assert result.captions == read_references(Path("set/annotations/captions_val2017.json"))
    assert set(result.splits.values()) == {"train", "val", "test"}


def test_several_coco_files_preserve_val_and_sample_test_from_train(dataset_builder):
    dataset_builder.write_images("images")
    write_coco(dataset_builder, "annotations/captions_train2017.json", dataset_builder.image_names[:4])
    write_coco(dataset_builder, "annotations/captions_val2017.json", dataset_builder.image_names[4:])
    result = dataset_builder.load()
    assert [image_id for image_id, split in result.splits.items() if split == "val"] == [14, 15]
    assert result.metrics["splits"] == "caption file names, test 10% drawn with seed 0"


@pytest.mark.parametrize("extension", ["csv", "jsonl"])
def test_hugging_face_split_directories_may_repeat_image_names(dataset_builder, extension):
    for split in "train", "validation", "test":
        rows = [{"file_name": name, "text": f"{split} {name}"} for name in ("1.png", "2.png")]
        for row in rows:
            dataset_builder.write_image(f"{split}/{row['file_name']}")
        csv_lines = ["file_name,text", *(",".join(row.values()) for row in rows)]
        dataset_builder.write_text(
            f"{split}/metadata.{extension}", csv_lines if extension == "csv" else map(json.dumps, rows)
        )
    result = dataset_builder.load()
    assert result.captions["validation/2.png"] == ["validation 2.png"]
    assert result.paths["validation/2.png"] == "set/validation/2.png"
    assert list(result.splits.values()) == ["test", "test", "train", "train", "val", "val"]

    Path("set/test/1.png").unlink()
    assert 'image "1.png" was not found' in dataset_builder.get_load_error()


def test_tables_named_for_splits_resolve_images_in_matching_directories(dataset_builder):
    for split in "train", "val", "test":
        dataset_builder.write_image(f"{split}/1.png")
        dataset_builder.write_image(f"{split}/2.png")
        dataset_builder.write_text(
            f"{split}.csv", ["image,caption", f"1.png,{split} one", f"2.png,{split} two"]
        )
    assert dataset_builder.load().captions["test/2.png"] == ["test two"]


def test_separate_split_table_is_read(dataset_builder):
    dataset_builder.write_images()
    dataset_builder.write_table()
    dataset_builder.write_text("splits.csv", ["image,split", *map(",".join, dataset_builder.splits.items())])
    assert dataset_builder.load().splits == dataset_builder.splits


def test_text_sidecars_are_read(dataset_builder):
    dataset_builder.write_images()
    dataset_builder.write_image("bare.png")
    for name, texts in dataset_builder.captions.items():
        dataset_builder.write_text(name.replace(".jpg", ".txt"), "\ufeff" + "\r\n\r\n".join(texts))
    result = dataset_builder.load()
    assert result.captions == dataset_builder.captions
    assert result.left_out == {"images_without_captions": 1}

    dataset_builder.write_text("orphan.txt", "Its image was deleted")
    assert 'set/orphan.txt, line 1: image "orphan" was not found' in dataset_builder.get_load_error()


def test_conflict_error_lists_parameters_that_select_each_source(dataset_builder):
    dataset_builder.write_images()
    dataset_builder.write_table("old.csv")
    dataset_builder.write_table("new.csv", extra_rows=["10.jpg,One more"])
    for name in dataset_builder.image_names:
        dataset_builder.write_text(name.replace(".jpg", ".txt"), "Beside it")
    message = dataset_builder.get_load_error()
    assert "dataset.captions=new.csv, dataset.captions=old.csv or dataset.sidecars_only=true" in message
    assert dataset_builder.load(captions="old.csv").captions == dataset_builder.captions
    assert dataset_builder.load(sidecars_only=True).captions == {
        name: ["Beside it"] for name in dataset_builder.image_names
    }


def test_captions_outside_image_directory_are_read(dataset_builder):
    dataset_builder.write_images("photos")
    dataset_builder.write_table("notes/mine.csv")
    assert (
        dataset_builder.load(path="set/photos", captions="../notes/mine.csv").captions
        == dataset_builder.captions
    )
    with pytest.raises(ValidationError, match=r"write it as \.\./notes/mine\.csv"):
        dataset_builder.create_params(path="set/photos", captions=str(Path("set/notes/mine.csv").absolute()))


@pytest.mark.parametrize(
    ("file_name", "table_name", "image_id"),
    [
        ("my photos/IMG 1.JPG", "my photos\\IMG 1.JPG", "IMG 1.JPG"),
        ("a/b/deep.png", "./a/b/deep.png", "deep.png"),
        ("a/b/deep.png", "deep.png", "deep.png"),
        (unicodedata.normalize("NFD", "été.png"), "été.png", "été.png"),
        ("été.png", unicodedata.normalize("NFD", "été.png"), "été.png"),
        ("犬.webp", "犬.webp", "犬.webp"),
        ("UPPER.PNG", "upper.png", "upper.png"),
        ("007.png", "007", "007"),
        ("a/far.png", "C:\\Users\\me\\set\\a\\far.png", "far.png"),
        ("dogs/10.jpg", "dogs/10.jpg", "dogs/10.jpg"),
    ],
)
def test_image_name_variants_are_resolved(dataset_builder, file_name, table_name, image_id):
    dataset_builder.write_images()
    dataset_builder.write_image(file_name)
    dataset_builder.write_table("text/captions.csv", extra_rows=[f"{table_name},This one"])
    result = dataset_builder.load()
    assert result.paths[image_id] == f"set/{file_name}"
    assert result.captions[image_id] == ["This one"]
    assert result.captions == read_references(Path("set/text/captions.csv"))


def test_caption_count_may_vary_between_images(dataset_builder):
    dataset_builder.write_images()
    counts = dict(zip(dataset_builder.image_names, [1, 4, 7, 1, 4, 7], strict=True))
    dataset_builder.write_text(
        "c.jsonl",
        [json.dumps({"image": name, "captions": ["a b"] * count}) for name, count in counts.items()],
    )
    assert {name: len(texts) for name, texts in dataset_builder.load().captions.items()} == counts


def test_output_tables_are_unchanged_by_unrelated_changes(dataset_builder):
    dataset_builder.write_images()
    dataset_builder.write_table()
    baseline = dataset_builder.load()
    assert dataset_builder.load(seed=5).image_bytes == baseline.image_bytes

    moved_directory = Path("set").rename("elsewhere").absolute()
    after_move = dataset_builder.load(path=str(moved_directory))
    assert after_move.caption_bytes == baseline.caption_bytes
    assert after_move.paths["10.jpg"] == f"{moved_directory}/10.jpg"

    moved_directory.rename("set")
    dataset_builder.write_table(extra_rows=["10.jpg,A further caption"])
    assert dataset_builder.load().image_bytes == baseline.image_bytes
