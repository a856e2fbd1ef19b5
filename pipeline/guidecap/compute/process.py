"""Process-wide settings. Stages and commands apply them; importing guidecap as a library does not."""

import atexit
import ctypes
import gc
import os
import platform
import sys
import warnings

MAX_CORE_COUNT = 16
MAX_HUB_TIMEOUT_SECONDS = 2_000_000  # epoll accepts at most 2**31 milliseconds
# Parameters of mallopt, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_ARENA_MAX = -8

# True in a stage or command, which may change global state such as torch's thread count.
is_standalone = False


def configure_process() -> None:
    """Apply the settings. Call this before importing torch, which reads the environment variables once."""
    global is_standalone
    is_standalone = True
    # Imports and YAML parsing allocate millions of objects, so the default threshold collects too often.
    gc.set_threshold(100_000)
    atexit.register(_skip_final_collection)
    # By default an idle OpenMP thread busy-waits for milliseconds, and training runs up to eight times slower
    # when another process, such as a second experiment, competes for a core.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    # oneDNN compiles one kernel per shape and caches 1,024 of them. Packed batches have more shapes.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "8192")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "8192")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    limit_hub_timeout()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # required for deterministic cuBLAS results
    # Pillow warns at half the pixel count at which images/decoding.py rejects an image.
    warnings.filterwarnings("ignore", "Image size .* could be decompression bomb")
    warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # malformed EXIF does not affect decoding


def limit_hub_timeout() -> None:
    """Lower an HF_HUB_ETAG_TIMEOUT with which huggingface_hub would raise `OverflowError` as it connects."""
    timeout_text = os.environ.get("HF_HUB_ETAG_TIMEOUT", "")
    if timeout_text.isdecimal() and int(timeout_text) > MAX_HUB_TIMEOUT_SECONDS:
        os.environ["HF_HUB_ETAG_TIMEOUT"] = str(MAX_HUB_TIMEOUT_SECONDS)


def _skip_final_collection() -> None:
    """Skip the garbage collection of torch's objects at exit, which takes about 0.3 seconds."""
    if "triton" not in sys.modules:  # its bindings would report every uncollected object as a leak
        gc.freeze()


def get_core_count() -> int:
    """Return the core count of this process. torch's thread count is unusable: torchrun sets it to 1."""
    available_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    local_process_count = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(1, min(MAX_CORE_COUNT, available_count // local_process_count))


def retain_freed_memory() -> None:
    """Make glibc reuse freed blocks.

    By default it unmaps each large tensor and page-faults the next one in, which takes 10% of the run time.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 256 << 20)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(M_ARENA_MAX, 1)
