"""The dataset's images with their current captions, and the translation of an edit into corrections."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from pydantic import BaseModel, Field

from guidecap.base.errors import UserError
from guidecap.datasets.corrections import (
    MAX_CAPTION_LENGTH,
    Correction,
    CorrectionLog,
    Origin,
    Update,
    apply_corrections,
    has_same_words,
    normalize_caption,
)
from guidecap.datasets.inventory import ListedImage
from guidecap.datasets.origin import hash_text
from guidecap.text.tokens import tokenize_words


class EditedCaption(BaseModel):
    text: str = Field(min_length=1)
    draft: str | None = Field(default=None, min_length=1)  # the model output that the editor started from


class ImageState(NamedTuple):
    image: ListedImage
    revision: int
    corrections: tuple[Correction, ...]
    origin_by_text: dict[str, Origin]  # the distinct current captions
    is_reviewed: bool

    def create_update(self, corrections: Sequence[Correction]) -> Update:
        label = self.image.name.encode(errors="backslashreplace").decode()  # a name may not be valid UTF-8
        return Update(self.image.sha256, label, self.revision, tuple(corrections))


class Catalog:
    def __init__(self, images: Sequence[ListedImage], log: CorrectionLog) -> None:
        self._log = log
        self._read_count = log.read_count
        self._appended_hashes: set[str] = set()
        self.states = {image.sha256: self._read_state(image) for image in images}  # in order of name

    def append_updates(self, updates: Sequence[Update]) -> None:
        """Write `updates` to disk. `states` has them after the next `refresh_states`."""
        self._log.append(updates)
        self._appended_hashes.update(update.sha256 for update in updates)

    def refresh_states(self) -> list[ImageState]:
        """Update `states`, and return those that changed. Only another process's write rereads them all."""
        self._log.refresh()
        hashes = self._appended_hashes if self._log.read_count == self._read_count else self.states
        states = (self._read_state(self.states[sha256].image) for sha256 in hashes)
        changed_states = [state for state in states if state != self.states[state.image.sha256]]
        self.states.update((state.image.sha256, state) for state in changed_states)
        self._read_count = self._log.read_count
        self._appended_hashes = set()
        return changed_states

    def list_accepted_texts(self, sha256: str) -> list[str]:
        """Return every text that was ever saved for the image as an unedited draft."""
        corrections = (item for record in self._log.get_history(sha256) for item in record.corrections)
        return [item.text for item in corrections if item.resolve_origin() == Origin.ACCEPTED]

    def _read_state(self, image: ListedImage) -> ImageState:
        corrections = self._log.get_corrections(image.sha256)
        captions = apply_corrections(image.captions, corrections)
        origin_by_text = {normalize_caption(caption.text): caption.origin for caption in captions}
        is_reviewed = (
            bool(captions)
            and Origin.DATASET not in origin_by_text.values()
            and not any(correction.unreviewed for correction in corrections)
        )
        return ImageState(
            image, self._log.get_revision(image.sha256), corrections, origin_by_text, is_reviewed
        )


def build_corrections(
    state: ImageState, captions: Sequence[EditedCaption], model_texts: Collection[str]
) -> list[Correction]:
    """Return the corrections after which the image has exactly `captions`, all of them reviewed.

    An unchanged caption keeps its origin. A new one that is among `model_texts` is an accepted draft.
    """
    draft_by_text = {normalize_caption(caption.text): caption.draft for caption in captions}
    original_by_text = {normalize_caption(text): text for text in state.image.captions}
    removed_originals = iter(
        dict.fromkeys(text for text in state.image.captions if normalize_caption(text) not in draft_by_text)
    )
    previous_by_text = {item.text: item for item in state.corrections if item.origin != Origin.CONFIRMED}
    model_hashes = set(map(hash_text, model_texts))
    corrections: list[Correction] = []
    for text, draft in draft_by_text.items():
        validate_caption(text, state.image.name)
        if text in original_by_text:
            originals = dict.fromkeys(
                item for item in state.image.captions if normalize_caption(item) == text
            )
            is_copied_draft = state.origin_by_text.get(text) == Origin.ACCEPTED
            origin = Origin.ACCEPTED if is_copied_draft else Origin.CONFIRMED
            corrections += (Correction(text=text, origin=origin, replaces=item) for item in originals)
            continue
        if previous := previous_by_text.get(text):
            origin = previous.origin
            draft = previous.draft
        elif hash_text(text) in model_hashes or (draft and has_same_words(text, draft)):
            origin = Origin.ACCEPTED
            draft = None
        else:
            origin = Origin.EDITED if draft else Origin.WRITTEN
        replaces = next(removed_originals, None)
        corrections.append(Correction(text=text, origin=origin, replaces=replaces, draft=draft))
    deletions = [Correction(text="", origin=Origin.WRITTEN, replaces=text) for text in removed_originals]
    return corrections + deletions


def validate_caption(text: str, image_name: str) -> None:
    if not tokenize_words(text):
        raise UserError("a caption would have no word", location=image_name)
    if len(text) > MAX_CAPTION_LENGTH:
        cause = f"a caption would have {len(text):,} characters, and the limit is {MAX_CAPTION_LENGTH:,}"
        raise UserError(cause, location=image_name)
