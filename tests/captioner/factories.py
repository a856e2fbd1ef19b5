"""Captioners for tests that need no pipeline run."""

import shutil
from pathlib import Path

from guidecap.base.files import hash_file, read_json, write_json

STORED_CAPTIONER = Path(__file__).with_name("format-5")


def write_context_captioner(directory):
    """Copy the stored smolvlm captioner to `directory`, and give it the context columns brand and color."""
    shutil.copytree(STORED_CAPTIONER.with_name("format-4-smolvlm"), directory)
    vocabulary_file = directory / "vocabulary.json"
    write_json(vocabulary_file, read_json(vocabulary_file) | {"context_columns": ["brand", "color"]})
    manifest = read_json(directory / "captioner.json")
    manifest["sha256"][vocabulary_file.name] = hash_file(vocabulary_file)
    write_json(directory / "captioner.json", manifest)
    return directory
