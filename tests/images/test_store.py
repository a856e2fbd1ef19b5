"""A corrupt feature store may lose rows, but never returns an incorrect one."""

import hashlib
import sqlite3

import numpy as np
import pytest

from guidecap.base.errors import UserError
from guidecap.images.store import open_store

CACHE_KEY = "key"
ROWS = {
    hashlib.sha256(bytes(seed)).hexdigest(): np.random.default_rng(seed).random(1500, np.float32)
    for seed in range(6)
}


def add_missing_rows(store_directory):
    """Add the `ROWS` that are missing from the store, verify every row, and return the number added."""
    with open_store(store_directory, CACHE_KEY, should_lock=True) as store:
        missing_hashes = ROWS.keys() - store.read_hashes()
        store.add_rows((sha256, ROWS[sha256]) for sha256 in sorted(missing_hashes))
        for sha256, vector in ROWS.items():
            np.testing.assert_array_equal(store.read_row(sha256), vector)
    return len(missing_hashes)


@pytest.fixture
def store_file(tmp_path):
    add_missing_rows(tmp_path)
    return tmp_path / f"{CACHE_KEY}.sqlite"


@pytest.mark.parametrize("fill_byte", [b"\x00", b"\xff"])
def test_store_recovers_from_an_overwritten_byte_range(store_file, fill_byte):
    content = store_file.read_bytes()
    for start in [*range(0, len(content), 2048), content.index(b"CREATE"), content.index(b"vector")]:
        store_file.write_bytes(content[:start] + fill_byte * 64 + content[start + 64 :])
        add_missing_rows(store_file.parent)
        assert add_missing_rows(store_file.parent) == 0


def test_truncated_store_is_recreated(store_file, capsys):
    store_file.write_bytes(store_file.read_bytes()[:10_000])
    assert add_missing_rows(store_file.parent) == len(ROWS)
    assert "is corrupt; recreating it" in capsys.readouterr().err


def test_vector_under_another_hash_is_deleted(store_file):
    first_hash, second_hash, *_ = ROWS
    with sqlite3.connect(store_file) as database:
        database.execute("DELETE FROM features WHERE sha256 = ?", [first_hash])
        database.execute("UPDATE features SET sha256 = ? WHERE sha256 = ?", [first_hash, second_hash])
    database.close()
    assert add_missing_rows(store_file.parent) == 2


def test_full_disk_on_write_preserves_existing_rows(store_file):
    with (
        pytest.raises(UserError, match="disk is full"),
        open_store(store_file.parent, CACHE_KEY, should_lock=True) as store,
    ):
        store.database.execute("PRAGMA max_page_count = 1")
        store.add_rows([("another", np.ones(9000, np.float32))])
    assert add_missing_rows(store_file.parent) == 0


def test_full_disk_on_open_preserves_existing_rows(store_file, monkeypatch):
    class FullDiskConnection(sqlite3.Connection):
        def executescript(self, script):
            super().executescript("PRAGMA max_page_count = 1; CREATE TABLE more AS SELECT zeroblob(99999)")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="disk is full"):
        patch.setattr(sqlite3, "connect", FullDiskConnection)
        add_missing_rows(store_file.parent)
    assert add_missing_rows(store_file.parent) == 0
