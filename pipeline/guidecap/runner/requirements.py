"""Cache the requirements that the decoders declare, and write the selected decoder's for later stages."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from guidecap.base import paths
from guidecap.base.files import read_json, write_json
from guidecap.decoders.requirements import Requirements
from guidecap.generation.params import DecodeParams
from guidecap.images.params import FeaturesParams
from guidecap.runner.fingerprints import Sources, compute_fingerprint, resolve_model_file
from guidecap.runner.model_lock import pin_models, select_models


def load_requirements(
    blocks: dict[str, dict[str, Any]],
    sources: Sources,
    validate_blocks: Callable[[dict[str, dict[str, Any]]], Mapping[str, Requirements]],
) -> dict[str, Requirements]:
    """Return `validate_blocks(blocks)`, cached by `blocks` and by the code that validates them.

    The schema of a block is defined in its model file, which imports torch. A cache hit avoids that import.
    """
    model_files = {resolve_model_file(block.get("model"), sources) for block in blocks.values()}
    validator_file = validate_blocks.__module__.replace(".", "/") + ".py"
    fingerprint = compute_fingerprint([*model_files & sources.keys(), validator_file], sources)
    cache_key = hashlib.sha256(repr((blocks, fingerprint)).encode()).hexdigest()[:24]
    cache_file = paths.get_store_directory() / "checked" / f"{cache_key}.json"
    try:
        fields_by_decoder = read_json(cache_file)
    except OSError, ValueError:  # ValueError while a concurrent run is writing the file
        fields_by_decoder = {
            decoder_name: requirements.model_dump()
            for decoder_name, requirements in validate_blocks(blocks).items()
        }
        write_json(cache_file, fields_by_decoder)
    return {decoder_name: Requirements(**fields) for decoder_name, fields in fields_by_decoder.items()}


def write_requirements(
    requirements: Requirements, features: FeaturesParams, decode: DecodeParams, language: str
) -> None:
    """Write the files under `paths.REQUIREMENTS`, with each pretrained model pinned in models.lock."""
    model_specs = select_models(requirements, features, decode, language)
    for spec_file, model_spec in pin_models(paths.MODEL_LOCK, model_specs).items():
        model_spec.save(spec_file)
    write_json(paths.GRID_SIDE, requirements.grid_side)
    write_json(paths.REINFORCE_EPOCHS, requirements.reinforce_epochs)
