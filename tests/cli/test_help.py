"""`--help`, and the commands and options that Typer derives from Python names."""

import re
import subprocess
import sys

import pytest

from tests.defaults import REPOSITORY_ROOT

READER_OPTIONS = "--encoding --caption-column --image-column --split-column"
DECODE_OPTIONS = "--beam --length-norm --max-length --temperature --top-p --seed --prefix --context"
OPTIONS_BY_COMMAND = {
    "init": "--data --checkpoint",
    "upgrade": "",
    "caption": f"--model --trust-code {DECODE_OPTIONS} --context-table --n-best --explain --min-confidence "
    "--format --sidecar --overwrite",
    "review": "--port --browser --trust-code",
    "serve": f"--model --trust-code --host --port --allow-host {DECODE_OPTIONS}",
    "search": "--image --top",
    "score": f"--images --image-text-model --per-image --json {READER_OPTIONS} --language --keyword",
    "compare": "--all --split --show --json --html --allow-stale",
    "evaluate": "--split --json --html --allow-stale --trust-code --captions --sidecars-only "
    f"--skip-bad-images {READER_OPTIONS} --language --keyword",
    "crossval": "--folds --set --name --seeds --exclude-test --force",
    "study": "--set --seeds --split --output",
    "export": "--format --model --trust-code --data --max-images",
}


@pytest.mark.parametrize("command", OPTIONS_BY_COMMAND)
def test_command_help_has_an_example_and_the_public_options(run_guidecap, command):
    exit_code, stdout, _ = run_guidecap(command, "--help")
    assert exit_code == 0
    assert f"guidecap {command} " in stdout.partition("Example")[2]
    options = re.findall(r"^  (?:-\w, )?(--[\w-]+)", stdout.partition("Options:")[2], re.MULTILINE)
    assert options == [*OPTIONS_BY_COMMAND[command].split(), "--help"]


@pytest.mark.parametrize("command", [[], ["score"], ["compare"]])
def test_help_has_an_example_and_imports_no_slow_library(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "guidecap", *command, "--help"]
    process = subprocess.run(
        arguments, cwd=REPOSITORY_ROOT / "pipeline", capture_output=True, text=True, check=True
    )
    imported_modules = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "Example" in process.stdout
    assert "typer" in imported_modules
    assert not imported_modules & {"numpy", "torch", "dvc", "pandas"}
