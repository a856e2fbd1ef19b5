"""Find the images that must share a split: near duplicates, and equal `dataset.group_column` values."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from guidecap.base.errors import Parameter, UserError
from guidecap.base.progress import log_message
from guidecap.datasets.dataset import Example
from guidecap.images.duplicates import group_copies, merge_labels
from guidecap.images.near_duplicates import group_variants

# A group of variants that exceeds both limits is a chain of similar images, such as a fixed camera's frames.
MAX_VARIANT_COUNT = 30
MAX_VARIANT_SHARE = 0.25


class Grouping(NamedTuple):
    labels: list[int]  # per example; examples with equal labels belong in one split
    chained_examples: list[Example]  # their near duplicates may have other labels


def group_examples(examples: Sequence[Example], group_column: str | None) -> Grouping:
    """Group `examples` by near duplicates and by `group_column`, and log the counts."""
    labels, is_chained = _label_near_duplicates(examples)
    summary = f"Near duplicates: {_format_group_counts(labels)}."
    if group_column is not None:
        labels = _merge_named_groups(examples, labels, group_column)
        summary += f" With dataset.group_column={group_column}: {_format_group_counts(labels)}."
    log_message(summary)
    return Grouping(labels.tolist(), [examples[index] for index in np.flatnonzero(is_chained).tolist()])


def label_groups(examples: Sequence[Example]) -> list[int]:
    """Return the labels of `group_examples` for any subset of a dataset, without logging the counts."""
    labels, _ = _label_near_duplicates(examples)
    if any(example.group for example in examples):
        labels = _merge_named_groups(examples, labels, "group")
    return labels.tolist()


def _format_group_counts(labels: np.ndarray) -> str:
    """Describe the groups that have more than one image."""
    sizes = [size for size in Counter(labels.tolist()).values() if size > 1]
    if not sizes:
        return "none"
    groups_text = "1 group" if len(sizes) == 1 else f"{len(sizes):,} groups of up to {max(sizes):,}"
    return f"{sum(sizes):,} of {len(labels):,} images, in {groups_text}"


def _merge_named_groups(examples: Sequence[Example], labels: np.ndarray, group_column: str) -> np.ndarray:
    name_by_index = {index: example.group for index, example in enumerate(examples) if example.group}
    if not name_by_index:
        parameter = Parameter("dataset.group_column")
        raise UserError(
            t'{parameter}="{group_column}", but no image has a value in that column',
            hint=t"Set {parameter} to a column of the caption table, or to null.",
        )
    representative_by_name = {name: index for index, name in name_by_index.items()}
    representatives = [representative_by_name[name] for name in name_by_index.values()]
    return merge_labels(labels, np.array(list(name_by_index)), np.array(representatives))


def _label_near_duplicates(examples: Sequence[Example]) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels, and the mask of the examples in a chain, of which only copies share a label."""
    signatures = [example.signature for example in examples]
    copy_labels = np.array(group_copies(signatures), int)
    labels = group_variants(signatures, copy_labels)
    _, distinct_indices = np.unique(copy_labels, return_index=True)
    variant_counts = np.bincount(labels[distinct_indices])
    max_variant_count = max(MAX_VARIANT_COUNT, MAX_VARIANT_SHARE * len(distinct_indices))
    is_chained = variant_counts[labels] > max_variant_count
    if is_chained.any():
        log_message(
            f"{is_chained.sum():,} of {len(examples):,} images, such as {examples[is_chained.argmax()].id}, "
            "form chains of near duplicates that are too large for one split, so only their copies share "
            "a split. Set dataset.group_column to group them by scene."
        )
    return np.where(is_chained, copy_labels + len(variant_counts), labels), is_chained
