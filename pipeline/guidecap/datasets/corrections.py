"""The project's caption corrections: an append-only JSON Lines file, keyed by each image's SHA-256.

A record holds all the corrections of one image, and supersedes that image's earlier records. Records are
ordered by their fields and not by their position, so git can merge two files by taking the lines of both.

`dvc exp apply` and `git checkout` replace the file with an older one. Each record is therefore also written
to a journal that git ignores, from which `CorrectionLog` restores it. Stages read only the tracked file.
"""

import os
import shutil
import threading
import unicodedata
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from filelock import FileLock
from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from guidecap.base import paths
from guidecap.base.atomic import replace_atomically
from guidecap.base.errors import UserError
from guidecap.text.tokens import tokenize_terms, tokenize_words

MAX_CAPTION_LENGTH = 2_000
NO_CORRECTIONS = b"\n"  # the initial content: DVC warns about an empty dependency


class Origin(StrEnum):
    DATASET = "dataset"  # not corrected
    CONFIRMED = "confirmed"  # the dataset's caption, checked by a person
    WRITTEN = "written"  # written or corrected by a person
    EDITED = "edited"  # a model's draft that a person changed
    ACCEPTED = "accepted"  # a model's unedited draft: training data, but never a reference


def normalize_caption(text: str) -> str:
    """Normalize `text` like the dataset's captions."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def has_same_words(text: str, draft: str) -> bool:
    """Ignore case and punctuation, as the metrics do: such an edit would still match `draft` exactly."""
    return tokenize_terms(text) == tokenize_terms(draft)


def _validate_text(text: str) -> str:
    if text.strip() and not tokenize_words(text):
        raise ValueError("a caption must contain a word")
    return normalize_caption(text)


class Correction(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    # Empty to delete the caption that it `replaces`.
    text: Annotated[str, Field(max_length=MAX_CAPTION_LENGTH), AfterValidator(_validate_text)]
    origin: Origin
    replaces: str | None = None  # one of the dataset's captions
    draft: str | None = None  # the model output from which `text` was edited
    unreviewed: Literal[True] | None = None  # set by search and replace, if no one has checked the image

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if self.origin == Origin.DATASET:
            raise ValueError('origin="dataset" is not a correction')
        if self.replaces is None and (not self.text or self.origin == Origin.CONFIRMED):
            raise ValueError("`replaces` is required to delete or confirm a caption")
        return self

    def resolve_origin(self) -> Origin:
        """Return `origin`, or `ACCEPTED` if `text` has the words of `draft`."""
        is_unedited = self.draft is not None and has_same_words(self.text, self.draft)
        return Origin.ACCEPTED if is_unedited else self.origin


class Record(BaseModel):
    """One line of the file."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    path: str  # a label for readers of the file; `sha256` identifies the image
    corrections: tuple[Correction, ...]
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    revision: PositiveInt
    time: AwareDatetime  # orders equal revisions from two git branches

    @property
    def key(self) -> RecordKey:
        return self.sha256, self.revision, self.time


type RecordKey = tuple[str, int, datetime]
type CorrectionsByImage = Mapping[str, Sequence[Correction]]  # by SHA-256, in order of the first correction


class Caption(NamedTuple):
    text: str
    origin: Origin
    replaces: str | None  # the dataset's caption from which it derives


class Update(NamedTuple):
    sha256: str
    path: str
    revision: int  # the image's revision that the caller has seen
    corrections: Sequence[Correction]


class RevisionConflictError(UserError):
    def __init__(self, updates: Sequence[Update]) -> None:
        super().__init__(
            "another editor has changed this image's captions",
            location=updates[0].path,
            hint="Nothing was saved: check its current captions, and repeat the edit.",
        )
        self.sha256s = [update.sha256 for update in updates]


def apply_corrections(dataset_captions: Sequence[str], corrections: Iterable[Correction]) -> list[Caption]:
    """Return an image's captions after `corrections`.

    If the dataset no longer has the caption that one replaces, its text is added, unless it only confirms.
    A text that was since copied into the dataset keeps its origin, so an accepted draft remains one.
    """
    captions = [Caption(text, Origin.DATASET, text) for text in dataset_captions]
    for correction in corrections:
        caption = Caption(correction.text, correction.resolve_origin(), correction.replaces)
        for original_text in correction.replaces, correction.text:
            replaced = (original_text, Origin.DATASET, original_text)
            if replaced in captions:
                caption = caption._replace(replaces=original_text)
                captions = [caption if other == replaced else other for other in captions]
                break
        if caption.origin != Origin.CONFIRMED and all(other.text != caption.text for other in captions):
            captions.append(caption)
    return [caption for caption in captions if caption.text]


def read_corrections(project_directory: Path) -> CorrectionsByImage:
    """Return the current corrections in the project's tracked file, which may be absent."""
    return select_current_corrections(_read_records(project_directory / paths.CORRECTIONS))


def select_current_corrections(records: Iterable[Record]) -> CorrectionsByImage:
    histories = _group_by_image(records).values()
    return {
        history[-1].sha256: history[-1].corrections
        for history in sorted(histories, key=lambda history: (history[0].time, history[0].sha256))
        if history[-1].corrections
    }


def count_reverted_records(project_directory: Path) -> int:
    """Return the number of records that are in the project's journal, but not in its tracked file."""
    journal_keys = {record.key for record in _read_records(project_directory / paths.CORRECTIONS_JOURNAL)}
    tracked_keys = {record.key for record in _read_records(project_directory / paths.CORRECTIONS)}
    return len(journal_keys - tracked_keys)


