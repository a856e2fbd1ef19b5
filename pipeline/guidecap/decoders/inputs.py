"""The inputs of a decoder: images with their guide vectors, and captions packed without padding."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from guidecap.base import paths
from guidecap.decoders.context import load_contexts
from guidecap.images.hdf5 import open_grids, read_features
from guidecap.semantic.guide_vectors import GuideVectors
from guidecap.text.corpus import END, EncodedCaptions


class Sizes(NamedTuple):
    """The input and output dimensions of a decoder. The field names are also keys of model.json."""

    words: int  # the vocabulary size
    features: int
    guide: int
    grid_tokens: int = 0
    grid_width: int = 0


class ImageInputs(NamedTuple):
    """Tensors with one row per image, never one per caption or beam."""

    features: Tensor  # (images, sizes.features)
    guides: Tensor  # (images, sizes.guide)
    grid: Tensor | None = None  # (images, sizes.grid_tokens, sizes.grid_width), if the model requires one
    context: Tensor | None = None  # (images, tokens) ids padded with END, if the dataset has context columns


class ImageTable:
    """The features, guide vectors and contexts of all images, on the device. The grids may stay on disk."""

    def __init__(
        self,
        features: np.ndarray,
        guides: GuideVectors,
        device: torch.device,
        grids: Any = None,
        contexts: np.ndarray | None = None,
    ) -> None:
        self.features = torch.from_numpy(features).to(device)
        self.guide_values = torch.from_numpy(guides.values).to(device)
        self.guide_columns = torch.from_numpy(guides.columns).to(device)
        self.guide_width = guides.width
        self.guide_terms = guides.terms
        self.device = device
        self.grids = grids
        self.contexts = None if contexts is None else torch.from_numpy(contexts).to(device)

    @classmethod
    def load(cls, device: torch.device) -> Self:
        """Load the outputs of the stages that precede `train`."""
        grids = open_grids(paths.GRID) if paths.GRID.exists() else None
        guides = GuideVectors.load(paths.GUIDE_VECTORS)
        return cls(read_features(paths.FEATURES), guides, device, grids, load_contexts(paths.TEXT))

    def select_images(self, image_indices: Tensor) -> ImageInputs:
        """Return the rows at `image_indices`, with sparse guide vectors converted to dense ones."""
        features = self.features.index_select(0, image_indices)
        guides = self.guide_values.index_select(0, image_indices)
        if self.guide_columns.shape[1]:
            dense_guides = guides.new_zeros(len(image_indices), self.guide_width)
            guides = dense_guides.scatter_add_(1, self.guide_columns[image_indices], guides)
        context = None if self.contexts is None else self.contexts.index_select(0, image_indices)
        if self.grids is None:
            return ImageInputs(features, guides, context=context)
        grids = torch.from_numpy(np.stack([self.grids[index] for index in image_indices.tolist()]))
        return ImageInputs(features, guides, grids.to(features), context)


@dataclass(frozen=True)
class Batch:
    """Captions sorted by descending length and packed by time step, as in torch's `PackedSequence`.

    Step t holds one token of each of the first `batch_sizes[t]` captions. `tensor[sentence, step]` packs a
    tensor whose first two dimensions are those of `padded()`.
    """

    caption_indices: np.ndarray  # (captions,) each caption's index in the corpus
    batch_sizes: list[int]
    image: Tensor  # (captions,) each caption's row in the ImageInputs
    tokens: Tensor  # (tokens,) the input token ids
    targets: Tensor  # (tokens,) the token ids to predict
    sentence: Tensor  # (tokens,) the index in the batch of each token's caption
    step: Tensor  # (tokens,) each token's position in its caption
    unique_tokens: Tensor
    inverse_indices: Tensor  # (tokens,) `unique_tokens[inverse_indices]` equals `tokens`

    def padded(self) -> Tensor:
        """Return `tokens` with shape (captions, steps), padded with `END`."""
        padding = self.tokens.new_full((self.batch_sizes[0], len(self.batch_sizes)), END)
        return padding.index_put((self.sentence, self.step), self.tokens)


def pack_batch(
    image_table: ImageTable, captions: EncodedCaptions, caption_indices: np.ndarray
) -> tuple[ImageInputs, Batch]:
    """Return the inputs of `Decoder.forward` for the `captions` at `caption_indices`."""

    def copy_to_device(array: np.ndarray) -> Tensor:
        device = image_table.device
        return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")

    sorted_indices = caption_indices[np.argsort(-captions.lengths[caption_indices], stable=True)]
    lengths = captions.lengths[sorted_indices]
    steps, batch_rows = np.nonzero(np.arange(lengths[0])[:, None] < lengths)
    target_offsets = captions.starts[sorted_indices[batch_rows]] + steps
    # A caption's first token is preceded by the END of another caption, which serves as its start token.
    token_ids = captions.token_ids[target_offsets - 1]
    image_indices, image_rows = np.unique(captions.image_indices[sorted_indices], return_inverse=True)
    unique_token_ids, inverse_indices = np.unique(token_ids, return_inverse=True)
    batch = Batch(
        caption_indices=sorted_indices,
        batch_sizes=np.bincount(steps).tolist(),
        image=copy_to_device(image_rows),
        tokens=copy_to_device(token_ids),
        targets=copy_to_device(captions.token_ids[target_offsets]),
        sentence=copy_to_device(batch_rows),
        step=copy_to_device(steps),
        unique_tokens=copy_to_device(unique_token_ids),
        inverse_indices=copy_to_device(inverse_indices),
    )
    return image_table.select_images(copy_to_device(image_indices)), batch


@dataclass(frozen=True)
class Corpus:
    images: ImageTable
    train: EncodedCaptions
    val: EncodedCaptions
    vocabulary_size: int

    @property
    def sizes(self) -> Sizes:
        feature_width = self.images.features.shape[1]
        grid_shape = () if self.images.grids is None else self.images.grids.shape[1:]
        return Sizes(self.vocabulary_size, feature_width, self.images.guide_width, *grid_shape)
