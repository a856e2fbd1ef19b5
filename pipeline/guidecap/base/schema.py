"""The base class of every section of params.yaml, and the conversion of validation errors to `UserError`."""

import difflib
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from guidecap.base.errors import Parameter, Text, UserError, UserErrorGroup, format_choices


class Params(BaseModel):
    """Default values are written only in params.yaml.

    A field has a default only if it was added after a release. That default selects the behavior of the
    release, so that older params.yaml files and captioners stay valid.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)


Precision = Literal["auto", "float32", "bfloat16"]


def parse_params[P: Params](
    schema: type[P], values: Any, *, location: object = None, section: str | None = None
) -> P:
    """Validate `values`, or raise a `UserErrorGroup` with one error per invalid value.

    `location` is the source of `values`. `section` is their dotted key, which prefixes each parameter name.
    """
    try:
        return schema.model_validate(values)
    except ValidationError as validation_error:
        descriptions = (_describe_error(details, schema, section) for details in validation_error.errors())
        errors = [UserError(cause, location=location, hint=hint) for cause, hint in descriptions]
        raise UserErrorGroup(errors) from None


def _describe_error(
    details: ErrorDetails, schema: type[BaseModel], section: str | None
) -> tuple[Text, str | None]:
    """Return the cause and the hint for one of pydantic's errors."""
    keys = details["loc"]
    value = details["input"]
    qualified_keys = (section, *keys) if section else keys
    parameter = Parameter(".".join(map(str, qualified_keys)).removesuffix(".[key]"))
    match details["type"]:
        case "missing":
            return t"{parameter} is missing", None
        case "extra_forbidden":
            valid_names = _list_field_names(schema, keys[:-1])
            similar_names = difflib.get_close_matches(str(keys[-1]), valid_names, n=1)
            suggestion = f" (did you mean {similar_names[0]}?)" if similar_names else ""
            return t"{parameter} is not a parameter{suggestion}", f"Choose {format_choices(valid_names)}."
        case "literal_error":
            choices = details["ctx"]["expected"].replace("'", "")
            return t'{parameter} "{value}" is unknown', f"Choose {choices}."
        case "value_error":
            message = str(details["ctx"]["error"]).rstrip(".")
            return (t"{parameter}: {message}" if parameter else message), None
        case "model_type" | "dict_type":
            return t"{parameter or 'the file'} should hold named parameters, not {value!r}", None
    requirement = details["msg"].partition(" ")[2]  # "Input should be ..."
    return t"{parameter} is {value!r}, but it {requirement}", None


def _list_field_names(schema: Any, keys: tuple[int | str, ...]) -> list[str]:
    """Return the field names of the nested schema that `keys` selects."""
    if not hasattr(schema, "model_fields"):  # dict[str, Schema], Schema | None or Annotated[Schema, ...]
        type_arguments = get_args(schema)
        if type_arguments[0] is str:
            return _list_field_names(type_arguments[1], keys[1:])
        return _list_field_names(type_arguments[0], keys)
    if not keys:
        return list(schema.model_fields)
    return _list_field_names(schema.model_fields[keys[0]].annotation, keys[1:])
