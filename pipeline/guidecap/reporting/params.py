"""The `report` section of params.yaml."""

from typing import Literal

from guidecap.base.schema import Params


class ReportParams(Params):
    split: Literal["val", "test"]
