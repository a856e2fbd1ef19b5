"""Convert new images into the inputs of a captioner's decoder."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from guidecap.base.errors import UserError
from guidecap.decoders.context import pad_contexts
from guidecap.decoders.inputs import ImageTable
from guidecap.images.backbone import Backbone, Embedding
from guidecap.images.inputs import ImageInput, open_image
from guidecap.semantic.guides import Guide


class EmbeddedImage(NamedTuple):
    image: ImageInput
    snapshot: ImageInput | UserError  # `image` itself, unless that cannot be read again
    outcome: list[Embedding] | UserError  # one embedding per backbone, or the error from opening the image


def embed_with_backbones(backbones: list[Backbone], images: Iterable[ImageInput]) -> Iterator[EmbeddedImage]:
    image_count = len(images) if isinstance(images, Sequence | np.ndarray) else None
    snapshots = ((image, _snapshot_image(image, may_change=image_count is None)) for image in images)
    input_stream, *backbone_streams = itertools.tee(snapshots, 1 + len(backbones))
    output_streams = [
        backbone.embed_images((snapshot for _, snapshot in stream), _open_snapshot, image_count)
        for backbone, stream in zip(backbones, backbone_streams, strict=True)
    ]
    for (image, snapshot), *outputs in zip(input_stream, *output_streams, strict=True):
        errors = [output for _, output in outputs if isinstance(output, UserError)]
        embeddings = [output for _, output in outputs if not isinstance(output, UserError)]
        yield EmbeddedImage(image, snapshot, errors[0] if errors else embeddings)


def merge_embeddings(*embeddings: Embedding) -> Embedding:
    """Return the features of the first of an image's `embeddings`, with the grid of the one that has it."""
    grids = (embedding.grid for embedding in embeddings if embedding.grid is not None)
    return Embedding(embeddings[0].features, next(grids, None))


def build_image_table(
    embeddings: Sequence[Embedding],
    guide: Guide,
    device: torch.device,
    context_ids: Sequence[list[int]] = (),
) -> tuple[ImageTable, list[list[str]]]:
    """Return the decoder's inputs, and the texts that explain each image's guide."""
    features = np.stack([embedding.features for embedding in embeddings])
    has_grids = embeddings[0].grid is not None
    grids = np.array([embedding.grid for embedding in embeddings]) if has_grids else None
    guide_vectors, explanations = guide.compute_vectors(features)
    contexts = pad_contexts(context_ids) if any(context_ids) else None
    return ImageTable(features, guide_vectors, device, grids, contexts), explanations


def _snapshot_image(image: ImageInput, may_change: bool) -> ImageInput | UserError:
    """Return a value that stays readable after a generator has closed or overwritten `image`."""
    if may_change and isinstance(image, np.ndarray | bytearray | memoryview):
        return image.copy() if isinstance(image, np.ndarray) else bytes(image)
    if may_change and isinstance(image, Image.Image):
        try:
            with open_image(image, max(image.size)) as rgb_image:
                return np.array(rgb_image)
        except UserError as error:
            return error
    with suppress(OSError, ValueError):  # `open_image` reports these later
        if hasattr(image, "read") and isinstance(data := image.read(), bytes):
            return data
    return image


def _open_snapshot(snapshot: ImageInput | UserError, min_side: int) -> AbstractContextManager[Image.Image]:
    if isinstance(snapshot, UserError):
        raise snapshot
    return open_image(snapshot, min_side)
