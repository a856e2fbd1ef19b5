"""The decoder interface that training, search and export use. A model is one file that defines `Model`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import AfterValidator, Field, PositiveFloat
from torch import Tensor, nn

from guidecap.base.schema import Params
from guidecap.decoders.inputs import Batch, Corpus, ImageInputs, Sizes
from guidecap.decoders.requirements import Requirements
from guidecap.decoders.training_defaults import TrainingSettings, compute_from_scratch_defaults
from guidecap.pretrained.hub import validate_reference

FEATURE_CHUNK_ROWS = 1024
MAX_GRID_SAMPLE_COUNT = 256


class DecoderParams(Params):
    """A block under `decoders` in params.yaml. A model with more parameters extends this class."""

    model: str  # the stem of the model's file name
    guide: str  # a key of semantic.guides.GUIDE_CLASSES; the `check` stage validates it
    lr: PositiveFloat


class GridParams(DecoderParams):
    """The block of a model that also reads the backbone's last feature map, as `ImageInputs.grid`."""

    grid: int = Field(ge=1, le=64)  # a feature map with more tokens than this along a side is pooled


class PretrainedParams(DecoderParams):
    """The block of a model that is initialized from a checkpoint, which is the third argument of `__init__`.

    The checkpoint's tokenizer and vision encoder replace those of the `text` and `features` sections.
    """

    checkpoint: Annotated[str, AfterValidator(validate_reference)]


@dataclass(frozen=True)
class Setup:
    """The training corpus, and the `train` parameters that a model applies in `initialise`."""

    corpus: Corpus
    dropout: float
    init_range: float | None
    standardise: bool
    guide_scale: float
    shared_masks: bool = False

    def compute_token_prior(self) -> Tensor:
        """Return each token's log frequency, as an initial value for the bias of an output layer."""
        token_counts = np.bincount(self.corpus.train.token_ids, minlength=self.corpus.vocabulary_size)
        counts = torch.from_numpy(token_counts)
        return (counts / counts.max()).log()

    def compute_feature_statistics(self) -> tuple[Tensor, float]:
        """Return the `mean` and `scale` for `(features - mean) * scale`: 0 and 1 without `standardise`."""
        image_indices = torch.from_numpy(np.unique(self.corpus.train.image_indices))
        features = self.corpus.images.features
        index_chunks = image_indices.split(FEATURE_CHUNK_ROWS)
        return self._compute_statistics(lambda: (features[indices] for indices in index_chunks))

    def compute_grid_statistics(self) -> tuple[Tensor, float]:
        """Return the `mean` and `scale` of the grid tokens, from at most `MAX_GRID_SAMPLE_COUNT` images."""
        image_indices = np.unique(self.corpus.train.image_indices)
        stride = len(image_indices) // MAX_GRID_SAMPLE_COUNT + 1
        grids = self.corpus.images.grids
        return self._compute_statistics(
            lambda: (torch.tensor(grids[index]).float() for index in image_indices[::stride])
        )

    def _compute_statistics(self, iterate_chunks: Callable[[], Iterator[Tensor]]) -> tuple[Tensor, float]:
        if not self.standardise:
            return torch.zeros(()), 1
        row_count = 0
        chunk_sums = []
        for chunk in iterate_chunks():
            row_count += len(chunk)
            chunk_sums.append(chunk.sum(0))
        mean = torch.stack(chunk_sums).sum(0) / row_count
        squared_deviations = [(chunk - mean).square_().sum(0) for chunk in iterate_chunks()]
        variance = torch.stack(squared_deviations).sum(0) / row_count
        mean_deviation = float(variance.sqrt().mean())
        return mean, 1 / mean_deviation if mean_deviation > 0 else 1


class Decoder[Cache](nn.Module):
    """A subclass implements `start` and `step`, and `forward` if whole captions can be processed faster."""

    schema: type[DecoderParams] = DecoderParams
    default_dropout = 0.5  # the value of `train.dropout: null`
    # Images per core. Set it if the cache takes more memory than the logits.
    max_search_batch_size: int | None = None
    validation_chunk_size = 1000  # val images that self-critical training decodes between two checkpoints
    # Maps attribute names in the `state_dict` keys of stored models to the current names.
    renamed_attributes: ClassVar[Mapping[str, str]] = {}

    def __init__(self, params: DecoderParams, sizes: Sizes) -> None:
        super().__init__()

    @classmethod
    def declare_requirements(cls, params: Any) -> Requirements:
        """Return what the model needs from the other stages. `params` is an instance of `schema`."""
        return Requirements(grid_side=params.grid if isinstance(params, GridParams) else 0)

    @classmethod
    def compute_training_defaults(cls, corpus: Corpus, batch_size: int | None) -> TrainingSettings:
        """Return the values of the `train` parameters that are null. `batch_size` is `train.batch`."""
        return compute_from_scratch_defaults(corpus, batch_size)

    def initialise(self, setup: Setup) -> None:
        """Set the initial weights. Runs once before training, without gradients.

        Only the values that are in `state_dict` are saved.
        """

    def fold_weights(self) -> None:
        """Optimize a loaded model that will only generate, for example by merging its adapters."""

    def start(self, images: ImageInputs) -> Cache:
        """Return the cache for the first step, with one row per image. The cache is opaque to the caller."""
        raise NotImplementedError

    def step(self, tokens: Tensor, parents: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
        """Feed `tokens[i]` to row `parents[i]` of `cache`. `parents` may repeat a row or omit it.

        Return the next token's logits, (len(tokens), sizes.words), and a cache with one row per token.
        """
        raise NotImplementedError

    def forward(self, images: ImageInputs, batch: Batch) -> Tensor:
        """Return the logits of `batch.targets`, with shape (tokens, sizes.words)."""
        cache = self.start(images)
        parents = batch.image
        step_logits = []
        for tokens in batch.tokens.split(batch.batch_sizes):
            logits, cache = self.step(tokens, parents[: len(tokens)], cache)
            step_logits.append(logits)
            parents = torch.arange(len(tokens), device=tokens.device)
        return torch.cat(step_logits)

    def attention(self, images: ImageInputs, batch: Batch) -> Tensor | None:
        """Return each target's attention weights on the grid, (tokens, grid tokens), for the report."""
        return None
