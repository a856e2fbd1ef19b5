"""The cache of drafts: one file per image, which the worker writes and the server reads."""

from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from guidecap.base.atomic import write_bytes_atomically


class Draft(BaseModel):
    model_key: str  # a hash of the model, its decoding parameters and the image's context
    model_name: str
    captions: list[str]  # best first
    confidence: float | None = None


DRAFT_LIST = TypeAdapter(list[Draft])


class DraftCache:
    def __init__(self, store_directory: Path) -> None:
        self._directory = store_directory / "drafts"

    def read_drafts(self, sha256: str) -> list[Draft]:
        """Return the drafts of all models, the latest first."""
        try:
            return DRAFT_LIST.validate_json((self._directory / f"{sha256}.json").read_bytes())
        except FileNotFoundError, ValidationError:
            return []

    def add_draft(self, sha256: str, draft: Draft) -> None:
        """Keep the earlier drafts too: a page may still show one, and saving it must not hide its origin."""
        drafts = [draft, *(other for other in self.read_drafts(sha256) if other != draft)]
        write_bytes_atomically(self._directory / f"{sha256}.json", DRAFT_LIST.dump_json(drafts))
