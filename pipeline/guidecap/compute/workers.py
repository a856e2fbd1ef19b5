"""Run one batch per core. On a shared batch, torch's threads would synchronize after every operation."""

import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor

import torch

from guidecap.compute import process

_worker_state = threading.local()


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T], worker_count: int) -> Generator[R]:
    """Yield `function(item)` in the order of `items`, with at most `2 * worker_count` items read ahead.

    In a standalone process, each worker uses one torch thread.
    """
    previous_thread_count = torch.get_num_threads()
    cancel_event = threading.Event()
    executor = ThreadPoolExecutor(worker_count, initializer=_initialize_worker, initargs=(cancel_event,))
    try:
        yield from executor.map(function, items, buffersize=2 * worker_count)
    finally:
        cancel_event.set()
        executor.shutdown(cancel_futures=True)
        if process.is_standalone:
            torch.set_num_threads(previous_thread_count)  # a worker's setting is the default of later threads


def raise_if_cancelled() -> None:
    """Raise `CancelledError` in a worker whose `map_in_threads` has ended.

    A long-running function calls this periodically, so that Ctrl-C or an error does not wait for it.
    """
    if hasattr(_worker_state, "cancel_event") and _worker_state.cancel_event.is_set():
        raise CancelledError


def _initialize_worker(cancel_event: threading.Event) -> None:
    _worker_state.cancel_event = cancel_event
    if process.is_standalone:
        torch.get_num_threads()  # a thread's first call copies the process's setting, so it must come first
        torch.set_num_threads(1)
