"""Embeddings of images and captions, cached in the pipeline's feature store.

The stores are opened without their lock, which would make `dvc repro` wait until the review ends.
"""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property

import numpy as np
import torch

from guidecap.base import paths
from guidecap.base.errors import UserError
from guidecap.datasets.inventory import ListedImage
from guidecap.evaluation.cached_inference import resolve_store_identity
from guidecap.images.backbone import Backbone, Embedding
from guidecap.images.extraction import compute_cache_keys
from guidecap.images.hdf5 import FeatureOrigin
from guidecap.images.store import FeatureStore, compute_cache_key, open_store
from guidecap.pretrained.hub import Checkpoint
from guidecap.pretrained.siglip_text import SiglipTextEncoder, SiglipTokenizer
from guidecap.runner.fingerprints import compute_fingerprint, read_library_sources
from guidecap.server.review.image_files import open_listed_image

TEXT_ENCODER_FILE = "guidecap/pretrained/siglip_text.py"


class ImageEmbedder:
    """Computes exactly the rows that the `features` and `grid` stages would. `stack` closes the stores."""

    def __init__(self, backbone: Backbone, origin: FeatureOrigin, stack: ExitStack) -> None:
        self.backbone = backbone
        self.origin, fingerprint = resolve_store_identity(backbone, origin)
        cache_keys = compute_cache_keys(self.origin, backbone.device, fingerprint, backbone.grid_side)
        self._stores = [_open_unlocked_store(cache_key, stack) for cache_key in cache_keys]
        self.feature_store = self._stores[0]

    def embed_images(self, images: Sequence[ListedImage]) -> dict[str, Embedding]:
        """Return the embeddings by SHA-256, without those of unreadable images."""
        stored_hashes = set.intersection(*(store.read_hashes() for store in self._stores))
        embeddings = {
            image.sha256: Embedding(*(store.read_row(image.sha256) for store in self._stores))
            for image in images
            if image.sha256 in stored_hashes
        }
        missing_images = [image for image in images if image.sha256 not in stored_hashes]
        new_embeddings = {
            image.sha256: result
            for image, result in self.backbone.embed_images(missing_images, open_listed_image)
            if not isinstance(result, UserError)
        }
        for field_index, store in enumerate(self._stores):
            store.add_rows(
                (sha256, np.asarray(value[field_index])) for sha256, value in new_embeddings.items()
            )
            store.flush_rows()
        return embeddings | new_embeddings


class TextEmbedder:
    """The text encoder of the SigLIP model in `origin`, loaded only if a text is not in the store."""

    def __init__(self, origin: FeatureOrigin, device: torch.device, stack: ExitStack) -> None:
        self._checkpoint = Checkpoint(origin.backbone, origin.revision)
        self._device = device
        fingerprint = compute_fingerprint([TEXT_ENCODER_FILE], read_library_sources())
        self._store = _open_unlocked_store(compute_cache_key(origin, device, fingerprint), stack)

    def read_stored_embeddings(self, texts: Iterable[str]) -> dict[str, np.ndarray]:
        stored_hashes = self._store.read_hashes()
        hash_by_text = {text: _hash_caption(text) for text in texts}
        return {text: self._store.read_row(key) for text, key in hash_by_text.items() if key in stored_hashes}

    def embed_texts(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        token_ids = list(map(self._tokenizer.encode_truncated, texts))
        embeddings = self._encoder.embed_sequences(token_ids).cpu().numpy()
        self._store.add_rows(zip(map(_hash_caption, texts), embeddings, strict=True))
        self._store.flush_rows()
        return dict(zip(texts, embeddings, strict=True))

    @cached_property
    def _tokenizer(self) -> SiglipTokenizer:
        return SiglipTokenizer(self._checkpoint)

    @cached_property
    def _encoder(self) -> SiglipTextEncoder:
        return SiglipTextEncoder(self._checkpoint, self._tokenizer, self._device)


def _open_unlocked_store(cache_key: str, stack: ExitStack) -> FeatureStore:
    return stack.enter_context(open_store(paths.get_store_directory() / "features", cache_key, False))


def _hash_caption(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
