"""A checkpoint in a local directory is identified by its content."""

import os
import shutil

import pytest

from guidecap.base.errors import UserError
from guidecap.pretrained import local_checkpoints
from guidecap.pretrained.hub import Checkpoint, split_revision

WEIGHT_SIZE = local_checkpoints.MIN_CACHED_FILE_SIZE


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GUIDECAP_CACHE", str(tmp_path / "cache"))
    directory = tmp_path / "my model@2"
    directory.mkdir()
    (directory / "config.json").write_text("{}")
    (directory / "model.safetensors").write_bytes(b"0" * WEIGHT_SIZE)
    return directory


def compute_revision(directory):
    return Checkpoint.resolve_reference(str(directory)).revision


@pytest.mark.parametrize(
    ("file_name", "is_used"),
    [
        ("config.json", True),
        ("chat_template.jinja", True),
        ("modeling_custom.py", True),
        ("README.md", False),
        ("optimizer.pt", False),
        ("pytorch_model.bin", False),
    ],
)
def test_revision_follows_only_the_files_that_transformers_reads(file_name, is_used, directory):
    old_revision = compute_revision(directory)
    (directory / file_name).write_text("new")
    assert (compute_revision(directory) != old_revision) == is_used


def test_weights_are_hashed_again_only_after_a_write_even_if_mtime_is_restored(directory, monkeypatch):
    old_revision = compute_revision(directory)
    hashed_names = []
    hash_file = local_checkpoints.hash_file
    monkeypatch.setattr(
        local_checkpoints, "hash_file", lambda file: hashed_names.append(file.name) or hash_file(file)
    )
    assert compute_revision(directory) == old_revision
    assert hashed_names == ["config.json"]

    weights_file = directory / "model.safetensors"
    stat = weights_file.stat()
    while weights_file.stat().st_ctime_ns == stat.st_ctime_ns:  # the clock has a granularity of milliseconds
        weights_file.write_bytes(b"1" * WEIGHT_SIZE)
        os.utime(weights_file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert compute_revision(directory) != old_revision


def test_relative_path_is_found_from_an_experiment_copy_and_from_outside_the_project(
    directory, tmp_path, monkeypatch
):
    checkpoint = Checkpoint.resolve_reference("./my model@2")
    pinned_reference = f"{checkpoint.name}@{checkpoint.revision}"
    assert split_revision(pinned_reference) == ("./my model@2", compute_revision(directory))
    monkeypatch.chdir(tmp_path / "cache")
    assert Checkpoint.resolve_reference(pinned_reference).download_weights() == directory
    monkeypatch.setenv("DVC_ROOT", str(tmp_path))
    assert Checkpoint.resolve_reference("./my model@2") == checkpoint


def test_changed_or_deleted_directory_is_rejected_but_its_bundle_is_not(directory, tmp_path):
    reference = (str(directory), compute_revision(directory))
    Checkpoint(*reference).write_bundle(tmp_path / "bundle")
    (directory / "config.json").write_text("[]")
    with pytest.raises(UserError, match="my model@2: the checkpoint's files have changed"):
        Checkpoint(*reference).download_weights()
    shutil.rmtree(directory)
    with pytest.raises(UserError, match=r"does not exist.*export\.bundle_backbone"):
        Checkpoint(*reference).download_weights()
    assert (
        Checkpoint.find_bundled(*reference, tmp_path / "bundle").fetch_file("config.json").read_text() == "{}"
    )


def test_directory_without_a_model_is_rejected(directory):
    (directory / "model.safetensors").rename(directory / "adapter_model.safetensors")
    with pytest.raises(UserError, match=r"it needs config\.json and weights"):
        compute_revision(directory)
    with pytest.raises(UserError, match="the directory does not exist"):
        compute_revision(directory / "missing")
