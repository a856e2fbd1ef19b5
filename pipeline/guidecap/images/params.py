"""The `features` section of params.yaml."""

from typing import Self

from pydantic import Field, model_validator

from guidecap.base.schema import Params, Precision
from guidecap.pretrained.hub import TINY_RANDOM, split_revision

VGG16 = "vgg16.tv_in1k"


class FeaturesParams(Params):
    backbone: str = Field(min_length=1)
    pyramid: bool
    flip: bool = False
    precision: Precision

    @model_validator(mode="after")
    def _validate_pyramid(self) -> Self:
        name, _ = split_revision(self.backbone)
        if self.pyramid and name not in (VGG16, TINY_RANDOM):
            raise ValueError(
                f"pyramid=true requires backbone={VGG16}. Set features.pyramid=false for {self.backbone}"
            )
        return self
