"""The fields of `UserError`, and how interfaces format them."""

import errno

import pytest

from guidecap.base.errors import (
    MAX_LISTED_ERRORS,
    Parameter,
    UserError,
    UserErrorGroup,
    escape_control_characters,
    exit_on_error,
    format_choices,
    format_text,
)

OPTION_NAMES = {"dataset.encoding": "--encoding"}


def create_encoding_error(location="captions.csv"):
    hint = t"Set {Parameter('dataset.encoding')}=cp1252."
    return UserError("the file is not utf-8 text", location=location, hint=hint)


def get_exit_code(error, parameter_names=None):
    with pytest.raises(SystemExit) as exit_info, exit_on_error(parameter_names):
        raise error
    return exit_info.value.code


def test_error_exposes_its_fields(tmp_path):
    error = create_encoding_error(tmp_path)
    assert error.location == str(tmp_path)
    assert error.cause == "the file is not utf-8 text"
    assert error.hint == "Set dataset.encoding=cp1252."
    assert error.parameter == "dataset.encoding"


@pytest.mark.parametrize(
    ("error", "expected_message"),
    [
        (UserError("No images"), "No images."),
        (UserError("No images."), "No images."),
        (UserError("no images", location="photos"), "photos: no images."),
        (UserError("no images", location="photos", hint="Add some."), "photos: no images. Add some."),
    ],
)
def test_message_joins_location_cause_and_hint(error, expected_message):
    assert str(error) == expected_message
    assert error.parameter is None


def test_parameter_in_cause_precedes_parameter_in_hint():
    error = UserError(t"{Parameter('train.lr')} is too large", hint=t"Raise {Parameter('train.batch')}.")
    assert error.parameter == "train.lr"


def test_parameter_names_replace_only_marked_parameters():
    file_name = "dataset.encoding"
    template = t"{file_name}: {Parameter('dataset.encoding')}, {Parameter('dataset.path')}"
    assert format_text(template, OPTION_NAMES) == "dataset.encoding: --encoding, dataset.path"


def test_template_applies_conversions_and_format_specs():
    name = "{0}"
    assert format_text(t"{name!r} has {12345:,} rows") == "'{0}' has 12,345 rows"


def test_group_lists_each_error_and_then_its_hint():
    errors = [create_encoding_error("a.csv"), UserError("the file is empty", location="b.csv")]
    group = UserErrorGroup(errors, hint=t"Check {Parameter('dataset.encoding')}.")
    assert group.errors == errors
    assert group.format_message(OPTION_NAMES).splitlines() == [
        "a.csv: the file is not utf-8 text. Set --encoding=cp1252.",
        "b.csv: the file is empty.",
        "Check --encoding.",
    ]


def test_group_counts_errors_beyond_the_limit():
    errors = [UserError(f"error {index}") for index in range(MAX_LISTED_ERRORS + 1200)]
    lines = str(UserErrorGroup(errors)).splitlines()
    assert lines[MAX_LISTED_ERRORS - 1 :] == [f"error {MAX_LISTED_ERRORS - 1}.", "... and 1,200 more."]


@pytest.mark.parametrize(("choices", "expected"), [("a", "a"), ("ab", "a or b"), ([1, 2, 3], "1, 2 or 3")])
def test_choices_are_joined_with_or(choices, expected):
    assert format_choices(choices) == expected


def test_only_control_characters_are_escaped():
    assert escape_control_characters("é\x1b[2J\n\u202e犬") == r"é\x1b[2J\n\u202e犬"


def test_exit_message_uses_option_names_and_escapes_control_characters():
    exit_code = get_exit_code(create_encoding_error("a\x1b.csv"), OPTION_NAMES)
    assert exit_code == r"a\x1b.csv: the file is not utf-8 text. Set --encoding=cp1252."


@pytest.mark.parametrize(
    ("error", "expected_exit_code"),
    [
        (OSError(errno.ENOSPC, "No space left", "out.json"), "out.json: No space left."),
        (KeyboardInterrupt(), 130),
    ],
)
def test_os_error_and_interrupt_exit_without_traceback(error, expected_exit_code):
    assert get_exit_code(error) == expected_exit_code


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("CUDA out of memory")])
def test_out_of_memory_exits_without_traceback(error):
    assert get_exit_code(error).startswith("Out of memory.")


def test_other_runtime_error_propagates():
    with pytest.raises(RuntimeError, match="shape"), exit_on_error():
        raise RuntimeError("shape mismatch")
