"""Make DVC run `check` again when a local checkpoint changes.

dvc.yaml cannot name that directory as a dependency, since it is optional. So an output of `check` is a
symlink to it. DVC hashes a file again only if its size or mtime has changed, and never stores this output.
"""

import shutil
from pathlib import Path

from guidecap.base import paths
from guidecap.pretrained.hub import split_revision
from guidecap.pretrained.local_checkpoints import is_local_reference, resolve_directory

LINK_PATH = paths.OUT / "checkpoint_link"


def link_checkpoint_directory(reference: str | None) -> None:
    """Write `LINK_PATH`: a symlink if `reference` is a local directory, and otherwise a small file."""
    LINK_PATH.parent.mkdir(parents=True, exist_ok=True)
    if LINK_PATH.is_dir(follow_symlinks=False):  # a copy of the project that followed the symlink
        shutil.rmtree(LINK_PATH)
    LINK_PATH.unlink(missing_ok=True)
    # In an experiment's copy, `check` always runs, and DVC would hash the files again under their new paths.
    is_workspace = paths.get_workspace_directory().resolve() == Path.cwd()
    if reference and is_local_reference(reference) and is_workspace:
        name, _ = split_revision(reference)
        LINK_PATH.symlink_to(resolve_directory(name), target_is_directory=True)
    else:
        LINK_PATH.write_bytes(b"The check stage links no checkpoint directory here.\n")
