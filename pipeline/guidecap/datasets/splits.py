"""Create the splits that are missing from a dataset, or those of a cross-validation fold, and subsets."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import compress
from operator import not_

from guidecap.base.errors import Parameter, UserError
from guidecap.base.progress import log_message
from guidecap.datasets.dataset import Dataset, Example
from guidecap.datasets.grouping import group_examples
from guidecap.datasets.names import SPLITS, ImageId
from guidecap.datasets.params import DatasetParams
from guidecap.images.near_duplicates import has_near_duplicate

MIN_TRAIN_COUNT = 2  # distinct images; the CCA needs a nonzero variance
MIN_REFERENCE_COUNT = MIN_TRAIN_COUNT + 2  # with one image each for val and test
MAX_LOGGED_GROUPS = 5
REVIEW_HINT = (
    f"Run `guidecap review` to draft and correct captions: training needs {MIN_REFERENCE_COUNT} images "
    "with a caption that you wrote or edited."
)
GROUP_HINT = (
    t"Near duplicates count as one image, "
    t"as do images with the same value in {Parameter('dataset.group_column')}."
)

# Hash inputs: changing a prefix moves images between splits in existing projects.
ID_KEY_PREFIX = "data/drawn/"
GROUP_KEY_PREFIX = "group:"
SUBSET_KEY_PREFIX = "subset:"
FOLD_KEY_PREFIX = "fold:"


def complete_splits(dataset: Dataset, params: DatasetParams, key_by_id: bool) -> Dataset:
    """Sample the missing splits from train, or those of `params.fold`, and select the subset.

    Each `group_examples` group stays whole. With `key_by_id`, an image's split depends on its id instead of
    its signature. An image without references is added to train afterwards, so it moves no other image.
    """
    _require_references(dataset.examples)
    examples = [example._replace(group=(example.group or "").strip() or None) for example in dataset.examples]
    labels, chained_examples = group_examples(examples, params.group_column)
    label_by_id = {example.id: label for example, label in zip(examples, labels, strict=True)}
    keys = _compute_split_keys(examples, labels, key_by_id)
    excluded_counts = dict(dataset.excluded_counts)
    chained_ids = {example.id for example in chained_examples}
    draft_examples = [example for example in examples if example.captions and not example.references]
    has_references = [bool(example.references) for example in examples]
    examples = list(compress(examples, has_references))
    keys = list(compress(keys, has_references))

    splits = [example.split for example in examples]
    split_source = dataset.split_source
    if params.folds is None or params.folds_exclude_test:
        splits, split_source = _sample_missing_splits(keys, splits, dataset, params)
    held_out_examples = []
    if params.folds_exclude_test and params.folds:
        is_included = [split != "test" for split in splits]
        excluded_counts["images_in_the_test_split"] = is_included.count(False)
        held_out_examples = list(compress(examples, map(not_, is_included)))
        examples = list(compress(examples, is_included))
        keys = list(compress(keys, is_included))
    if params.folds and params.fold:
        splits = _sample_fold_splits(keys, params.fold, params.folds, params)
        split_source = f"fold {params.fold} of {params.folds}, drawn with seed {params.seed}"
    examples = [example._replace(split=split) for example, split in zip(examples, splits, strict=True)]

    held_out_examples += (example for example in examples if example.split != "train")
    examples += _select_draft_examples(draft_examples, held_out_examples, label_by_id, chained_ids)
    examples = [
        example if example.split == "train" else example._replace(captions=example.references)
        for example in examples
    ]
    if draft_count := _count_drafts(dataset.examples) - _count_drafts(examples):
        excluded_counts["held_out_drafts"] = draft_count

    subset = select_subset(examples, params)
    subset = _mark_leaked_examples(subset, label_by_id, chained_ids)
    subset = _assign_group_labels(subset, label_by_id)
    if len(subset) < len(examples):
        excluded_counts["images_beyond_the_subset"] = len(examples) - len(subset)
    shared_group_count = _report_shared_groups(examples, label_by_id)
    return Dataset(dataset.name, split_source, subset, excluded_counts, shared_group_count)


def _require_references(examples: list[Example]) -> None:
    reference_count = sum(bool(example.references) for example in examples)
    if reference_count < MIN_REFERENCE_COUNT:
        cause = (
            f"The dataset is too small: it has {reference_count} captioned images, "
            f"and needs {MIN_REFERENCE_COUNT - reference_count} more"
        )
        if draft_count := _count_drafts(examples):
            cause += f". Its {draft_count:,} unedited drafts do not count, as they cannot be references"
        raise UserError(cause, hint=REVIEW_HINT)


def _count_drafts(examples: list[Example]) -> int:
    return sum(len(example.captions) - len(example.references) for example in examples)


def _select_draft_examples(
    draft_examples: list[Example],
    held_out_examples: list[Example],
    label_by_id: dict[ImageId, int],
    chained_ids: set[ImageId],
) -> list[Example]:
    """Return those of `draft_examples` on which a model can train without leaking a held-out image."""
    overlapping_ids = _find_overlapping_ids(draft_examples, held_out_examples, label_by_id, chained_ids)
    return [
        example
        for example in draft_examples
        if example.split == "train" and example.id not in overlapping_ids
    ]


def _sample_missing_splits(
    keys: list[str], splits: list[str], dataset: Dataset, params: DatasetParams
) -> tuple[list[str], str]:
    """Return `splits` with val and test sampled if they are missing, and the updated `split_source`."""
    split_source = dataset.split_source
    predefined_splits = dataset.predefined_splits or set(splits)
    if empty_splits := [split for split in SPLITS if split in {"train", *predefined_splits} - set(splits)]:
        raise UserError(
            f"The {empty_splits[0]} split is empty according to the {split_source}",
            hint=f"Assign images to the {empty_splits[0]} split, or caption them in `guidecap review`.",
        )
    shares = {"val": params.val_share, "test": params.test_share}
    missing_shares = {split: share for split, share in shares.items() if split not in predefined_splits}
    splits = sample_splits(keys, splits, missing_shares, params.seed)
    if missing_shares:
        split_names = " or ".join(missing_shares)
        percentages = " and ".join(f"{split} {share * 100:g}%" for split, share in missing_shares.items())
        log_message(
            f"The dataset has no {split_names} split: sampling {percentages} from its training images."
        )
        # The word "drawn" is stored in metrics/dataset.json and read back.
        split_source = ", ".join(filter(None, [split_source, f"{percentages} drawn with seed {params.seed}"]))
    return splits, split_source


def _sample_fold_splits(keys: list[str], fold: int, fold_count: int, params: DatasetParams) -> list[str]:
    """Return splits in which test is `fold`, and val is sampled from the other folds."""
    splits = ["test" if number == fold else "train" for number in assign_folds(keys, fold_count, params.seed)]
    # With the plain keys, the same images would be in val in every fold, and no model would train on them.
    fold_keys = [f"{FOLD_KEY_PREFIX}{fold}:{key}" for key in keys]
    return sample_splits(fold_keys, splits, {"val": params.val_share}, params.seed)


def assign_folds(keys: Sequence[str], fold_count: int, seed: int) -> list[int]:
    """Return each image's fold, from 1. Equal keys share a fold, and the fold sizes are balanced.

    Raise `UserError` if any fold would be empty, or would leave too few groups for train and val.
    """
    group_sizes = Counter(keys)
    fold_sizes = dict.fromkeys(range(1, fold_count + 1), 0)
    fold_by_key = {}
    for key in sorted(group_sizes, key=lambda key: (-group_sizes[key], _hash_to_unit_interval(key, seed))):
        fold_by_key[key] = min(fold_sizes, key=fold_sizes.__getitem__)
        fold_sizes[fold_by_key[key]] += group_sizes[key]

    min_remaining_count = len(group_sizes) - max(Counter(fold_by_key.values()).values(), default=0)
    if len(group_sizes) < fold_count or min_remaining_count <= MIN_TRAIN_COUNT:
        raise UserError(
            f"The dataset is too small for {fold_count} folds: its {len(keys):,} images form "
            f"{len(group_sizes):,} groups, and each fold needs 1 group inside it and "
            f"{MIN_TRAIN_COUNT + 1} outside it",
            hint=t"Change the number of folds, or add captioned images. " + GROUP_HINT,
        )
    return [fold_by_key[key] for key in keys]


def _compute_split_keys(examples: list[Example], labels: list[int], key_by_id: bool) -> list[str]:
    """Return each example's key: its group's name, or else the identity of its group's largest image.

    A name is preferred because it does not change when images are added to the group. Likewise, an image
    that a correction adds to an existing group does not change its key.
    """
    min_ranks: dict[int, int] = {}
    for label, example in zip(labels, examples, strict=True):
        min_ranks[label] = min(min_ranks.get(label, example.correction_rank), example.correction_rank)
    labeled_examples = [
        (label, example)
        for label, example in zip(labels, examples, strict=True)
        if example.correction_rank == min_ranks[label]
    ]
    largest_by_label = dict(
        sorted(labeled_examples, key=lambda pair: (pair[1].pixel_count, pair[1].signature))
    )
    key_by_label = {
        label: f"{ID_KEY_PREFIX}{example.id}" if key_by_id else example.signature.hex()
        for label, example in largest_by_label.items()
    }
    group_keys = [
        (label, f"{GROUP_KEY_PREFIX}{example.group}") for label, example in labeled_examples if example.group
    ]
    key_by_label.update(sorted(group_keys))
    return [key_by_label[label] for label in labels]


def _mark_leaked_examples(
    examples: list[Example], label_by_id: dict[ImageId, int], chained_ids: set[ImageId]
) -> list[Example]:
    """Set `is_leaked` on val examples that overlap train, and on test ones that overlap train or val."""
    leaked_ids = set()
    earlier_examples: list[Example] = []
    for split in SPLITS:
        split_examples = [example for example in examples if example.split == split]
        leaked_ids |= _find_overlapping_ids(split_examples, earlier_examples, label_by_id, chained_ids)
        earlier_examples += split_examples
    return [example._replace(is_leaked=example.id in leaked_ids) for example in examples]


def _find_overlapping_ids(
    examples: list[Example],
    other_examples: list[Example],
    label_by_id: dict[ImageId, int],
    chained_ids: set[ImageId],
) -> set[ImageId]:
    """Return the ids of `examples` that share a label with `other_examples`.

    One in `chained_ids` also overlaps if it has a near duplicate there.
    """
    other_labels = {label_by_id[example.id] for example in other_examples}
    overlapping_ids = {example.id for example in examples if label_by_id[example.id] in other_labels}
    queries = [example for example in examples if example.id in chained_ids]
    candidates = [example.signature for example in other_examples if example.id in chained_ids]
    if queries and candidates:
        is_matched = has_near_duplicate([example.signature for example in queries], candidates)
        overlapping_ids |= {example.id for example in compress(queries, is_matched)}
    return overlapping_ids


def _assign_group_labels(examples: list[Example], label_by_id: dict[ImageId, int]) -> list[Example]:
    """Set `group_label` to the index of the group's first example, which depends on no excluded image."""
    first_index_by_label: dict[int, int] = {}
    return [
        example._replace(group_label=first_index_by_label.setdefault(label_by_id[example.id], index))
        for index, example in enumerate(examples)
    ]


