"""The SHA-256 of image files, cached in the store so that an unchanged file is read only once."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from guidecap.base import paths
from guidecap.base.atomic import write_bytes_atomically
from guidecap.base.files import hash_file, read_json
from guidecap.base.progress import track_progress

CACHE_FILE_NAME = "image_hashes.json"  # [signature, SHA-256] by real path
THREAD_COUNT = 4


def hash_images(image_paths: list[str], root: str) -> dict[str, str]:
    """Return the hash of each readable file. Those outside `root` are temporary, and are not cached."""
    cache_file = paths.get_store_directory() / CACHE_FILE_NAME
    cache: dict[str, list[str]] = {}
    with suppress(OSError, ValueError):
        cache = read_json(cache_file)
    real_root = os.path.realpath(root)
    keys = {path: real_root + path.removeprefix(root) for path in image_paths if path.startswith(f"{root}/")}
    signatures = {path: signature for path in image_paths if (signature := _read_signature(path))}
    hashes = {}
    for path, signature in signatures.items():
        match cache.get(keys.get(path, "")):
            case [cached_signature, cached_hash] if cached_signature == signature:
                hashes[path] = cached_hash
    new_paths = [path for path in signatures if path not in hashes]
    if not new_paths:
        return hashes
    with (
        track_progress("Hashing images", len(new_paths), "images") as advance,
        ThreadPoolExecutor(THREAD_COUNT) as executor,
    ):
        for path, sha256 in zip(new_paths, executor.map(_hash_readable_file, new_paths), strict=True):
            if sha256:
                hashes[path] = sha256
            advance(1)
    cache |= {keys[path]: [signatures[path], hashes[path]] for path in keys.keys() & hashes.keys()}
    write_bytes_atomically(cache_file, json.dumps(cache).encode())
    return hashes


def _read_signature(path: str) -> str | None:
    with suppress(OSError):
        status = os.stat(path)  # noqa: PTH116 - a Path for each image is slow
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return None


def _hash_readable_file(path: str) -> str | None:
    with suppress(OSError):
        return hash_file(Path(path))
    return None
