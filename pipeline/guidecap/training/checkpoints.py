"""Training checkpoints, stored outside the stage outputs that DVC deletes."""

import hashlib
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from guidecap.base.atomic import remove_orphaned_files, replace_atomically
from guidecap.base.progress import log_message
from guidecap.compute import distributed
from guidecap.compute.device import describe_hardware

DIGEST_SIZE = hashlib.sha256().digest_size
MAX_EXTENDABLE_RUN_COUNT = 4  # a checkpoint is five times the size of the trainable weights


@dataclass(frozen=True)
class TrainingCheckpoint:
    """A file with the SHA-256 digest of a serialized state, then that state. Only rank 0 accesses it."""

    path: Path

    def save(self, state: dict[str, Any]) -> None:
        if distributed.get_rank() != 0:
            return
        buffer = io.BytesIO()
        torch.save(state, buffer)
        content = buffer.getbuffer()
        with replace_atomically(self.path) as temporary_path, temporary_path.open("wb") as stream:
            stream.write(hashlib.sha256(content).digest())
            stream.write(content)

    def load(self) -> dict[str, Any] | None:
        """Return the saved state in every process, or None if the file is missing or corrupt."""
        should_read = distributed.get_rank() == 0 and self.path.exists()
        return distributed.gather_objects(self._read_state() if should_read else None)[0]

    def _read_state(self) -> dict[str, Any] | None:
        with self.path.open("rb") as stream:  # not memory-mapped: Windows cannot replace a mapped file
            expected_digest = stream.read(DIGEST_SIZE)
            content = stream.read()
        if hashlib.sha256(content).digest() == expected_digest:
            return torch.load(io.BytesIO(content), "cpu", weights_only=True)
        log_message(f"{self.path} is corrupt, so training restarts.")
        return None


@contextmanager
def open_checkpoints(directory: Path, device: torch.device) -> Iterator[Callable[[int], TrainingCheckpoint]]:
    """Lock `directory`, and yield a function from a member index to its checkpoint for this hardware.

    Runs with the same inputs share `directory`, so the lock serializes them.
    """
    distributed.require_same_value(directory.name, "the inputs of this stage")
    hardware = (describe_hardware(device), torch.get_num_threads(), distributed.get_world_size())
    hardware_hash = hashlib.sha256(repr((hardware, version("transformers"))).encode()).hexdigest()[:12]

    def get_checkpoint(member_index: int) -> TrainingCheckpoint:
        return TrainingCheckpoint(directory / f"{hardware_hash}-{member_index}.checkpoint")

    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / "lock") if distributed.get_rank() == 0 else nullcontext():
        if distributed.get_rank() == 0:
            remove_orphaned_files(directory)
        yield get_checkpoint


def prune_extendable_runs(current_directory: Path) -> None:
    """Delete the checkpoints in all but the most recently used siblings of `current_directory`."""
    os.utime(current_directory)
    directories = sorted(current_directory.parent.glob("*/"), key=os.path.getmtime, reverse=True)
    directories = [directory for directory in directories if any(directory.glob("*.checkpoint"))]
    for directory in directories[MAX_EXTENDABLE_RUN_COUNT:]:
        for checkpoint_file in directory.glob("*.checkpoint"):
            checkpoint_file.unlink(missing_ok=True)
