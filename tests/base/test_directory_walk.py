"""Recursive directory listings."""

import pytest

from guidecap.base.directory_walk import walk_directory


def test_walk_skips_ignored_names_and_does_not_follow_directory_symlinks(tmp_path):
    for name in "b.jpg", "a/c.jpg", "a/Thumbs.db", ".hidden/d.jpg", "excluded/e.jpg", "a/excluded":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "file_link").symlink_to("b.jpg")
    (tmp_path / "dangling_link").symlink_to("missing")
    (tmp_path / "a/directory_link").symlink_to(tmp_path)

    listing = walk_directory(str(tmp_path), is_excluded=lambda name: name == "excluded")

    expected_names = ["a/c.jpg", "b.jpg", "dangling_link", "file_link"]
    assert listing.files == [f"{tmp_path}/{name}" for name in expected_names]
    assert listing.directory_symlinks == [f"{tmp_path}/a/directory_link"]


def test_missing_directory_raises_unless_errors_are_ignored(tmp_path):
    missing_directory = str(tmp_path / "missing")
    with pytest.raises(FileNotFoundError):
        walk_directory(missing_directory)
    assert walk_directory(missing_directory, ignore_errors=True) == ([], [])
