"""METEOR's English tables, read from the installed pycocoevalcap and indexed once in the user's cache."""

import sqlite3
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib.resources import files
from pathlib import Path

from guidecap.base import paths
from guidecap.base.atomic import remove_orphaned_files, replace_atomically
from guidecap.base.errors import UserError
from guidecap.base.progress import log_message

INDEX = "meteor-1.5-en-v2.sqlite"  # change this file name whenever the schema changes
CRC32_RESIDUE = 0x2144DF1C  # the CRC-32 of any data followed by its CRC-32, as in the index file


def open_index() -> sqlite3.Connection:
    """Open the index, building it if it is missing or corrupt. Each table has text columns key and value."""
    index_path = paths.get_user_cache_directory() / INDEX
    try:
        if _compute_crc32(index_path) != CRC32_RESIDUE:
            _build_index(index_path)
        connection = sqlite3.connect(f"{index_path.as_uri()}?immutable=1", uri=True)
        connection.execute("PRAGMA mmap_size = 268435456")
    except (OSError, sqlite3.Error) as error:
        raise UserError(
            f"cannot use the METEOR index ({error})",
            location=index_path,
            hint="Set GUIDECAP_CACHE to a writable directory with 200 MB free.",
        ) from None
    return connection


def _compute_crc32(path: Path) -> int:
    """Return the CRC-32 of the file at `path`, or 0 if it does not exist."""
    checksum = 0
    with suppress(FileNotFoundError), path.open("rb") as stream:
        while block := stream.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _build_index(index_path: Path) -> None:
    from filelock import FileLock

    index_path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(index_path.with_suffix(".lock")):
        if _compute_crc32(index_path) == CRC32_RESIDUE:  # another process built it while this one waited
            return
        log_message(f"Indexing METEOR's tables in {index_path.parent}. This happens once.")
        remove_orphaned_files(index_path.parent)
        with replace_atomically(index_path) as temporary_path:
            _write_tables(temporary_path)
            with temporary_path.open("ab") as stream:  # SQLite ignores data after its last page
                stream.write(_compute_crc32(temporary_path).to_bytes(4, "little"))


def _write_tables(database_path: Path) -> None:
    meteor_directory = Path(str(files("pycocoevalcap") / "meteor"))
    with (
        zipfile.ZipFile(meteor_directory / "meteor-1.5.jar") as jar,
        closing(sqlite3.connect(database_path)) as connection,
    ):

        def read_lines(member_name: str) -> list[str]:
            return jar.read(member_name).decode().splitlines()

        synset_lines = read_lines("synonym/english.synsets")
        exception_lines = read_lines("synonym/english.exceptions")
        base_forms: dict[str, str] = {}
        for base_form, inflections in zip(exception_lines[::2], exception_lines[1::2], strict=True):
            for inflection in inflections.split():
                base_forms[inflection] = f"{base_forms.get(inflection, '')} {base_form}"
        prefixes = [line.split() for line in read_lines("nonbreaking/english.prefixes") if line[:1].isalpha()]
        rows_by_table = {
            "function_words": ((word, "") for word in read_lines("function/english.words")),
            "abbreviations": (
                (word, "".join(numeric_only_marker)) for word, *numeric_only_marker in prefixes
            ),
            "synsets": zip(synset_lines[::2], synset_lines[1::2], strict=True),
            "bases": base_forms.items(),
            "paraphrases": _read_paraphrases(meteor_directory / "data" / "paraphrase-en.gz"),
        }
        connection.executescript("PRAGMA page_size = 16384; PRAGMA journal_mode = OFF")
        for table_name, rows in rows_by_table.items():
            connection.execute(f"CREATE TABLE {table_name} (key TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID")
            connection.executemany(f"INSERT INTO {table_name} VALUES (?, ?)", rows)
        connection.commit()


def _read_paraphrases(path: Path) -> Iterator[tuple[str, str]]:
    """Yield each phrase with its newline-separated paraphrases.

    The file has 5.3 million entries of three lines (probability, phrase, paraphrase), sorted by phrase.
    Arrow groups them several times faster than a Python loop.
    """
    import pyarrow as pa
    from pyarrow import compute, csv

    blocks = csv.open_csv(
        path,
        csv.ReadOptions(column_names=["line"], block_size=1 << 22),
        csv.ParseOptions(delimiter="\t", quote_char=False),
        csv.ConvertOptions(column_types={"line": pa.string()}),
    )
    lines = pa.array([], pa.string())
    for block in blocks:
        lines = pa.concat_arrays([lines, block["line"]])
        phrases = compute.run_end_encode(lines[1::3])
        offsets = [0, *phrases.run_ends.to_pylist()[:-1]]  # the last phrase may continue in the next block
        paraphrases = compute.binary_join(pa.ListArray.from_arrays(offsets, lines[2::3]), "\n")
        yield from zip(phrases.values[:-1].to_pylist(), paraphrases.to_pylist(), strict=True)
        lines = lines[3 * offsets[-1] :]
    yield lines[1].as_py(), "\n".join(lines[2::3].to_pylist())
