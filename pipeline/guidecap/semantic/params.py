"""The `cca` and `retrieve` sections of params.yaml."""

from pydantic import Field, PositiveFloat, PositiveInt

from guidecap.base.schema import Params


class CcaParams(Params):
    dim: PositiveInt
    power: float = Field(ge=0, le=32)
    ridge: PositiveFloat
    leave_out: bool


class RetrieveParams(Params):
    top: int = Field(ge=1, le=1000)
    exclude_own: bool
