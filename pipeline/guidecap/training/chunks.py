"""Runs an epoch in chunks with checkpoints between them, so that an interruption loses little work."""

import time
from collections.abc import Callable, Sequence
from typing import Any

SAVE_INTERVAL_SECONDS = 30.0


class ChunkRunner:
    """Holds the results of the current epoch's completed chunks, by phase (such as "train" or "val")."""

    def __init__(self, save_checkpoint: Callable[[], None] = lambda: None) -> None:
        self.results_by_phase: dict[str, list[Any]] = {}
        self.save_checkpoint = save_checkpoint
        self.last_save_time = time.monotonic()

    def get_results(self, phase: str) -> Sequence[Any]:
        return self.results_by_phase.get(phase, [])

    def run_chunks[T](self, phase: str, run_chunk: Callable[[int], T], chunk_count: int) -> Sequence[T]:
        """Call `run_chunk(chunk_index)` for each chunk that has no result yet, and return all results.

        `run_chunk` must derive its random seeds from `chunk_index`.
        """
        results = self.results_by_phase.setdefault(phase, [])
        for chunk_index in range(len(results), chunk_count):
            results.append(run_chunk(chunk_index))
            if time.monotonic() - self.last_save_time > SAVE_INTERVAL_SECONDS:
                self.save_checkpoint()
                self.last_save_time = time.monotonic()
        return results
