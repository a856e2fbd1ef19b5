"""Find placeholders: one image, such as "photo unavailable", stored under many unrelated captions."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from statistics import median_low

from guidecap.base.errors import UserError
from guidecap.datasets.readers.annotations import ImageEntry
from guidecap.text.tokens import tokenize_terms

MIN_COPY_COUNT = 3  # of identical files
MIN_CAPTION_COUNT = 8  # of a single file
MIN_CAPTION_RATIO = 3  # to the median image of its split
MAX_OUTLIER_SHARE = 0.1  # more images with many captions are a property of the dataset
MAX_TERM_FREQUENCY = 1 / 3  # a term that more images have does not relate two captions


def find_placeholders(
    images: list[ImageEntry], hashes: Mapping[str, str], splits: Mapping[str, str]
) -> dict[str, UserError]:
    """Map the path of each placeholder to an error. `hashes` and `splits` are keyed by image path."""
    copies = defaultdict(list)
    captions: dict[str, set[str]] = defaultdict(set)
    for image in images:
        digest = hashes[image.image_path]
        copies[digest].append(image)
        captions[digest].update(image.captions)
    split_by_digest = {digest: splits[entries[0].image_path] for digest, entries in copies.items()}
    counts_by_split = defaultdict(list)
    for digest, split in split_by_digest.items():
        counts_by_split[split].append(len(captions[digest]))
    split_medians = {split: median_low(counts) for split, counts in counts_by_split.items()}
    overall_median = median_low(map(len, captions.values())) if captions else 0

    def is_outlier(digest: str) -> bool:
        if len(copies[digest]) >= MIN_COPY_COUNT:
            return len(captions[digest]) >= MIN_CAPTION_RATIO * overall_median
        split_median = split_medians[split_by_digest[digest]]
        return len(captions[digest]) >= max(MIN_CAPTION_COUNT, MIN_CAPTION_RATIO * split_median)

    outliers = list(filter(is_outlier, copies))
    if not 0 < len(outliers) <= max(2, MAX_OUTLIER_SHARE * len(copies)):
        return {}
    image_counts = Counter(
        term for texts in captions.values() for term in set(tokenize_terms(" ".join(texts)))
    )
    errors = {}
    for digest in outliers:
        caption_counts = Counter(term for text in captions[digest] for term in set(tokenize_terms(text)))
        has_related_captions = any(
            count >= max(MIN_COPY_COUNT, len(captions[digest]) / 2)
            and image_counts[term] - 1 <= MAX_TERM_FREQUENCY * len(copies)
            for term, count in caption_counts.items()
        )
        if has_related_captions:
            continue
        for image in copies[digest]:
            errors[image.image_path] = UserError(
                f"{image.image_path} seems to be a placeholder: the same image has "
                f"{len(captions[digest]):,} unrelated captions",
                location=image.location,
                hint="Replace or remove it.",
            )
    return errors
