"""Address the values of nested dictionaries by dotted keys such as `train.lr`, like `dvc exp run -S`."""

from collections.abc import Mapping
from typing import Any


def flatten_mapping(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of `values` by `prefix` plus dotted key. Empty dictionaries are omitted.

    If a key that contains a dot collides with a nested key, the later value is used.
    """
    from flatten_dict import flatten  # imported lazily: it loads importlib.metadata

    # The "dot" reducer would raise ValueError on a collision.
    return {prefix + ".".join(map(str, keys)): value for keys, value in flatten(values, "tuple").items()}


def get_nested_value(values: Any, dotted_key: str) -> Any:
    """Return the leaf or section at `dotted_key`, or raise `KeyError`. Keys are not glob patterns."""
    for key in dotted_key.split("."):
        if not isinstance(values, dict) or key not in values:
            raise KeyError(dotted_key)
        values = values[key]
    return values


def set_nested_value(values: dict[str, Any], dotted_key: str, value: Any) -> None:
    """Set `dotted_key` in place. A parent that is missing, null or a leaf becomes a dictionary."""
    *parent_keys, leaf_key = dotted_key.split(".")
    for key in parent_keys:
        if not isinstance(values.get(key), dict):
            values[key] = {}
        values = values[key]
    values[leaf_key] = value
