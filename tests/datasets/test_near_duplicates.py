"""Variants of an image and members of a group share a split, and distinct images do not merge."""

import itertools

import numpy as np
import pytest

from guidecap.base.errors import UserError
from guidecap.datasets.dataset import Dataset, Example
from guidecap.datasets.drawing import OUTLINES, Figure, draw_figures
from guidecap.datasets.grouping import group_examples
from guidecap.datasets.splits import complete_splits, sample_splits
from guidecap.images.duplicates import SIGNATURE_SIZE
from guidecap.images.near_duplicates import has_near_duplicate
from tests.datasets.conftest import DatasetBuilder
from tests.images.factories import (
    SIMILAR_IMAGE_FACTORIES,
    VARIANT_TRANSFORMS,
    compute_signatures,
    create_photo,
)

IMAGES = [create_photo(seed) for seed in range(12)]


def create_random_signatures(count):
    return list(
        map(bytes, np.random.default_rng(0).integers(256, size=(count, SIGNATURE_SIZE), dtype=np.uint8))
    )


def create_examples(signatures):
    return [Example(index, "", "", "train", ["a"], signature) for index, signature in enumerate(signatures)]


def build_dataset(examples, **overrides):
    params = DatasetBuilder().create_params(val_share=0.3, test_share=0.3, **overrides)
    return complete_splits(Dataset("set", "", examples, {}), params, key_by_id=False)


def compute_splits(examples, **overrides):
    return [example.split for example in build_dataset(examples, **overrides).examples]


@pytest.mark.parametrize("transform_name", VARIANT_TRANSFORMS)
def test_variant_matches_only_its_original(transform_name):
    originals = compute_signatures(IMAGES, "JPEG")
    variants = compute_signatures(map(VARIANT_TRANSFORMS[transform_name], IMAGES), "JPEG")
    assert has_near_duplicate(variants, originals[:6]).tolist() == [True] * 6 + [False] * 6
    assert has_near_duplicate(originals, variants[:6]).tolist() == [True] * 6 + [False] * 6
    splits = compute_splits(create_examples(originals + variants))
    assert splits[:12] == splits[12:]


def test_partitioned_index_finds_variants():
    signatures = compute_signatures([*IMAGES, *map(VARIANT_TRANSFORMS["shifted"], IMAGES)])
    signatures += create_random_signatures(2000)
    labels = group_examples(create_examples(signatures), None).labels
    assert labels[:12] == labels[12:24]
    assert len(set(labels)) == 2012


def draw_shifted_shapes():
    return [
        draw_figures([Figure(shape, "red", x + 0.5j, 0.3, 0)], "white")
        for shape in OUTLINES
        for x in (0.46, 0.54)
    ]


@pytest.mark.parametrize("create_images", [*SIMILAR_IMAGE_FACTORIES, draw_shifted_shapes])
def test_similar_but_distinct_images_are_not_grouped(create_images):
    labels = group_examples(create_examples(compute_signatures(create_images())), None).labels
    assert len(set(labels)) == len(labels)


def test_ungrouped_image_is_keyed_by_its_signature():
    signatures = compute_signatures([*IMAGES, VARIANT_TRANSFORMS["zoomed"](IMAGES[-1])])
    keys = [signature.hex() for signature in signatures]
    expected = sample_splits(keys, ["train"] * len(keys), {"val": 0.3, "test": 0.3}, seed=0)
    assert compute_splits(create_examples(signatures))[:11] == expected[:11]


def create_frame_examples(frame_count):
    scene = create_photo(0, size=(700, 300))
    frames = [scene.crop((10 * index, 0, 10 * index + 300, 300)) for index in range(frame_count)]
    return create_examples(compute_signatures(frames))


@pytest.mark.parametrize(("frame_count", "group_count"), [(20, 1), (40, 40)])
def test_burst_is_one_group_unless_it_dominates_the_dataset(frame_count, group_count, capsys):
    assert len(set(group_examples(create_frame_examples(frame_count), None).labels)) == group_count
    assert ("dataset.group_column" in capsys.readouterr().err) == (group_count > 1)


