"""The `train` and `reinforce` sections of params.yaml."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from guidecap.base.schema import Params, Precision


class TrainParams(Params):
    seed: int = Field(ge=0, lt=2**32)
    members: Annotated[int, Field(ge=1, le=64)] | None
    epochs: NonNegativeInt | None
    patience: PositiveInt | None
    batch: PositiveInt | None
    optimizer: Literal["adamw", "rmsprop"]
    lr: PositiveFloat | None
    schedule: Literal["one-cycle", "constant", "averaged"] | None
    weight_decay: NonNegativeFloat
    clip: PositiveFloat
    dropout: Annotated[float, Field(ge=0, le=0.95)] | None
    shared_masks: bool | None = False
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] | None
    init_range: PositiveFloat | None
    standardise: bool
    guide_scale: PositiveFloat | None
    precision: Precision


class ReinforceParams(Params):
    epochs: NonNegativeInt | None
    lr: PositiveFloat
    samples: int = Field(ge=2, le=100)
    images: PositiveInt
    temperature: float = Field(default=1.0, ge=0.05, le=10)
