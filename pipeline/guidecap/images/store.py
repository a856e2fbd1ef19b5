"""A cache of features keyed by image hash, so that each image is embedded once across all experiments."""

import hashlib
import sqlite3
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from filelock import FileLock, Timeout

from guidecap.base.errors import UserError
from guidecap.base.progress import log_message
from guidecap.compute.device import describe_hardware
from guidecap.images.hdf5 import FeatureOrigin

FLUSH_INTERVAL_SECONDS = 5.0  # approximately the maximum work that a killed run loses
MAX_PENDING_ROW_COUNT = 256
CHECKSUM_SQL = "crc32(CAST(sha256 || vector AS BLOB))"
# A corrupt schema raises SQLITE_ERROR.
CORRUPTION_ERROR_CODES = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR}


def compute_cache_key(origin: FeatureOrigin, device: torch.device, code_fingerprint: str) -> str:
    """Return a hash of every input, other than the image, that determines an image's features."""
    library_versions = map(version, ["pillow", "timm", "transformers"])
    inputs = (origin, describe_hardware(device), code_fingerprint, *library_versions)
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]


class FeatureStore:
    """One SQLite file per cache key. Transactions ensure that a row is either complete or absent."""

    def __init__(self, path: Path) -> None:
        self.pending_rows: list[tuple[str, bytes]] = []
        self.last_flush_time = time.monotonic()
        if not self._open_database(path):
            log_message(f"features: {path} is corrupt; recreating it.")
            self.database.close()
            path.unlink(missing_ok=True)
            self._open_database(path)

    def _open_database(self, path: Path) -> bool:
        """Connect, delete the rows that fail their checksum, and return whether the database is intact."""
        self.database = sqlite3.connect(path, timeout=600)
        self.database.create_function("crc32", 1, zlib.crc32)
        try:
            self.database.executescript(
                "CREATE TABLE IF NOT EXISTS features (sha256 TEXT PRIMARY KEY, vector BLOB, checksum);"
                f"DELETE FROM features WHERE checksum IS NOT {CHECKSUM_SQL} OR typeof(vector) != 'blob'"
            )
            return self.database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        except UnicodeDecodeError:  # SQLite's message quotes the corrupt bytes
            return False
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 0xFF not in CORRUPTION_ERROR_CODES:
                raise
            return False

    def read_hashes(self) -> set[str]:
        return {sha256 for (sha256,) in self.database.execute("SELECT sha256 FROM features")}

    def read_row(self, sha256: str) -> np.ndarray:
        self.flush_rows()
        (vector,) = self.database.execute("SELECT vector FROM features WHERE sha256 = ?", [sha256]).fetchone()
        return safetensors.numpy.load(vector)["row"]

    def add_rows(self, rows: Iterable[tuple[str, np.ndarray]]) -> None:
        self.pending_rows += ((sha256, safetensors.numpy.save({"row": vector})) for sha256, vector in rows)
        is_flush_due = time.monotonic() - self.last_flush_time > FLUSH_INTERVAL_SECONDS
        if is_flush_due or len(self.pending_rows) >= MAX_PENDING_ROW_COUNT:
            self.flush_rows()

    def flush_rows(self) -> None:
        if not self.pending_rows:
            return
        row_sql = f"SELECT *, {CHECKSUM_SQL} FROM (SELECT ? AS sha256, ? AS vector)"
        with self.database:
            self.database.executemany(f"INSERT OR IGNORE INTO features {row_sql}", self.pending_rows)
        self.pending_rows = []
        self.last_flush_time = time.monotonic()


@contextmanager
def open_store(store_directory: Path, cache_key: str, should_lock: bool) -> Iterator[FeatureStore]:
    """Yield the store for `cache_key`, and flush it on exit.

    With `should_lock`, a concurrent run waits and then reuses the rows. One process per group takes the lock.
    """
    store_directory.mkdir(parents=True, exist_ok=True)
    path = store_directory / f"{cache_key}.sqlite"
    with ExitStack() as stack:
        if should_lock:
            lock = FileLock(path.with_suffix(".lock"))
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except Timeout:
                log_message("features: waiting for another run that is using the same backbone.")
                stack.enter_context(lock)
        try:
            store = FeatureStore(path)
            stack.callback(store.database.close)
            try:
                yield store
            finally:
                store.flush_rows()
        except sqlite3.Error as error:
            raise UserError(str(error), location=path, hint="Free disk space, or delete this file.") from None
