"""The background process: it drafts the images ahead of the cursor, and embeds and ranks the others."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NoReturn

from guidecap.base import paths
from guidecap.base.errors import UserError
from guidecap.base.progress import log_message
from guidecap.captioner.manifest import MANIFEST_FILE
from guidecap.compute.process import retain_freed_memory
from guidecap.pretrained.hub import SIGLIP_MODELS
from guidecap.server.review.drafter import Drafter
from guidecap.server.review.drafts import DraftCache
from guidecap.server.review.embeddings import TextEmbedder
from guidecap.server.review.messages import CaptionChanges, Cursor, Ranking, Status, WorkerSetup
from guidecap.server.review.ranker import Ranker

IDLE_TIMEOUT_SECONDS = 0.5
RETRY_INTERVAL_SECONDS = 15
URGENT_DRAFT_COUNT = 2  # the current image and the next: nothing else is computed before their drafts
# A file is unreadable while DVC moves it to its cache, and a download may fail.
RECOVERABLE_ERRORS = (UserError, OSError, sqlite3.Error)


class Worker:
    """The working directory must be the project's."""

    def __init__(self, setup: WorkerSetup, send_result: Callable[[Status | Ranking], None]) -> None:
        self._setup = setup
        self._send_result = send_result
        self._images = {image.sha256: image for image in setup.images}
        self._draft_cache = DraftCache(paths.get_store_directory())
        self._ranker = Ranker(self._images, setup.config.bow.language)
        self._drafter: Drafter | None = None
        self._loaded_manifest: bytes | None = None
        self._draft_hashes: list[str] = []
        self._drafted_hashes: set[str] = set()  # by the current drafter, or unreadable
        self._errors: dict[str, tuple[str, float]] = {}  # by task: its message, and the time of its retry

    def process_requests(self, requests: SimpleQueue[CaptionChanges | Cursor]) -> NoReturn:
        retain_freed_memory()
        timeout = 0.0
        while True:
            with suppress(Empty):
                self.apply_request(requests.get(timeout=timeout))
                while True:
                    self.apply_request(requests.get_nowait())
            timeout = 0 if self.run_step() else IDLE_TIMEOUT_SECONDS

    def apply_request(self, request: CaptionChanges | Cursor) -> None:
        self._ranker.apply_request(request)
        if isinstance(request, Cursor):
            self._draft_hashes = request.draft_hashes

    def run_step(self) -> bool:
        """Do a few seconds of work, and return whether there was any."""
        has_worked = self._run_task(self._load_latest_model)
        if self._drafter:
            has_worked |= self._run_task(self._publish_ranking)
            has_worked |= self._run_task(self._draft_next_image)
            is_waiting = not self._drafted_hashes.issuperset(self._draft_hashes[:URGENT_DRAFT_COUNT])
            if not is_waiting or self._errors:
                has_worked |= self._run_task(self._ranker.embed_next_batch)
        self._send_result(self._describe_status())
        return has_worked

    def _run_task(self, task: Callable[[], bool]) -> bool:
        """Run `task`, unless it failed recently. A failure stops no other task."""
        previous_message, retry_time = self._errors.get(task.__name__, (None, 0))
        if time.monotonic() < retry_time:
            return False
        try:
            has_worked = task()
        except RECOVERABLE_ERRORS as error:
            if str(error) != previous_message:
                log_message(f"review: {error}")
            self._errors[task.__name__] = (str(error), time.monotonic() + RETRY_INTERVAL_SECONDS)
            return False
        self._errors.pop(task.__name__, None)
        return has_worked

    def _load_latest_model(self) -> bool:
        """`export` deletes the captioner, and writes its manifest last. Meanwhile the loaded one is used."""
        manifest_file = paths.CAPTIONER / MANIFEST_FILE
        manifest = manifest_file.read_bytes() if manifest_file.exists() else None
        if self._drafter and manifest in (None, self._loaded_manifest):
            return False
        if not self._errors:
            self._send_result(Status("Loading the model…"))
        if manifest is None:
            drafter = Drafter.build_untuned(self._setup.config)
        else:
            drafter = Drafter.load_exported(self._setup.trust_code)
        embedder = drafter.embedders[0]
        text_embedder = None
        if embedder.origin.backbone in SIGLIP_MODELS:
            text_embedder = TextEmbedder(embedder.origin, embedder.backbone.device, drafter.exit_stack)
        self._ranker.set_embedders(embedder, text_embedder)
        if self._drafter:
            self._drafter.exit_stack.close()
        self._drafter = drafter
        self._loaded_manifest = manifest
        self._drafted_hashes = set()
        return True

    def _publish_ranking(self) -> bool:
        if ranking := self._ranker.compute_ranking_if_due():
            self._send_result(ranking)
        return ranking is not None

    def _draft_next_image(self) -> bool:
        assert self._drafter
        for sha256 in self._draft_hashes:
            if sha256 in self._drafted_hashes:
                continue
            self._drafted_hashes.add(sha256)  # first, so that one image's error does not block the others
            image = self._images[sha256]
            model_key = self._drafter.compute_model_key(image)
            cached_drafts = self._draft_cache.read_drafts(sha256)
            cached_draft = next((draft for draft in cached_drafts if draft.model_key == model_key), None)
            if draft := cached_draft or self._drafter.draft_image(image):
                self._draft_cache.add_draft(sha256, draft)
            return True
        return False

    def _describe_status(self) -> Status:
        if self._errors:
            return Status(" ".join(message for message, _ in self._errors.values()), has_failed=True)
        if image_count := len(self._ranker.list_pending_images()):
            return Status(f"Images to embed: {image_count:,}")
        if text_count := len(self._ranker.list_pending_texts()):
            return Status(f"Captions to embed: {text_count:,}")
        return Status("Ranking…" if self._ranker.is_outdated else "")
