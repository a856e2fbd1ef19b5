"""The state that all tabs share: the queues, the saved captions and the changes that can be undone."""

import itertools
import secrets
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from guidecap.base.errors import UserError
from guidecap.datasets.corrections import Correction, Origin, RevisionConflictError, Update
from guidecap.datasets.splits import MIN_REFERENCE_COUNT
from guidecap.server.review.catalog import Catalog, EditedCaption, ImageState, build_corrections
from guidecap.server.review.drafts import DraftCache
from guidecap.server.review.messages import CaptionChanges, Cursor
from guidecap.server.review.replacement import ReplacementPlan, ReplacementRule, plan_replacement
from guidecap.server.review.worker_client import WorkerClient

type QueueName = Literal["uncaptioned", "unchecked", "all"]
type Change = list[tuple[Sequence[Correction], Update]]  # each update, after the corrections that it replaced

# A new ranking does not move this many uncaptioned images, so that their drafts are ready in time.
PINNED_COUNT = 4
PREFETCH_COUNT = 3
DRAFT_AHEAD_COUNT = 16


class ConflictError(UserError):
    """The captions have changed since the page read them."""


class ViewRequest(BaseModel):
    queue: QueueName | None = None  # None selects the first one that has images
    query: str = Field(default="", max_length=1000)  # filters the queue `all`
    sha256: str | None = None  # the image that the page shows


