"""The splits of cross-validation folds."""

from collections import Counter

import pytest

from guidecap.base.errors import UserError
from guidecap.datasets.splits import assign_folds
from tests.datasets.test_near_duplicates import build_dataset, create_grouped_examples
from tests.defaults import load_config


def build_folds(examples, fold_count, **overrides):
    """Return the image ids of each split, for each fold."""
    folds = []
    for fold in range(1, fold_count + 1):
        dataset = build_dataset(examples, folds=fold_count, fold=fold, **overrides)
        assert not any(example.is_leaked for example in dataset.examples)
        ids_by_split = {"train": set(), "val": set(), "test": set()}
        for example in dataset.examples:
            ids_by_split[example.split].add(example.id)
        folds.append(ids_by_split)
    return folds


def create_examples_with_predefined_splits():
    examples = create_grouped_examples([None] * 30)
    return [example._replace(split=["train", "val", "test"][example.id % 3]) for example in examples]


def test_each_image_is_tested_once_whatever_its_predefined_split():
    folds = build_folds(create_examples_with_predefined_splits(), 4)
    assert sorted(image_id for fold in folds for image_id in fold["test"]) == list(range(30))
    assert sorted(len(fold["test"]) for fold in folds) == [7, 7, 8, 8]
    assert all(fold["val"] and fold["train"] for fold in folds)


@pytest.mark.parametrize(
    "examples", [create_examples_with_predefined_splits(), create_grouped_examples([None] * 30)]
)
def test_excluded_test_split_is_in_no_fold(examples):
    expected_ids = {example.id for example in build_dataset(examples).examples if example.split != "test"}
    folds = build_folds(examples, 3, folds_exclude_test=True)
    assert all(set().union(*fold.values()) == expected_ids for fold in folds)
    assert set().union(*(fold["test"] for fold in folds)) == expected_ids


def test_groups_and_copies_share_a_split_in_every_fold():
    examples = create_grouped_examples([f"patient {index // 3}" for index in range(30)] + [None, None])
    examples[31] = examples[31]._replace(signature=examples[30].signature)
    groups = [{start, start + 1, start + 2} for start in range(0, 30, 3)] + [{30, 31}]
    for fold in build_folds(examples, 3, group_column="patient"):
        assert all(any(group <= image_ids for image_ids in fold.values()) for group in groups)


def test_folds_depend_on_the_seed_but_not_on_the_image_order():
    keys = [f"key{index}" for index in range(50)]
    assert assign_folds(keys[::-1], 5, seed=0) == assign_folds(keys, 5, seed=0)[::-1]
    assert assign_folds(keys, 5, seed=1) != assign_folds(keys, 5, seed=0)


def test_folds_are_balanced_around_a_large_group():
    keys = ["large"] * 10 + [f"key{index}" for index in range(20)]
    assert Counter(assign_folds(keys, 3, seed=0)) == {1: 10, 2: 10, 3: 10}


@pytest.mark.parametrize(
    ("keys", "fold_count"), [("abcd" * 10, 5), ("abcde", 2), ("a" * 20 + "bcde", 2), ("", 2)]
)
def test_too_few_groups_for_any_fold_are_rejected(keys, fold_count):
    expected_message = (
        f"too small for {fold_count} folds: its {len(keys)} images form {len(set(keys))} groups"
    )
    with pytest.raises(UserError, match=expected_message):
        assign_folds(keys, fold_count, seed=0)


def test_smallest_dataset_has_all_splits_in_every_fold():
    assert all(all(fold.values()) for fold in build_folds(create_grouped_examples([None] * 4), 4))


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"dataset.folds": 5}, "must both be set"),
        ({"dataset.fold": 1}, "must both be set"),
        ({"dataset.folds": 3, "dataset.fold": 4}, "fold=4 must not exceed folds=3"),
        ({"dataset.folds": 1, "dataset.fold": 1}, "greater than or equal to 2"),
    ],
)
def test_inconsistent_fold_parameters_are_rejected(overrides, expected_message):
    with pytest.raises(UserError, match=expected_message):
        load_config(overrides)
