"""The benchmarks name their modules and jobs in strings, which no linter checks."""

import json
import shutil
import sys
from dataclasses import asdict
from unittest.mock import Mock

import pytest

from benchmarks import gpu, suite
from benchmarks.synthetic_data import DATA_SIZES, BenchmarkData
from tests.defaults import REPOSITORY_ROOT
from tests.project import Project

MODULE_NAMES = [f"benchmarks.{path.stem}" for path in sorted(REPOSITORY_ROOT.glob("benchmarks/*.py"))]
# Imports each module, and prints the number of command-line arguments of each of its jobs.
LIST_JOBS_SCRIPT = """
import importlib, inspect, json, sys
sys.path.insert(0, "pipeline")
argument_counts = {}
for module_name in sys.argv[1:]:
    for job in getattr(importlib.import_module(module_name), "JOBS", []):
        argument_counts[f"{module_name} {job.__name__}"] = len(inspect.signature(job).parameters) - 1
print(json.dumps(argument_counts))
"""


@pytest.fixture
def benchmarks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(suite, "_create_minimal_project", Mock())
    (tmp_path / "data/captioner").mkdir(parents=True)
    shutil.copy(REPOSITORY_ROOT / "params.yaml", tmp_path)
    (tmp_path / "images").mkdir()
    (tmp_path / "images/0.jpg").touch()
    (tmp_path / "size.json").write_text(json.dumps(asdict(DATA_SIZES["flickr8k"])))
    data = BenchmarkData(tmp_path)
    llama_cpp_benchmarks = suite.list_llama_cpp_benchmarks(data, tmp_path, [tmp_path] * 3)
    return suite.list_library_benchmarks(data) + suite.list_command_benchmarks(data) + llama_cpp_benchmarks


def test_every_module_imports_and_the_suite_calls_exactly_its_jobs(benchmarks):
    # A subprocess, because importing guidecap's jobs configures the process.
    output = Project(REPOSITORY_ROOT).run_command(sys.executable, "-c", LIST_JOBS_SCRIPT, *MODULE_NAMES)
    defined_jobs = set(json.loads(output.splitlines()[-1]).items())
    called_jobs = set()
    for benchmark in benchmarks:
        for _, _, module_name, *arguments in benchmark.commands.values():
            if module_name.startswith("benchmarks."):
                assert module_name in MODULE_NAMES
            if module_name.endswith("_jobs"):
                _, job_name, *job_arguments = arguments
                called_jobs.add((f"{module_name} {job_name}", len(job_arguments)))
    assert called_jobs
    assert called_jobs == defined_jobs


def test_gpu_check_names_existing_modules_and_benchmarks(benchmarks):
    assert {module_name for module_name, *_ in gpu.CHECKS} <= set(MODULE_NAMES)
    for prefix in gpu.BENCHMARK_PREFIXES:
        assert any(benchmark.name.startswith(prefix) for benchmark in benchmarks), prefix
