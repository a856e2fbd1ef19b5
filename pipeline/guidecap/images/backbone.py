"""A frozen network that encodes images as feature vectors and, optionally, as grids of tokens."""

import itertools
import math
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from guidecap.base.errors import UserError
from guidecap.compute import process
from guidecap.compute.device import autocast, retry_with_smaller_batch, use_exact_convolutions
from guidecap.compute.workers import map_in_threads
from guidecap.images.encoders import ImageEncoder
from guidecap.images.networks import Preprocessing

FLOAT16_MAX = 65504
ACCELERATOR_BATCH_SIZE = 32
MAX_SHARED_BATCH_COUNT = 4  # with more batches than this, each batch runs on one core
MAX_HOST_WORKER_COUNT = 8  # in a host program, each worker starts a full pool of torch threads

# The arguments are a source and the minimum side, in pixels, that the decoded image needs.
type ImageOpener[Source] = Callable[[Source, int], AbstractContextManager[Image.Image]]


class Embedding(NamedTuple):
    features: np.ndarray  # (width,)
    grid: np.ndarray | None = None  # (tokens, width) in float16: the last feature map in row-major order


class _DecodedBatch[Source](NamedTuple):
    sources: Sequence[Source]
    pixels: np.ndarray  # (padded batch size, height, width, 3)
    errors: dict[int, UserError]  # by index in `sources`


