"""Run each measurement in its own process, alternate the implementations, and report medians over rounds."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.jobs import Measurements
from benchmarks.suite import Benchmark
from benchmarks.synthetic_data import BenchmarkData

TABLE_HEADER = (
    "| Benchmark | Implementation | Rate or time | Slower by | Peak memory | Other |\n"
    "|---|---|---|---|---|---|"
)


@contextmanager
def create_temporary_data(
    size_name: str, image_directory: Path | None = None, image_count: int = 0
) -> Iterator[BenchmarkData]:
    with tempfile.TemporaryDirectory() as directory:
        # A subprocess keeps this process small: each child's peak memory starts from its parent's.
        arguments = [directory, size_name, str(image_directory or ""), str(image_count)]
        subprocess.run([sys.executable, "-m", "benchmarks.synthetic_data", *arguments], check=True)
        yield BenchmarkData(Path(directory))


@contextmanager
def occupy_one_core() -> Iterator[None]:
    """Run a busy loop on the last of this process's cores, as another program on a laptop would."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            os.sched_setaffinity(process.pid, [max(os.sched_getaffinity(0))])
            yield
        finally:
            process.kill()


def measure_command(command: list[str]) -> Measurements:
    """Return the duration and peak memory. A job can print its own measurements, to exclude its setup."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr)
        _, wait_status, resource_usage = os.wait4(process.pid, 0)
        measurements = {"seconds": time.perf_counter() - start_time}
        process.returncode = os.waitstatus_to_exitcode(wait_status)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{stderr.read()}")
        measurements["gigabytes"] = resource_usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
        last_line = stdout.read().strip().rpartition("\n")[2]
    if last_line.startswith('{"seconds"'):
        measurements |= json.loads(last_line)
    return measurements


def run_benchmark(benchmark: Benchmark, round_count: int) -> None:
    """Print one table row per implementation, with its time relative to the first."""
    rounds_by_label: dict[str, list[Measurements]] = {label: [] for label in benchmark.commands}
    for _ in range(round_count):
        for label, command in benchmark.commands.items():
            rounds_by_label[label].append(measure_command(command))
    reference_label = next(iter(benchmark.commands), "")
    for label, rounds in rounds_by_label.items():
        medians = {name: statistics.median(result[name] for result in rounds) for name in rounds[0]}
        seconds = medians.pop("seconds")
        gigabytes = medians.pop("gigabytes")
        item_count = medians.pop("count", 0)
        is_reference = label == reference_label
        cells = [
            benchmark.name if is_reference else "",
            label,
            _format_speed(seconds, item_count, benchmark.unit),
            "" if is_reference else _format_slowdown(rounds, rounds_by_label[reference_label]),
            f"{gigabytes:.2f} GB",
            ", ".join(f"{name} {value:.6g}" for name, value in medians.items()),
        ]
        print("|", " | ".join(cells), "|", flush=True)


def _format_speed(seconds: float, item_count: float, unit: str) -> str:
    if not item_count:
        return f"{seconds:.2f} s"
    rate = item_count / seconds
    decimal_count = 1 if rate > 5 else 3
    return f"{rate:,.{decimal_count}f} {unit}/s"


def _format_slowdown(rounds: list[Measurements], reference_rounds: list[Measurements]) -> str:
    ratios = [
        _compute_seconds_per_item(result) / _compute_seconds_per_item(reference_result)
        for result, reference_result in zip(rounds, reference_rounds, strict=True)
    ]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def _compute_seconds_per_item(measurements: Measurements) -> float:
    return measurements["seconds"] / measurements.get("count", 1)
