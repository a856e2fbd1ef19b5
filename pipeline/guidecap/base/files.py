"""Read and write small text files. The bytes written depend only on the content, not on the platform."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from guidecap.base.errors import UserError

MAX_JSON_DEPTH = 100
NESTING_ERROR = "it is nested too deeply"


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False)
    path.write_text(text + "\n", encoding="utf-8", newline="\n")


def read_json(path: Path) -> Any:
    return parse_json(path.read_bytes())


def parse_json(text: bytes | str) -> Any:
    """Parse `text`. Raise `ValueError` for any invalid input, including nesting beyond `MAX_JSON_DEPTH`."""
    try:
        document = json.loads(text)
    except RecursionError:
        raise ValueError(NESTING_ERROR) from None
    # The parser's limit is the size of the C stack, far above what recursive Python code can traverse.
    containers = [document] if isinstance(document, (list, dict)) else []
    for _ in range(MAX_JSON_DEPTH):
        if not containers:
            return document
        children = (item.values() if isinstance(item, dict) else item for item in containers)
        containers = [child for values in children for child in values if isinstance(child, (list, dict))]
    raise ValueError(NESTING_ERROR)


def format_parse_error(error: Exception) -> str:
    """Return a parser's message, without Python's hint about `sys.set_int_max_str_digits`."""
    return "a number has too many digits" if "int_max_str_digits" in str(error) else str(error)


def write_csv(path: Path, rows: Sequence[Mapping[str, float]]) -> None:
    """Write numeric `rows` for `dvc plots`. The header has the keys of the first row."""
    path.parent.mkdir(parents=True, exist_ok=True)
    records: list[Iterable[object]] = [rows[0].keys(), *(row.values() for row in rows)]
    text = "".join(",".join(map(str, record)) + "\n" for record in records)
    path.write_text(text, encoding="utf-8", newline="\n")


def read_yaml(path: Path) -> Any:
    return parse_yaml(path, str(path))


def parse_yaml(source: Path | bytes | str, location: str) -> Any:
    """Parse `source` as YAML 1.2, like DVC, so that 1e-05 is a number. Errors are reported at `location`."""
    from ruamel.yaml import YAML  # imported lazily: it adds warning filters, and the API reads no YAML
    from ruamel.yaml.error import MarkedYAMLError, YAMLError

    try:
        return YAML(typ="safe", pure=True).load(source)
    except MarkedYAMLError as error:
        cause = error.problem.partition(" with value")[0]  # a duplicate key's values are not parsed yet
        raise UserError(cause, location=f"{location}, line {error.problem_mark.line + 1}") from None
    except RecursionError:
        raise UserError(NESTING_ERROR, location=location, hint="Flatten it.") from None
    except (YAMLError, ValueError) as error:  # an invalid number or date raises ValueError
        hint = "Correct it, or put it in quotes."
        raise UserError(format_parse_error(error), location=location, hint=hint) from None


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file's content."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def prepare_optional_output(path: Path) -> None:
    """Create the parent directory of `path`, and delete `path`.

    DVC has no optional outputs, so a stage declares the directory of such a file as its output.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_name(".keep").touch()  # DVC warns about an empty directory in every command
    path.unlink(missing_ok=True)