def sample_splits(
    keys: Sequence[str], splits: Sequence[str], shares: dict[str, float], seed: int
) -> list[str]:
    """Return `splits` with a share of the training images moved to each split in `shares`.

    An image's split depends only on the hash of its key and `seed`. It therefore does not change when images
    are added, and equal keys share a split. Only a split that would be empty takes the nearest hash instead.
    """
    held_out_keys = {key for key, split in zip(keys, splits, strict=True) if split != "train"}
    hashes = {key: _hash_to_unit_interval(key, seed) for key in set(keys) - held_out_keys}
    train_keys = sorted(hashes, key=lambda key: (hashes[key], key))
    required_count = MIN_TRAIN_COUNT + len(shares)
    if len(train_keys) < required_count:
        raise UserError(
            f"The dataset is too small: it has {len(train_keys)} distinct training images, "
            f"and needs {required_count}",
            hint=t"Add captioned images, or run `guidecap review`. " + GROUP_HINT,
        )

    split_by_key: dict[str, str] = {}
    for split_number, (split, share) in enumerate(shares.items(), 1):
        # Test takes the low hashes and val the high ones, so that neither depends on the other's share.
        distances = {key: hashes[key] if split == "test" else 1 - hashes[key] for key in train_keys}
        train_keys.sort(key=distances.__getitem__)
        remaining_split_count = len(shares) - split_number
        max_count = len(train_keys) - MIN_TRAIN_COUNT - remaining_split_count
        sampled_count = sum(distance < share for distance in distances.values())
        count = min(max(sampled_count, 1), max_count)
        split_by_key |= dict.fromkeys(train_keys[:count], split)
        del train_keys[:count]
    return [split_by_key.get(key, split) for key, split in zip(keys, splits, strict=True)]


