"""The errors of the readers, which collect them so that one run reports all of them."""

from collections.abc import Sequence
from string.templatelib import Template

from guidecap.base.errors import Text, UserError, UserErrorGroup
from guidecap.datasets.parameter_names import DATASET_ENCODING

CREATE_TABLE_HINT = 'Create a CSV with the header image,caption,split and rows like gull.jpg,"A gull.",train'
SAVE_AS_UTF8_HINT = "Save it as UTF-8."


class NotCaptionsError(UserError):
    """A file seems to contain other data. This is fatal only if no other file has captions."""


class NoCaptionsError(UserErrorGroup):
    """The dataset has images, but no captions that a person wrote."""


class EncodingError(UserError):
    """A file cannot be decoded with `dataset.encoding`."""

    def __init__(self, encoding: str, location: str) -> None:
        super().__init__(
            f"the file is not {encoding} text",
            location=location,
            hint=t"Save it as UTF-8, or set {DATASET_ENCODING} (Excel writes cp1252 or utf-16).",
        )


def raise_if_errors(errors: Sequence[UserError], hint: Text | None = None) -> None:
    """Raise all `errors` as one `UserErrorGroup`, unless there are none."""
    if errors:
        raise UserErrorGroup(errors, hint=hint)


def copy_without_traceback(error: UserError) -> UserError:
    """Return a copy of `error` that can be stored: a traceback references all the records of a file."""
    return UserError(error.cause_text, location=error.location, hint=error.hint_text)


def append_hint(error: UserError, hint: str) -> UserError:
    """Return a copy of `error` with `hint` after its existing hint."""
    existing_hint = error.hint_text if isinstance(error.hint_text, Template) else Template(error.hint_text)
    separator = " " if error.hint else ""
    return UserError(error.cause_text, location=error.location, hint=existing_hint + t"{separator}{hint}")