class ReviewSession:
    """Its public methods are thread-safe."""

    def __init__(self, catalog: Catalog, draft_cache: DraftCache, worker: WorkerClient) -> None:
        self._catalog = catalog
        self._draft_cache = draft_cache
        self._worker = worker
        self._lock = threading.Lock()
        self._random_order = sorted(catalog.states)  # by hash, for the images that are not ranked yet
        self._pinned_hashes: list[str] = []
        self._skipped_hashes: frozenset[str] = frozenset()
        self._cursor: Cursor | None = None
        # By change id: each image's corrections before the change, and its update.
        self._changes: dict[str, Change] = {}
        self._send_captions(catalog.states.values())

    def get_state(self, sha256: str) -> ImageState:
        if sha256 not in self._catalog.states:
            raise UserError("The dataset has no image with this SHA-256", hint="Reload the page.")
        return self._catalog.states[sha256]

    def build_view(self, request: ViewRequest) -> dict[str, Any]:
        """Return the current image, the images that follow it and the progress, and move the cursor there."""
        with self._lock:
            self._refresh_states()
            states = self._catalog.states
            pending_hashes: dict[str, set[str]] = {"uncaptioned": set(), "unchecked": set()}
            for sha256, state in states.items():
                if not state.is_reviewed:
                    pending_hashes["unchecked" if state.origin_by_text else "uncaptioned"].add(sha256)
            default_queue = next((name for name, hashes in pending_hashes.items() if hashes), "all")
            queue = request.queue or default_queue
            current_item = self._describe_image(request.sha256) if request.sha256 else None
            queue_hashes = pending_hashes.get(queue, set())
            ordered_hashes: Iterable[str]
            if queue == "all":
                ordered_hashes = self._search_images(request.query, request.sha256)
            else:
                ordered_hashes = self._order_images(queue, queue_hashes - self._skipped_hashes)
            other_hashes = (sha256 for sha256 in ordered_hashes if sha256 != request.sha256)
            upcoming_hashes = list(itertools.islice(other_hashes, DRAFT_AHEAD_COUNT))
            is_current_pending = request.sha256 and (queue == "all" or request.sha256 in queue_hashes)
            self._move_cursor(
                [str(request.sha256), *upcoming_hashes] if is_current_pending else upcoming_hashes
            )
            return {
                "queue": queue,
                "current": current_item,
                "upcoming": list(map(self._describe_image, upcoming_hashes[:PREFETCH_COUNT])),
                "counts": {name: len(hashes) for name, hashes in pending_hashes.items()}
                | {"all": len(states)},
                "reviewed_count": len(states) - sum(map(len, pending_hashes.values())),
                "skipped_count": len(queue_hashes & self._skipped_hashes),
                "missing_reference_count": self._count_missing_references(),
                **self._worker.status._asdict(),
            }

    def skip_image(self, sha256: str) -> None:
        with self._lock:
            self._skipped_hashes |= {self.get_state(sha256).image.sha256}

    def save_captions(self, sha256: str, revision: int, captions: Sequence[EditedCaption]) -> str:
        """Write the image's captions to disk, and return the id of the change."""
        with self._lock:
            self._refresh_states()
            state = self.get_state(sha256)
            model_texts = [text for draft in self._draft_cache.read_drafts(sha256) for text in draft.captions]
            model_texts += self._catalog.list_accepted_texts(sha256)
            update = state.create_update(build_corrections(state, captions, model_texts))
            return self._apply_updates([update._replace(revision=revision)])

    def preview_replacement(self, rule: ReplacementRule) -> ReplacementPlan:
        with self._lock:
            self._refresh_states()
            states = list(self._catalog.states.values())
        return plan_replacement(states, rule)

    def apply_replacement(self, rule: ReplacementRule, previewed_digest: str) -> tuple[str, int]:
        """Return the id of the change, and the number of captions that it changed."""
        plan = self.preview_replacement(rule)
        if plan.compute_digest() != previewed_digest:
            raise ConflictError("Nothing was replaced, because captions have changed since the preview")
        with self._lock:
            return self._apply_updates(plan.updates), len(plan.matches)

    def undo_change(self, change_id: str) -> None:
        """Restore the corrections from before the change, unless its images have changed again."""
        with self._lock:
            self._refresh_states()
            if change_id not in self._changes:
                raise ConflictError("The change was made before the server restarted")
            updates = []
            for previous_corrections, update in self._changes[change_id]:
                state = self.get_state(update.sha256)
                if state.corrections != update.corrections:
                    raise RevisionConflictError([update])
                updates.append(state.create_update(previous_corrections))
            self._catalog.append_updates(updates)
            del self._changes[change_id]

    def _apply_updates(self, updates: list[Update]) -> str:
        change: Change = [(self.get_state(update.sha256).corrections, update) for update in updates]
        self._catalog.append_updates(updates)
        change_id = secrets.token_hex(8)  # a counter would repeat after a restart
        self._changes[change_id] = change
        return change_id

    def _refresh_states(self) -> None:
        if changed_states := self._catalog.refresh_states():
            self._send_captions(changed_states)

    def _send_captions(self, states: Collection[ImageState]) -> None:
        captions_by_hash = {state.image.sha256: list(state.origin_by_text) for state in states}
        unreviewed_hashes = {state.image.sha256 for state in states if not state.is_reviewed}
        self._worker.send_request(CaptionChanges(captions_by_hash, unreviewed_hashes))

    def _move_cursor(self, draft_hashes: list[str]) -> None:
        cursor = Cursor(draft_hashes, self._pinned_hashes, self._skipped_hashes)
        if cursor != self._cursor:
            self._cursor = cursor
            self._worker.send_request(cursor)

    def _order_images(self, queue: str, hashes: set[str]) -> Iterable[str]:
        ranking = self._worker.ranking
        if queue == "unchecked":  # these wait for their rank, since a random one is seldom wrong
            unranked_hashes = self._random_order if self._worker.status.has_failed else []
            return filter(hashes.__contains__, dict.fromkeys([*ranking.suspicions, *unranked_hashes]))
        order = dict.fromkeys([*self._pinned_hashes, *ranking.uncaptioned_hashes, *self._random_order])
        ordered_hashes = list(filter(hashes.__contains__, order))
        self._pinned_hashes = ordered_hashes[:PINNED_COUNT]
        return ordered_hashes

    def _search_images(self, query: str, start_hash: str | None) -> Iterator[str]:
        """Yield the images whose name or caption contains `query`, cyclically from `start_hash`."""
        hashes = list(self._catalog.states)
        start = hashes.index(start_hash) if start_hash else 0
        folded_query = query.strip().casefold()
        for sha256 in hashes[start:] + hashes[:start]:
            state = self._catalog.states[sha256]
            if folded_query in "\n".join([state.image.name, *state.origin_by_text]).casefold():
                yield sha256

    def _count_missing_references(self) -> int:
        """Return how many more images need a caption other than an accepted draft before training can run."""
        references = (
            state
            for state in self._catalog.states.values()
            if state.origin_by_text and set(state.origin_by_text.values()) != {Origin.ACCEPTED}
        )
        return MIN_REFERENCE_COUNT - len(list(itertools.islice(references, MIN_REFERENCE_COUNT)))

    def _describe_image(self, sha256: str) -> dict[str, Any]:
        state = self.get_state(sha256)
        drafts = self._draft_cache.read_drafts(sha256)
        suspicion = self._worker.ranking.suspicions.get(sha256)
        source_draft_by_text = {correction.text: correction.draft for correction in state.corrections}
        is_suspected = suspicion and not state.is_reviewed and suspicion.caption in state.origin_by_text
        return {
            "sha256": sha256,
            "name": state.image.name,
            "split": state.image.split,
            "revision": state.revision,
            "is_reviewed": state.is_reviewed,
            "captions": [
                {
                    "text": text,
                    "origin": origin,
                    "draft": text if origin == Origin.ACCEPTED else source_draft_by_text.get(text),
                }
                for text, origin in state.origin_by_text.items()
            ],
            "draft": drafts[0].model_dump() if drafts else None,
            "suspicion": suspicion._asdict() if suspicion and is_suspected else None,
        }
