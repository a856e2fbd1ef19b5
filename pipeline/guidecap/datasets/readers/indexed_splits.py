"""Read a split table that refers to images by the ids of an index file, as CUB-200 and NABirds do."""

import posixpath

from guidecap.datasets.names import get_stem, get_suffix, is_image_cell, parse_split_name
from guidecap.datasets.readers.annotations import AnnotationFile, ReaderOptions
from guidecap.datasets.readers.formats import read_text

# The meaning of a number is a convention of the file's name. Under any other name, it is ambiguous.
_SPLITS_BY_FLAG = {"train_test_split": {"1": "train", "0": "test"}}


def read_indexed_splits(paths: list[str], options: ReaderOptions) -> list[AnnotationFile]:
    """Read the split tables among `paths` that have an `images.txt` of `id path` lines beside them."""
    split_lists = []
    for path in paths:
        if get_suffix(path) != ".txt" or "split" not in get_stem(path).lower():
            continue
        index_path = posixpath.join(posixpath.dirname(path), "images.txt")
        if index_path not in paths:
            continue
        split_list = AnnotationFile(path, has_captions=False, columns={"split": ["column_2"]})
        names = {key: name for _, key, name in _read_pairs(AnnotationFile(index_path), options)}
        flags = _SPLITS_BY_FLAG.get(get_stem(path), {})
        rows = [(line, key, flags.get(value, value)) for line, key, value in _read_pairs(split_list, options)]
        if all(is_image_cell(names.get(key, "")) and parse_split_name(split) for _, key, split in rows):
            for line, key, split in rows:
                split_list.add_entry(line, names[key], [], split)
            split_lists.append(split_list)
    return split_lists


def _read_pairs(file: AnnotationFile, options: ReaderOptions) -> list[tuple[int, str, str]]:
    """Return the number, first word and remaining text of each non-blank line."""
    rows = (line.split(maxsplit=1) for line in read_text(file, options.encoding).split("\n"))
    return [(number, row[0], "".join(row[1:]).strip()) for number, row in enumerate(rows, 1) if row]
