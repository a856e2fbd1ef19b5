"""Default values for the `train` parameters that are null in params.yaml. They depend on the corpus size."""

import math
from typing import NamedTuple

import numpy as np

from guidecap.decoders.inputs import Corpus

# Training from scratch. FULL_BATCH_SIZE and FULL_EPOCH_COUNT apply from about 10,000 captions.
FULL_BATCH_SIZE = 100
FULL_EPOCH_COUNT = 8
SMALL_BATCH_SIZE = 16
MIN_STEPS_PER_EPOCH = 6
MIN_STEP_COUNT = 500  # tuned on val, with 100 to 2,500 of Flickr8k's captions
FULL_GUIDE_SCALE = 10
FULL_GUIDE_SCALE_CAPTION_COUNT = 30_000
SMALL_ENSEMBLE_SIZE = 3
MAX_ENSEMBLE_CAPTION_COUNT = 3000

# Fine-tuning.
MAX_TUNING_IMAGES_PER_STEP = 4
MAX_TUNING_TOKENS_PER_STEP = 1000  # the logits of one token take 0.4 MB
MIN_TUNING_STEP_COUNT = 50
MIN_GUIDED_EPOCH_COUNT = 2  # the model must also learn how far to trust its guide
MAX_TUNING_EPOCH_FACTOR = 3  # of the default epochs, while val improves clearly
TUNING_PATIENCE = 2  # a small dataset is overfitted early, and each further epoch is slow


class TrainingSettings(NamedTuple):
    """Up to `shared_masks`, each field has the name of the `train` parameter that overrides it."""

    batch: int
    epochs: int
    patience: int  # 0 derives it from `epochs`
    schedule: str
    label_smoothing: float
    guide_scale: float
    members: int
    shared_masks: bool
    chunk_steps: int  # the steps between two points at which training can save a checkpoint
    max_epoch_factor: int = 1  # training may take this many times `epochs`, while val improves clearly
    selects_by_content: bool = False  # whether the content score on val, not the loss, selects the epoch

    @property
    def is_extendable(self) -> bool:
        """Whether a run with more `epochs` starts with the same steps as this one."""
        return self.schedule != "one-cycle" and self.epochs > 0


def compute_from_scratch_defaults(corpus: Corpus, batch_size: int | None) -> TrainingSettings:
    """Return the defaults of a randomly initialized decoder. `batch_size` is `train.batch`.

    A small corpus gets smaller batches and more epochs, to reach `MIN_STEP_COUNT`. Its guides have a lower
    norm, or the decoder would memorize each image's guide, and an ensemble costs it only seconds.
    """
    caption_count = len(corpus.train)
    min_batch_size = min(SMALL_BATCH_SIZE, math.ceil(caption_count / MIN_STEPS_PER_EPOCH))
    batch_size = batch_size or min(FULL_BATCH_SIZE, max(min_batch_size, caption_count // 100))
    steps_per_epoch = math.ceil(caption_count / batch_size)
    guide_scale = FULL_GUIDE_SCALE * math.sqrt(min(1, caption_count / FULL_GUIDE_SCALE_CAPTION_COUNT))
    return TrainingSettings(
        batch=batch_size,
        epochs=max(FULL_EPOCH_COUNT, round(MIN_STEP_COUNT / steps_per_epoch)),
        patience=0,
        schedule="one-cycle",
        label_smoothing=0.1,
        guide_scale=max(1, round(guide_scale, 1)),
        members=SMALL_ENSEMBLE_SIZE if caption_count <= MAX_ENSEMBLE_CAPTION_COUNT else 1,
        shared_masks=batch_size >= FULL_BATCH_SIZE,
        chunk_steps=300,
    )


def compute_fine_tuning_defaults(corpus: Corpus, batch_size: int | None) -> TrainingSettings:
    """Return the defaults of a pretrained decoder, which needs few steps, each of which is slow."""
    caption_count = len(corpus.train)
    corpus_share_per_step = min(
        MAX_TUNING_IMAGES_PER_STEP / len(np.unique(corpus.train.image_indices)),
        MAX_TUNING_TOKENS_PER_STEP / len(corpus.train.token_ids),
    )
    batch_size = batch_size or max(1, round(caption_count * corpus_share_per_step))
    epoch_count = math.ceil(MIN_TUNING_STEP_COUNT / math.ceil(caption_count / batch_size))
    return TrainingSettings(
        batch=batch_size,
        epochs=max(epoch_count, MIN_GUIDED_EPOCH_COUNT) if corpus.images.guide_width else epoch_count,
        patience=TUNING_PATIENCE,
        schedule="averaged",
        label_smoothing=0,
        guide_scale=1,
        members=1,
        shared_masks=False,
        chunk_steps=1,
        max_epoch_factor=MAX_TUNING_EPOCH_FACTOR,
        selects_by_content=True,
    )