class Backbone:
    """Calls the network with one fixed input shape, so an image's features do not depend on its batch."""

    def __init__(
        self,
        encoder: ImageEncoder,
        device: torch.device,
        dtype: torch.dtype,
        pyramid: bool = False,
        flip: bool = False,
        preprocessing: Preprocessing | None = None,
        probe_image: Image.Image | None = None,
        grid_side: int = 0,
    ) -> None:
        """Build the network of `encoder`.

        `grid_side` is the maximum number of tokens along a side of the grid, or 0 for no grid.
        `probe_image` is embedded in float32, regardless of `dtype`, and stored as `probe_embedding`.
        """
        self.network = encoder.build_network(pyramid, needs_map=grid_side > 0)
        self.grid_side = grid_side
        self.device = device
        self.flip = flip
        self.preprocessing = preprocessing or self.network.preprocessing
        # A captioner from an earlier release may store different preprocessing.
        self.uses_default_preprocessing = self.preprocessing == self.network.preprocessing
        self.mean = 255 * torch.tensor(self.preprocessing.mean, device=device)
        self.std = 255 * torch.tensor(self.preprocessing.std, device=device)
        is_cpu = device.type == "cpu"
        self.chunk_size = self.network.chunk_size if is_cpu else ACCELERATOR_BATCH_SIZE
        self.batch_size = self.network.batch_size if is_cpu else ACCELERATOR_BATCH_SIZE
        self.network_lock = nullcontext() if process.is_standalone and is_cpu else threading.Lock()
        if probe_image is not None:
            self._cast_network(torch.float32)
            pixels = np.stack([self.preprocessing.resize_image(probe_image)])
            self.probe_embedding = self._embed_pixels(pixels, image_count=1, chunk_size=1)[0]
        self._cast_network(dtype)

    def _cast_network(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        # `train` clears the tensors that a network such as LeViT has cached in the previous dtype.
        self.network.train().eval().to(self.device, dtype).to(memory_format=torch.channels_last)

    def embed_images[Source](
        self, sources: Iterable[Source], open_image: ImageOpener[Source], image_count: int | None = None
    ) -> Generator[tuple[Source, Embedding | UserError]]:
        """Yield each source, in order, with its embedding or the error that `open_image` raised.

        Memory is bounded. On the CPU of a standalone process, each worker decodes and embeds batches on one
        core. In a host program, workers lock the network and use torch's threads. Any other device is used
        only from the calling thread, and the workers only decode.

        If `image_count` is too small to occupy the workers, batches are not padded and all cores share each
        batch. That may change the rounding, so do not pass it for the feature store. It is ignored in
        bfloat16, where the difference is significant.
        """
        thread_count = torch.get_num_threads()
        max_shared_image_count = self.batch_size * min(thread_count // 2, MAX_SHARED_BATCH_COUNT)
        is_small_input = image_count is not None and image_count <= max_shared_image_count
        shares_cores = is_small_input and self.dtype == torch.float32

        def decode_batch(batch: Sequence[Source]) -> _DecodedBatch[Source]:
            return self._decode_batch(batch, open_image, len(batch) if shares_cores else self.batch_size)

        def decode_and_embed(batch: Sequence[Source]) -> list[tuple[Source, Embedding | UserError]]:
            return self._embed_batch(decode_batch(batch))

        batches = itertools.batched(sources, self.batch_size, strict=False)
        if self.device.type == "cpu" and not shares_cores:
            worker_count = thread_count if process.is_standalone else min(thread_count, MAX_HOST_WORKER_COUNT)
            with closing(map_in_threads(decode_and_embed, batches, worker_count)) as embedded_batches:
                for embedded_batch in embedded_batches:
                    yield from embedded_batch
        else:
            with closing(map_in_threads(decode_batch, batches, process.get_core_count())) as decoded_batches:
                for decoded_batch in decoded_batches:
                    yield from self._embed_batch(decoded_batch)

    def _decode_batch[Source](
        self, sources: Sequence[Source], open_image: ImageOpener[Source], padded_size: int
    ) -> _DecodedBatch[Source]:
        width, height = self.preprocessing.size
        pixels = np.zeros((padded_size, height, width, 3), np.uint8)
        errors = {}
        for index, source in enumerate(sources):
            try:
                with open_image(source, max(width, height)) as image:
                    pixels[index] = self.preprocessing.resize_image(image)
            except UserError as error:
                errors[index] = error
        return _DecodedBatch(sources, pixels, errors)

    def _embed_batch[Source](
        self, batch: _DecodedBatch[Source]
    ) -> list[tuple[Source, Embedding | UserError]]:
        embed_in_chunks = partial(self._embed_pixels, batch.pixels, len(batch.sources))
        with self.network_lock:
            embeddings, self.chunk_size = retry_with_smaller_batch(embed_in_chunks, self.chunk_size)
        return [
            (source, batch.errors.get(index, embeddings[index])) for index, source in enumerate(batch.sources)
        ]

    @torch.inference_mode()
    def _embed_pixels(self, pixels: np.ndarray, image_count: int, chunk_size: int) -> list[Embedding]:
        """Embed the first `image_count` rows of `pixels`. Any further results are padding."""
        device_pixels = torch.from_numpy(pixels).to(self.device)  # (batch, height, width, 3)
        with autocast(self.device, torch.float32), use_exact_convolutions(self.device):
            features, feature_maps = self._run_network(device_pixels, image_count, chunk_size)
            if self.flip:  # the grid is not averaged, because it encodes positions
                mirrored_features, _ = self._run_network(device_pixels.flip(2), image_count, chunk_size)
                features = (features + mirrored_features) / 2
        vectors = features.contiguous().cpu().numpy()
        if not self.grid_side:
            return list(map(Embedding, vectors))
        grids = np.concatenate([self._pool_feature_map(feature_map) for feature_map in feature_maps])
        return list(map(Embedding, vectors, grids, strict=False))

    def _run_network(
        self, pixels: Tensor, image_count: int, chunk_size: int
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return the features of the batch, and the last feature map of each chunk that contains an image."""
        chunks = pixels.split(chunk_size)
        used_chunks = chunks[: math.ceil(image_count / chunk_size)]
        normalized_chunks = ((chunk - self.mean) / self.std for chunk in used_chunks)
        results = [self.network(chunk.to(self.dtype).permute(0, 3, 1, 2)) for chunk in normalized_chunks]
        outputs, feature_maps = zip(*results, strict=True)
        padding = outputs[:1] * (len(chunks) - len(outputs))
        return self.network.apply_head(torch.cat(outputs + padding)).float(), feature_maps

    def _pool_feature_map(self, feature_map: Tensor) -> np.ndarray:
        """Return a chunk's grids. Pooling runs on the CPU, because MPS supports only integer factors."""
        output_side = min(self.grid_side, *feature_map.shape[2:])
        pooled = F.adaptive_avg_pool2d(feature_map.cpu().float(), output_side)
        return pooled.flatten(2).mT.clamp(-FLOAT16_MAX, FLOAT16_MAX).half().contiguous().numpy()
