"""Atomic file replacement."""

import errno
import stat

import pytest

from guidecap.base.atomic import replace_atomically, write_bytes_atomically


def test_failed_write_keeps_target_and_names_it(tmp_path):
    target = tmp_path / "params.yaml"
    target.write_bytes(b"old")
    with pytest.raises(OSError, match=r"params\.yaml"), replace_atomically(target) as temporary_path:
        temporary_path.write_bytes(b"ne")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert target.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [target]


def test_replacement_follows_symlink_and_keeps_mode(tmp_path):
    target = tmp_path / "target"
    target.touch()
    target.chmod(0o640)
    link = tmp_path / "link"
    link.symlink_to(target)
    write_bytes_atomically(link, b"new")
    assert link.is_symlink()
    assert target.read_bytes() == b"new"
    assert stat.S_IMODE(target.stat().st_mode) == 0o640


def test_new_file_has_default_mode(tmp_path):
    (tmp_path / "reference").touch()
    write_bytes_atomically(tmp_path / "directory/new", b"new")
    assert (tmp_path / "directory/new").stat().st_mode == (tmp_path / "reference").stat().st_mode
