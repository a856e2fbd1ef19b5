"""The repository's params.yaml, as the default configuration of the tests."""

from pathlib import Path

from guidecap.base.files import read_yaml
from guidecap.config.schema import validate_config, validate_decoders
from guidecap.studies.definition import apply_overrides

REPOSITORY_ROOT = Path(__file__).parent.parent
RECURRENT_DECODERS = ["lstm", "img-glstm", "emb-glstm", "ret-glstm", "gated-rnn"]


def load_config(overrides=()):
    """Return the validated params.yaml, with `overrides` applied by dotted key."""
    values = apply_overrides(read_yaml(REPOSITORY_ROOT / "params.yaml"), dict(overrides))
    config = validate_config(values)
    validate_decoders(config.decoders)
    return config
