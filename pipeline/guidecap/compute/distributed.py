"""Collective operations for a stage under torchrun. Without torchrun, the world size is 1."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from guidecap.base.errors import UserError

# Rank 0 may wait hours for another run to release the store's lock. torchrun detects dead processes.
PROCESS_GROUP_TIMEOUT = timedelta(days=7)


def get_rank() -> int:
    return dist.get_rank() if is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if is_initialized() else 1


def is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_local_main_process() -> bool:
    """Return whether this process writes the outputs. Each machine runs `dvc repro` in a separate clone."""
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["LOCAL_RANK"] == "0"


@contextmanager
def join_process_group(device: torch.device) -> Iterator[None]:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PROCESS_GROUP_TIMEOUT)
    yield
    dist.barrier()  # the stage succeeds on every machine or on none
    dist.destroy_process_group()


def gather_objects[T](value: T) -> list[T]:
    """Return the `value` of every process, ordered by rank."""
    values: list[Any] = [value] * get_world_size()
    if is_initialized():
        dist.all_gather_object(values, value)
    return values


def sum_across_processes(tensor: Tensor) -> Tensor:
    """Replace `tensor` in place with its sum over all processes, and return it."""
    if is_initialized():
        dist.all_reduce(tensor)
    return tensor


def require_same_value(value: object, description: str) -> None:
    """Raise `UserError` unless `value` is equal in all processes. `description` names it in the message."""
    if any(other_value != value for other_value in gather_objects(value)):
        raise UserError(
            f"The machines differ in {description}",
            hint="Use the same commit, data, packages and hardware on each machine.",
        )
