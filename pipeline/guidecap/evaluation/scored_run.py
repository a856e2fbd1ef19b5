"""The held-out captions and scores of a run or of a cross-validation, in one form."""

import itertools
import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

from guidecap.base.errors import UserError
from guidecap.evaluation.image_matching import ImageRecord, read_image_records
from guidecap.runs.crossval import CrossValidation, HeldOutImage
from guidecap.runs.run import Run
from guidecap.scoring import record
from guidecap.scoring.baseline_captions import BaselineCaptions
from guidecap.scoring.keywords import KeywordSpec
from guidecap.scoring.statistics import ScoredImage, score_images


@dataclass(frozen=True, eq=False)
class ScoredRun:
    """Per-image mappings are keyed by the image id as a string."""

    name: str
    params: Mapping[str, Any]
    hardware: Mapping[str, Any]
    images: list[ImageRecord]  # those in train and val are excluded from comparisons
    held_out_images: list[ImageRecord]
    scored_images_by_seed: list[dict[str, ScoredImage]]
    score_signatures: Collection[str]  # one for each set of images that was scored together
    baseline_captions: BaselineCaptions
    folds: Mapping[str, int] = field(default_factory=dict)  # only for a cross-validation

    @property
    def keyword_spec(self) -> KeywordSpec:
        return KeywordSpec.from_params(self.params)

    @property
    def scored_images(self) -> dict[str, ScoredImage]:
        return self.scored_images_by_seed[0]

    @classmethod
    def read_run(cls, run: Run | CrossValidation, split: str) -> Self:
        """Read the outputs of `score`. A cross-validation has no splits, so all its images are in `split`."""
        if isinstance(run, CrossValidation):
            return cls._read_cross_validation(run, split)
        params = run.flat_params
        try:
            score_signatures = json.loads(run.read_file(record.INTERVALS_PATH))["signature"].values()
            scored_images_by_split = {
                name: record.load_images(run.read_file(record.get_images_path(name)))
                for name in ("val", "test")
            }
            baseline_captions = _read_baseline_captions(run)
        except ValueError, KeyError, TypeError:
            raise UserError(
                f"{record.INTERVALS_PATH.parent} is corrupt",
                location=run.name,
                hint="Run `dvc repro score` in that run.",
            ) from None
        scored_images = {}
        split_by_id = {}
        for name, split_images in scored_images_by_split.items():
            for scored_image in split_images:
                scored_images[str(scored_image.image_id)] = scored_image
                split_by_id[str(scored_image.image_id)] = name
        images = read_image_records(run)
        # In a stale run, the dataset tables may be newer than the scores, so the scores define the splits.
        held_out_images = [
            image._replace(split=split_by_id[image.id]) for image in images if image.id in split_by_id
        ]
        return cls(
            run.name,
            params,
            run.hardware,
            images,
            held_out_images,
            [scored_images],
            score_signatures,
            baseline_captions,
        )

    @classmethod
    def _read_cross_validation(cls, run: CrossValidation, split: str) -> Self:
        images = run.record.images
        image_records = [
            ImageRecord(str(image.id), split, image.sha256, bytes.fromhex(image.signature), image.group)
            for image in images
        ]
        leaked_records = itertools.compress(image_records, [image.is_leaked for image in images])
        images_by_seed = score_seeds(images, KeywordSpec.from_params(run.record.params))
        return cls(
            run.name,
            run.record.params,
            run.record.hardware,
            images=[image._replace(split="train") for image in leaked_records],
            held_out_images=image_records,
            scored_images_by_seed=[
                {str(image.image_id): image for image in seed_images} for seed_images in images_by_seed
            ],
            score_signatures=[record.compute_signature(images_by_seed[0])],
            baseline_captions=run.record.baseline_captions,
            folds={str(image.id): image.fold for image in images},
        )

    def score_captions(
        self, matched_images: Sequence[ImageRecord], targets: Sequence[ScoredImage], keyword_spec: KeywordSpec
    ) -> list[list[ScoredImage]]:
        """Score each seed's captions of `matched_images` with the ids, references and groups of `targets`."""
        stored_by_seed = [
            [scored_images[image.id] for image in matched_images]
            for scored_images in self.scored_images_by_seed
        ]
        # The signature matches only for a complete split and this scorer version. Any other set of images
        # has different CIDEr weights.
        if (
            record.compute_signature(stored_by_seed[0]) in self.score_signatures
            and stored_by_seed[0][0].keyword_signature == keyword_spec.signature
            and all(map(has_same_references, stored_by_seed[0], targets, strict=True))
        ):
            return [
                [
                    replace(image, image_id=target.image_id, group_label=target.group_label)
                    for image, target in zip(stored_images, targets, strict=True)
                ]
                for stored_images in stored_by_seed
            ]
        references = {target.image_id: target.references for target in targets}
        group_labels = {target.image_id: target.group_label for target in targets}
        return [
            score_images(
                {image_id: image.caption for image_id, image in zip(references, stored_images, strict=True)},
                references,
                keyword_spec,
                group_labels,
            )
            for stored_images in stored_by_seed
        ]


def score_seeds(images: Sequence[HeldOutImage], keyword_spec: KeywordSpec) -> list[list[ScoredImage]]:
    """Score each seed's captions of all folds as one corpus."""
    references = {image.id: image.references for image in images}
    group_labels = {image.id: image.group_label for image in images}
    return [
        score_images(dict(zip(references, captions, strict=True)), references, keyword_spec, group_labels)
        for captions in zip(*(image.captions for image in images), strict=True)
    ]


def has_same_references(image: ScoredImage, other_image: ScoredImage) -> bool:
    return sorted(image.references) == sorted(other_image.references)


def _read_baseline_captions(run: Run) -> BaselineCaptions:
    """Return the baselines' captions of all splits. guidecap 0.1 and 0.2 stored none."""
    captions: dict[str, dict[str, str]] = {}
    with suppress(UserError):
        for split_record in json.loads(run.read_file(record.BASELINES_PATH)).values():
            for name, split_captions in split_record["captions"].items():
                captions.setdefault(name, {}).update(split_captions)
    return captions
