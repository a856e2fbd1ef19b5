import os
import shutil
import sys
from pathlib import Path

import pytest

from guidecap.compute import process
from tests.project import Project


def pytest_configure(config):
    """Store downloads and METEOR's index in pytest's cache. huggingface_hub reads its variable at import."""
    os.environ["HF_HUB_CACHE"] = str(config.cache.mkdir("hub"))
    os.environ["GUIDECAP_CACHE"] = str(config.cache.mkdir("guidecap"))
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    process.limit_hub_timeout()


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory):
    """An environment in which stages use this interpreter, and not the user's DVC or store settings."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
        patch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path_factory.mktemp("dvc")))
        patch.setenv("GUIDECAP_DEVICE", "cpu")
        for variable_name in "GUIDECAP_STORE", "DVC_ROOT", "PYTHONPATH":
            patch.delenv(variable_name, raising=False)
        yield


@pytest.fixture(scope="session")
def trained_project(tmp_path_factory):
    """A tiny project, committed after a real `dvc repro`. It is shared: a test that writes uses `project`."""
    return Project.create_trained(tmp_path_factory.mktemp("trained") / "project")


@pytest.fixture
def project(trained_project, tmp_path):
    """A writable copy of `trained_project`."""
    return trained_project.copy_to(tmp_path / "project")


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not executable:
        pytest.skip("Chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def two_torch_threads():
    import torch

    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(original_thread_count)


@pytest.fixture
def run_guidecap(monkeypatch, capsys):
    """A function that runs the `guidecap` command in-process, and returns (exit_code, stdout, stderr)."""
    from guidecap.cli.app import main

    monkeypatch.setattr(process, "is_standalone", False)  # `main` sets it; monkeypatch restores it

    def run_command(*arguments):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["guidecap", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capsys.readouterr()
        exit_code = exit_info.value.code
        if isinstance(exit_code, str):  # the interpreter would print it to stderr, and exit with 1
            return 1, stdout, stderr + exit_code
        return exit_code, stdout, stderr

    return run_command
