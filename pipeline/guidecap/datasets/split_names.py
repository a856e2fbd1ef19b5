"""Infer splits from names that contain a split's name, such as `birds_train` and `birds_test`.

One such name is no evidence (`train_station`, `contest`), so each name is compared with its siblings.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from guidecap.datasets.names import SPLIT_ALIASES, find_file_split, parse_split_name

_SPLIT_SUBSTRING = re.compile("|".join(sorted(SPLIT_ALIASES, key=len, reverse=True)))
_ABBREVIATIONS = {"Tr": "train", "Ts": "test"}  # nnU-Net's `imagesTr` and `imagesTs`
_ABBREVIATED_SPLIT = re.compile(r"(?<=[a-z])T[rs]$")
_NEGATION = re.compile(r"(?<![A-Za-z])(?i:not?|non)(?![a-z])")

MAX_SPLIT_VALUES = 6


def has_train_and_held_out(splits: Iterable[str | None]) -> bool:
    distinct_splits = set(splits)
    return "train" in distinct_splits and not distinct_splits.isdisjoint({"val", "test"})


def match_parallel_names(names: Iterable[str]) -> dict[str, str]:
    """Return the split of each name that differs from another name only in the split it contains."""
    splits_by_template: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for name in names:
        lowercase_name = _ABBREVIATED_SPLIT.sub(lambda match: _ABBREVIATIONS[match[0]], name).lower()
        for match in _SPLIT_SUBSTRING.finditer(lowercase_name):
            template = lowercase_name[: match.start()], lowercase_name[match.end() :]
            splits_by_template[template][name] = SPLIT_ALIASES[match[0]]
    matches = (splits for splits in splits_by_template.values() if has_train_and_held_out(splits.values()))
    return {name: split for splits in matches for name, split in splits.items()}


def infer_sibling_splits(names: Collection[str]) -> dict[str, str]:
    """Return the split of each of `names` that has one. `names` are siblings, such as subdirectories."""
    splits = match_parallel_names(names)
    splits |= {name: split for name in names if (split := parse_split_name(name))}
    candidates = {name: split for name in names if (split := find_file_split(name))} | splits
    evidence = candidates if len(candidates) == len(names) else splits
    if has_train_and_held_out(evidence.values()):
        return candidates
    for name, split in candidates.items():
        if _SPLIT_SUBSTRING.sub("", name.lower()).strip("-_. ") in map(str.lower, names):
            splits[name] = split  # `birds_test` next to `birds`
    return splits


def infer_value_splits(values: set[str]) -> dict[str, str]:
    """Return the split of each distinct value of a column, such as `Training` and `PublicTest`.

    The result is empty unless each value contains a split's name, and they include train and a held-out one.
    """
    is_vocabulary = len(values) <= MAX_SPLIT_VALUES
    if not (is_vocabulary and all(re.fullmatch(r"[\w -]+", value) for value in values)):  # not URLs or paths
        return {}
    splits = {value: split for value in values if (split := find_file_split(value))}
    if not any(map(parse_split_name, values)):
        splits = {}
    splits |= match_parallel_names(values)
    return splits if splits.keys() == values and has_train_and_held_out(splits.values()) else {}


def is_negated(name: str) -> bool:
    """Return whether `name` excludes the split that it contains, as `not_train` does."""
    return bool(_NEGATION.search(name))


def infer_directory_splits(paths: Iterable[str], root: str = "") -> dict[str, str]:
    """Map each path to the split of its outermost directory below `root` that has one."""
    prefix = f"{root}/" if root else ""
    components = {
        path: tuple(posixpath.dirname(path.removeprefix(prefix)).split("/"))
        for path in paths
        if path.startswith(prefix)
    }
    children = defaultdict(set)
    for directory in set(components.values()):
        for depth, name in enumerate(directory):
            children[directory[:depth]].add(name)
    child_splits = {parent: infer_sibling_splits(names - {""}) for parent, names in children.items()}
    splits = {}
    for path, directory in components.items():
        candidates = (child_splits[directory[:depth]].get(name) for depth, name in enumerate(directory))
        if split := next(filter(None, candidates), None):
            splits[path] = split
    return splits
