"""The stored result of `guidecap crossval`: each image with its held-out captions."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from guidecap.base import paths
from guidecap.base.errors import UserError
from guidecap.scoring.baseline_captions import BaselineCaptions

RECORD_FILE_NAME = "crossval.json"
HELD_OUT = "held-out"  # in place of a split's name
FOLD_LABEL_FORMAT = "fold{fold}of{fold_count}"
is_fold_experiment = re.compile(r".*-fold\d+of\d+-s\d+-[0-9a-f]{6}(-again)?").fullmatch


class HeldOutImage(BaseModel):
    id: int | str
    path: str  # absolute, or relative to the project directory
    sha256: str
    signature: str = Field(pattern="^([0-9a-f]{2})*$")
    group: str | None  # the value in `dataset.group_column`
    group_label: int
    fold: int
    is_leaked: bool  # it is in a chain of near duplicates that reaches its fold's train or val split
    references: list[str] = Field(min_length=1)
    captions: list[str]  # one per seed
    confidence: float  # of the first caption, calibrated on its fold's val split
    baseline_captions: dict[str, str]  # by baseline, from its fold's train split


class CrossValidationRecord(BaseModel):
    """The content of `RECORD_FILE_NAME`."""

    dataset_name: str
    params: dict[str, Any]  # by dotted key, without `dataset.fold`
    hardware: dict[str, Any]
    experiments: list[list[str]] = Field(min_length=1)  # the names, by seed and fold
    images: list[HeldOutImage] = Field(min_length=1)

    @property
    def seed_count(self) -> int:
        return len(self.experiments)

    @property
    def fold_count(self) -> int:
        return len(self.experiments[0])

    @property
    def baseline_captions(self) -> BaselineCaptions:
        return {
            name: {str(image.id): image.baseline_captions[name] for image in self.images}
            for name in self.images[0].baseline_captions
        }

    @model_validator(mode="after")
    def _validate_caption_counts(self) -> Self:
        if any(len(image.captions) != self.seed_count for image in self.images):
            raise ValueError("each image must have one caption per seed")
        return self


@dataclass(frozen=True)
class CrossValidation:
    """A result, which depends on no other output and is therefore never stale."""

    name: str
    record: CrossValidationRecord
    project_directory: Path


def find_cross_validation(name: str, project_directory: Path) -> CrossValidation | None:
    """Load the project's result that is called `name`, or whose directory is `name`."""
    results_directory = project_directory / paths.CROSSVAL
    for directory in results_directory / name, Path(name):
        if record := read_record(directory):
            is_in_project = directory.resolve().parent == results_directory.resolve()
            return CrossValidation(
                directory.resolve().name if is_in_project else name, record, project_directory
            )
    return None


def read_record(result_directory: Path) -> CrossValidationRecord | None:
    record_file = result_directory / RECORD_FILE_NAME
    if not record_file.is_file():
        return None
    try:
        return CrossValidationRecord.model_validate_json(record_file.read_bytes())
    except ValidationError:
        raise UserError(
            "the file is corrupt", location=record_file, hint="Delete it, and run `guidecap crossval` again."
        ) from None
