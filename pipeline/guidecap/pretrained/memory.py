"""Reject a model that cannot fit in this machine's memory, before its weights are downloaded."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from guidecap.base.errors import UserError
from guidecap.compute.device import find_device

CGROUP_LIMIT_FILE = Path("/sys/fs/cgroup/memory.max")  # a container's limit in bytes, or "max"
MIN_WORKING_MEMORY = 10**9  # bytes, for torch itself and one image's activations


def get_memory_limit() -> int:
    """Return the total memory, in bytes, of the device that models run on."""
    device = find_device()
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limit = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        limit = min(limit, int(CGROUP_LIMIT_FILE.read_text()))
    return limit


def require_memory(location: str, weight_size: int) -> None:
    """Raise `UserError` unless weights of `weight_size` bytes fit on the device."""
    required_size = weight_size + MIN_WORKING_MEMORY
    limit = get_memory_limit()
    if required_size > limit:
        device_name = "GPU" if find_device().type == "cuda" else "machine"
        raise UserError(
            f"this model needs at least {required_size / 1e9:,.1f} GB of memory, "
            f"and this {device_name} has {limit / 1e9:,.1f} GB",
            location=location,
            hint="Choose a smaller checkpoint, or a machine with more memory.",
        )
