"""The schema of the whole params.yaml, and its validation."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from guidecap.base import paths
from guidecap.base.errors import UserError, format_choices
from guidecap.base.legacy_defaults import resolve_defaults
from guidecap.base.schema import Params, parse_params
from guidecap.captioner.params import ExportParams
from guidecap.datasets.params import DatasetParams
from guidecap.decoders.requirements import Requirements
from guidecap.generation.params import DecodeParams
from guidecap.images.params import FeaturesParams
from guidecap.reporting.params import ReportParams
from guidecap.scoring.params import ScoreParams
from guidecap.semantic.params import CcaParams, RetrieveParams
from guidecap.text.params import BowParams, TextParams
from guidecap.training.params import ReinforceParams, TrainParams

type DecoderBlocks = dict[str, dict[str, Any]]


class Config(Params):
    decoder: Annotated[str, Field(pattern=r"^[\w +-]+$")]  # interpolated into commands and dotted keys
    dataset: DatasetParams
    features: FeaturesParams
    text: TextParams
    bow: BowParams
    cca: CcaParams
    retrieve: RetrieveParams
    decoders: DecoderBlocks  # each model class defines the schema of its block
    train: TrainParams
    reinforce: ReinforceParams
    decode: DecodeParams
    score: ScoreParams = Field(default_factory=ScoreParams)
    report: ReportParams
    export: ExportParams

    @model_validator(mode="after")
    def _validate_decoder_name(self) -> Self:
        if self.decoder not in self.decoders:
            raise ValueError(f'decoder "{self.decoder}" is unknown. Choose {format_choices(self.decoders)}')
        return self


def validate_config(values: Any, source: str = "params.yaml") -> Config:
    """Parse the content of params.yaml. `source` is the location of any error."""
    return parse_params(Config, resolve_defaults(values), location=source)


def validate_decoders(
    blocks: DecoderBlocks, source: str = "params.yaml", project_directory: Path = Path()
) -> dict[str, Requirements]:
    """Validate each block under `decoders`, and return the requirements of each decoder. Imports torch."""
    from guidecap.decoders.architecture import Architecture
    from guidecap.semantic.guides import GUIDE_CLASSES

    decoder_directory = project_directory / paths.DECODERS
    requirements = {}
    for decoder_name, block in blocks.items():
        section = f"decoders.{decoder_name}"
        architecture = Architecture.resolve_block(block, decoder_directory, location=source, section=section)
        if architecture.params.guide not in GUIDE_CLASSES:
            raise UserError(
                f'{section}.guide "{architecture.params.guide}" is unknown',
                location=source,
                hint=f"Choose {format_choices(GUIDE_CLASSES)}.",
            )
        requirements[decoder_name] = architecture.requirements
    return requirements


def validate_epoch_count(config: Config, requirements: Requirements) -> None:
    """Raise `UserError` if `train.epochs` is below the minimum in the selected decoder's `requirements`."""
    if config.train.epochs is not None and config.train.epochs < requirements.min_epochs:
        raise UserError(
            f"train.epochs is {config.train.epochs}, but decoder={config.decoder} is trained from scratch",
            location=paths.PARAMS,
            hint=f"Set train.epochs to at least {requirements.min_epochs}, or select a pretrained decoder.",
        )
