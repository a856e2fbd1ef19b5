"""The effective training settings: the `train` parameters, with the decoder's defaults for null values."""

from guidecap.decoders.inputs import Corpus
from guidecap.decoders.interface import Decoder
from guidecap.decoders.training_defaults import FULL_EPOCH_COUNT, TrainingSettings
from guidecap.training.params import TrainParams

MIN_PATIENCE = 5  # epochs, and also the patience for every `FULL_EPOCH_COUNT` epochs
OVERRIDE_NAMES = [name for name in TrainingSettings._fields if name in TrainParams.model_fields]


def resolve_training_settings(
    corpus: Corpus, model_class: type[Decoder], params: TrainParams
) -> TrainingSettings:
    overrides = {name: getattr(params, name) for name in OVERRIDE_NAMES}
    defaults = model_class.compute_training_defaults(corpus, params.batch)
    settings = defaults._replace(**{name: value for name, value in overrides.items() if value is not None})
    if params.epochs is not None or not settings.is_extendable:
        settings = settings._replace(max_epoch_factor=1)
    default_patience = max(MIN_PATIENCE, settings.epochs * MIN_PATIENCE // FULL_EPOCH_COUNT)
    return settings._replace(patience=settings.patience or default_patience)
