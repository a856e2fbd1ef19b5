"""The conversion of validation errors to `UserError`."""

import pytest
from pydantic import PositiveInt

from guidecap.base.errors import UserErrorGroup
from guidecap.base.schema import Params, Precision, parse_params


class ExampleParams(Params):
    batch: PositiveInt
    epochs: int
    precision: Precision


def test_each_invalid_value_has_an_error_with_location_and_parameter():
    values = {"batch": 0, "epoch": 1, "precision": "half"}
    with pytest.raises(UserErrorGroup) as error_info:
        parse_params(ExampleParams, values, location="params.yaml", section="train")
    group = error_info.value
    parameters = [error.parameter for error in group.errors]
    assert parameters == ["train.batch", "train.epochs", "train.precision", "train.epoch"]
    assert group.format_message({"train.batch": "--batch"}).splitlines() == [
        "params.yaml: --batch is 0, but it should be greater than 0.",
        "params.yaml: train.epochs is missing.",
        'params.yaml: train.precision "half" is unknown. Choose auto, float32 or bfloat16.',
        "params.yaml: train.epoch is not a parameter (did you mean epochs?). "
        "Choose batch, epochs or precision.",
    ]


@pytest.mark.parametrize(("section", "subject"), [(None, "the file"), ("train", "train")])
def test_non_mapping_is_rejected(section, subject):
    with pytest.raises(UserErrorGroup, match=f"^{subject} should hold named parameters, not 3"):
        parse_params(ExampleParams, 3, section=section)
