"""A loaded dataset, and the tables and metrics that the `dataset` stage writes from it."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from guidecap.datasets.context import format_context
from guidecap.datasets.corrections import Caption, Origin
from guidecap.datasets.names import SPLITS, ImageId

IMAGE_COLUMNS = ("id", "path", "sha256", "signature")  # fields of `Example` that images.parquet stores


class Example(NamedTuple):
    id: ImageId
    path: str
    sha256: str
    split: str
    captions: list[str]
    signature: bytes = b""  # identifies near duplicates
    pixel_count: int = 0
    group: str | None = None  # the value in `dataset.group_column`
    is_leaked: bool = False  # an earlier split (train, then val) has a near duplicate or a group member
    group_label: int | None = None  # equal for near duplicates, and for equal values of `group`
    context: dict[str, str] | None = None  # the values of `dataset.context_columns`
    corrected_captions: tuple[Caption, ...] = ()  # the origin of those `captions` that are corrections
    correction_rank: int = 0  # 0 if the dataset has captions for it; otherwise `AddedImage.rank`

    @property
    def references(self) -> list[str]:
        """`captions` without accepted drafts, which would favor the model that wrote them."""
        drafts = {caption.text for caption in self.corrected_captions if caption.origin == Origin.ACCEPTED}
        return [text for text in self.captions if text not in drafts]


@dataclass(frozen=True)
class Dataset:
    name: str
    split_source: str  # a description of how the splits were assigned
    examples: list[Example]  # sorted by id
    excluded_counts: dict[str, int]  # by reason
    shared_group_count: int = 0  # groups that have images in more than one split
    predefined_splits: frozenset[str] = frozenset()  # never sampled, even if no example is in them

    def build_image_columns(self) -> dict[str, list[object]]:
        """Return the image table. It omits captions and splits, so editing them does not rerun `features`."""
        return {column: [getattr(example, column) for example in self.examples] for column in IMAGE_COLUMNS}

    def build_caption_columns(self) -> dict[str, list[object]]:
        """Return the caption table. It omits paths, so moving the dataset does not rerun the text stages."""
        image_indices = [index for index, example in enumerate(self.examples) for _ in example.captions]
        columns: dict[str, list[object]] = {
            "image": list(image_indices),
            "id": [self.examples[index].id for index in image_indices],
            "split": [self.examples[index].split for index in image_indices],
            "text": [caption for example in self.examples for caption in example.captions],
            "group": [self.examples[index].group for index in image_indices],
            "is_leaked": [self.examples[index].is_leaked for index in image_indices],
            "group_label": [self.examples[index].group_label for index in image_indices],
        }
        if any(example.context for example in self.examples):
            contexts = [format_context(example.context or {}) or None for example in self.examples]
            columns["context"] = [contexts[index] for index in image_indices]
        return columns

    def build_metrics(self) -> dict[str, object]:
        """Return the content of metrics/dataset.json."""
        correction_counts = self._count_corrections()
        return {
            "name": self.name,
            "splits": self.split_source,
            "images": {split: self._count_images(split) for split in SPLITS},
            "captions": {split: self._count_captions(split) for split in SPLITS},
            "left_out": self.excluded_counts,
            "shared_between_splits": self.shared_group_count,
            **({"corrections": correction_counts} if correction_counts else {}),
        }

    def format_summary(self) -> str:
        image_counts = ", ".join(f"{self._count_images(split):,} {split}" for split in SPLITS)
        caption_count = sum(len(example.captions) for example in self.examples)
        exclusions = ", ".join(
            f"{count:,} {reason.replace('_', ' ')}" for reason, count in self.excluded_counts.items() if count
        )
        corrections = ", ".join(f"{count:,} {origin}" for origin, count in self._count_corrections().items())
        corrections_text = f" Corrections: {corrections}." if corrections else ""
        return (
            f"{self.name}: {image_counts} images with {caption_count:,} captions.{corrections_text} "
            f"Excluded: {exclusions or 'none'}."
        )

    def _count_corrections(self) -> dict[str, int]:
        """Count the captions in use that are corrections, by origin."""
        counts = Counter(
            caption.origin
            for example in self.examples
            for caption in example.corrected_captions
            if caption.text in example.captions
        )
        return {origin.value: counts[origin] for origin in Origin if counts[origin]}

    def _count_images(self, split: str) -> int:
        return sum(example.split == split for example in self.examples)

    def _count_captions(self, split: str) -> int:
        return sum(len(example.captions) for example in self.examples if example.split == split)
