"""Remember that a captioner passed its probe, so that the same code on the same machine does not rerun it."""

import hashlib
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import torch

from guidecap.base import paths
from guidecap.captioner.manifest import Manifest
from guidecap.compute.device import describe_hardware

NUMERICAL_LIBRARIES = ("numpy", "peft", "pillow", "scipy", "timm", "tokenizers", "transformers")


def get_marker_file(manifest: Manifest, device: torch.device) -> Path:
    """Return a path that is specific to the captioner's files, guidecap's source and what it runs on."""
    environment = (describe_hardware(device), *map(version, NUMERICAL_LIBRARIES))
    digest = hashlib.sha256(f"{manifest.model_dump_json()} {environment}".encode())
    for source_file in sorted(paths.PACKAGE.rglob("*.py")):
        digest.update(source_file.read_bytes())
    return paths.get_user_cache_directory() / "probes" / digest.hexdigest()[:32]


def create_marker_file(marker_file: Path) -> None:
    with suppress(OSError):  # with a read-only cache, the probe runs on every load
        marker_file.parent.mkdir(parents=True, exist_ok=True)
        marker_file.touch()
