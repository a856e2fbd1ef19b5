"""Format an image's context: the fields, such as a product's brand, that a decoder's prompt includes."""

import re
from collections.abc import Mapping

MAX_CONTEXT_LENGTH = 300  # characters of one image's formatted context
CONTEXT_COLUMNS_KEY = b"context_columns"  # in the schema metadata of captions.parquet, with a JSON list

_FLOAT_INTEGER = re.compile(r"^(\d+)\.0$")  # pandas writes an integer column with a blank cell as floats


def format_context(fields: Mapping[str, str]) -> str:
    """Return `fields` in their order, as `brand: Puma. color: red.`, without those that are blank."""
    values = {name: _FLOAT_INTEGER.sub(r"\1", " ".join(value.split())) for name, value in fields.items()}
    return " ".join(f"{name}: {value.removesuffix('.')}." for name, value in values.items() if value)
