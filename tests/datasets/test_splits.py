"""Sampled splits, predefined splits and subsets."""

from collections import Counter

import pytest

from guidecap.datasets.dataset import Example
from guidecap.datasets.loading import read_dataset
from guidecap.datasets.splits import sample_splits, select_subset
from tests.defaults import load_config

SHARES = {"val": 0.1, "test": 0.2}


def compute_splits(image_count, seed=0):
    keys = [f"key{index}" for index in range(image_count)]
    return sample_splits(keys, ["train"] * image_count, SHARES, seed)


def test_splits_match_the_shares_and_depend_on_the_seed():
    sizes = Counter(compute_splits(10_000))
    assert (sizes["val"], sizes["test"]) == pytest.approx((1000, 2000), rel=0.1)
    assert compute_splits(100, seed=1) != compute_splits(100)


def test_splits_are_stable_when_images_are_added():
    assert compute_splits(300)[:100] == compute_splits(100)


@pytest.mark.parametrize("image_count", range(4, 13))
def test_small_dataset_has_no_empty_split(image_count):
    assert all(set(compute_splits(image_count, seed)) == {"train", "val", "test"} for seed in range(50))


def test_copy_of_a_test_image_is_not_sampled_for_val():
    splits = sample_splits(["a", "a", "b", "c", "d"], ["test", *["train"] * 4], {"val": 0.99}, seed=0)
    assert splits[:2] == ["test", "train"]
    assert "val" in splits


def test_copies_share_a_split(dataset_builder):
    groups = [[f"{index}.png", f"copy of {index}.png", f"{index}.bmp"] for index in range(15)]
    rows = ["image,caption"]
    for index, names in enumerate(groups):
        for name in names:
            dataset_builder.write_image(name, content=f"image {index}")
            rows.append(f"{name},Noise")
    dataset_builder.write_text("c.csv", rows)
    splits = dataset_builder.load(val_share=0.3, test_share=0.3).splits
    assert all(len({splits[name] for name in names}) == 1 for names in groups)


def write_dataset_with_splits(dataset_builder, splits, extra_rows=()):
    dataset_builder.write_images()
    rows = [f"{name},Noise,{split}" for name, split in splits.items()]
    dataset_builder.write_text("c.csv", ["image,caption,split", *rows, *extra_rows])


def test_overlapping_predefined_splits_are_preserved_and_reported(dataset_builder, capsys):
    write_dataset_with_splits(dataset_builder, dataset_builder.splits)
    dataset_builder.write_image("15.jpg", content="10.jpg")
    output = dataset_builder.load()
    assert output.splits == dataset_builder.splits
    assert output.metrics["shared_between_splits"] == 1
    assert "10.jpg (train), 15.jpg (test)" in capsys.readouterr().err


def test_image_with_captions_in_two_splits_is_rejected(dataset_builder):
    write_dataset_with_splits(dataset_builder, dataset_builder.splits, extra_rows=["10.jpg,A leak,test"])
    expected_message = 'line 8: "10.jpg" is in test, but in train at set/c.csv, line 2'
    assert expected_message in dataset_builder.get_load_error()


def test_unassigned_images_form_train_and_val_if_only_test_is_predefined(dataset_builder, capsys):
    predefined_splits = dict.fromkeys(dataset_builder.image_names, "") | {"10.jpg": "Test"}
    write_dataset_with_splits(dataset_builder, predefined_splits)
    splits = dataset_builder.load().splits
    assert len(splits) == 6
    assert [name for name, split in splits.items() if split == "test"] == ["10.jpg"]
    assert "has no val split" in capsys.readouterr().err


def test_class_directory_named_train_is_not_a_split(dataset_builder):
    for index, name in enumerate(dataset_builder.image_names):
        dataset_builder.write_image(f"{'train' if index % 2 else 'bus'}/{name}")
    dataset_builder.write_table()
    assert dataset_builder.load().captions == dataset_builder.captions


def test_dataset_with_too_few_training_images_is_rejected(dataset_builder):
    write_dataset_with_splits(dataset_builder, dict.fromkeys(dataset_builder.image_names[:3], "train"))
    assert "too small" in dataset_builder.get_load_error()
    write_dataset_with_splits(dataset_builder, dict.fromkeys(dataset_builder.image_names, "test"))
    assert "The train split is empty" in dataset_builder.get_load_error()


def test_subsets_are_nested_and_keep_all_held_out_captions():
    examples = [
        Example(index, "", "", ["train", "val", "test"][index % 3], ["a", "b"]) for index in range(90)
    ]

    def select_examples(max_train):
        overrides = {"dataset.max_train": max_train, "dataset.max_val": 4, "dataset.max_captions": 1}
        return select_subset(examples, load_config(overrides).dataset)

    small_subset = select_examples(5)
    large_subset = select_examples(20)
    counts = Counter((example.split, len(example.captions)) for example in small_subset)
    assert counts == {("train", 1): 5, ("val", 2): 4, ("test", 2): 30}
    assert {example.id for example in small_subset} < {example.id for example in large_subset}
    assert small_subset == sorted(small_subset)
    assert select_subset(examples, load_config().dataset) == examples


def test_single_split_is_readable_without_a_train_split(dataset_builder, tmp_path_factory):
    splits = dict.fromkeys(dataset_builder.image_names, "val") | {"15.jpg": "test"}
    write_dataset_with_splits(dataset_builder, splits)
    dataset_builder.write_text("10.jpg", "Never opened")
    output_directory = tmp_path_factory.mktemp("unpacked")
    dataset = read_dataset(dataset_builder.create_params(), output_directory, only_split="test")
    assert [(example.id, example.split) for example in dataset.examples] == [("15.jpg", "test")]