def test_chain_member_is_leaked_only_with_a_near_duplicate_in_an_earlier_split():
    splits = ["train"] * 14 + ["val"] * 13 + ["test"] * 13
    frames = zip(create_frame_examples(40), splits, strict=True)
    dataset = build_dataset([example._replace(split=split) for example, split in frames])
    leaked_ids = {example.id for example in dataset.examples if example.is_leaked}
    # Consecutive frames are shifted by 3%, and a frame 6 steps after a split boundary by 20%.
    assert {14, 27} <= leaked_ids <= {*range(14, 19), *range(27, 32)}


def test_sampled_chain_members_are_leaked():
    examples = build_dataset(create_frame_examples(40)).examples
    adjacent_ids = [
        example.id
        for previous, example in itertools.pairwise(examples)
        if previous.split == "train" and example.split != "train"
    ]
    assert adjacent_ids
    assert all(examples[index].is_leaked for index in adjacent_ids)


def test_log_counts_near_duplicates_and_groups(capsys):
    examples = create_grouped_examples(["a", "a", "a", "b", "c", "d"])
    group_examples(examples, None)
    assert capsys.readouterr().err == "Near duplicates: none.\n"
    examples[4] = examples[4]._replace(signature=examples[3].signature)
    group_examples(examples, "patient")
    assert capsys.readouterr().err == (
        "Near duplicates: 2 of 6 images, in 1 group. "
        "With dataset.group_column=patient: 5 of 6 images, in 2 groups of up to 3.\n"
    )


def test_caption_table_has_one_label_per_group():
    examples = create_grouped_examples(["a", "b", "a", "c", "d", "e", "f"])
    examples[4] = examples[4]._replace(signature=examples[3].signature)
    dataset = build_dataset(examples, group_column="patient")
    assert dataset.build_caption_columns()["group_label"] == [0, 1, 0, 3, 3, 5, 6]


def create_grouped_examples(groups):
    examples = create_examples(create_random_signatures(len(groups)))
    return [example._replace(group=group) for example, group in zip(examples, groups, strict=True)]


def test_group_shares_a_split_that_added_images_do_not_change():
    names = [f"patient {index}" for index in range(20)]
    expected = compute_splits(create_grouped_examples(names), group_column="patient")
    examples = create_grouped_examples(names + [f" {name} " for name in names])
    assert compute_splits(examples, group_column="patient") == expected * 2


def test_blank_group_cell_assigns_no_group():
    examples = create_grouped_examples([None, "", " "] * 10 + ["a"])
    ungrouped = create_grouped_examples([None] * 31)
    assert compute_splits(examples, group_column="patient")[:30] == compute_splits(ungrouped)[:30]


def test_copies_merge_their_groups():
    examples = create_grouped_examples(["a", "a", "b", "b", "c"])
    examples[2] = examples[2]._replace(signature=examples[1].signature)
    labels = group_examples(examples, "patient").labels
    assert len(set(labels[:4])) == 1
    assert labels[4] != labels[0]


def test_group_across_predefined_splits_is_counted_and_marked():
    splits = ["train", "val", "val", "test", "test", "train", "train"]
    examples = create_grouped_examples(["a", "a", "b", "b", "c", "d", "e"])
    examples = [example._replace(split=split) for example, split in zip(examples, splits, strict=True)]
    dataset = build_dataset(examples, group_column="patient")
    assert [example.split for example in dataset.examples] == splits
    assert [example.id for example in dataset.examples if example.is_leaked] == [1, 3]
    assert dataset.shared_group_count == 2


@pytest.mark.parametrize(
    ("group", "expected_message"), [(None, 'group_column="patient", but no'), ("a", "too small")]
)
def test_unusable_group_column_is_rejected(group, expected_message):
    with pytest.raises(UserError, match=expected_message):
        build_dataset(create_grouped_examples([group] * 8), group_column="patient")
