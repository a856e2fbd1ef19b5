"""Embed the images and captions a batch at a time, and keep the ranking up to date."""

import itertools
import time
from collections.abc import Mapping
from functools import cache

import numpy as np
import torch

from guidecap.datasets.inventory import ListedImage
from guidecap.pretrained.siglip_text import BATCH_SIZE as TEXT_BATCH_SIZE
from guidecap.server.review.embeddings import ImageEmbedder, TextEmbedder
from guidecap.server.review.messages import CaptionChanges, Cursor, Ranking, Suspicion
from guidecap.server.review.ordering import (
    MAX_CANDIDATE_COUNT,
    rank_suspicious_images,
    select_informative_images,
)
from guidecap.text.params import Language

RANKED_CANDIDATE_COUNT = 32
MAX_FEATURE_WIDTH = 1024  # the probe is cubic in it
RANKING_INTERVAL_FACTOR = 4  # the minimum pause after a ranking, as a multiple of its duration


class Ranker:
    def __init__(self, images: Mapping[str, ListedImage], language: Language) -> None:
        self._images = images
        self._language = language
        self._captions: dict[str, list[str]] = {sha256: [] for sha256 in sorted(images)}  # in random order
        self._unreviewed_hashes: set[str] = set()
        self._cursor = Cursor([], [], frozenset())
        self._next_ranking_time = 0.0
        self.is_outdated = False
        self._features: dict[str, np.ndarray] = {}
        self._text_embeddings: dict[str, np.ndarray] = {}
        self._unreadable_hashes: set[str] = set()

    def apply_request(self, request: CaptionChanges | Cursor) -> None:
        if isinstance(request, Cursor):
            self.is_outdated |= request.pinned_hashes != self._cursor.pinned_hashes
            self._cursor = request
        else:
            self._captions |= request.captions_by_hash
            self._unreviewed_hashes -= request.captions_by_hash.keys()
            self._unreviewed_hashes |= request.unreviewed_hashes
            self.is_outdated = True

    def set_embedders(self, image_embedder: ImageEmbedder, text_embedder: TextEmbedder | None) -> None:
        """Replace all embeddings with those that the embedders' stores have."""
        self._image_embedder = image_embedder
        self._text_embedder = text_embedder
        store = image_embedder.feature_store
        stored_hashes = store.read_hashes() & self._images.keys()
        self._features = {sha256: _reduce_width(store.read_row(sha256)) for sha256 in stored_hashes}
        texts = itertools.chain.from_iterable(self._captions.values())
        self._text_embeddings = text_embedder.read_stored_embeddings(texts) if text_embedder else {}
        self.is_outdated = True

    def list_pending_images(self) -> list[str]:
        excluded_hashes = self._features.keys() | self._unreadable_hashes
        candidate_hashes = set(self._list_candidates())
        return [
            sha256
            for sha256, captions in self._captions.items()
            if (captions or sha256 in candidate_hashes) and sha256 not in excluded_hashes
        ]

    def list_pending_texts(self) -> list[str]:
        """Return the unreviewed captions of embedded images that lack an embedding themselves."""
        if not self._text_embedder:
            return []
        hashes = sorted(self._unreviewed_hashes & self._features.keys())
        texts = dict.fromkeys(text for sha256 in hashes for text in self._captions[sha256])
        return [text for text in texts if text not in self._text_embeddings]

    def embed_next_batch(self) -> bool:
        """Embed a batch of images and one of captions, and return whether any were pending."""
        backbone = self._image_embedder.backbone
        worker_count = torch.get_num_threads() if backbone.device.type == "cpu" else 1
        hashes = self.list_pending_images()[: backbone.batch_size * worker_count]
        if hashes:
            embeddings = self._image_embedder.embed_images([self._images[sha256] for sha256 in hashes])
            self._features |= {sha256: _reduce_width(value.features) for sha256, value in embeddings.items()}
            self._unreadable_hashes |= set(hashes) - embeddings.keys()
        texts = self.list_pending_texts()[:TEXT_BATCH_SIZE]
        if texts and self._text_embedder:
            self._text_embeddings |= self._text_embedder.embed_texts(texts)
        self.is_outdated |= bool(hashes or texts)
        return bool(hashes or texts)

    def compute_ranking_if_due(self) -> Ranking | None:
        start_time = time.monotonic()
        if not self.is_outdated or start_time < self._next_ranking_time:
            return None
        self.is_outdated = False
        captioned_hashes = [
            sha256 for sha256, captions in self._captions.items() if captions and sha256 in self._features
        ]
        ranking = Ranking(self._rank_candidates(captioned_hashes), self._rank_captions(captioned_hashes))
        end_time = time.monotonic()
        self._next_ranking_time = end_time + RANKING_INTERVAL_FACTOR * (end_time - start_time)
        return ranking

    def _list_candidates(self) -> list[str]:
        """Return a random sample of the uncaptioned images, which is refilled as they are captioned."""
        skipped_hashes = self._cursor.skipped_hashes
        hashes = (key for key, captions in self._captions.items() if not (captions or key in skipped_hashes))
        return list(itertools.islice(hashes, MAX_CANDIDATE_COUNT))

    def _rank_candidates(self, captioned_hashes: list[str]) -> list[str]:
        """The pinned images count as captioned, so that the next ones are unlike them."""
        pinned_hashes = [sha256 for sha256 in self._cursor.pinned_hashes if sha256 in self._features]
        hashes = [
            key for key in self._list_candidates() if key in self._features and key not in pinned_hashes
        ]
        if not hashes:
            return []
        features = self._stack_features([*hashes, *dict.fromkeys(captioned_hashes + pinned_hashes)])
        indices = select_informative_images(
            features[: len(hashes)], features[len(hashes) :], RANKED_CANDIDATE_COUNT
        )
        return [hashes[index] for index in indices]

    def _rank_captions(self, hashes: list[str]) -> dict[str, Suspicion]:
        """An unreadable image comes first, since it would stop `dvc repro`."""
        suspicions = {
            sha256: Suspicion(self._captions[sha256][0], [], [])
            for sha256 in sorted(self._unreadable_hashes)
            if self._captions[sha256]
        }
        if not self._unreviewed_hashes.isdisjoint(hashes):
            references = [self._captions[sha256] for sha256 in hashes]
            features = self._stack_features(hashes)
            ranked = rank_suspicious_images(features, references, self._language, self._text_embeddings)
            suspicions |= {hashes[index]: suspicion for index, suspicion in ranked.items()}
        return suspicions

    def _stack_features(self, hashes: list[str]) -> np.ndarray:
        return np.stack([self._features[sha256] for sha256 in hashes])


def _reduce_width(features: np.ndarray) -> np.ndarray:
    """Project wide features at random, which approximately preserves their cosines."""
    return features @ _create_projection(len(features)) if len(features) > MAX_FEATURE_WIDTH else features


@cache
def _create_projection(width: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((width, MAX_FEATURE_WIDTH), np.float32)
