"""Upgrade params.yaml, keeping its comments and the behavior of the decoders that it defines."""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, SafeRepresenter

from guidecap.base.files import read_yaml
from guidecap.base.git import run_git
from guidecap.base.legacy_defaults import CURRENT_DEFAULTS, SECTION
from guidecap.config.schema import Config

MODELS_ADDED_AFTER_0_1 = ("transformer", "smolvlm", "huggingface")


def read_0_1_params_from_history(project_directory: Path) -> bytes | None:
    """Return params.yaml as last committed under guidecap 0.1, or None if no commit is from 0.1."""
    deletion_commit = run_git(
        project_directory,
        "log",
        "-1",
        "--format=%H",
        "--diff-filter=D",
        "--",
        "pipeline/cli/app.py",
        check=False,
    )
    revision = f"{deletion_commit.strip()}^" if deletion_commit else "HEAD"
    if not run_git(project_directory, "ls-tree", revision, "pipeline/cli/app.py", check=False):
        return None
    return run_git(project_directory, "show", f"{revision}:./params.yaml", check=False).encode() or None


def upgrade_params(params_file: Path, shipped_params: bytes, params_0_1: bytes | None) -> bytes:
    """Return the new content of `params_file`. `params_0_1` is its content under guidecap 0.1, if any."""
    original_values = read_yaml(params_file)
    yaml = YAML()
    yaml.representer.add_representer(type(None), SafeRepresenter.represent_none)  # `null`, not a blank
    yaml.preserve_quotes = True
    yaml.width = 4096
    values = yaml.load(params_file)
    _add_missing_parameters(values, yaml.load(shipped_params), Config)
    if params_0_1 and SECTION not in values:
        _move_legacy_defaults(values, yaml.load(params_0_1))
    if values == original_values:
        return params_file.read_bytes()
    stream = io.BytesIO()
    yaml.dump(values, stream)
    return stream.getvalue()


def _add_missing_parameters(values: Any, shipped_values: Any, schema: Any) -> None:
    """Insert each missing parameter with its schema's default: the behavior before it was introduced."""
    for index, key in enumerate(shipped_values):
        field = getattr(schema, "model_fields", {}).get(key)
        if key not in values:
            is_section = isinstance(shipped_values[key], dict)  # a new section ships with its defaults
            value = (
                shipped_values[key] if field is None or field.is_required() or is_section else field.default
            )
            comment_token = shipped_values.ca.items.get(key, [None] * 3)[2]
            comment = comment_token.value.partition("\n")[0] if comment_token else ""
            # Never last: ruamel keeps the blank line after a section with its last key.
            values.insert(min(index, len(values) - 1), key, value, comment or None)
        elif field and isinstance(values[key], dict) and isinstance(shipped_values[key], dict):
            _add_missing_parameters(values[key], shipped_values[key], field.annotation)


def _move_legacy_defaults(values: Any, values_0_1: Any) -> None:
    """Move each decoder-dependent parameter that is unchanged since `values_0_1` into `SECTION`."""
    legacy_decoders = [
        name
        for name, block in values["decoders"].items()
        if name in values_0_1["decoders"] or block.get("model") not in MODELS_ADDED_AFTER_0_1
    ]
    legacy_defaults: dict[str, Any] = {"decoders": legacy_decoders}
    for section, current_defaults in CURRENT_DEFAULTS.items():
        schema: Any = Config.model_fields[section].annotation
        for name, current_default in current_defaults.items():
            value = values[section][name]
            value_0_1 = values_0_1.get(section, {}).get(name, schema.model_fields[name].default)
            if value == value_0_1 and value != current_default:
                legacy_defaults.setdefault(section, {})[name] = value
                values[section][name] = None
    # `auto` differs from null only for a pretrained decoder.
    has_pretrained_decoder = any("checkpoint" in values["decoders"][name] for name in legacy_decoders)
    if values["decode"]["rerank_model"] is None and not has_pretrained_decoder:
        values["decode"]["rerank_model"] = "auto"
    values[SECTION] = legacy_defaults
    values.yaml_set_comment_before_after_key(
        SECTION,
        before="\nFor the decoders listed here, a parameter that is null above takes its value from here.",
    )
