"""A job runs in its own process, `python -m MODULE DATA_DIRECTORY JOB [ARGUMENT...]`, and prints JSON."""

import json
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks.synthetic_data import BenchmarkData

type Measurements = dict[str, float]
type Job = Callable[..., Measurements]


def time_call(function: Callable[[], object], item_count: float = 0) -> Measurements:
    """Return the duration of `function`, and the `item_count` that it processes if that is not 0."""
    start_time = time.perf_counter()
    function()
    measurements = {"seconds": time.perf_counter() - start_time}
    if item_count:
        measurements["count"] = item_count
    return measurements


def run_requested_job(jobs: Iterable[Job]) -> None:
    """Run the function in `jobs` that the command line names, and print its measurements."""
    data_directory, job_name, *arguments = sys.argv[1:]
    jobs_by_name = {job.__name__: job for job in jobs}
    print(json.dumps(jobs_by_name[job_name](BenchmarkData(Path(data_directory)), *arguments)))
