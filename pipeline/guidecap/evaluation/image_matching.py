"""Match the images of runs by content, because a file may be renamed or its name reused for another image."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from pyarrow import ArrowException, BufferReader, parquet

from guidecap.base import paths
from guidecap.base.errors import UserError
from guidecap.datasets.dataset import Example
from guidecap.datasets.grouping import label_groups
from guidecap.images.duplicates import group_copies
from guidecap.images.near_duplicates import has_near_duplicate
from guidecap.reporting.thumbnails import ImageFile, read_image_files
from guidecap.runs.crossval import CrossValidation
from guidecap.runs.run import WORKSPACE, Run

# The splits that a model depends on, each with the phrase that follows a run's name in a note.
SPLIT_USAGE_PHRASES = {"train": "trained on", "val": "validated on"}


class ImageRecord(NamedTuple):
    id: str
    split: str
    sha256: str
    signature: bytes  # the perceptual signature; empty if it was not recorded
    group: str | None = None  # the value in `dataset.group_column`


def read_image_records(run: Run) -> list[ImageRecord]:
    """Return the images of `run`. Runs with identical dataset tables share one cached list."""
    try:
        images = _parse_tables(run.read_file(paths.IMAGES), run.read_file(paths.CAPTIONS))
    except ArrowException, KeyError:
        raise UserError(
            "the dataset tables are corrupt", location=run.name, hint="Run `dvc repro` in that run."
        ) from None
    if run.is_commit and not images[0].signature:
        # The commit predates signatures, but the workspace may have them for the same files.
        with suppress(UserError):
            workspace_images = read_image_records(Run(WORKSPACE, run.project_directory))
            signatures = {image.sha256: image.signature for image in workspace_images}
            return [image._replace(signature=signatures.get(image.sha256, b"")) for image in images]
    return images


@lru_cache(4)
def _parse_tables(images_parquet: bytes, captions_parquet: bytes) -> list[ImageRecord]:
    caption_table = parquet.ParquetFile(BufferReader(captions_parquet)).read(["id", "split", "group"])
    image_ids = caption_table["id"].to_pylist()
    splits = dict(zip(image_ids, caption_table["split"].to_pylist(), strict=True))
    groups = {}
    if "group" in caption_table.column_names:
        groups = dict(zip(image_ids, caption_table["group"].to_pylist(), strict=True))
    return [
        ImageRecord(
            id=str(row["id"]),
            split=splits[row["id"]],
            sha256=row["sha256"],
            signature=row.get("signature", b""),
            group=groups.get(row["id"]),
        )
        for row in parquet.ParquetFile(BufferReader(images_parquet)).read().to_pylist()
    ]


def get_excluded_splits(split: str) -> tuple[str, ...]:
    """Return the splits whose images are excluded from a comparison on `split`, by increasing precedence."""
    return ("val", "train") if split == "test" else ("train",)


def select_split(images: Iterable[ImageRecord], split: str) -> list[ImageRecord]:
    return [image for image in images if image.split == split]


def match_split(
    images: Iterable[ImageRecord], split: str, queries: Sequence[ImageRecord | Example]
) -> list[bool]:
    """Return, for each query, whether `split` of `images` has its file, a near duplicate or its group."""
    split_images = select_split(images, split)
    queries_with_signature = [query for query in queries if query.signature]
    near_duplicate_mask = has_near_duplicate(
        [query.signature for query in queries_with_signature],
        [image.signature for image in split_images if image.signature],
    )
    near_duplicates = itertools.compress(queries_with_signature, near_duplicate_mask)
    hashes = {image.sha256 for image in (*split_images, *near_duplicates)}
    groups = {image.group for image in split_images if image.group}
    return [query.sha256 in hashes or query.group in groups for query in queries]


def match_images(
    queries: Sequence[ImageRecord], candidates: Sequence[ImageRecord]
) -> dict[ImageRecord, ImageRecord]:
    """Map `queries` one-to-one to `candidates`: first by id and hash, then by hash, then by signature."""
    matches: dict[ImageRecord, ImageRecord] = {}
    for compute_keys in _list_ids_and_hashes, _list_hashes, _label_duplicate_groups:
        matched_candidates = set(matches.values())
        unmatched_queries = [query for query in queries if query not in matches]
        unmatched_candidates = [image for image in candidates if image not in matched_candidates]
        if not (unmatched_queries and unmatched_candidates):
            break
        keys = compute_keys(unmatched_queries + unmatched_candidates)
        query_count = len(unmatched_queries)
        candidates_by_key = defaultdict(list)
        for candidate, key in zip(unmatched_candidates, keys[query_count:], strict=True):
            candidates_by_key[key].append(candidate)
        for query, key in zip(unmatched_queries, keys[:query_count], strict=True):
            if candidates_by_key[key]:
                matches[query] = candidates_by_key[key].pop()
    return matches


def _list_ids_and_hashes(images: list[ImageRecord]) -> Sequence[Hashable]:
    return [(image.id, image.sha256) for image in images]


def _list_hashes(images: list[ImageRecord]) -> Sequence[Hashable]:
    return [image.sha256 for image in images]


def _label_duplicate_groups(images: list[ImageRecord]) -> Sequence[Hashable]:
    labels = iter(group_copies([image.signature for image in images if image.signature]))
    return [next(labels) if image.signature else image.sha256 for image in images]


def label_image_groups(images: Sequence[ImageRecord]) -> list[int]:
    """Return labels that are equal for near duplicates and for equal values of `group`."""
    if all(image.signature for image in images):
        examples = [Example(image.id, "", "", "", [], image.signature, group=image.group) for image in images]
        return label_groups(examples)
    first_indices: dict[str, int] = {}  # guidecap 0.1 recorded no signatures
    return [
        first_indices.setdefault(image.group or image.sha256, index) for index, image in enumerate(images)
    ]


def iter_image_files(runs: Sequence[Run | CrossValidation]) -> Iterator[ImageFile]:
    """Yield the image files that `runs` recorded, then the workspace's, in case the dataset has moved."""
    for run in *runs, Run(WORKSPACE):
        if isinstance(run, CrossValidation):
            for image in run.record.images:
                yield ImageFile(run.project_directory / image.path, image.sha256)
            continue
        with suppress(UserError):
            yield from read_image_files(run.read_file(paths.IMAGES), run.project_directory).values()


def format_exclusion_notes(reasons: Iterable[str], included_count: int) -> list[str]:
    """Return one sentence that counts `reasons`, which has an item per excluded image, or no sentence."""
    reason_counts = Counter(reasons)
    if not reason_counts:
        return []
    excluded_count = reason_counts.total()
    breakdown = ", ".join(f"{count:,} {reason}" for reason, count in reason_counts.most_common())
    return [f"Left out {excluded_count:,} of {included_count + excluded_count:,} images: {breakdown}."]
