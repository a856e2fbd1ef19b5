"""The `dataset` section of params.yaml."""

import os
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from guidecap.base.schema import Params


class DatasetParams(Params):
    path: str = Field(min_length=1)
    captions: str = Field(min_length=1)
    caption_column: str | None
    image_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    context_columns: list[Annotated[str, Field(pattern=r"\w")]] | None = None
    sidecars_only: bool
    encoding: str
    skip_bad_images: bool
    restval: bool
    val_share: float = Field(gt=0, lt=1)
    test_share: float = Field(gt=0, lt=1)
    seed: int
    max_train: PositiveInt | None = None
    max_val: PositiveInt | None = None
    max_test: PositiveInt | None = None
    max_captions: PositiveInt | None = None
    folds: int | None = Field(default=None, ge=2)
    fold: PositiveInt | None = None
    folds_exclude_test: bool = False

    @field_validator("captions")
    @classmethod
    def _validate_captions(cls, captions: str, info: ValidationInfo) -> str:
        """Require a relative path: DVC has no optional dependencies, so dvc.yaml tracks `path/captions`."""
        if Path(captions).is_absolute():
            relative_path = os.path.relpath(captions, info.data.get("path", "."))
            raise ValueError(f'"{captions}" must be relative to dataset.path; write it as {relative_path}')
        return captions

    @field_validator("context_columns")
    @classmethod
    def _validate_context_columns(cls, columns: list[str] | None) -> list[str] | None:
        if columns and len(set(columns)) < len(columns):
            raise ValueError(f"{columns} names a column twice")
        return columns or None

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError(
                f'"{encoding}" is not a text encoding. Examples: utf-8, cp1252, utf-16, shift_jis'
            ) from None
        return encoding

    @model_validator(mode="after")
    def _validate_shares(self) -> Self:
        if self.val_share + self.test_share >= 1:
            raise ValueError(
                f"val_share={self.val_share} and test_share={self.test_share} must sum to less than 1"
            )
        return self

    @model_validator(mode="after")
    def _validate_fold(self) -> Self:
        if (self.fold is None) != (self.folds is None):
            raise ValueError("fold and folds must both be set, or both be null")
        if self.fold and self.folds and self.fold > self.folds:
            raise ValueError(f"fold={self.fold} must not exceed folds={self.folds}")
        return self
