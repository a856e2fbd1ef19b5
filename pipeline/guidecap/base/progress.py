"""Log messages and progress on stderr: a progress bar on a terminal, and periodic plain lines otherwise."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic

from guidecap.base.errors import escape_lines

LOG_INTERVAL_SECONDS = 20.0  # the longest silence of a stage or of tracked work
POLL_INTERVAL_SECONDS = 1.0
MIN_ESTIMATE_SECONDS = 3.0  # from the first result to the last one
IS_SILENT = os.environ.get("LOCAL_RANK", "0") != "0"  # under torchrun, one process per machine logs

# One function per open `_log_during_silence` block. It returns a line to log, or None under a progress bar.
_line_formatters: list[Callable[[], str | None]] = []
_last_output_time = 0.0


def log_message(message: str) -> None:
    global _last_output_time
    _last_output_time = monotonic()
    if not IS_SILENT:
        print(escape_lines(message), file=sys.stderr, flush=True)


def clamp_to_available(parameter_name: str, requested: int, available: int) -> int:
    """Return `min(requested, available)`, and log a message if that is less than `requested`."""
    if available < requested:
        log_message(
            f"{parameter_name} is reduced from {requested} to {available}, the maximum for this dataset."
        )
    return min(requested, available)


class ProgressEstimator:
    """Estimates the rate as the least-squares slope of the completed count over time.

    The start is not a sample, so warm-up does not count. Parallel batches complete in bursts, which the fit
    averages, once the samples span half the time that the first result took.
    """

    def __init__(self, total: int, unit: str) -> None:
        self.total = total
        self.unit = unit
        self.start_time = monotonic()
        self.completed_count = 0
        self.first_seconds = 0.0
        self.rate: float | None = None
        # Welford's running statistics of the samples.
        self.sample_count = 0
        self.mean_seconds = 0.0
        self.mean_count = 0.0
        self.squared_deviation_sum = 0.0
        self.product_sum = 0.0

    def add_completed(self, count: int) -> None:
        seconds = monotonic() - self.start_time
        if not self.sample_count:
            self.first_seconds = seconds
        self.completed_count += count
        self.sample_count += 1
        deviation = seconds - self.mean_seconds
        self.mean_seconds += deviation / self.sample_count
        self.mean_count += (self.completed_count - self.mean_count) / self.sample_count
        self.squared_deviation_sum += deviation * (seconds - self.mean_seconds)
        self.product_sum += deviation * (self.completed_count - self.mean_count)
        if seconds - self.first_seconds >= max(MIN_ESTIMATE_SECONDS, self.first_seconds / 2):
            self.rate = self.product_sum / self.squared_deviation_sum

    def format_status(self) -> str:
        counts = f"{self.completed_count:,}/{self.total:,} {self.unit}"
        if not self.rate:
            return f"{counts}, {_format_duration(monotonic() - self.start_time)} elapsed"
        remaining_time = _format_duration((self.total - self.completed_count) / self.rate)
        return f"{counts}, {self.rate:,.{1 if self.rate >= 1 else 2}f}/s, {remaining_time} left"


@contextmanager
def track_progress(label: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the progress by its argument, a count of completed units."""
    estimator = ProgressEstimator(total, unit)
    if IS_SILENT or not sys.stderr.isatty():
        with _log_during_silence(lambda: f"{label}: {estimator.format_status()}"):
            yield estimator.add_completed
        return

    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def render_bar() -> Table:
        row = Table.grid(padding=(0, 1))
        bar = ProgressBar(total, estimator.completed_count, width=40)
        row.add_row(Text(label), bar, Text(estimator.format_status()))
        return row

    console = Console(stderr=True)
    with (
        Live(console=console, get_renderable=render_bar, transient=True, redirect_stdout=False),
        _log_during_silence(lambda: None),
    ):
        yield estimator.add_completed


@contextmanager
def log_heartbeat(label: str) -> Iterator[None]:
    """Log the elapsed time whenever the block has had no output for `LOG_INTERVAL_SECONDS`."""
    start_time = monotonic()
    with _log_during_silence(
        lambda: f"{label}: running, {_format_duration(monotonic() - start_time)} elapsed"
    ):
        yield


@contextmanager
def _log_during_silence(format_line: Callable[[], str | None]) -> Iterator[None]:
    """Log from a thread, so that a slow step cannot delay a line. Only the innermost open block logs."""
    stop_event = threading.Event()

    def log_periodically() -> None:
        global _last_output_time
        while not stop_event.wait(POLL_INTERVAL_SECONDS):
            if _line_formatters[-1] is not format_line:
                continue
            line = format_line()
            if line is None:
                _last_output_time = monotonic()
            elif monotonic() - _last_output_time >= LOG_INTERVAL_SECONDS:
                log_message(line)

    global _last_output_time
    if not _line_formatters:
        _last_output_time = monotonic()
    _line_formatters.append(format_line)
    thread = threading.Thread(target=log_periodically, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
        _line_formatters.remove(format_line)


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
