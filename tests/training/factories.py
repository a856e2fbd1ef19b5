"""A factory of trainers on a small seeded corpus."""

from guidecap.training.trainer import Trainer
from tests.decoders import factories
from tests.defaults import load_config


def create_trainer(decoder_name="emb-glstm", **overrides):
    """Return a trainer whose epochs have 15 training and 3 val batches. `overrides` are `train` values."""
    architecture = factories.create_architecture(decoder_name, hidden=32)
    values = {"batch": 20, "epochs": 4, "lr": 0.02, "dropout": 0.1} | overrides
    params = load_config().train.model_copy(update=values)
    return Trainer(factories.create_corpus(architecture), architecture, params)
