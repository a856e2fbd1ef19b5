"""Values that are valid JSON or YAML, but exceed the limits of Python's parsers."""

import sys
from contextlib import suppress

import pytest

from guidecap.base.errors import UserError
from guidecap.base.files import parse_json, parse_yaml
from guidecap.datasets.references import read_references
from guidecap.scoring.results import read_results

DEEP_LIST = "[" * 20_000 + "]" * 20_000
LONG_INTEGER = "7" * 5000
parametrize_extreme_values = pytest.mark.parametrize(
    ("value", "cause"),
    [(DEEP_LIST, "nested too deeply"), (LONG_INTEGER, "too many digits")],
    ids=["deep", "long"],
)


def get_error_message(read_function, *arguments):
    with pytest.raises(UserError) as raised:
        read_function(*arguments)
    message = str(raised.value)
    assert "\n" not in message
    assert len(message) < 300
    return message


@parametrize_extreme_values
def test_json_file_is_rejected_in_one_line(value, cause, tmp_path):
    file = tmp_path / "a.json"
    file.write_text(f'[{{"image": "a.jpg", "caption": {value}}}]')
    assert cause in get_error_message(read_references, file)
    assert cause in get_error_message(read_results, file, [1])


@parametrize_extreme_values
@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_json_lines_error_names_the_line(value, cause, name, tmp_path):
    (tmp_path / name).write_text(f'{{"image": "a.jpg", "caption": "a"}}\n{{"image": {value}}}')
    message = get_error_message(read_references, tmp_path / name)
    assert cause in message
    assert " 2: " in message


@parametrize_extreme_values
def test_unrelated_file_is_skipped(value, cause, dataset_builder, capsys):
    dataset_builder.write_images()
    dataset_builder.write_table()
    dataset_builder.write_text("notes.json", value)
    assert dataset_builder.load().captions == dataset_builder.captions
    assert cause in capsys.readouterr().err


def test_json_depth_limit_does_not_depend_on_stack_size():
    assert parse_json("[" * 99 + "7" + "]" * 99)
    with pytest.raises(ValueError, match="nested too deeply"):
        parse_json('{"a": [' * 51 + "]}" * 51)


@parametrize_extreme_values
def test_yaml_is_rejected_in_one_line(value, cause):
    assert cause in get_error_message(parse_yaml, f"seed: {value}", "params.yaml")


def test_yaml_with_invalid_date_is_rejected():
    assert get_error_message(parse_yaml, "path: 2024-13-01", "params.yaml").startswith("params.yaml: month")


@pytest.mark.parametrize(
    "value", [DEEP_LIST.replace("[]", "['a']"), f"[{LONG_INTEGER}]"], ids=["deep", "long"]
)
def test_table_cell_is_parsed_as_list_only_if_flat_list_of_strings(value, tmp_path):
    file = tmp_path / "a.csv"
    file.write_text(f'image,caption\na.jpg,"{value}"\n')
    assert read_references(file) == {"a.jpg": [value]}


@pytest.mark.parametrize(
    "template",
    [
        '[{"image": "a.jpg", "caption": @}]',
        '[{"image": "a.jpg", "caption": "a", "split": @}]',
        '[{"image": "a.jpg", "caption": "a", "set": @, "cocoid": @}]',
        '{"annotations": [{"image_id": @, "caption": "a"}]}',
    ],
)
def test_no_nesting_depth_raises_recursion_error_after_parsing(template, tmp_path):
    recursion_limit = sys.getrecursionlimit()
    for depth in [*range(90, 101), recursion_limit // 2, *range(recursion_limit - 120, recursion_limit)]:
        file = tmp_path / "a.json"
        file.write_text(template.replace("@", "[" * depth + "]" * depth))
        with suppress(UserError):
            read_references(file)
