"""Validate params.yaml before any slow stage, and write the decoder's requirements and the fingerprints."""

from pathlib import Path
from typing import Any

from guidecap.base import paths
from guidecap.base.errors import Parameter, UserError
from guidecap.config.schema import validate_config, validate_decoders, validate_epoch_count
from guidecap.runner.checkpoint_link import link_checkpoint_directory
from guidecap.runner.dataset_access import prepare_dataset_access
from guidecap.runner.fingerprints import read_workspace_sources, write_stage_fingerprints
from guidecap.runner.requirements import load_requirements, write_requirements
from guidecap.scoring.keywords import KeywordSpec


def main(values: Any) -> None:
    paths.validate_project_path(Path())
    config = validate_config(values)
    KeywordSpec(config.bow.language, config.score.keywords or ()).validate_terms()
    sources = read_workspace_sources()
    prepare_dataset_access(config.dataset)
    requirements = load_requirements(config.decoders, sources, validate_decoders)[config.decoder]
    validate_epoch_count(config, requirements)
    if config.dataset.context_columns and not requirements.accepts_context:
        raise UserError(
            t"{Parameter('dataset.context_columns')} is set, but decoder={config.decoder} has no prompt",
            location=paths.PARAMS,
            hint="Use a pretrained decoder, such as decoder=smolvlm, or set dataset.context_columns=null.",
        )
    write_requirements(requirements, config.features, config.decode, config.bow.language)
    link_checkpoint_directory(requirements.checkpoint)
    write_stage_fingerprints(values, sources)
