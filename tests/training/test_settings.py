"""The training defaults for each corpus size, and the `train` parameters that override them."""

import numpy as np
import pytest

from guidecap.decoders.inputs import Corpus
from guidecap.decoders.training_defaults import TrainingSettings
from guidecap.text.corpus import EncodedCaptions
from guidecap.training.settings import OVERRIDE_NAMES, resolve_training_settings
from tests.decoders import factories
from tests.defaults import load_config


def resolve_settings(decoder_name, overrides, caption_count, image_count=1, caption_length=1, guide="none"):
    captions = EncodedCaptions(
        token_ids=np.zeros(caption_count * caption_length, np.int64),
        lengths=np.full(caption_count, caption_length),
        image_indices=np.arange(caption_count) % image_count,
    )
    params = load_config().train.model_copy(update=overrides)
    architecture = factories.create_architecture(decoder_name, guide=guide)
    corpus = Corpus(factories.create_image_table(architecture, 1), captions, captions, 1)
    return resolve_training_settings(corpus, architecture.model_class, params)


def test_override_names_are_train_params_fields():
    assert set(TrainingSettings._fields) - set(OVERRIDE_NAMES) == {
        "chunk_steps",
        "max_epoch_factor",
        "selects_by_content",
    }


@pytest.mark.parametrize(
    ("caption_count", "overrides", "expected"),
    [
        (30_000, {}, (100, 8, 5)),
        (600_000, {}, (100, 8, 5)),
        (2_500, {}, (25, 8, 5)),
        (500, {}, (16, 16, 10)),
        (24, {}, (4, 83, 51)),
        (500, {"batch": 100}, (100, 100, 62)),
        (500, {"batch": 7, "epochs": 3, "patience": 2}, (7, 3, 2)),
    ],
)
def test_settings_depend_on_corpus_size_unless_overridden(caption_count, overrides, expected):
    settings = resolve_settings("lstm", overrides, caption_count)
    assert (settings.batch, settings.epochs, settings.patience) == expected


@pytest.mark.parametrize(
    ("caption_count", "overrides", "expected"),
    [
        (30_000, {}, (10, 1)),
        (600_000, {}, (10, 1)),
        (2_500, {}, (2.9, 3)),
        (24, {}, (1, 3)),
        (24, {"guide_scale": 7, "members": 1}, (7, 1)),
    ],
)
def test_small_corpus_gets_lower_guide_scale_and_ensemble(caption_count, overrides, expected):
    settings = resolve_settings("lstm", overrides, caption_count)
    assert (settings.guide_scale, settings.members) == expected


@pytest.mark.parametrize(
    ("caption_count", "image_count", "caption_length", "overrides", "expected"),
    [
        (500, 100, 13, {}, (20, 2, 0)),
        (2500, 500, 13, {}, (20, 1, 0)),
        (500, 100, 250, {}, (4, 1, 0)),
        (100, 100, 13, {}, (4, 2, 0)),
        (20, 20, 13, {}, (4, 10, 0)),
        (500, 100, 13, {"epochs": 0, "batch": 7, "label_smoothing": 0.2}, (7, 0, 0.2)),
    ],
)
def test_fine_tuning_batch_holds_captions_of_four_images(
    caption_count, image_count, caption_length, overrides, expected
):
    settings = resolve_settings("smolvlm", overrides, caption_count, image_count, caption_length)
    assert (settings.batch, settings.epochs, settings.label_smoothing) == expected


@pytest.mark.parametrize(("overrides", "expected_patience"), [({}, 2), ({"patience": 7}, 7)])
def test_fine_tuning_patience_defaults_to_two_epochs(overrides, expected_patience):
    assert resolve_settings("smolvlm", overrides, 20, 20, 13).patience == expected_patience


@pytest.mark.parametrize(("image_count", "expected_epochs"), [(2000, 2), (200, 2), (20, 10)])
def test_guided_fine_tuning_runs_at_least_two_epochs(image_count, expected_epochs):
    assert resolve_settings("smolvlm", {}, image_count, image_count, 13, "keywords").epochs == expected_epochs
