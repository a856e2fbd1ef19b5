"""One thread that captions the queued requests, in batches of those with the same decoding options."""

import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from guidecap.api.captioner import Captioner
from guidecap.api.result import CaptionResult
from guidecap.captioner.context import Context


@dataclass(frozen=True, eq=False)
class CaptionJob:
    image: bytes = field(repr=False)
    context: Context
    candidate_count: int
    overrides: Mapping[str, object]  # of the captioner's `decode` parameters
    future: Future[CaptionResult] = field(default_factory=Future)

    def has_same_options(self, other: CaptionJob) -> bool:
        return (self.candidate_count, self.overrides) == (other.candidate_count, other.overrides)


class CaptionBatcher:
    """No job waits for a batch to fill: a batch consists of the jobs that arrived during the previous one."""

    def __init__(self, captioner: Captioner) -> None:
        self.captioner = captioner
        self._queue: list[CaptionJob] = []
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(1)

    def submit_job(self, job: CaptionJob) -> None:
        with self._lock:
            self._queue.append(job)
        self._executor.submit(self._process_next_batch)

    def cancel_job(self, job: CaptionJob) -> None:
        """Remove `job` from the queue, unless its batch has started."""
        with self._lock:
            if job in self._queue:
                self._queue.remove(job)

    def stop_worker(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def _process_next_batch(self) -> None:
        """Caption the oldest job, with the next ones that have its options."""
        with self._lock:
            batch = [job for job in self._queue if job.has_same_options(self._queue[0])]
            del batch[self.captioner.batch_size :]
            self._queue = [job for job in self._queue if job not in batch]
        if batch := [job for job in batch if job.future.set_running_or_notify_cancel()]:
            self._caption_batch(batch)

    def _caption_batch(self, batch: list[CaptionJob]) -> None:
        images = [job.image for job in batch]
        contexts = [job.context for job in batch]
        try:
            results = list(
                self.captioner.stream(
                    images, batch[0].candidate_count, context=contexts, **batch[0].overrides
                )
            )
        except Exception as error:
            if len(batch) == 1:
                batch[0].future.set_exception(error)
                return
            for job in batch:  # the cause may be one image, or the memory that the batch needs
                self._caption_batch([job])
        else:
            for job, result in zip(batch, results, strict=True):
                job.future.set_result(result)
