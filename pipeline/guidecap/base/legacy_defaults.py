"""The `legacy_defaults` section of params.yaml, which `upgrade` writes for a project made by guidecap 0.1.

For the decoders that it lists, a null parameter takes its value from that section. Other decoders keep
the current defaults, and a parameter that is not null applies to every decoder.
"""

from typing import Any

from pydantic import Field

from guidecap.base.schema import Params, parse_params

SECTION = "legacy_defaults"
# The parameters that the section may hold, and the value of null for a decoder that it does not list.
CURRENT_DEFAULTS: dict[str, dict[str, Any]] = {
    "text": {"tokens": "subwords", "distinct": True, "min_count": None},
    "train": {
        "members": None,
        "epochs": None,
        "patience": None,
        "batch": None,
        "lr": None,
        "schedule": None,
        "dropout": None,
        "shared_masks": None,
        "label_smoothing": None,
        "init_range": None,
        "guide_scale": None,
    },
    "reinforce": {"epochs": None, "temperature": 0.5},
    "decode": {"max_length": None, "constrain": True, "length_norm": None, "rerank": None, "proposals": None},
}


class LegacyDefaults(Params):
    decoders: list[str]
    text: dict[str, Any] = Field(default_factory=dict)
    train: dict[str, Any] = Field(default_factory=dict)
    reinforce: dict[str, Any] = Field(default_factory=dict)
    decode: dict[str, Any] = Field(default_factory=dict)


def select_legacy_defaults(values: Any, section: str) -> dict[str, Any]:
    """Return the legacy values of `section` for the selected decoder. `values` is all of params.yaml."""
    if SECTION not in values or section not in CURRENT_DEFAULTS:
        return {}
    legacy_defaults = parse_params(LegacyDefaults, values[SECTION], location="params.yaml", section=SECTION)
    return getattr(legacy_defaults, section) if values.get("decoder") in legacy_defaults.decoders else {}


def resolve_defaults(values: Any) -> Any:
    """Return `values` with null parameters resolved for the selected decoder, and without `SECTION`."""
    if not isinstance(values, dict):
        return values  # schema validation reports it
    resolved_values = {key: value for key, value in values.items() if key != SECTION}
    for section, current_defaults in CURRENT_DEFAULTS.items():
        parameters = values.get(section)
        if not isinstance(parameters, dict):
            continue
        legacy_values = select_legacy_defaults(values, section)
        resolved_values[section] = legacy_values | {
            name: (current_defaults | legacy_values).get(name) if value is None else value
            for name, value in parameters.items()
        }
    return resolved_values