def _report_shared_groups(examples: list[Example], label_by_id: dict[ImageId, int]) -> int:
    """Log the groups that have images in more than one split, and return their count."""
    groups: dict[int, dict[str, str]] = defaultdict(dict)
    for example in examples:
        groups[label_by_id[example.id]].setdefault(example.split, f"{example.id} ({example.split})")
    shared_groups = [", ".join(group.values()) for group in groups.values() if len(group) > 1]
    if shared_groups:
        listed_groups = "; ".join(shared_groups[:MAX_LOGGED_GROUPS])
        ending = "; ..." if shared_groups[MAX_LOGGED_GROUPS:] else "."
        log_message(
            f"The dataset's predefined splits share {len(shared_groups):,} groups of near duplicates or "
            f"related images, which inflates the scores: {listed_groups}{ending}"
        )
    return len(shared_groups)


def select_subset(examples: list[Example], params: DatasetParams) -> list[Example]:
    """Limit the images per split, and the captions per training image, to the `max_*` values of `params`.

    A larger subset contains every smaller one.
    """
    subset = []
    max_counts = (params.max_train, params.max_val, params.max_test)
    for split, max_count in zip(SPLITS, max_counts, strict=True):
        split_examples = [example for example in examples if example.split == split]
        if max_count:
            split_examples.sort(
                key=lambda example: _hash_to_unit_interval(f"{SUBSET_KEY_PREFIX}{example.id}", params.seed)
            )
            del split_examples[max_count:]
        max_captions = params.max_captions if split == "train" else None
        subset += [example._replace(captions=example.captions[:max_captions]) for example in split_examples]
    return sorted(subset)


def _hash_to_unit_interval(key: str, seed: int) -> float:
    return int.from_bytes(hashlib.sha256(f"{seed}:{key}".encode()).digest()[:6]) / 2**48
