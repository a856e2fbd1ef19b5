"""The `decode` section of params.yaml."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator

from guidecap.base import paths
from guidecap.base.errors import format_choices
from guidecap.base.files import read_json, write_json
from guidecap.base.schema import Params
from guidecap.pretrained.hub import SIGLIP_MODELS, split_revision

LengthNorm = Literal["none", "polynomial", "min-hinge", "max-hinge", "gaussian"]
SELECTED_PARAMS = paths.GENERATED_CAPTIONS / "decode.json"
# The value of each parameter that may be null, unless the `decode` stage selects another on val.
NULL_DEFAULTS: dict[str, Any] = {"length_norm": "gaussian", "rerank": 2.0, "proposals": 3}


class DecodeParams(Params):
    beam: int = Field(ge=1, le=1000)
    length_norm: LengthNorm | None
    power: float = Field(ge=0, le=10)
    rerank: Annotated[float, Field(ge=0, le=100)] | None
    max_length: Annotated[int, Field(ge=1, le=5000)] | None
    constrain: bool = False
    rerank_model: str | None = None
    proposals: Annotated[int, Field(ge=0, le=100)] | None = 0
    temperature: Annotated[float, Field(ge=0, le=10)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    prefix: Annotated[str, Field(max_length=1000)] | None = None
    seed: int = Field(default=0, ge=0, lt=2**32)

    @field_validator("rerank_model")
    @classmethod
    def _validate_rerank_model(cls, reference: str | None) -> str | None:
        if reference is None or reference == "auto":
            return reference
        if split_revision(reference)[0] not in SIGLIP_MODELS:
            choices = format_choices(["null", "auto", *SIGLIP_MODELS])
            raise ValueError(f'"{reference}" is unknown. Choose {choices}')
        return reference

    def fill_nulls(self) -> Self:
        """Return these parameters with `NULL_DEFAULTS` in place of null values."""
        defaults = {name: value for name, value in NULL_DEFAULTS.items() if getattr(self, name) is None}
        return self.model_copy(update=defaults)

    def save_selected(self) -> None:
        write_json(SELECTED_PARAMS, self.model_dump())

    @classmethod
    def load_selected(cls) -> Self:
        """Return the parameters with which the `decode` stage captioned the test split."""
        return cls(**read_json(SELECTED_PARAMS))

    @property
    def is_sampling(self) -> bool:
        """Whether sampling replaces beam search."""
        return self.temperature is not None or self.top_p is not None
