"""The schema of a file in studies/: named rows of parameter overrides, with optional published scores."""

import copy
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_validator

from guidecap.base.errors import UserError, format_choices
from guidecap.base.files import read_yaml
from guidecap.base.nested_keys import flatten_mapping, set_nested_value
from guidecap.base.paths import BUNDLE
from guidecap.base.schema import Params, parse_params

BUNDLED_STUDIES_DIRECTORY = BUNDLE / "studies"
Column = Literal[
    "bleu1", "bleu2", "bleu3", "bleu4", "meteor", "rouge_l", "cider", "keyword_f1", "length_mean", "length_sd"
]
# Keys may be nested or dotted in the file, and are dotted after validation.
Overrides = Annotated[dict[str, Any], AfterValidator(lambda overrides: flatten_mapping(overrides))]


class StudyRow(Params):
    params: Overrides = Field(default_factory=dict)
    published: dict[Column, float] = Field(default_factory=dict)


class PublishedSplits(Params):
    """The dataset splits on which the published scores were measured."""

    name: str
    images: list[int] = Field(min_length=3, max_length=3)  # the image counts of train, val and test
    test_ids: str | None = None  # from `results.hash_image_ids`; if None, only the counts are compared


class Study(Params):
    extends: str | None = None  # the base study: `params` are merged into its own, other keys replace its own
    title: str
    columns: list[Column] = Field(default=["bleu4", "meteor", "cider"], min_length=1)
    published_on: PublishedSplits | None = None
    params: Overrides = Field(default_factory=dict)  # applied to every row
    rows: dict[str, StudyRow] = Field(min_length=1)

    @property
    def has_published_scores(self) -> bool:
        return any(row.published for row in self.rows.values())

    @property
    def default_split(self) -> str:
        """`test` only if the table can show published scores, so that parameters are selected on `val`."""
        return "test" if self.published_on and self.has_published_scores else "val"

    @field_validator("rows", mode="before")
    @classmethod
    def _normalize_rows(cls, rows: Any) -> Any:
        """Convert numeric row labels to strings, and null rows to empty mappings."""
        if not isinstance(rows, dict):
            return rows
        return {str(label): row or {} for label, row in rows.items()}


def find_study_file(name: str, studies_directory: Path, error_location: Path | None = None) -> Path:
    """Resolve `name`, which is a file path or the name of a study in `studies_directory` or a bundled one."""
    candidate_paths = (
        studies_directory / f"{name}.yaml",
        Path(name),
        studies_directory / name,
        BUNDLED_STUDIES_DIRECTORY / f"{name}.yaml",
        BUNDLED_STUDIES_DIRECTORY / name,
    )
    for path in candidate_paths:
        if path.is_file():
            return path
    directories = (studies_directory, BUNDLED_STUDIES_DIRECTORY)
    study_names = sorted({path.stem for directory in directories for path in directory.glob("*.yaml")})
    raise UserError(
        f'"{name}" is not a study',
        location=error_location,
        hint=f"Choose {format_choices(study_names)}.",
    )


def load_study(path: Path, studies_directory: Path) -> Study:
    return parse_params(Study, _read_merged_document(path, studies_directory, ()), location=path)


def _read_merged_document(path: Path, studies_directory: Path, derived_paths: tuple[Path, ...]) -> Any:
    """Read the study at `path` and merge it into its base. `derived_paths` are the studies that extend it."""
    if path in derived_paths:
        raise UserError("the study extends itself", location=path, hint="Remove the cycle from `extends`.")
    document = read_yaml(path)
    if not isinstance(document, dict) or "extends" not in document:
        return document
    base_path = find_study_file(str(document.pop("extends")), studies_directory, path)
    base_document = _read_merged_document(base_path, studies_directory, (*derived_paths, path))
    try:
        base_overrides = flatten_mapping(base_document.get("params", {}))
        overrides = flatten_mapping(document.get("params", {}))
        return base_document | document | {"params": base_overrides | overrides}
    except TypeError, AttributeError:
        raise UserError(
            f"the study cannot be merged with its base {base_path}",
            location=path,
            hint="Both files, and their `params`, must be YAML mappings.",
        ) from None


def apply_overrides(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return a deep copy of the nested `values` with dotted `overrides`, such as `{"train.lr": 0.1}`, set."""
    updated_values = copy.deepcopy(values)
    for dotted_key, value in overrides.items():
        set_nested_value(updated_values, dotted_key, value)
    return updated_values
