"""Hash and decode every image, so that a corrupt file is reported before any slow stage starts."""

import hashlib
import itertools
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from guidecap.base.progress import track_progress
from guidecap.images.decoding import BadImageError
from guidecap.images.duplicates import compute_signature

FILES_PER_TASK = 32  # scheduling a task costs more than decoding one small file
MAX_THREAD_COUNT = 8


class ValidatedImage(NamedTuple):
    sha256: str
    signature: bytes
    pixel_count: int


def validate_images(paths: list[str]) -> dict[str, ValidatedImage | BadImageError]:
    """Return the hash and signature of each of `paths`, or the error that prevents its use."""
    batches = itertools.batched(paths, FILES_PER_TASK, strict=False)
    results: dict[str, ValidatedImage | BadImageError] = {}
    with (
        track_progress("Checking images", len(paths), "images") as advance,
        ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREAD_COUNT)) as executor,
    ):
        for batch_results in executor.map(_validate_batch, batches):
            results |= batch_results
            advance(len(batch_results))
    return results


def _validate_batch(paths: Iterable[str]) -> dict[str, ValidatedImage | BadImageError]:
    return {path: _validate_image(path) for path in paths}


def _validate_image(path: str) -> ValidatedImage | BadImageError:
    try:
        path.encode()
        data = Path(path).read_bytes()
        return ValidatedImage(hashlib.sha256(data).hexdigest(), *compute_signature(data))
    except BadImageError as error:
        # A new exception has no traceback, which would keep the file's bytes in memory.
        return BadImageError(error.cause_text, hint=error.hint_text)
    except OSError as error:
        return BadImageError(f"the file cannot be read ({error.strerror})")
    except UnicodeEncodeError:
        return BadImageError("the file name is not valid UTF-8", hint="Rename the file.")