def parse_records(content: bytes, location: object) -> list[Record]:
    """Parse the file's `content`. An interrupted write is ignored."""
    lines = content.removeprefix(BOM_UTF8).splitlines(keepends=True)
    records = []
    for line_number, line in enumerate(lines, 1):
        if not line.strip() or _is_truncated(line):
            continue
        try:
            records.append(Record.model_validate_json(line))
        except ValidationError as error:
            details = error.errors()[0]
            cause = ": ".join(filter(None, [".".join(map(str, details["loc"])), details["msg"]]))
            raise UserError(
                cause, location=f"{location}, line {line_number}", hint="Correct or delete the line."
            ) from None
    return records


class CorrectionLog:
    """Reads and appends a project's corrections. Several threads and processes may do so concurrently.

    The files are reread only after another process has changed them.
    """

    def __init__(self, project_directory: Path) -> None:
        self._file = project_directory.absolute() / paths.CORRECTIONS
        self._journal = project_directory.absolute() / paths.CORRECTIONS_JOURNAL
        self._journal.parent.mkdir(exist_ok=True)
        self._thread_lock = threading.Lock()
        self._file_lock = FileLock(self._journal.with_name("lock"))
        self._signatures: dict[Path, object] = {}
        self._histories: dict[str, list[Record]] = {}
        self._missing_records: dict[Path, list[Record]] = {}  # that only the other file has
        self.read_count = 0  # increases whenever `refresh` or `append` reads the files
        self.refresh()
        self.restored_count = len(self._missing_records[self._file])
        self.append([])

    def get_history(self, sha256: str) -> list[Record]:
        return list(self._histories.get(sha256, []))

    def get_corrections(self, sha256: str) -> tuple[Correction, ...]:
        history = self._histories.get(sha256)
        return history[-1].corrections if history else ()

    def get_revision(self, sha256: str) -> int:
        """Return a number that increases with each record of the image, including a merged one."""
        history = self._histories.get(sha256)
        return max(len(history), history[-1].revision) if history else 0

    def refresh(self) -> bool:
        """Reread the files if another process has changed them, and return whether it has."""
        with self._thread_lock, self._file_lock:
            return self._read_changed_files()

    def append(self, updates: Sequence[Update]) -> list[int]:
        """Write all of `updates` to disk or none of them, and return their new revisions."""
        if len({update.sha256 for update in updates}) < len(updates):
            raise ValueError("`updates` has two entries for one image")
        with self._thread_lock, self._file_lock:
            self._read_changed_files()
            conflicts = [update for update in updates if update.revision != self.get_revision(update.sha256)]
            if conflicts:
                raise RevisionConflictError(conflicts)
            time = datetime.now(UTC)
            records = [
                Record(path=path, corrections=tuple(items), sha256=sha256, revision=revision + 1, time=time)
                for sha256, path, revision, items in updates
            ]
            self._signatures = {}  # after a failed write, the files must be reread
            self._signatures = {
                file: _append_records(file, self._missing_records[file] + records)
                for file in (self._journal, self._file)
            }
            self._missing_records = {self._journal: [], self._file: []}
            for record in records:
                self._histories.setdefault(record.sha256, []).append(record)
        return [record.revision for record in records]

    def _read_changed_files(self) -> bool:
        signatures = {file: _read_signature(file) for file in (self._journal, self._file)}
        if signatures == self._signatures:
            return False
        file_records = {file: {record.key: record for record in _read_records(file)} for file in signatures}
        all_records = file_records[self._journal] | file_records[self._file]  # a manual edit takes precedence
        self._missing_records = {
            file: [record for key, record in all_records.items() if records.get(key) != record]
            for file, records in file_records.items()
        }
        self._histories = _group_by_image(all_records.values())
        self._signatures = signatures
        self.read_count += 1
        return True


def _group_by_image(records: Iterable[Record]) -> dict[str, list[Record]]:
    """Return each image's records, oldest first."""
    histories = defaultdict(list)
    for record in sorted(records, key=lambda record: record.key):
        histories[record.sha256].append(record)
    return dict(histories)


def _read_records(file: Path) -> list[Record]:
    return parse_records(file.read_bytes(), file) if file.exists() else []


def _read_signature(file: Path) -> object:
    if not file.exists():
        return None
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _is_truncated(line: bytes) -> bool:
    """Return whether `line` has no line ending and is invalid JSON."""
    if line.endswith((b"\n", b"\r")):
        return False
    try:
        from_json(line)
    except ValueError:
        return True
    return False


def _append_records(file: Path, records: Sequence[Record]) -> object:
    """Append `records` atomically, and return the new signature of `file`."""
    lines = b"".join(record.model_dump_json(exclude_none=True).encode() + b"\n" for record in records)
    if len(records) == 1 and file.exists():  # readers ignore a partial line, so this is atomic in place
        _append_lines(file, lines)
    elif records or not file.exists():
        with replace_atomically(file) as temporary_path:
            if file.exists():
                shutil.copyfile(file, temporary_path)
            _append_lines(temporary_path, lines)
    return _read_signature(file)


def _append_lines(file: Path, lines: bytes) -> None:
    """Append `lines` durably, after removing or terminating a last line that has no newline."""
    with file.open("rb+") as stream:
        size = stream.seek(0, os.SEEK_END)
        stream.seek(max(size - 1, 0))
        if stream.read(1) not in (b"", b"\n"):
            last_line = file.read_bytes().splitlines(keepends=True)[-1]
            if _is_truncated(last_line.removeprefix(BOM_UTF8)):
                stream.truncate(size - len(last_line))
            else:
                lines = b"\n" + lines
        stream.seek(0, os.SEEK_END)
        stream.write(lines)
        stream.flush()
        os.fsync(stream.fileno())
