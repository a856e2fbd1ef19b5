"""Build METEOR's index from a small fake pycocoevalcap package."""

import gzip
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from guidecap.base.atomic import replace_atomically
from guidecap.base.errors import UserError
from guidecap.scoring.meteor import tables

# This spans several of the CSV reader's blocks, so that a phrase's entries cross a block boundary.
PARAPHRASES = {
    f"phrase {phrase_index:04}": [f"another wording, number {index}" for index in range(500)]
    for phrase_index in range(400)
}


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    meteor_directory = tmp_path / "package" / "meteor"
    (meteor_directory / "data").mkdir(parents=True)
    with zipfile.ZipFile(meteor_directory / "meteor-1.5.jar", "w") as jar:
        jar.writestr("function/english.words", "the\n")
        jar.writestr("nonbreaking/english.prefixes", "#comment\nvs\n")
        jar.writestr("synonym/english.synsets", "goose\n1 2\n")
        jar.writestr("synonym/english.exceptions", "goose\ngeese\n")
    text = "".join(
        f"0.5\n{phrase}\n{paraphrase}\n"
        for phrase, paraphrases in PARAPHRASES.items()
        for paraphrase in paraphrases
    )
    (meteor_directory / "data" / "paraphrase-en.gz").write_bytes(gzip.compress(text.encode(), 1))
    monkeypatch.setattr(tables, "files", lambda package: meteor_directory.parent)
    monkeypatch.setenv("GUIDECAP_CACHE", str(tmp_path / "my cache #1"))
    return tmp_path / "my cache #1"


def read_paraphrases():
    rows = tables.open_index().execute("SELECT key, value FROM paraphrases")
    return {phrase: paraphrases.split("\n") for phrase, paraphrases in rows}


def test_concurrent_callers_build_index_once_without_writing_to_package(cache_directory, capsys):
    package_directory = cache_directory.parent / "package"
    package_paths = sorted(package_directory.rglob("*"))
    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(read_paraphrases) for _ in range(2)]
    assert all(future.result() == PARAPHRASES for future in futures)
    assert capsys.readouterr().err.count("Indexing") == 1
    assert sorted(package_directory.rglob("*")) == package_paths


def test_interrupted_build_leaves_no_index(cache_directory, monkeypatch):
    def read_then_interrupt(path):
        yield "a", "b"
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(tables, "_read_paraphrases", read_then_interrupt)
        with pytest.raises(KeyboardInterrupt):
            tables.open_index()
    assert not (cache_directory / tables.INDEX).exists()
    assert read_paraphrases() == PARAPHRASES


def test_build_removes_temporary_file_of_killed_process(cache_directory):
    unfinished_write = replace_atomically(cache_directory / tables.INDEX)
    orphaned_path = unfinished_write.__enter__()  # a killed process never calls __exit__
    orphaned_path.write_text("incomplete index")
    assert read_paraphrases() == PARAPHRASES
    assert not orphaned_path.exists()


@pytest.mark.parametrize(
    "corrupt_bytes",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: bytes(len(data)),
        lambda data: data.replace(b"number 499", bytes(10), 1),
    ],
    ids=["truncated", "emptied", "zeroed", "one word zeroed"],
)
def test_corrupt_index_is_rebuilt_once(cache_directory, capsys, corrupt_bytes):
    tables.open_index().close()
    index_path = cache_directory / tables.INDEX
    index_path.write_bytes(corrupt_bytes(index_path.read_bytes()))
    assert read_paraphrases() == read_paraphrases() == PARAPHRASES
    assert capsys.readouterr().err.count("Indexing") == 2


def test_unwritable_cache_error_names_environment_variable(cache_directory):
    cache_directory.write_text("a file instead of a directory")
    with pytest.raises(UserError, match="GUIDECAP_CACHE"):
        tables.open_index()
