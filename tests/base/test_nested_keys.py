"""Dotted keys of nested dictionaries."""

import pytest

from guidecap.base.nested_keys import flatten_mapping, get_nested_value, set_nested_value


def test_flatten_keeps_lists_and_nulls_and_omits_empty_sections():
    values = {"train": {"lr": None, "sizes": [{"a": 1}], "empty": {}}, 7: "seven"}
    assert flatten_mapping(values, "run.") == {
        "run.train.lr": None,
        "run.train.sizes": [{"a": 1}],
        "run.7": "seven",
    }


def test_flatten_uses_the_later_of_colliding_keys():
    assert flatten_mapping({"train": {"lr": 1}, "train.lr": 2}) == {"train.lr": 2}


def test_get_returns_sections_and_matches_keys_literally():
    values = {"decoders": {"a*": {"lr": None}, "ab": {}}}
    assert get_nested_value(values, "decoders.a*.lr") is None
    assert get_nested_value(values, "decoders.ab") == {}


@pytest.mark.parametrize("dotted_key", ["test", "train.*", "train.name.a", "train.sizes.0"])
def test_get_raises_for_missing_key(dotted_key):
    with pytest.raises(KeyError):
        get_nested_value({"train": {"name": "abc", "sizes": [1]}}, dotted_key)


def test_set_creates_sections_and_preserves_siblings():
    values = {"train": {"lr": 1, "batch": 2}, "report": None, "empty": {}}
    set_nested_value(values, "train.lr", 3)
    set_nested_value(values, "report.images", 4)
    set_nested_value(values, "decoders.*.lr", 5)
    assert values == {
        "train": {"lr": 3, "batch": 2},
        "report": {"images": 4},
        "empty": {},
        "decoders": {"*": {"lr": 5}},
    }
